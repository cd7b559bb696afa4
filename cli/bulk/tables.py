"""Reads CSV and TSV."""

import csv
import functools
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from . import first_release
from .columns import Columns
from .decoding import TextFile
from .headers import SAMPLE_ROWS, Samples, find_header, header_candidates, number_columns
from .numbers import Notation, infer_notation
from .rows import Arrays, Record, Source
from .splitting import MAX_CELL_CHARACTERS, Line, split_rows
from .table_layout import reach
from .totals import noting_totals
from .values import from_cell, row_inputs

_DELIMITERS = ",;\t|"
#: A first line that tells Excel the delimiter.
_SEP_LINE = re.compile(r'"?sep=([,;\t|])"?[,;\s]*', re.IGNORECASE)
#: For a table of one column, where a comma can only be part of the value.
_NO_DELIMITER = "\x1f"


class Table(Source):
    """A file of delimited rows, with the header, delimiter and notation that were found in it."""

    def __init__(
        self, text: TextFile, columns: Columns, usual: str, decimal: str | None, has_header: bool
    ) -> None:
        """`usual` is the delimiter that the file's name promises."""
        csv.field_size_limit(MAX_CELL_CHARACTERS)
        self._text = text
        self._columns = columns
        self.notes = text.notes
        # Above a header, the line for Excel is skipped as any title is.
        sep = None if has_header else _SEP_LINE.fullmatch(next(text.lines(), (0, ""))[1])
        self._sep_line = sep[0] if sep else None
        self._delimiters = sep[1] if sep else usual + _DELIMITERS
        if not any((samples := self._samples()).values()):
            raise ValueError("it is empty")
        header = (find_header if has_header else number_columns)(samples, columns)
        self.kept_names = list(columns.kept)
        self._kept = columns.match_kept(header.titles)
        if header.line > samples[header.delimiter][0][0]:
            self.notes.append(f"the header is line {header.line}; what is above is skipped")
        if header.delimiter != usual and len(header.titles) > 1:
            hint = "" if has_header or sep else "; if each line is one value, give --format lines"
            self.notes.append(f"its cells are split at {header.delimiter!r}, not {usual!r}{hint}")
        self.notes += header.doubts
        self._is_tsv = header.delimiter == "\t"
        if has_header and len(header.titles) == 1:
            header = header._replace(delimiter=_NO_DELIMITER)
        self._header = header
        self._spaced = self._has_spaced_header()
        self._scan_rows(decimal)

    def records(self) -> Iterator[Record]:
        header, lines = self._header, self._lines()
        width = len(header.titles)
        rows = split_rows(lines, header.delimiter, width, spaced=self._spaced, is_tsv=self._is_tsv)
        return header.records(rows, self._columns, "line")

    def inputs(self, content: list[str]) -> Arrays:
        width = len(self._header.titles)
        if len(content) > width and self._is_too_long(content):
            raise ValueError(
                f"it has {len(content)} cells but the table has {width} columns; "
                f"put a cell that holds {self._header.delimiter!r} in quotes"
            )
        values = self._header.values(content, self._columns)
        return row_inputs(self._columns.specs, values, self._convert)

    def kept(self, content: list[str]) -> list[Any]:
        return [content[at] if at < len(content) else None for at in self._kept]

    def has_rows_of_first_release(self) -> bool:
        if self._header.line:
            old = first_release.chosen_header(header_candidates(self._samples(), self._columns))
            if (old.line, old.titles) != (self._header.line, self._header.titles):
                return False
        old_places = first_release.row_places(self._text, self._header)
        places = (record.place for record in self.records())
        return all(then == now for then, now in itertools.zip_longest(old_places, places))

    def _scan_rows(self, decimal: str | None) -> None:
        """Sets `_convert` and `_usual_cells`, from the rows' notation and their usual length."""
        header, columns = self._header, self._columns
        # Either way every row is read, so a fault of the whole table shows before any is sent.
        row_lengths: Counter[int] = Counter()
        if decimal:
            deque(self._survey([], row_lengths), maxlen=0)  # Runs the generator to its end.
            notation = Notation(decimal, groups=True)
        else:
            cells = self._survey(header.numeric_columns(columns), row_lengths)
            notation = infer_notation(cells, self.notes, trust_points=header.delimiter != ";")
        self._convert = functools.partial(from_cell, notation=notation)
        #: The usual length of a row: the number of columns, or more if most rows end in extra empty
        #: cells. In a longer row, an unquoted delimiter may have shifted the cells.
        self._usual_cells = max(sorted(row_lengths), key=row_lengths.__getitem__, default=0)
        if self._usual_cells > len(header.titles) and not header.is_ragged:
            self.notes.append(
                f"its rows have {self._usual_cells} cells for {len(header.titles)} columns; "
                "the empty ones at the end are dropped"
            )

    def _lines(self) -> Iterator[Line]:
        return (line for line in self._text.lines() if line[1] != self._sep_line)

    def _samples(self) -> Samples:
        samples = {}
        for delimiter in dict.fromkeys(self._delimiters):
            # Bounded, since with the wrong delimiter no row may be readable.
            lines = itertools.islice(self._lines(), 20 * SAMPLE_ROWS)
            rows = split_rows(lines, delimiter, None, spaced=True, is_tsv=delimiter == "\t")
            readable = ((line, cells) for line, cells in rows if isinstance(cells, list))
            samples[delimiter] = list(itertools.islice(readable, SAMPLE_ROWS))
        return samples

    def _has_spaced_header(self) -> bool:
        """Whether a space follows each delimiter of the header. If not, text keeps such spaces."""
        header = self._header
        top = next(line for n, line in self._lines() if n >= header.line and line.strip())
        spaces = re.sub('"[^"]*"', '""', top).count(f"{header.delimiter} ")
        return spaces >= reach(header.titles) - 1 > 0

    def _is_too_long(self, cells: list[str]) -> bool:
        """Whether a row with more cells than columns seems to have a delimiter that lacks quotes.

        A filled extra cell shows that. Empty ones do in a row that is longer than usual, unless the
        last column feeds an input, since then it would hardly have been empty.
        """
        header, width = self._header, len(self._header.titles)
        if header.is_ragged:
            return False
        ends_in_input = any(width - 1 in group for group in header.positions.values())
        return reach(cells) > width or (len(cells) > self._usual_cells and not ends_in_input)

    def _survey(self, wanted: list[int], row_lengths: Counter[int]) -> Iterator[tuple[str, str]]:
        """The cells in the `wanted` columns, each with its place.

        It also counts the rows by length: the table's width, or more if only empty cells follow.
        """
        width = len(self._header.titles)
        for place, cells, _ in noting_totals(self.records(), self.notes):
            if not isinstance(cells, list):
                continue
            row_lengths[len(cells) if len(cells) > width >= reach(cells) else width] += 1
            if wanted:
                positions = range(len(cells)) if self._header.is_ragged else wanted
                yield from ((place, cells[at]) for at in positions if at < len(cells))
