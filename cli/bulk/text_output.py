"""Writes results as JSON Lines or CSV. Such a file is its own record of how far a run came."""

import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from ...core.datatypes import BYTES
from ..output import plain
from .kept import as_json, as_text, kept_by_name
from .rows import WAY_OUT, CannotRun, Contents, Row, Tally

_encode = json.JSONEncoder(ensure_ascii=False).encode
#: JSON lets these characters stand in a string, but some readers end a line at them.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")
#: The start of a failed row's line, as `JsonLinesWriter.write` orders its members.
_FAILED_LINE = re.compile(rb'\{"row": \d+(, "file": "([^"\\]|\\.)*+")?, "error": ')
#: What a spreadsheet takes for a formula, in its full-width forms too.
_FORMULA = re.compile(r"[\t\r]|[\s\0]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9.,]*[0-9]([eE][+-]?[0-9]+)?")


class _Hazard(NamedTuple):
    """Harm that a spreadsheet may do to a cell. It is only warned of, since any mark that prevented
    it would be data to other readers.
    """

    found_in: Callable[[str], object]
    warning: str


_HAZARDS = (
    # Leading zeros, or more than the 15 digits that a spreadsheet keeps.
    _Hazard(
        re.compile(r'"(0[0-9]+|[0-9]{16,})"|[0-9]{16,}').fullmatch,
        "column {title!r} has values such as {value}, which lose digits if a spreadsheet takes "
        "them for numbers; import it as text",
    ),
    # A spreadsheet that splits at semicolons ignores these quotes, so text after a semicolon or a
    # line break begins a cell, and may run as a formula.
    _Hazard(
        re.compile(r"[;\r\n][=+\-@]").search,
        "column {title!r} has values such as {value}, which hold a formula if a spreadsheet "
        "splits at semicolons; import it with commas",
    ),
)


class JsonLinesWriter:
    """Appends a line for each row, after the whole ones that an earlier run left."""

    def __init__(self, file: BinaryIO, name: str, contents: Contents) -> None:
        self._file, self.tally = file, Tally()
        file.seek(0)
        for line in file:
            start = b'{"row": %d' % self.tally.rows
            if not line.endswith(b"\n") and _drop_if_cut(file, line, start):
                break
            if not (line.startswith((start + b",", start + b"}")) and line.endswith(b"}\n")):
                raise _altered(f"line {self.tally.rows + 1} of {name}")
            self.tally.count(_FAILED_LINE.match(line) is not None)
        self._kept = kept_by_name(contents.source, self.tally.rows)

    def write(self, row: Row) -> None:
        members: dict[str, object] = {"row": row.number}
        if row.file is not None:
            members["file"] = row.file
        if row.error is not None:
            members["error"] = row.error
        members |= as_json(next(self._kept))
        members |= {name: plain(array) for name, array in row.outputs.items()}
        line = _encode(members)
        if not line.isascii():
            line = _LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", line)
        self._file.write(f"{line}\n".encode())
        self.tally.count(row.error is not None)


class CsvWriter:
    """Appends each row below a header, after the whole ones that an earlier run left."""

    def __init__(self, file: BinaryIO, name: str, contents: Contents) -> None:
        self._file = file
        self._contents = contents
        self.tally = Tally()
        titles = ["row", *["file"] * contents.names_files, *contents.source.kept_names]
        titles += [*contents.outputs, "error"]
        # Without the byte order mark, Excel does not read UTF-8.
        header = f"\ufeff{','.join(map(_title, titles))}\r\n".encode()
        file.seek(0)
        records = _records(file)
        if (first := next(records, b"")) == header:
            self._count_rows(records, name)
        elif len(first.rstrip(b"\0")) < len(header) and _drop_if_cut(file, first, header):
            file.write(header)
        else:
            raise _altered(f"the header of {name}")
        self._kept = kept_by_name(contents.source, self.tally.rows)
        self._titles = titles
        #: For each column, the hazards that it has not been warned of yet.
        self._unwarned = [list(_HAZARDS) for _ in titles]

    def write(self, row: Row) -> None:
        values = [*[row.file] * self._contents.names_files, *next(self._kept).values()]
        cells = [str(row.number), *map(_cell, values)]
        cells += [self._output_cell(name, row) for name in self._contents.outputs]
        cells.append(_cell(row.error))
        self._warn_of_hazards(cells)
        self._file.write(f"{','.join(cells)}\r\n".encode())
        self.tally.count(row.error is not None)

    def _warn_of_hazards(self, cells: list[str]) -> None:
        for title, cell, hazards in zip(self._titles, cells, self._unwarned, strict=True):
            for hazard in [each for each in hazards if each.found_in(cell)]:
                hazards.remove(hazard)
                shown = repr(cell[:40])[1:-1]
                self._contents.warn(hazard.warning.format(title=title, value=shown))

    def _count_rows(self, records: Iterator[bytes], name: str) -> None:
        for record in records:
            start = b"%d," % self.tally.rows
            is_whole = record.endswith(b"\r\n") and record.count(b'"') % 2 == 0
            if not is_whole and _drop_if_cut(self._file, record, start):
                return
            if not (is_whole and record.startswith(start)):
                raise _altered(f"row {self.tally.rows} of {name}")
            self.tally.count(not record.endswith(b",\r\n"))  # The last cell is the error.

    def _output_cell(self, name: str, row: Row) -> str:
        if (array := row.outputs.get(name)) is None:
            return ""
        if not (array.size == 1 and self._contents.is_scalar(name)):
            return _cell(_encode(plain(array)))
        value = plain(array.reshape(()))
        is_number = self._contents.outputs[name].datatype != BYTES
        return as_text(value) if is_number else _cell(value)


def _cell(value: Any) -> str:
    """A spreadsheet would run text that looks like a formula, unless an apostrophe comes first."""
    if value is None:
        return ""
    text = as_text(value)
    if isinstance(value, int | float):
        return text
    guard = "'" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else ""
    return '"' + guard + text.replace('"', '""') + '"'


def _title(name: str) -> str:
    return name if name.isidentifier() else _cell(name)


def _records(file: BinaryIO) -> Iterator[bytes]:
    """A CSV's rows, each of which goes on for as long as a quote is open."""
    lines, quotes = [], 0
    for line in file:
        lines.append(line)
        if (quotes := quotes + line.count(b'"')) % 2 == 0:
            yield b"".join(lines)
            lines.clear()
    if lines:
        yield b"".join(lines)


def _drop_if_cut(file: BinaryIO, last: bytes, start: bytes) -> bool:
    """Drops the file's `last` bytes, if they could be what a kill left of a row with this start."""
    if not start.startswith(last.rstrip(b"\0")[: len(start)]):  # A power cut may leave zeros.
        return False
    file.truncate(file.seek(-len(last), io.SEEK_END))
    return True


def _altered(what: str) -> CannotRun:
    return CannotRun(f"{what} is not as the earlier run left it; {WAY_OUT}")
