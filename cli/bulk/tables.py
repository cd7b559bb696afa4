"""Reads CSV and TSV."""

import csv
import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...core.datatypes import BYTES
from .columns import Columns, NoSuchColumn, Positions
from .decoding import TextFile
from .numbers import Notation, infer_notation, is_number
from .rows import Arrays, Record
from .values import from_cell, row_inputs

_DELIMITERS = ",;\t|"
#: For a table of one column, where a comma can only be part of the value.
_NO_DELIMITER = "\x1f"
_SAMPLE_ROWS = 50
#: This is also how much of the file a quote that is never closed can pull into memory.
_MAX_CELL_CHARACTERS = 2**24


class _Header(NamedTuple):
    #: 0 if the table has no header.
    line: int
    delimiter: str
    titles: list[str]
    positions: Positions


class Table:
    """A file of delimited rows, with the header, delimiter and notation that were found in it."""

    def __init__(
        self, text: TextFile, columns: Columns, usual: str, decimal: str | None, has_header: bool
    ) -> None:
        """`usual` is the delimiter that the file's name promises."""
        csv.field_size_limit(_MAX_CELL_CHARACTERS)
        self._text, self._specs, self.notes = text, columns.specs, text.notes
        samples = {
            delimiter: list(itertools.islice(self._readable(delimiter), _SAMPLE_ROWS))
            for delimiter in dict.fromkeys(usual + _DELIMITERS)
        }
        if not any(samples.values()):
            raise ValueError("it is empty")
        self._header = (_find_header if has_header else _number_columns)(samples, columns)
        if self._header.line > next(iter(samples[self._header.delimiter]))[0]:
            self.notes.append(f"the header is line {self._header.line}; what is above is skipped")
        if self._header.delimiter != usual and len(self._header.titles) > 1:
            self.notes.append(f"its cells are split at {self._header.delimiter!r}, not {usual!r}")
        if has_header and len(self._header.titles) == 1:
            self._header = self._header._replace(delimiter=_NO_DELIMITER)
        # Text keeps the spaces at its start, unless the header too has one after each delimiter.
        top = next(line for number, line in text.lines() if number >= self._header.line)
        self._spaced = top.count(f"{self._header.delimiter} ") >= len(self._header.titles) - 1 > 0

        if decimal:
            notation = Notation(decimal, groups=True)
        else:
            trust_points = self._header.delimiter != ";"
            notation = infer_notation(self._numbers(), self.notes, trust_points=trust_points)
        self._convert = functools.partial(from_cell, notation=notation)

    def records(self) -> Iterator[Record]:
        header = self._header
        # Files that were joined repeat their header.
        repeat = header.titles if header.line and len(header.titles) > 1 else None
        for line, cells in _split(self._text.lines(), header.delimiter, spaced=self._spaced):
            if line > header.line and cells != repeat:
                yield Record(f"line {line}", cells)

    def inputs(self, content: list[str]) -> Arrays:
        width = len(self._header.titles)
        if any(cell.strip() for cell in content[width:]):
            raise ValueError(
                f"it has {len(content)} cells but the table has {width} columns; "
                f"put a cell that holds {self._header.delimiter!r} in quotes"
            )
        values = {
            name: [content[at] if at < len(content) else None for at in positions]
            for name, positions in self._header.positions.items()
        }
        return row_inputs(self._specs, values, self._convert)

    def _readable(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        # Bounded, since with the wrong delimiter no row may be readable.
        lines = itertools.islice(self._text.lines(), 20 * _SAMPLE_ROWS)
        for line, cells in _split(lines, delimiter, spaced=True):
            if isinstance(cells, list):
                yield line, cells

    def _numbers(self) -> Iterator[tuple[str, str]]:
        wanted = [
            at
            for name, positions in self._header.positions.items()
            if self._specs[name].datatype != BYTES
            for at in positions
        ]
        for place, cells, _ in self.records() if wanted else ():
            if isinstance(cells, list):
                yield from ((place, cells[at]) for at in wanted if at < len(cells))


def _split(
    lines: Iterable[tuple[int, str]], delimiter: str, *, spaced: bool
) -> Iterator[tuple[int, list[str] | ValueError]]:
    """Each row that is not empty, and its first line. A stray quote costs only that line."""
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
                if len(taken) > 1 and delimiter == "\t" and _are_rows(taken, len(cells)):
                    yield from ((n, line.removesuffix("\n").split("\t")) for n, line in taken)
                elif any(map(str.strip, cells)):
                    yield taken[0][0], cells
                taken.clear()
            return
        except csv.Error as error:
            (number, line), *others = taken
            again.extendleft(reversed(others))
            taken.clear()
            if delimiter == "\t" and len(line) < _MAX_CELL_CHARACTERS:  # Most TSV has no quoting.
                yield number, line.removesuffix("\n").split("\t")
            else:
                yield number, ValueError(f"a quote is stray or not closed ({error})")


def _are_rows(lines: list[tuple[int, str]], width: int) -> bool:
    """Whether the lines that two quotes seem to join in a TSV are each a whole row, or empty."""
    return width > 1 and all(line.count("\t") == width - 1 for _, line in lines if line.strip())


_Samples = dict[str, list[tuple[int, list[str]]]]


def _find_header(samples: _Samples, columns: Columns) -> _Header:
    """The first row that names the columns wanted, under whichever delimiter makes it do so."""
    found: list[tuple[_Header, bool]] = []
    for delimiter, rows in samples.items():
        for index, (line, titles) in enumerate(rows):
            try:
                header = _Header(line, delimiter, titles, columns.match(titles))
            except NoSuchColumn:
                continue
            except ValueError as error:
                if not found:
                    raise ValueError(f"line {line}: {error}") from None
                continue
            if not _is_data(header, [cells for _, cells in rows], index):
                below = [len(cells) for _, cells in rows[index + 1 :]]
                found.append((header, 2 * below.count(len(titles)) > len(below)))
    if not found:
        # To explain what is missing, take the row that looks most like a header.
        line, titles = _widest(samples)[1]
        try:
            columns.match(titles)
        except ValueError as error:
            raise ValueError(
                f"line {line}: {error}; if it has no header, see --no-header"
            ) from None
    found.sort(key=lambda item: (item[0].line, -len(item[0].titles)))
    first = found[0][0]
    if _filled(first.titles) > 1:
        return first
    # A title may be the very word that names a column.
    return next((header for header, fits in found if fits and _filled(header.titles) > 1), first)


def _is_data(header: _Header, rows: list[list[str]], index: int) -> bool:
    """Whether a supposed header is only a row that happens to hold the name wanted."""
    (at, *more), *others = header.positions.values()
    alike = sum(_filled(cells) >= _filled(header.titles) for cells in rows[:index])
    if more or others or not alike or len(header.titles) == 1:
        return False
    recurs = sum(cells[at : at + 1] == [header.titles[at]] for cells in rows) > 1
    return recurs or any(map(is_number, header.titles))


def _number_columns(samples: _Samples, columns: Columns) -> _Header:
    delimiter, (_, cells) = _widest(samples)
    titles = [str(number) for number in range(1, len(cells) + 1)]
    if any(columns.asked.values()):
        return _Header(0, delimiter, titles, columns.match(titles))
    return _Header(0, delimiter, titles, {columns.only_input(): list(range(len(titles)))})


def _widest(samples: _Samples) -> tuple[str, tuple[int, list[str]]]:
    """The delimiter that splits the most rows alike, and the first of those rows."""

    def judge(delimiter: str) -> tuple[tuple[int, bool], int]:
        widths = [len(cells) for _, cells in samples[delimiter]]
        width = max(widths, key=lambda width: (widths.count(width), width), default=0)
        # Semicolons and tabs are seldom there by chance, but commas may be decimal.
        return (widths.count(width) * (width > 1), delimiter != "," and width > 1), width

    delimiter = max(filter(samples.get, samples), key=lambda delimiter: judge(delimiter)[0])
    width = judge(delimiter)[1]
    return delimiter, next(row for row in samples[delimiter] if len(row[1]) == width)


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
