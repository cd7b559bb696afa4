"""Opens whatever FILE is, and reads the kinds that are simple: lines of text, and folders."""

import functools
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ...core.config import TensorSpec
from ...core.datatypes import BYTES
from ...core.wire import MAX_MESSAGE_BYTES
from ...repository.text_files import Readable
from .arrays import ArrayFile
from .columns import Columns
from .compression import size_of_file
from .decoding import TextFile
from .json_rows import JsonLines, open_json
from .numbers import Notation, infer_notation
from .origins import Origin
from .rows import Arrays, CannotRun, Record, Source, need
from .sheets import Sheet
from .tables import Table
from .values import from_cell, row_inputs

#: The `--format` that each file name suffix stands for.
_SUFFIXES = {
    k: k for k in ("csv", "tsv", "jsonl", "json", "lines", "npy", "npz", "parquet", "xlsx")
}
_SUFFIXES |= {"ndjson": "jsonl", "tab": "tsv", "txt": "lines", "text": "lines"}
_SUFFIXES |= {"parq": "parquet", "pq": "parquet", "xlsm": "xlsx"}
#: The paths at which Delta Lake and Iceberg record which of a table's files are current.
_TABLE_LOG = re.compile(r"(^|/)(_delta_log/|metadata/[^/]*\.metadata\.json$)")


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """What the flags say about the file. None leaves a thing to be inferred."""

    format: str | None
    encoding: str | None
    decimal: str | None
    has_header: bool
    sheet: str | None = None


def open_source(origin: Origin, columns: Columns, reading: ReadOptions) -> Source:
    try:
        if origin.file:
            kind = _kind_of_file(origin, reading.format)
        else:
            kind = _kind_of_many(origin, reading.format, columns)
        source = _open(origin, kind, columns, reading)
        if columns.kept and not source.kept_names:
            raise ValueError("--keep asks for columns, but a row has none")
    except ValueError as error:
        raise CannotRun(f"{origin}: {error}") from None
    if kind == "files" and not reading.format and (table := _first_parquet(origin)):
        source.notes.append(
            f"each file is sent whole, even {table}; for the rows of the Parquet files, give a "
            "glob such as '**/*.parquet'"
        )
    source.notes += _idle_flags(kind, columns, reading)
    return source


def _kind_by_name(name: str) -> str | None:
    plain = name.lower().removesuffix(".gz").removesuffix(".gzip")
    return _SUFFIXES.get(PurePosixPath(plain).suffix[1:])


def _kind_of_file(origin: Origin, given: str | None) -> str:
    if given == "files":
        raise ValueError("--format files is for a folder or a glob")
    if origin.file and not size_of_file(origin.file):
        raise ValueError("it is empty")
    if not (kind := given or _kind_by_name(origin.name)):
        raise ValueError(
            "its name does not end in .csv, .tsv, .jsonl, .json, .txt, .parquet, .xlsx, .npy or "
            ".npz; if it is one of those, give --format"
        )
    return kind


def _kind_of_many(origin: Origin, given: str | None, columns: Columns) -> str:
    """For a folder or a glob: "parquet" to read the files' rows, or "files" to send each whole."""
    if origin.pattern and not next(origin.files(), None):
        raise ValueError("no file matches it")
    if given in ("parquet", "files"):
        return given
    if given:
        raise ValueError(
            f"files that are not Parquet are each sent whole, so --format {given} cannot apply; "
            "run them one by one, or join them into one file"
        )
    if not _first_parquet(origin):
        names = (name for name, _ in origin.files()) if origin.pattern else ()
        if table := next((n for n in names if _kind_by_name(n) not in (None, "lines")), None):
            raise ValueError(
                f"only Parquet is read as rows from several files, and it matches {table}; "
                "to send each file whole, give --format files"
            )
        return "files"
    others = [name for name, _ in _data_files(origin) if _kind_by_name(name) != "parquet"]
    if _takes_whole_files(columns) and (others or _has_underscored_data(origin)):
        return "files"
    if others:
        raise ValueError(
            f"it has Parquet files and others, such as {others[0]}; "
            "give a glob such as '**/*.parquet', or --format files to send each file whole"
        )
    return "parquet"


def _first_parquet(origin: Origin) -> str | None:
    names = (name for name, _ in origin.files() if not _is_bookkeeping(name))
    return next((name for name in names if _kind_by_name(name) == "parquet"), None)


def _takes_whole_files(columns: Columns) -> bool:
    """Whether the flags name no column, and the model needs only one BYTES input."""
    try:
        return not columns.kept and columns.specs[columns.only_input()].datatype == BYTES
    except ValueError:
        return False


