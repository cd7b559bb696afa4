"""Reads a table's rows by its header."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...core.datatypes import BYTES
from .columns import Columns, Positions
from .numbers import is_number
from .rows import Record
from .values import fixed_elements


class TableHeader(NamedTuple):
    """A table's header row, and which of its columns feed each input.

    `titles` are the columns' names. A table's own title is any rows above the header, such as
    "Sales, June".
    """

    #: 0 if the table has no header.
    line: int
    delimiter: str
    titles: list[str]
    positions: Positions
    #: Whether all of a row's cells feed the one input, however many they are.
    is_ragged: bool = False
    #: What the user should check about it.
    doubts: Sequence[str] = ()

    def numeric_columns(self, columns: Columns) -> list[int]:
        return [
            at
            for name, positions in self.positions.items()
            if columns.specs[name].datatype != BYTES
            for at in positions
        ]

    def values(self, cells: list[Any], columns: Columns) -> dict[str, list[Any]]:
        """Each input's cells, without the empty ones at the end that its shape does not need."""
        values = {}
        for name, positions in self.positions.items():
            found = cells
            if not self.is_ragged:
                found = [cells[at] if at < len(cells) else None for at in positions]
            end, step = len(found), fixed_elements(columns.specs[name].dims) or 1
            while end > 1 and found[end - 1] in (None, ""):
                end -= 1
            values[name] = found[: math.ceil(end / step) * step]
        return values

    def records(
        self, rows: Iterable[tuple[int, Any]], columns: Columns, unit: str
    ) -> Iterator[Record]:
        """The rows below the header, without the repeats of it and its title in joined files.

        `unit` is "line" or "row". Raises `ValueError` at a repeat that has another order.
        """
        is_repeat = self._repeat_test(columns, unit)
        above: list[Any] = []
        #: The latest rows, as many as are above the header, wait to see whether a repeat follows.
        held: deque[Record] = deque()
        for number, cells in rows:
            if number < self.line:
                above.append(cells)
            elif number == self.line:
                continue
            elif type(cells) is list and is_repeat(number, cells):
                yield from self._without_title(held, above)
                held.clear()
            else:
                held.append(Record(f"{unit} {number}", cells))
                if len(held) > len(above):
                    yield held.popleft()
        yield from held

    def _repeat_test(self, columns: Columns, unit: str) -> Callable[[int, list[Any]], bool]:
        """Makes the test of whether a row repeats the header, as in files that were joined."""
        names = _normalized(self.titles)
        known, last = set(names), len(names) - 1
        # A repeat cannot be told from data if the header is only numbers, or is the one name of a
        # column of text.
        is_distinct = len(names) > 1 or self.numeric_columns(columns)
        if not is_distinct or is_only_numbers(self.titles):
            # A lone title with empty cells beside it still counts where the match is exact.
            is_padded = self.line > 0 and len(self.titles) > 1 and not is_distinct
            return lambda _, cells: is_padded and cells == self.titles

        def is_repeat(number: int, cells: list[Any]) -> bool:
            # One cell is looked at first, which rules out most rows cheaply.
            if not known.issuperset(_normalized(cells[last : last + 1])):
                return False
            found = _normalized(cells)
            if found != names and sorted(found) == sorted(names):
                raise ValueError(
                    f"{unit} {number} has the header of {unit} {self.line} in another order; "
                    "run the tables one by one, or give them the same order; "
                    f"if it is data, add one more title at the end of {unit} {self.line}"
                )
            return found == names

        return is_repeat

    def _without_title(self, records: Iterable[Record], above: list[Any]) -> Iterator[Record]:
        """Filters the `records` just above a repeat of the header, which may repeat the title too.

        `above` has the title's rows. A record that equals one is dropped, and one that only looks
        like a title fails, so that no data is lost silently.
        """
        title = [_normalized(cells) for cells in above if type(cells) is list]
        for record in records:
            if type(record.content) is not list:
                yield record
            elif (names := _normalized(record.content)) in title:
                continue
            elif count_filled(names) == 1 < count_filled(self.titles) or _is_like(names, title):
                doubt = "it may be a title, as it is above a repeat of the header"
                yield record._replace(content=ValueError(f"{doubt}; if not, delete that repeat"))
            else:
                yield record


def reach(cells: Sequence[Any]) -> int:
    """How many cells there are up to the last that is filled."""
    return max((at for at, cell in enumerate(cells, 1) if str(cell).strip()), default=0)


def count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _is_like(names: list[str], title: list[list[str]]) -> bool:
    """Whether a row begins as a line of the title does and is as long, like "Report,June"."""
    return any(len(names) == len(line) > 0 and names[0] == line[0] != "" for line in title)


def _normalized(cells: Sequence[Any]) -> list[str]:
    """Cells for comparison: stripped, in lower case, and without the empty ones at the end."""
    return [str(cell).strip().casefold() for cell in cells[: reach(cells)]]


def is_only_numbers(titles: list[str]) -> bool:
    """Whether the titles are like 0,1,2, as pandas and `number_columns` name columns."""
    return all(map(is_number, _normalized(titles)))
