"""Splits the lines of a CSV or a TSV into rows of cells, and gets past stray quotes."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from .table_layout import TableHeader, reach

#: This is also how much of the file a quote that is never closed can pull into memory.
MAX_CELL_CHARACTERS = 2**24
#: How far below a stray quote the end of its cell is looked for.
_LOOKAHEAD_LINES = 1000
#: Words in quotes, such as "these", or ""these"" in a cell that doubles its quotes.
_QUOTATION = re.compile(r'(?<!\w)("{1,2})[^"]+\1(?!\w)')

#: A line's number and its text.
Line: TypeAlias = tuple[int, str]


def split_rows(
    lines: Iterable[Line], delimiter: str, header: TableHeader | None, *, spaced: bool, is_tsv: bool
) -> Iterator[tuple[int, list[str] | ValueError]]:
    """Each row that is not empty, with its first line's number. A stray quote fails its row.

    `header` is None while it is being looked for. `spaced` drops the spaces after each delimiter.
    """
    width = len(header.titles) if header else None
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
            number, text = taken[0]
            count = 1  # How many lines the row has. The others that were taken are read again.
            if header and number > header.line:
                ahead = itertools.islice(take_lines(), _LOOKAHEAD_LINES)
                texts = itertools.chain([each for _, each in taken], ahead)
                row = _lines_to_closing_quote(texts, delimiter)
                if row and _is_one_row(row, len(header.titles), delimiter, is_tsv=is_tsv):
                    count = len(row)
            put_back.extendleft(reversed(taken[count:]))
            taken.clear()
            if is_tsv and count == 1 and len(text) < MAX_CELL_CHARACTERS:
                yield number, text.removesuffix("\n").split(delimiter)  # Most TSV has no quoting.
            else:
                extent = f"; the row seems to end on line {number + count - 1}" if count > 1 else ""
                reason = str(error).replace(f"'{delimiter}'", "the cell's end")
                yield number, ValueError(f"a quote is stray or not closed ({reason}){extent}")


def _lines_to_closing_quote(lines: Iterable[str], delimiter: str) -> list[str] | None:
    """From a row with a stray quote, to the first line that closes a cell and opens no other.

    None if there is no such line, or if a later row's quoted cell begins before it.
    """
    mark = re.escape(delimiter)
    opening, inside = f'"(?!{mark}|$)', '([^"]|"")*+'
    # As in `2,"text"` or `"2","text"`.
    has_quoted_cell = re.compile(f'("[^"]*"|[^"]*){mark}{opening}').match
    # As in `"the first of its lines`, with no stray quote.
    starts_long_cell = re.compile(f'([^"]*{mark} *)?{opening}{inside}$').match
    # As in `its last line"` or `its last line",2`.
    closes_cell = re.compile(f'(?<!")("")*"({mark}[^"]*)?$').search
    whole_cell = re.compile(f'(?<![^{mark}])"{inside}"(?={mark}|$)')
    row: list[str] = []
    for line in lines:
        if row and (has_quoted_cell(line) or starts_long_cell(line)):
            return None
        row.append(line)
        if closes_cell(_QUOTATION.sub("", whole_cell.sub("", line))):
            return row
    return None


def _is_one_row(lines: list[str], width: int, delimiter: str, *, is_tsv: bool) -> bool:
    """Whether lines that end with a closing quote are one row. That quote may be an inch mark."""
    counts = [line.count(delimiter) for line in lines if line.strip()]
    if is_tsv:  # Text seldom holds a tab.
        return 0 < sum(counts) < width
    # Lines that each have all the cells are rows. But a line of prose often has one comma.
    return width <= 2 or counts[0] < width - 1 or any(n != width - 1 for n in counts[1:])


def _are_tsv_rows(lines: list[Line], joined: list[str], width: int | None) -> bool:
    """Whether the lines that two quotes seem to join are each a whole row, or empty.

    `joined` is their cells as one row, and `width` the table's number of columns.
    """
    widths = {text.count("\t") + 1 for _, text in lines if text.strip()}
    fit_only_apart = widths == {width} and reach(joined) != width
    return widths != {1} and (fit_only_apart or widths == {len(joined)})
