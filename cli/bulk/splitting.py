"""Splits the lines of a CSV or a TSV into rows of cells, and gets past stray quotes."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from .table_layout import reach

#: The longest cell, and so how much of the file a quote that is never closed can pull into memory.
MAX_CELL_CHARACTERS = 2**24
_READ_ON = "if its cell has more lines, they are taken for rows"

#: A line's number and its text.
Line: TypeAlias = tuple[int, str]


def split_rows(
    lines: Iterable[Line], delimiter: str, width: int | None, *, spaced: bool, is_tsv: bool
) -> Iterator[tuple[int, list[str] | ValueError]]:
    """Each row that is not empty, with its first line's number. A stray quote costs only that line.

    `width` is the number of columns, if that is known. `spaced` drops spaces after each delimiter.
    """
    unread = iter(lines)
    put_back: deque[Line] = deque()
    taken: list[Line] = []  # For the row that is being read.

    def take_lines() -> Iterator[str]:
        while line := put_back.popleft() if put_back else next(unread, None):
            taken.append(line)
            yield line[1]

    while True:
        try:
            for cells in csv.reader(
                take_lines(), delimiter=delimiter, skipinitialspace=spaced, strict=True
            ):
                if len(taken) > 1 and delimiter == "\t" and _are_tsv_rows(taken, cells, width):
                    filled = ((number, text) for number, text in taken if text.strip())
                    yield from ((n, text.removesuffix("\n").split("\t")) for n, text in filled)
                elif any(map(str.strip, cells)):
                    yield taken[0][0], cells
                taken.clear()
            return
        except csv.Error as error:
            # Give up on the row's first line only, and parse the others again with a new reader.
            (number, text), *others = taken
            put_back.extendleft(reversed(others))
            taken.clear()
            if is_tsv and len(text) < MAX_CELL_CHARACTERS:  # Most TSV has no quoting.
                yield number, text.removesuffix("\n").split(delimiter)
            else:
                reason = str(error).replace(f"'{delimiter}'", "the cell's end")
                yield number, ValueError(f"a quote is stray or not closed ({reason}); {_READ_ON}")


def _are_tsv_rows(lines: list[Line], joined: list[str], width: int | None) -> bool:
    """Whether the lines that two quotes seem to join are each a whole row, or empty.

    `joined` is their cells as one row, and `width` the table's number of columns.
    """
    widths = {text.count("\t") + 1 for _, text in lines if text.strip()}
    fit_only_apart = widths == {width} and reach(joined) != width
    return widths != {1} and (fit_only_apart or widths == {len(joined)})
