"""Reads CSV and TSV."""

import csv
import functools
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from .columns import Columns
from .decoding import TextFile
from .headers import SAMPLE_ROWS, find_header, number_columns
from .numbers import Notation, infer_notation
from .rows import Arrays, Record, Source
from .table_layout import reach
from .values import from_cell, row_inputs

_DELIMITERS = ",;\t|"
#: A first line that tells Excel the delimiter.
_SEP_LINE = re.compile(r'"?sep=([,;\t|])"?[,;\s]*', re.IGNORECASE)
#: For a table of one column, where a comma can only be part of the value.
_NO_DELIMITER = "\x1f"
#: This is also how much of the file a quote that is never closed can pull into memory.
_MAX_CELL_CHARACTERS = 2**24


class Table(Source):
    """A file of delimited rows, with the header, delimiter and notation that were found in it."""

    def __init__(
        self, text: TextFile, columns: Columns, usual: str, decimal: str | None, has_header: bool
    ) -> None:
        """`usual` is the delimiter that the file's name promises."""
        csv.field_size_limit(_MAX_CELL_CHARACTERS)
        self._text, self._columns, self.notes = text, columns, text.notes
        # Above a header, the line for Excel is skipped as any title is.
        sep = None if has_header else _SEP_LINE.fullmatch(next(text.lines(), (0, ""))[1])
        self._lines_to_skip = 1 if sep else 0
        samples = {
            delimiter: list(itertools.islice(self._readable(delimiter), SAMPLE_ROWS))
            for delimiter in dict.fromkeys(sep[1] if sep else usual + _DELIMITERS)
        }
        if not any(samples.values()):
            raise ValueError("it is empty")
        self._header = (find_header if has_header else number_columns)(samples, columns)
        self.kept_names, self._kept = list(columns.kept), columns.match_kept(self._header.titles)
        if self._header.line > next(iter(samples[self._header.delimiter]))[0]:
            self.notes.append(f"the header is line {self._header.line}; what is above is skipped")
        if self._header.delimiter != usual and len(self._header.titles) > 1:
            self.notes.append(f"its cells are split at {self._header.delimiter!r}, not {usual!r}")
        self.notes += self._header.doubts
        self._is_tsv = self._header.delimiter == "\t"
        if has_header and len(self._header.titles) == 1:
            self._header = self._header._replace(delimiter=_NO_DELIMITER)
        # Text keeps the spaces at its start, unless the header too has one after each delimiter.
        top = next(line for n, line in self._lines() if n >= self._header.line and line.strip())
        spaces = re.sub('"[^"]*"', '""', top).count(f"{self._header.delimiter} ")
        self._spaced = spaces >= reach(self._header.titles) - 1 > 0

        # This reads every row, so a fault of the whole table shows before any is sent.
        cells = self._numbers([] if decimal else self._header.numeric_columns(columns))
        notation = infer_notation(cells, self.notes, trust_points=self._header.delimiter != ";")
        if decimal:
            notation = Notation(decimal, groups=True)
        self._convert = functools.partial(from_cell, notation=notation)

    def records(self) -> Iterator[Record]:
        header, lines = self._header, self._lines()
        width = len(header.titles)
        rows = _split(lines, header.delimiter, width, spaced=self._spaced, is_tsv=self._is_tsv)
        return header.records(rows, self._columns, "line")

    def inputs(self, content: list[str]) -> Arrays:
        width = len(self._header.titles)
        if not self._header.is_ragged and any(cell.strip() for cell in content[width:]):
            raise ValueError(
                f"it has {len(content)} cells but the table has {width} columns; "
                f"put a cell that holds {self._header.delimiter!r} in quotes"
            )
        values = self._header.values(content, self._columns)
        return row_inputs(self._columns.specs, values, self._convert)

    def kept(self, content: list[str]) -> list[Any]:
        return [content[at] if at < len(content) else None for at in self._kept]

    def has_rows_of_first_release(self) -> bool:
        header, lines = self._header, self._text.lines
        top = next(line for number, line in lines() if number >= header.line)
        spaced = top.count(f"{header.delimiter} ") >= len(header.titles) - 1 > 0
        repeat = header.titles if header.line and len(header.titles) > 1 else None
        rows = _split(lines(), header.delimiter, 0, spaced=spaced, is_tsv=self._is_tsv)
        then = (f"line {n}" for n, cells in rows if n > header.line and cells != repeat)
        pairs = itertools.zip_longest(then, (record.place for record in self.records()))
        return header.is_as_in_first_release and all(old == new for old, new in pairs)

    def _lines(self) -> Iterator[tuple[int, str]]:
        return itertools.islice(self._text.lines(), self._lines_to_skip, None)

    def _readable(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        # Bounded, since with the wrong delimiter no row may be readable.
        lines = itertools.islice(self._lines(), 20 * SAMPLE_ROWS)
        for line, cells in _split(lines, delimiter, 0, spaced=True, is_tsv=delimiter == "\t"):
            if isinstance(cells, list):
                yield line, cells

    def _numbers(self, wanted: list[int]) -> Iterator[tuple[str, str]]:
        for place, cells, _ in self.records():
            if wanted and isinstance(cells, list):
                positions = range(len(cells)) if self._header.is_ragged else wanted
                yield from ((place, cells[at]) for at in positions if at < len(cells))


def _split(
    lines: Iterable[tuple[int, str]], delimiter: str, width: int, *, spaced: bool, is_tsv: bool
) -> Iterator[tuple[int, list[str] | ValueError]]:
    """Each row that is not empty, and its first line. A stray quote costs only that line.

    `width` is the table's number of columns, or 0 if that is not known yet. With 0, the rows must
    stay those of release 0.1.0, which kept an empty line between two stray quotes in a TSV.
    """
    remaining = iter(lines)
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def next_lines() -> Iterator[str]:
        while item := again.popleft() if again else next(remaining, None):
            taken.append(item)
            yield item[1]

    while True:
        try:
            for cells in csv.reader(
                next_lines(), delimiter=delimiter, skipinitialspace=spaced, strict=True
            ):
                if len(taken) > 1 and delimiter == "\t" and _are_rows(taken, cells, width):
                    rows = ((n, line) for n, line in taken if line.strip() or not width)
                    yield from ((n, line.removesuffix("\n").split("\t")) for n, line in rows)
                elif any(map(str.strip, cells)):
                    yield taken[0][0], cells
                taken.clear()
            return
        except csv.Error as error:
            (number, line), *others = taken
            again.extendleft(reversed(others))
            taken.clear()
            if is_tsv and len(line) < _MAX_CELL_CHARACTERS:  # Most TSV has no quoting.
                yield number, line.removesuffix("\n").split(delimiter)
            else:
                yield number, ValueError(f"a quote is stray or not closed ({error})")


def _are_rows(lines: list[tuple[int, str]], joined: list[str], width: int) -> bool:
    """Whether the lines that two quotes seem to join in a TSV are each a whole row, or empty."""
    found = {line.count("\t") + 1 for _, line in lines if line.strip()}
    breaks_a_row = found == {width} and reach(joined) != width
    return found != {1} and (breaks_a_row or found == {len(joined)})
