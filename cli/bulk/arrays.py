"""Reads .npy and .npz a block at a time. `numpy.load` would hold a whole array in memory."""

import contextlib
import functools
import itertools
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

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
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError)


class _StoredArray:
    """An array in a .npy file, or in one member of a .npz."""

    def __init__(self, path: Readable, member: str | None) -> None:
        self._path, self._member = path, member
        with self._open() as file:
            version, _ = npy.read_magic(file)
            read = npy.read_array_header_1_0 if version == 1 else npy.read_array_header_2_0
            self.shape, self._is_fortran_order, self.dtype = read(file)
            self._data_offset = file.tell()
        if version == 3 and self.dtype.names:
            # Version 3's header is version 2's in UTF-8, so the names were misread as Latin-1.
            self.dtype.names = tuple(name.encode("latin-1").decode() for name in self.dtype.names)

    def check(self) -> None:
        """Raises `ValueError` if the array cannot be read as rows."""
        what = repr(self._member.removesuffix(".npy")) if self._member else "the array"
        if self.dtype.hasobject:
            raise ValueError(f"{what} holds pickled objects; save it as numbers or with dtype=str")
        if not self.shape:
            raise ValueError(f"{what} is a single value, with no rows")
        if self._member is None:
            with self._open() as file:
                file.seek(self._data_offset + math.prod(self.shape) * self.dtype.itemsize)
                if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
                    raise ValueError("it holds more than one array; concatenate them and save that")

    def rows(self) -> Iterator[Array]:
        count, row_shape = self.shape[0], self.shape[1:]
        item_bytes, items = self.dtype.itemsize, math.prod(row_shape)
        step = max(1, _BLOCK_BYTES // max(1, item_bytes * items))
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(self._open())
            # Fortran order needs a seek for each column, so work on a local copy: a seek reads an
            # archive again from its start, and costs a request in a bucket.
            if self._is_fortran_order and (self._member or not isinstance(self._path, Path)):
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, copy)
                file = copy
            file.seek(self._data_offset)
            for first in range(0, count, step):
                rows = min(step, count - first)
                if self._is_fortran_order:
                    data = bytearray()
                    for column in range(items):
                        file.seek(self._data_offset + (column * count + first) * item_bytes)
                        data += file.read(rows * item_bytes)
                else:
                    data = bytearray(file.read(rows * items * item_bytes))
                if len(data) < rows * items * item_bytes:
                    raise CannotRun(f"{self._path} is cut short: it should have {count:,} rows")
                order: Literal["F", "C"] = "F" if self._is_fortran_order else "C"
                yield from np.ndarray((rows, *row_shape), self.dtype, data, order=order)

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            with self._path.open("rb") as file:
                if self._member is None:
                    yield file
                else:
                    with zipfile.ZipFile(file) as archive, archive.open(self._member) as member:
                        yield member
        except _ARCHIVE_ERRORS as error:
            raise CannotRun(f"{self._path} is damaged: {error}") from None


class _ArrayColumn(NamedTuple):
    """An array, or one of its named fields."""

    array: _StoredArray
    field: str | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype[self.field].base if self.field else self.array.dtype


class ArrayFile(Source):
    """A row is an index into the first dimension. Columns are a .npz's arrays, or named fields."""

    def __init__(
        self, path: Readable, columns: Columns, notation: Notation, *, archive: bool
    ) -> None:
        self._specs = columns.specs
        self._convert = functools.partial(from_array, notation=notation)
        named = _members(path) if archive else _fields(path)
        names, found = list(named), list(named.values())
        # `numpy.savez` calls an array that was given no name arr_0.
        if names == [""] or (names == ["arr_0"] and not any(columns.asked.values())):
            positions, kept = {columns.only_input(): [0]}, []
        else:
            positions, kept = columns.match(names), columns.match_kept(names)
            self.kept_names = list(columns.kept)
        self._inputs = {name: [found[at] for at in group] for name, group in positions.items()}
        self._kept = [found[at] for at in kept]
        #: Each array that is needed, once for all of its fields, with its name.
        self._used = {
            found[at].array: names[at] for at in itertools.chain(*positions.values(), kept)
        }
        for array in self._used:
            array.check()
        if len({array.shape[0] for array in self._used}) > 1:
            sizes = (f"{name!r} has {array.shape[0]}" for array, name in self._used.items())
            raise ValueError(f"the arrays must have equal numbers of rows, but {', '.join(sizes)}")
        self.notes = [
            f"input {name!r} is converted from {first.dtype} to {datatype}"
            for name, (first, *_) in self._inputs.items()
            if (datatype := self._specs[name].datatype) != BYTES
            and datatype != datatype_of(first.dtype)
        ]

    def records(self) -> Iterator[Record]:
        readers = [array.rows() for array in self._used]
        for index, values in enumerate(zip(*readers, strict=True)):
            yield Record(f"index {index}", values)

    def inputs(self, content: tuple[Any, ...]) -> Arrays:
        values = {name: self._values(group, content) for name, group in self._inputs.items()}
        return row_inputs(self._specs, values, self._convert)

    def kept(self, content: tuple[Any, ...]) -> list[Any]:
        return [_as_python(np.asarray(value)) for value in self._values(self._kept, content)]

    def _values(self, columns: list[_ArrayColumn], content: tuple[Any, ...]) -> list[Any]:
        rows = dict(zip(self._used, content, strict=True))
        return [rows[array][field] if field else rows[array] for array, field in columns]


def _as_python(array: Array) -> Any:
    """A time becomes text, since `tolist` would turn one in nanoseconds into a bare number."""
    return (array.astype(str) if array.dtype.kind in "mM" else array).tolist()


def _members(path: Readable) -> dict[str, _ArrayColumn]:
    """A column for each array in a .npz."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
    except _ARCHIVE_ERRORS as error:
        raise ValueError(f"it is not a .npz: {error}") from None
    return {name.removesuffix(".npy"): _ArrayColumn(_StoredArray(path, name)) for name in members}


def _fields(path: Readable) -> dict[str, _ArrayColumn]:
    """A column for each field of a structured .npy. A plain array is one column, named ""."""
    try:
        whole = _StoredArray(path, None)
    except ValueError as error:
        raise ValueError(f"it is not a .npy: {error}") from None
    return {name: _ArrayColumn(whole, name) for name in whole.dtype.names or [""]}