def _has_underscored_data(origin: Origin) -> bool:
    """Whether files that look like bookkeeping are really data, such as a camera's _DSC0001.JPG.

    Call it only if all other files are Parquet. What Spark leaves has no suffix, or is Parquet or
    JSON.
    """
    names = (name for name, _ in origin.files() if PurePosixPath(name).suffix)
    return any(_kind_by_name(name) not in ("parquet", "json") for name in names)


def _is_bookkeeping(name: str) -> bool:
    """Spark and Hive leave such names as _SUCCESS and _temporary beside the data."""
    return any(part[0] == "_" and "=" not in part for part in name.split("/"))


def _data_files(origin: Origin) -> Iterator[tuple[str, Readable]]:
    """Those that may hold a table's rows. Raises `ValueError`."""
    for name, file in origin.files():
        if _TABLE_LOG.search(name):
            raise ValueError(
                "it is a Delta or Iceberg table, whose files may hold rows that were deleted; "
                "export it as plain Parquet"
            )
        if not _is_bookkeeping(name):
            yield name, file


def _open(origin: Origin, kind: str, columns: Columns, reading: ReadOptions) -> Source:
    notation = Notation(reading.decimal or ".", groups=bool(reading.decimal))
    if kind == "parquet":
        need("pyarrow", "parquet", "reading Parquet")
        from .parquet_input import ParquetFiles

        files = [("", origin.file)] if origin.file else list(_data_files(origin))
        return ParquetFiles(files, columns, notation)
    if (file := origin.file) is None:
        return Folder(origin, columns)
    if kind in ("npy", "npz"):
        return ArrayFile(file, columns, notation, archive=kind == "npz")
    if kind == "xlsx":
        return Sheet(file, columns, reading.sheet, reading.decimal, reading.has_header)
    text = TextFile(file, reading.encoding)
    if kind in ("jsonl", "json"):
        return (JsonLines if kind == "jsonl" else open_json)(text, columns, notation)
    if kind == "lines":
        return Lines(text, columns, reading.decimal)
    return Table(text, columns, "," if kind == "csv" else "\t", reading.decimal, reading.has_header)


def _idle_flags(kind: str, columns: Columns, reading: ReadOptions) -> Iterator[str]:
    """A note for each flag that has nothing to act on in this kind of file."""
    if reading.encoding and kind in ("files", "npy", "npz", "parquet", "xlsx"):
        yield "--encoding has no effect, since it is not read as text"
    if not reading.has_header and kind not in ("csv", "tsv", "xlsx"):
        reason = "names its own columns" if kind == "parquet" else "is not a table"
        yield f"--no-header has no effect, since it {reason}"
    if reading.sheet and kind != "xlsx":
        yield "--sheet has no effect, since it is not a workbook"
    if reading.decimal:
        if kind == "files" or all(spec.datatype == BYTES for spec in columns.specs.values()):
            yield "--decimal has no effect, since no input takes numbers from it"
        elif kind in ("jsonl", "json", "npy", "npz", "parquet"):
            yield "--decimal has no effect, except on numbers that it holds as strings"


class Lines(Source):
    """Each line is the value of one input."""

    def __init__(self, text: TextFile, columns: Columns, decimal: str | None) -> None:
        self._text = text
        self._specs = columns.specs
        self.notes = text.notes
        try:
            self._name = columns.only_input()
        except ValueError as error:
            raise ValueError(f"{error}; if it is a table, give --format tsv") from None
        notation = Notation(decimal or ".", groups=True)
        if not decimal and self._specs[self._name].datatype != BYTES:
            cells = ((place, line) for place, line, _ in self.records())
            notation = infer_notation(cells, self.notes, trust_points=True)
        self._convert = functools.partial(from_cell, notation=notation)

    def records(self) -> Iterator[Record]:
        return self._text.filled_lines()

    def inputs(self, content: str) -> Arrays:
        return row_inputs(self._specs, {self._name: [content]}, self._convert)


class Folder(Source):
    """Each file below the folder is one BYTES element."""

    def __init__(self, origin: Origin, columns: Columns) -> None:
        self._origin = origin
        self._specs = columns.specs
        self._name = columns.only_input()
        self.notes: list[str] = []
        if (datatype := self._specs[self._name].datatype) != BYTES:
            raise ValueError(f"a folder's files are BYTES, but input {self._name!r} is {datatype}")

    def records(self) -> Iterator[Record]:
        for name, file in self._origin.files():
            shown = os.fsencode(name).decode(errors="backslashreplace")
            yield Record(shown, file, shown)

    def inputs(self, content: Readable) -> Arrays:
        return row_inputs(self._specs, {self._name: [content]}, _read_file)


def _read_file(path: Readable, _spec: TensorSpec) -> bytes:
    try:
        if isinstance(path, Path) and not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("is not a plain file")
        if (size := size_of_file(path)) > MAX_MESSAGE_BYTES:
            raise ValueError(f"is larger than a request's {MAX_MESSAGE_BYTES:,} bytes")
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
