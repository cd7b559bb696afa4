"""Holds finished rows for an output that can be made only once all of them are there."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ...core import wire
from ...core.tensor import Array, Tensor, from_array, to_array
from .rows import Row, Tally

#: A spooled row's length and checksum.
_FRAME = struct.Struct("<QI")


class SpooledRow(NamedTuple):
    size: int
    file: str | None
    error: str | None
    #: Each is the three parts of a `Tensor`.
    outputs: dict[str, Any]

    def array(self, name: str) -> Array:
        array = to_array(Tensor(*self.outputs[name]))
        return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


class Spool:
    """Appends a frame for each row to a file, after the whole ones that an earlier run left."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.tally = file, Tally()
        kept_bytes = 0
        for row in self.rows():
            self.tally.count(row.error is not None)
            kept_bytes += row.size
        file.truncate(kept_bytes)
        file.seek(kept_bytes)

    def write(self, row: Row) -> None:
        tensors = {name: from_array(_joined(array)) for name, array in row.outputs.items()}
        payload = wire.pack((row.file, row.error, tensors))
        self._file.write(_FRAME.pack(len(payload), zlib.crc32(payload)) + payload)
        self.tally.count(row.error is not None)

    def rows(self) -> Iterator[SpooledRow]:
        """Each row that is whole. Only one pass can be under way."""
        file = self._file
        left = file.seek(0, io.SEEK_END)
        file.seek(0)
        while len(frame := file.read(_FRAME.size)) == _FRAME.size:
            length, checksum = _FRAME.unpack(frame)
            left -= _FRAME.size + length
            if not length or left < 0 or zlib.crc32(payload := file.read(length)) != checksum:
                return
            yield SpooledRow(_FRAME.size + length, *wire.unpack(payload))


def _joined(array: Array) -> Array:
    """Flattens and concatenates a stream's responses of unequal shapes. Other arrays pass as is."""
    if array.dtype == object and array.size and isinstance(array.flat[0], np.ndarray):
        return np.concatenate([part.reshape(-1) for part in array])
    return array
