"""Reads a table's rows by its header."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...core.datatypes import BYTES
from .columns import Columns, Positions
from .numbers import is_number
from .rows import Record


class TableHeader(NamedTuple):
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
            end, step = len(found), abs(math.prod(columns.specs[name].dims)) or 1
            while end > 1 and found[end - 1] in (None, ""):
                end -= 1
            values[name] = found[: math.ceil(end / step) * step]
        return values

    def records(
        self, rows: Iterable[tuple[int, Any]], columns: Columns, unit: str
    ) -> Iterator[Record]:
        """The rows below the header, without the repeats of it that joined files have.

        `unit` is "line" or "row". Raises `ValueError` at a repeat that has another order.
        """
        names = _names(self.titles)
        known, last = set(names), len(names) - 1
        # A row of data may equal a header that is only numbers, or spell a lone title of text.
        is_distinct = len(names) > 1 or self.numeric_columns(columns)
        may_repeat = is_distinct and not is_only_numbers(self.titles)
        # A lone title with empty cells beside it still counts as a repeat where the match is exact.
        padded = self.titles if len(self.titles) > 1 and not is_distinct and self.line else None
        for number, cells in rows:
            if number <= self.line or cells == padded:
                continue
            # One cell is looked at first, which rules out most rows cheaply.
            if may_repeat and type(cells) is list and known >= {*_names(cells[last : last + 1])}:
                if (found := _names(cells)) == names:
                    continue
                if sorted(found) == sorted(names):
                    raise ValueError(
                        f"{unit} {number} has the header of {unit} {self.line} in another order; "
                        "run the tables one by one, or give them the same order; "
                        f"if it is data, add one more title at the end of {unit} {self.line}"
                    )
            yield Record(f"{unit} {number}", cells)


def reach(cells: Sequence[Any]) -> int:
    """How many cells there are up to the last that is filled."""
    return max((at for at, cell in enumerate(cells, 1) if str(cell).strip()), default=0)


def count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _names(cells: Sequence[Any]) -> list[str]:
    return [str(cell).strip().casefold() for cell in cells[: reach(cells)]]


def is_only_numbers(titles: list[str]) -> bool:
    """Whether the titles are like 0,1,2, as pandas and `number_columns` name columns."""
    return all(map(is_number, _names(titles)))
