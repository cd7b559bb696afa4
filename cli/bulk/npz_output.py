"""Writes results as a .npz. Rows go to a spool, from which the arrays are made at the end."""

import json
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ...core import wire
from ...core.shapes import Shape
from ...core.tensor import Array, Tensor, from_array, to_array
from .rows import Row, Tally

#: A spooled row's length and checksum.
_FRAME = struct.Struct("<QI")
_CHUNK_BYTES = 2**20


class _Spooled(NamedTuple):
    file: str | None
    error: str | None
    outputs: dict[str, Any]

    def array(self, name: str) -> Array:
        array = to_array(Tensor(*self.outputs[name]))
        return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


@dataclass(slots=True)
class _Survey:
    """What one output's rows have in common."""

    shape: Shape
    dtypes: set[np.dtype[Any]] = field(default_factory=set)
    ragged: bool = False
    rank: int = 0
    rows: int = 0
    elements: int = 0
    #: numpy drops the zero bytes at the end of a string.
    ends_in_zero: bool = False

    def add(self, array: Array) -> None:
        self.ragged |= array.shape != self.shape
        self.rank = max(self.rank, array.ndim)
        self.rows += 1
        self.elements += array.size
        if array.dtype == object:
            self.ends_in_zero |= any(element.endswith(b"\0") for element in array.flat)
            self.dtypes.add(np.dtype(f"S{max([1, *map(len, array.flat)])}"))
        else:
            self.dtypes.add(array.dtype)


def spool_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def finished_tally(path: Path, run: str) -> Tally | None:
    """None unless this run wrote the file."""
    try:
        with zipfile.ZipFile(path) as archive:
            written_by, rows, failed = json.loads(archive.comment)
    except (zipfile.BadZipFile, ValueError, TypeError):
        return None
    return Tally(rows, failed) if written_by == run else None


class NpzWriter:
    """Owns the spool beside an output, and makes the archive from it at the end."""

    RESERVED = ("row", "error", "error_row", "file")

    def __init__(self, path: Path, run: str) -> None:
        """Keeps the whole rows in the spool. `run` is a mark for `finished_tally`."""
        self._path, self._run, self._spool_path = path, run, spool_of(path)
        self.tally = Tally()
        self._spool = self._spool_path.open("ab")
        kept_bytes = 0
        for end, row in self._frames():
            self.tally.count(row.error is not None)
            kept_bytes = end
        self._spool.truncate(kept_bytes)

    def write(self, row: Row) -> None:
        tensors = {name: from_array(_joined(array)) for name, array in row.outputs.items()}
        payload = wire.pack((row.file, row.error, tensors))
        self._spool.write(_FRAME.pack(len(payload), zlib.crc32(payload)) + payload)
        self.tally.count(row.error is not None)

    def flush(self) -> None:
        self._spool.flush()

    def finish(self) -> None:
        self._spool.flush()
        unfinished = self._path.with_name(f".{self._path.name}.draft")
        try:
            with unfinished.open("wb") as file:
                with zipfile.ZipFile(file, "w") as archive:
                    self._fill(archive)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self._path)
        finally:
            unfinished.unlink(missing_ok=True)
        self._spool_path.unlink()

    def close(self) -> None:
        self._spool.close()

    def _frames(self) -> Iterator[tuple[int, _Spooled]]:
        """Each row that is whole, and where it ends."""
        size, end = self._spool_path.stat().st_size, 0
        with self._spool_path.open("rb") as file:
            while len(frame := file.read(_FRAME.size)) == _FRAME.size:
                length, checksum = _FRAME.unpack(frame)
                end += _FRAME.size + length
                if not length or end > size or zlib.crc32(payload := file.read(length)) != checksum:
                    return
                yield end, _Spooled(*wire.unpack(payload))

    def _rows(self) -> Iterator[_Spooled]:
        return (row for _, row in self._frames())

    def _fill(self, archive: zipfile.ZipFile) -> None:
        count, failed = self.tally.rows, self.tally.failed
        archive.comment = json.dumps([self._run, count, failed]).encode()
        surveys: dict[str, _Survey] = {}
        file_width = error_width = 0
        for row in self._rows():
            file_width = max(file_width, len(row.file or ""))
            error_width = max(error_width, len(row.error or ""))
            for name in row.outputs:
                array = row.array(name)
                surveys.setdefault(name, _Survey(array.shape)).add(array)

        _store(archive, "row", "i8", (count,), range(count))
        if file_width:
            _store(archive, "file", f"U{file_width}", (count,), (row.file for row in self._rows()))
        for name, survey in surveys.items():
            self._store_output(archive, name, survey)
        if failed:
            numbers = (number for number, row in enumerate(self._rows()) if row.error)
            _store(archive, "error_row", "i8", (failed,), numbers)
            errors = (row.error for row in self._rows() if row.error)
            _store(archive, "error", f"U{error_width}", (failed,), errors)

    def _store_output(self, archive: zipfile.ZipFile, name: str, survey: _Survey) -> None:
        count, dtype = self.tally.rows, np.result_type(*survey.dtypes)
        if survey.ragged:
            shape: Shape = (survey.elements,)
            filler = np.zeros((0,) * survey.rank, dtype)
        else:
            shape, filler = (count, *survey.shape), np.zeros(survey.shape, dtype)
            if dtype.kind == "f":
                filler[...] = np.nan

        def each(view: Callable[[Array], object]) -> Iterator[object]:
            for row in self._rows():
                yield view(row.array(name) if name in row.outputs else filler)

        _store(archive, name, dtype, shape, each(lambda array: array))
        if survey.ragged:
            shapes = each(lambda array: (1,) * (survey.rank - array.ndim) + array.shape)
            _store(archive, f"{name}.shape", "i8", (count, survey.rank), shapes)
        if survey.ends_in_zero:
            lengths = each(lambda array: list(map(len, array.flat)))
            _store(archive, f"{name}.length", "i8", shape, lengths)
        if survey.rows < count - self.tally.failed:
            present = (name in row.outputs for row in self._rows())
            _store(archive, f"{name}.present", "?", (count,), present)


def _store(
    archive: zipfile.ZipFile, name: str, dtype: Any, shape: Shape, parts: Iterable[object]
) -> None:
    header = {"descr": npy.dtype_to_descr(np.dtype(dtype)), "fortran_order": False, "shape": shape}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        npy.write_array_header_1_0(member, header)
        chunk = bytearray()
        for part in parts:
            chunk += np.asarray(part, dtype).tobytes()
            if len(chunk) >= _CHUNK_BYTES:
                member.write(chunk)
                chunk.clear()
        member.write(chunk)


def _joined(array: Array) -> Array:
    """A stream's responses of unequal shapes, which are arrays in an array, end to end."""
    if array.dtype == object and array.size and isinstance(array.flat[0], np.ndarray):
        return np.concatenate([part.reshape(-1) for part in array])
    return array
