"""Reads one sheet of an .xlsx workbook."""

import contextlib
import functools
import itertools
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ...core.config import TensorSpec
from ...core.datatypes import BYTES
from ...core.names import brief
from ...repository.text_files import Readable
from .columns import Columns
from .compression import check_expansion
from .headers import SAMPLE_ROWS, find_header, number_columns
from .kept import as_text
from .numbers import Notation, infer_notation
from .origins import by_descriptor
from .rows import Arrays, Record, Source, need
from .table_layout import TableHeader
from .totals import noting_totals
from .values import from_cell, from_json, row_inputs

MAX_SHEET_BYTES = 2 * 2**30
_EXPORTER = Path(__file__).with_name("sheet_export.py")


class Sheet(Source):
    """A table whose cells have types. Its rows wait in a temporary file."""

    _header: TableHeader
    #: The number of the first column that is used. A is 1.
    _first_column: int

    def __init__(
        self,
        path: Readable,
        columns: Columns,
        wanted: str | None,
        decimal: str | None,
        has_header: bool,
    ) -> None:
        need("python_calamine", "xlsx", "reading a workbook")
        self._specs = columns.specs
        self.notes = []
        self._columns, self._has_header = columns, has_header
        with path.open("rb") as original, tempfile.TemporaryFile() as workbook:
            shutil.copyfileobj(original, workbook)
            _check_archive(workbook)
            self._choose_sheet(workbook, wanted)
        self.kept_names = list(columns.kept)
        self._kept = columns.match_kept(self._header.titles)
        # Every row is read here, so a fault of the whole sheet shows before any is sent.
        self._note_rounded_ids(noting_totals(self.records(), self.notes))
        if decimal:
            notation = Notation(decimal, groups=True)
        else:  # Nothing tells in which language a number was typed as text.
            texts = self._text_cells(self._header.numeric_columns(columns))
            notation = infer_notation(texts, self.notes, trust_points=False)
        self._convert = functools.partial(_from_sheet, notation=notation)

    def records(self) -> Iterator[Record]:
        rows = itertools.islice(self._pickles(), 1, None)
        return self._header.records(rows, self._columns, "row")

    def inputs(self, content: list[Any]) -> Arrays:
        return row_inputs(self._specs, self._header.values(content, self._columns), self._convert)

    def kept(self, content: list[Any]) -> list[Any]:
        cells = (content[at] for at in self._kept)
        return [str(c) if type(c) is ValueError else None if c == "" else c for c in cells]

    def _note_rounded_ids(self, records: Iterator[Record]) -> None:
        """A spreadsheet keeps 15 digits of a number, so a longer id was changed as it was typed."""
        positions = self._header.positions
        texts = (at for n in positions if self._specs[n].datatype == BYTES for at in positions[n])
        unseen = {*self._kept, *texts}
        for place, cells, _ in records:
            for at in [at for at in unseen if type(cells) is list and _may_be_rounded(cells[at])]:
                unseen.remove(at)
                self.notes.append(
                    f"{place}: {self._header.titles[at]!r} is a number of more than 15 digits, "
                    "which a workbook may have rounded; store long ids as text"
                )

    def _choose_sheet(self, workbook: IO[bytes], wanted: str | None) -> None:
        """Loads the sheet that is wanted, or else the first that has the columns."""
        name, visible = self._load(workbook, wanted or "")
        others = [] if wanted else visible[visible.index(name) + 1 :]
        problem = self._look_for_header(name)
        for other in others if problem else ():
            with contextlib.suppress(ValueError):
                self._load(workbook, other)
                if not self._look_for_header(other):
                    name, problem = other, None
                    break
        if problem:
            raise ValueError(problem + ("; nor does another sheet fit" if others else ""))
        if not wanted and len(visible) > 1:
            unread = ", ".join(repr(other) for other in visible if other != name)
            self.notes.insert(0, f"sheet {name!r} is read, and not {unread}; see --sheet")

    def _load(self, workbook: IO[bytes], wanted: str) -> tuple[str, list[str]]:
        """Exports a sheet for `_pickles` to read. Returns its name, and all visible sheets'."""
        rows = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, rows.close)
        _export(workbook, wanted, rows)
        self._exported = by_descriptor("the sheet", rows.fileno())
        name, visible, self._first_column = next(self._pickles())
        return name, visible

    def _look_for_header(self, name: str) -> str | None:
        """Sets `_header` from the sheet that was loaded last, or else returns why it has none."""
        top = itertools.islice(self._pickles(), 1, 1 + SAMPLE_ROWS)
        if not (sample := [(number, list(map(_as_shown, cells))) for number, cells in top]):
            return f"sheet {name!r} is empty"
        try:
            if self._has_header:
                self._header = find_header({"": sample}, self._columns, "row")
            else:
                self._header = number_columns({"": sample}, self._columns, self._first_column)
        except ValueError as error:
            return f"sheet {name!r}, {error}"
        if self._header.line > sample[0][0]:
            self.notes.append(f"the header is row {self._header.line}; what is above is skipped")
        self.notes += self._header.doubts
        return None

    def _pickles(self) -> Iterator[Any]:
        """What `sheet_export.export` wrote: one item about the sheet, and then its rows."""
        with self._exported.open("rb") as file:
            while True:
                try:
                    yield pickle.load(file)
                except EOFError:
                    return

    def _text_cells(self, wanted: list[int]) -> Iterator[tuple[str, str]]:
        for place, cells, _ in self.records() if wanted else ():
            if type(cells) is list:
                yield from ((place, cells[at]) for at in wanted if type(cells[at]) is str)


