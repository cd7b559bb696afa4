"""Opens whatever FILE is, and reads the kinds that are simple: JSON Lines, text and folders."""

import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.config import TensorSpec
from ...core.datatypes import BYTES
from ...core.wire import MAX_MESSAGE_BYTES
from .arrays import ArrayFile
from .columns import Columns
from .decoding import TextFile
from .numbers import Notation, infer_notation
from .rows import Arrays, CannotRun, Record, Source
from .tables import Table
from .values import from_cell, from_json, row_inputs

_SUFFIXES = {kind: kind for kind in ("csv", "tsv", "jsonl", "lines", "npy", "npz")}
_SUFFIXES |= {"ndjson": "jsonl", "tab": "tsv", "txt": "lines", "text": "lines"}
_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "lost+found")
_SAMPLE_ROWS = 100


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """What the flags say about the file. None leaves a thing to be inferred."""

    format: str | None
    encoding: str | None
    decimal: str | None
    has_header: bool


def open_source(path: Path, columns: Columns, reading: ReadOptions) -> Source:
    try:
        kind = _kind_of(path, reading.format)
        source = _open(path, kind, columns, reading)
    except ValueError as error:
        raise CannotRun(f"{path}: {error}") from None
    source.notes += _idle_flags(kind, columns, reading)
    return source


def _kind_of(path: Path, given: str | None) -> str:
    if path.is_dir():
        if given:
            raise ValueError(
                f"a folder's files are each sent whole, so --format {given} cannot apply; "
                "run them one by one, or join them into one file"
            )
        return "folder"
    if not path.is_file():
        raise ValueError("it is read more than once, so it cannot be a pipe or a device")
    if not path.stat().st_size:
        raise ValueError("it is empty")
    if not (kind := given or _SUFFIXES.get(path.suffix[1:].lower())):
        raise ValueError(
            "its name does not end in .csv, .tsv, .jsonl, .txt, .npy or .npz; "
            "if it is one of those, give --format"
        )
    return kind


def _open(path: Path, kind: str, columns: Columns, reading: ReadOptions) -> Source:
    if kind == "folder":
        return Folder(path, columns)
    notation = Notation(reading.decimal or ".", groups=bool(reading.decimal))
    if kind in ("npy", "npz"):
        return ArrayFile(path, columns, notation, archive=kind == "npz")
    text = TextFile(path, reading.encoding)
    if kind == "jsonl":
        return JsonLines(text, columns, notation)
    if kind == "lines":
        return Lines(text, columns, reading.decimal)
    return Table(text, columns, "," if kind == "csv" else "\t", reading.decimal, reading.has_header)


def _idle_flags(kind: str, columns: Columns, reading: ReadOptions) -> Iterator[str]:
    """A note for each flag that has nothing to act on in this kind of file."""
    if reading.encoding and kind in ("folder", "npy", "npz"):
        yield "--encoding has no effect, since it is not read as text"
    if not reading.has_header and kind not in ("csv", "tsv"):
        yield "--no-header has no effect, since it is not a table"
    if reading.decimal:
        if kind == "folder" or all(spec.datatype == BYTES for spec in columns.specs.values()):
            yield "--decimal has no effect, since no input takes numbers from it"
        elif kind in ("jsonl", "npy", "npz"):
            yield "--decimal has no effect, except on numbers that it holds as strings"


def digest(path: Path) -> str:
    """Of a file's content, or of the names, sizes and times of a folder's files."""
    if not path.is_dir():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    summary = hashlib.sha256()
    for name in _walk(path):
        status = (path / name).stat() if (path / name).exists() else None
        summary.update(ascii((name, status and (status.st_size, status.st_mtime_ns))).encode())
    return summary.hexdigest()


def _filled_lines(text: TextFile) -> Iterator[Record]:
    for number, line in text.lines():
        if line.strip():
            yield Record(f"line {number}", line.removesuffix("\n"))


class Lines:
    """Each line is the value of one input."""

    def __init__(self, text: TextFile, columns: Columns, decimal: str | None) -> None:
        self._text, self._specs, self.notes = text, columns.specs, text.notes
        self._name = columns.only_input()
        notation = Notation(decimal or ".", groups=True)
        if not decimal and self._specs[self._name].datatype != BYTES:
            cells = (record[:2] for record in self.records())
            notation = infer_notation(cells, self.notes, trust_points=True)
        self._convert = functools.partial(from_cell, notation=notation)

    def records(self) -> Iterator[Record]:
        return _filled_lines(self._text)

    def inputs(self, content: str) -> Arrays:
        return row_inputs(self._specs, {self._name: [content]}, self._convert)


class JsonLines:
    """Each line is an object whose members are the columns, or the value of one input."""

    def __init__(self, text: TextFile, columns: Columns, notation: Notation) -> None:
        self._text, self._columns, self.notes = text, columns, text.notes
        self._convert = functools.partial(from_json, notation=notation)
        self._match = functools.lru_cache(maxsize=64)(columns.match)
        problem = None
        for place, line, _ in itertools.islice(self.records(), _SAMPLE_ROWS):
            try:
                self._values(line)
                return
            except ValueError as error:
                problem = problem or f"{place}: {error}"
        if problem:  # Then it is the file or the mapping that is wrong, and not some rows.
            raise ValueError(problem)

    def records(self) -> Iterator[Record]:
        return _filled_lines(self._text)

    def inputs(self, content: str) -> Arrays:
        return row_inputs(self._columns.specs, self._values(content), self._convert)

    def _values(self, line: str) -> dict[str, list[Any]]:
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            hint = "; each row must be whole on one line" if error.pos == len(line) else ""
            raise ValueError(f"it is not JSON: {error.msg} at column {error.colno}{hint}") from None
        except RecursionError:
            raise ValueError("it nests too deeply") from None
        if type(value) is not dict:
            return {self._columns.only_input(): [value]}
        members = list(value.values())
        return {
            name: [members[at] for at in positions]
            for name, positions in self._match(tuple(value)).items()
        }


class Folder:
    """Each file below the folder is one BYTES element."""

    def __init__(self, path: Path, columns: Columns) -> None:
        self._path, self._specs, self._name = path, columns.specs, columns.only_input()
        self.notes: list[str] = []
        if (datatype := self._specs[self._name].datatype) != BYTES:
            raise ValueError(f"a folder's files are BYTES, but input {self._name!r} is {datatype}")

    def records(self) -> Iterator[Record]:
        for name in _walk(self._path):
            shown = os.fsencode(name).decode(errors="backslashreplace")
            yield Record(shown, self._path / name, shown)

    def inputs(self, content: Path) -> Arrays:
        return row_inputs(self._specs, {self._name: [content]}, _read_file)


def _read_file(path: Path, _spec: TensorSpec) -> bytes:
    try:
        if path.stat().st_size > MAX_MESSAGE_BYTES:
            raise ValueError(f"is larger than a request's {MAX_MESSAGE_BYTES:,} bytes")
        if not path.is_file():
            raise ValueError("is not a plain file")
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None


def _walk(root: Path, prefix: str = "") -> Iterator[str]:
    """The paths of a folder's files, in order of name. Links to folders are not followed."""
    for name in sorted(entry.name for entry in (root / prefix).iterdir()):
        if not name.startswith(".") and name.lower() not in _LITTER:
            path = root / prefix / name
            if path.is_dir() and not path.is_symlink():
                yield from _walk(root, f"{prefix}{name}/")
            else:
                yield prefix + name
