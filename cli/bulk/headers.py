"""Finds a table's header among its first rows."""

from collections.abc import Iterator
from typing import NamedTuple

from ...core.shapes import ANY
from .columns import Columns, NoSuchColumn
from .numbers import is_number
from .table_layout import TableHeader, is_only_numbers, reach

SAMPLE_ROWS = 50

#: For each delimiter, the first rows as it splits them, each with its line.
_Samples = dict[str, list[tuple[int, list[str]]]]


class _Candidate(NamedTuple):
    """A row that names the columns wanted."""

    header: TableHeader
    #: Whether most rows below have as many cells.
    fits: bool
    #: Whether its filled cells go further than those of any row above.
    is_widest: bool

    def is_title_of(self, other: "_Candidate") -> bool:
        """A title may have the very word that names a column."""
        mine, theirs = self.header, other.header
        if not other.fits or _filled(theirs.titles) < max(_filled(mine.titles), 2):
            return False
        # A row starts with its number below pandas' header, and below R's, which is a cell short.
        is_numbered = is_number(theirs.titles[0])
        if other.is_widest and not self.fits and not is_numbered:
            return True
        is_row = mine.positions == theirs.positions and is_numbered
        return _filled(mine.titles) == 1 and not is_row


def find_header(samples: _Samples, columns: Columns, unit: str = "line") -> TableHeader:
    """The first row that names the columns wanted, under whichever delimiter makes it do so."""
    found: list[_Candidate] = []
    for delimiter, rows in samples.items():
        for index, (line, titles) in enumerate(rows):
            try:
                header = TableHeader(line, delimiter, titles, columns.match(titles))
            except NoSuchColumn:
                continue
            except ValueError as error:
                if not found:
                    raise ValueError(f"{unit} {line}: {error}") from None
                continue
            if not _is_data(header, [cells for _, cells in rows], index):
                below = [len(cells) for _, cells in rows[index + 1 :]]
                fits = 2 * below.count(len(titles)) > len(below)
                is_widest = all(reach(cells) < reach(titles) for _, cells in rows[:index])
                found.append(_Candidate(header, fits, is_widest))
    if not found:
        # To explain what is missing, take the row that looks most like a header.
        line, titles = _widest(samples)[1]
        try:
            columns.match(titles)
        except ValueError as error:
            raise ValueError(
                f"{unit} {line}: {error}; if it has no header, see --no-header"
            ) from None
        raise ValueError(
            f"{unit} {line} looks like data; if it is the header, delete what is above"
        )
    first, *others = sorted(found, key=lambda each: (each.header.line, -len(each.header.titles)))
    header = next(filter(first.is_title_of, others), first).header
    return header._replace(
        doubts=list(_doubts(header, others, unit)),
        is_as_in_first_release=header is _choice_of_first_release(first, others),
    )


def _choice_of_first_release(first: _Candidate, others: list[_Candidate]) -> TableHeader:
    wider = (other.header for other in others if other.fits and _filled(other.header.titles) > 1)
    return first.header if _filled(first.header.titles) > 1 else next(wider, first.header)


def _doubts(header: TableHeader, others: list[_Candidate], unit: str) -> Iterator[str]:
    if is_only_numbers(header.titles):
        yield "its header is only numbers, so a row that repeats it is read as data"
    for other, _, _ in others:
        differs = other.positions != header.positions or _filled(header.titles) == 1
        if differs and other.line > header.line and _filled(other.titles) > 1:
            yield (
                f"the header is {unit} {header.line}, though {unit} {other.line} also names the "
                f"columns; if {unit} {header.line} is a title, delete it"
            )
            return


def _is_data(header: TableHeader, rows: list[list[str]], index: int) -> bool:
    """Whether a supposed header is only a row that happens to hold the name wanted."""
    (at, *more), *others = header.positions.values()
    alike = sum(_filled(cells) >= _filled(header.titles) for cells in rows[:index])
    if more or others or not alike or len(header.titles) == 1:
        return False
    recurs = sum(cells[at : at + 1] == [header.titles[at]] for cells in rows) > 1
    return recurs or any(map(is_number, header.titles))


def number_columns(samples: _Samples, columns: Columns) -> TableHeader:
    delimiter, (_, cells) = _widest(samples)
    titles = [str(number) for number in range(1, len(cells) + 1)]
    if any(columns.asked.values()):
        return TableHeader(0, delimiter, titles, columns.match(titles))
    name = columns.only_input()
    is_ragged = ANY in columns.specs[name].dims
    return TableHeader(0, delimiter, titles, {name: list(range(len(titles)))}, is_ragged)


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