def _as_shown(cell: Any) -> str:
    return str(cell).upper() if type(cell) is bool else as_text(cell)


def _may_be_rounded(cell: Any) -> bool:
    return type(cell) in (int, float) and abs(cell) >= 10**15


def _from_sheet(cell: Any, spec: TensorSpec, notation: Notation) -> object:
    if type(cell) is ValueError:
        if str(cell).startswith("="):
            raise ValueError(
                f"holds the formula {brief(str(cell))}, with no saved value; "
                "open the workbook in a spreadsheet and save it"
            )
        raise ValueError(f"holds the error {brief(str(cell))}")
    if spec.datatype != BYTES and type(cell) in (int, float, bool):
        return from_json(cell, spec, notation)
    return from_cell(cell if type(cell) is str else _as_shown(cell), spec, notation)


def _export(workbook: IO[bytes], wanted: str, rows: IO[bytes]) -> None:
    os.lseek(workbook.fileno(), 0, os.SEEK_SET)
    command = [sys.executable, "-P", str(_EXPORTER), str(MAX_SHEET_BYTES), wanted]
    done = subprocess.run(command, stdin=workbook, stdout=rows, stderr=subprocess.PIPE, check=False)
    said = done.stderr.decode(errors="replace").strip()
    if done.returncode and re.search("memory allocation|MemoryError|limit exceeded", said):
        raise ValueError(
            f"the sheet needs more than {MAX_SHEET_BYTES >> 30} GiB of memory; "
            "clear any stray cell far from the table, or save it as CSV"
        )
    if done.returncode:
        last = said.rpartition("\n")[2] or f"its reader ended with status {done.returncode}"
        raise ValueError(f"it is damaged: {last}" if "Traceback" in said else last)


def _check_archive(file: IO[bytes]) -> None:
    """Raises `ValueError` for a damaged ZIP or a decompression bomb. `file` must be at its end."""
    stored_bytes = file.tell()
    size = 0
    try:
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise zipfile.BadZipFile("no workbook is compressed that way")
                with archive.open(entry) as member:
                    size = check_expansion(member, stored_bytes, size)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(
            f"it is damaged, has a password, or is no .xlsx ({error}); "
            "save it again, or say what it is with --format"
        ) from None
