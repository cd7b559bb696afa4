"""Finds a table's header among its first rows."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from ...core.shapes import ANY
from .columns import Columns, NoSuchColumn
from .numbers import is_number
from .table_layout import TableHeader, count_filled, is_only_numbers, reach

SAMPLE_ROWS = 50

#: For each delimiter, the first rows as it splits them, each with its line.
Samples = dict[str, list[tuple[int, list[str]]]]


class HeaderCandidate(NamedTuple):
    """A row that names the columns wanted."""

    header: TableHeader
    #: Whether most rows below have as many cells.
    fits: bool
    #: Whether its filled cells go further than those of any row above.
    is_widest: bool

    def is_title_of(self, other: "HeaderCandidate") -> bool:
        """Whether this row is only a caption that has a column's name, and `other` the header."""
        mine, theirs = self.header, other.header
        if not other.fits or count_filled(theirs.titles) < max(count_filled(mine.titles), 2):
            return False
        # pandas and R begin each data row with its number, and R's header is a cell short. So a
        # wider row that begins with a number is probably data.
        is_numbered = is_number(theirs.titles[0])
        if other.is_widest and not self.fits and not is_numbered:
            return True
        is_row = mine.positions == theirs.positions and is_numbered
        return count_filled(mine.titles) == 1 and not is_row


def find_header(samples: Samples, columns: Columns, unit: str = "line") -> TableHeader:
    """The first row that names the columns wanted, under whichever delimiter makes it do so."""
    found = header_candidates(samples, columns, unit)
    if not found:
        # To explain what is missing, take the row that looks most like a header.
        line, titles = _likeliest_split(samples)[1]
        try:
            columns.match(titles)
        except ValueError as error:
            raise ValueError(
                f"{unit} {line}: {error}; if it has no header, see --no-header"
            ) from None
        raise ValueError(
            f"{unit} {line} looks like data; if it is the header, delete what is above"
        )
    first, *others = found
    header = next(filter(first.is_title_of, others), first).header
    return header._replace(doubts=list(_doubts(header, others, unit)))


def header_candidates(
    samples: Samples, columns: Columns, unit: str = "line"
) -> list[HeaderCandidate]:
    """From the top down. Of one line's candidates, the one with the most cells comes first."""
    found: list[HeaderCandidate] = []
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
                found.append(HeaderCandidate(header, fits, is_widest))
    return sorted(found, key=lambda each: (each.header.line, -len(each.header.titles)))


def _doubts(header: TableHeader, others: list[HeaderCandidate], unit: str) -> Iterator[str]:
    """Notes for the user, where the choice of this header over `others` may be wrong."""
    if is_only_numbers(header.titles):
        yield "its header is only numbers, so a row that repeats it is read as data"
    for other, _, _ in others:
        differs = other.positions != header.positions or count_filled(header.titles) == 1
        if differs and other.line > header.line and count_filled(other.titles) > 1:
            yield (
                f"the header is {unit} {header.line}, though {unit} {other.line} also names the "
                f"columns; if {unit} {header.line} is a title, delete it"
            )
            return


def _is_data(header: TableHeader, rows: list[list[str]], index: int) -> bool:
    """Whether a supposed header is only a row that happens to hold the name wanted."""
    at, *other_positions = (at for positions in header.positions.values() for at in positions)
    is_below_a_row = any(count_filled(row) >= count_filled(header.titles) for row in rows[:index])
    if other_positions or not is_below_a_row or len(header.titles) == 1:
        return False
    recurs = sum(cells[at : at + 1] == [header.titles[at]] for cells in rows) > 1
    return recurs or any(map(is_number, header.titles))


def number_columns(samples: Samples, columns: Columns, first: int = 1) -> TableHeader:
    """The header of a table that has none: its columns are numbered from `first`."""
    delimiter, (_, cells) = _likeliest_split(samples)
    titles = [str(number) for number in range(first, first + len(cells))]
    if any(columns.asked.values()):
        return TableHeader(0, delimiter, titles, columns.match(titles))
    name = columns.only_input()
    is_ragged = ANY in columns.specs[name].dims
    return TableHeader(0, delimiter, titles, {name: list(range(len(titles)))}, is_ragged=is_ragged)


def _likeliest_split(samples: Samples) -> tuple[str, tuple[int, list[str]]]:
    """The delimiter that splits the most rows alike, and the first of those rows."""
    widths = {mark: [len(cells) for _, cells in rows] for mark, rows in samples.items() if rows}
    usual = {mark: max(statistics.multimode(found)) for mark, found in widths.items()}

    def merit(delimiter: str) -> tuple[int, bool]:
        if usual[delimiter] <= 1:
            return 0, False
        # Semicolons and tabs are seldom there by chance, but commas may be decimal.
        return widths[delimiter].count(usual[delimiter]), delimiter != ","

    best = max(widths, key=merit)
    return best, next(row for row in samples[best] if len(row[1]) == usual[best])
