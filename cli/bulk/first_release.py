"""How release 0.1.0 counted a table's rows, which must not follow later changes to the reader.

A run carries on by skipping as many rows as its output has. So one that 0.1.0 began can carry on
only if that release found the same rows.
"""

import csv
from collections import deque
from collections.abc import Iterable, Iterator

from .decoding import TextFile
from .headers import HeaderCandidate
from .splitting import Line
from .table_layout import TableHeader, count_filled


def chosen_header(candidates: list[HeaderCandidate]) -> TableHeader:
    """The first candidate, unless that is one cell above a wider one that fits the rows."""
    first, *others = candidates
    if count_filled(first.header.titles) > 1:
        return first.header
    fitting = (other.header for other in others if other.fits)
    return next((header for header in fitting if count_filled(header.titles) > 1), first.header)


def row_places(text: TextFile, header: TableHeader) -> Iterator[str]:
    """Where each row below the header starts, such as "line 7"."""
    top = next(line for number, line in text.lines() if number >= header.line)
    spaced = top.count(f"{header.delimiter} ") >= len(header.titles) - 1 > 0
    repeat = header.titles if header.line and len(header.titles) > 1 else None
    for number, cells in _split(text.lines(), header.delimiter, spaced):
        if number > header.line and cells != repeat:
            yield f"line {number}"


def _split(lines: Iterable[Line], delimiter: str, spaced: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and cells. A line at which `csv` fails is a row of its own."""
    unread = iter(lines)
    put_back: deque[Line] = deque()
    taken: list[Line] = []

    def take_lines() -> Iterator[str]:
        while line := put_back.popleft() if put_back else next(unread, None):
            taken.append(line)
            yield line[1]

    while True:
        try:
            for cells in csv.reader(
                take_lines(), delimiter=delimiter, skipinitialspace=spaced, strict=True
            ):
                widths = {text.count("\t") + 1 for _, text in taken if text.strip()}
                if delimiter == "\t" and len(taken) > 1 and widths == {len(cells)} != {1}:
                    # Two stray quotes in a TSV. Each line between them is a row, even if empty.
                    yield from ((n, text.removesuffix("\n").split("\t")) for n, text in taken)
                elif any(map(str.strip, cells)):
                    yield taken[0][0], cells
                taken.clear()
            return
        except csv.Error:
            (number, text), *others = taken
            put_back.extendleft(reversed(others))
            taken.clear()
            yield number, text.removesuffix("\n").split("\t") if delimiter == "\t" else []
