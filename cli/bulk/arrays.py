"""Reads .npy and .npz a block at a time. `numpy.load` would hold a whole array in memory."""

import contextlib
import functools
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ...core.datatypes import BYTES, datatype_of
from ...core.tensor import Array
from ...repository.text_files import Readable
from .columns import Columns
from .numbers import Notation
from .rows import Arrays, CannotRun, Record, Source
from .values import from_array, row_inputs

_BLOCK_BYTES = 2**22
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError)


class _Stored:
    """An array in a .npy file, or in one member of a .npz, or one field of such an array."""

    def __init__(self, path: Readable, member: str | None, field: str | None = None) -> None:
        self._path, self._member, self._field = path, member, field
        with self._open() as file:
            version, _ = npy.read_magic(file)
            read = npy.read_array_header_1_0 if version == 1 else npy.read_array_header_2_0
            self.shape, self._by_column, self._dtype = read(file)
            self._start = file.tell()
        if version == 3 and self._dtype.names:  # It is version 2 in UTF-8, in place of Latin-1.
            self._dtype.names = tuple(name.encode("latin-1").decode() for name in self._dtype.names)
        self.dtype = self._dtype[field].base if field else self._dtype

    def check(self) -> None:
        what = repr(self._member.removesuffix(".npy")) if self._member else "the array"
        if self._dtype.hasobject:
            raise ValueError(f"{what} holds pickled objects; save it as numbers or with dtype=str")
        if not self.shape:
            raise ValueError(f"{what} is a single value, with no rows")

    def rows(self) -> Iterator[Array]:
        count, row_shape = self.shape[0], self.shape[1:]
        item_bytes, items = self._dtype.itemsize, math.prod(row_shape)
        step = max(1, _BLOCK_BYTES // max(1, item_bytes * items))
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(self._open())
            if self._by_column and self._member:  # Seeking in an archive reads it from the start.
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, copy)
                file = copy
            file.seek(self._start)
            for first in range(0, count, step):
                rows = min(step, count - first)
                if self._by_column:
                    data = bytearray()
                    for column in range(items):
                        file.seek(self._start + (column * count + first) * item_bytes)
                        data += file.read(rows * item_bytes)
                else:
                    data = bytearray(file.read(rows * items * item_bytes))
                if len(data) < rows * items * item_bytes:
                    raise CannotRun(f"{self._path} is cut short: it should have {count:,} rows")
                block: Array = np.ndarray(
                    (rows, *row_shape), self._dtype, data, order="F" if self._by_column else "C"
                )
                yield from block[self._field] if self._field else block

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            with self._path.open("rb") as file:
                if self._member is None:
                    yield file
                else:
                    with zipfile.ZipFile(file) as archive, archive.open(self._member) as member:
                        yield member
        except _DAMAGE as error:
            raise CannotRun(f"{self._path} is damaged: {error}") from None


class ArrayFile(Source):
    """A row is an index into the first dimension. Columns are a .npz's arrays, or named fields."""

    def __init__(
        self, path: Readable, columns: Columns, notation: Notation, *, archive: bool
    ) -> None:
        self._specs = columns.specs
        self._convert = functools.partial(from_array, notation=notation)
        named = _members(path) if archive else _fields(path)
        names, stored = list(named), list(named.values())
        # `numpy.savez` calls an array that was given no name arr_0.
        if names == [""] or (names == ["arr_0"] and not any(columns.asked.values())):
            positions, self._kept = {columns.only_input(): [0]}, []
        else:
            positions, self._kept = columns.match(names), columns.match_kept(names)
            self.kept_names = list(columns.kept)
        self._used = {at: stored[at] for group in (*positions.values(), self._kept) for at in group}
        self._positions = positions
        for array in self._used.values():
            array.check()
        if len({array.shape[0] for array in self._used.values()}) > 1:
            sizes = (f"{names[at]!r} has {array.shape[0]}" for at, array in self._used.items())
            raise ValueError(f"the arrays must have equal numbers of rows, but {', '.join(sizes)}")
        self.notes = [
            f"input {name!r} is converted from {dtype} to {datatype}"
            for name, (at, *_) in positions.items()
            if (datatype := self._specs[name].datatype) != BYTES
            and datatype != datatype_of(dtype := stored[at].dtype)
        ]

    def records(self) -> Iterator[Record]:
        readers = [array.rows() for array in self._used.values()]
        for index, values in enumerate(zip(*readers, strict=True)):
            yield Record(f"index {index}", values)

    def inputs(self, content: tuple[Any, ...]) -> Arrays:
        found = dict(zip(self._used, content, strict=True))
        values = {name: [found[at] for at in group] for name, group in self._positions.items()}
        return row_inputs(self._specs, values, self._convert)

    def kept(self, content: tuple[Any, ...]) -> list[Any]:
        found = dict(zip(self._used, content, strict=True))
        return [_as_python(np.asarray(found[at])) for at in self._kept]


def _as_python(array: Array) -> Any:
    """A time becomes text, since `tolist` would turn one in nanoseconds into a bare number."""
    return (array.astype(str) if array.dtype.kind in "mM" else array).tolist()


def _members(path: Readable) -> dict[str, _Stored]:
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
    except _DAMAGE as error:
        raise ValueError(f"it is not a .npz: {error}") from None
    return {member.removesuffix(".npy"): _Stored(path, member) for member in members}


def _fields(path: Readable) -> dict[str, _Stored]:
    try:
        whole = _Stored(path, None)
    except ValueError as error:
        raise ValueError(f"it is not a .npy: {error}") from None
    return {name: _Stored(path, None, name) for name in whole.dtype.names or ()} or {"": whole}
