"""Tensors as they travel, and their conversion to and from numpy arrays.

Only clients and models need arrays. Everything in between passes the bytes on untouched.
Faults are raised as `ValueError`; the caller knows the model, the tensor and whose fault it is.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from .datatypes import BYTES, ITEM_SIZES, datatype_of, numpy_dtype
from .elements import count_elements, element_offsets, pack_elements, unpack_elements
from .errors import Unavailable
from .names import brief
from .shapes import Shape

Array: TypeAlias = NDArray[Any]

#: Data of this size counts as large: to copy it costs more than to pass a view or a reference.
LARGE_BYTES = 2**16

MAX_RANK = 32
#: Bounds the product of an empty tensor's other sizes. It has no data to bound them, and numpy
#: refuses a shape that is too large even if it has no elements.
_MAX_EXTENT = 2**48


class TensorLost(Unavailable):
    """A `Resident` is no longer where it was. Its ensemble's request is run again."""


class Resident(ABC):
    """A tensor's bytes that have stayed where they were made: in shared memory, or on a GPU."""

    __slots__ = ()

    size: int

    @abstractmethod
    def part(self, offset: int, size: int) -> "Resident": ...

    @abstractmethod
    def read_into(self, target: memoryview) -> None:
        """Raises `TensorLost`."""

    def read(self) -> memoryview:
        copy = np.empty(self.size, np.uint8).data
        self.read_into(copy)
        return copy

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> "Resident":
        start, end, _ = span.indices(self.size)
        return self.part(start, end - start)

    def __bytes__(self) -> bytes:
        return bytes(self.read())


if TYPE_CHECKING:
    _Data: TypeAlias = bytes
else:  # msgspec checks this type when it decodes a `Tensor`, and must let references through.
    _Data = Any


class Tensor(NamedTuple):
    datatype: str
    shape: Shape
    #: Inside an instance or a coordinator the data may be a `memoryview` or a `Resident`, unless
    #: of BYTES. There, count on nothing but its length, its slices and `bytes(data)`.
    data: _Data

    def with_shape(self, shape: Shape) -> "Tensor":
        return self if shape == self.shape else Tensor(self.datatype, shape, self.data)


#: Does what `Tensor(*parts)` does in a third of the time, for the paths that every request takes.
as_tensor: Callable[[tuple[str, Shape, bytes]], Tensor] = partial(tuple.__new__, Tensor)


def with_data(tensor: Tensor, data: bytes | memoryview | Resident) -> Tensor:
    return as_tensor((tensor.datatype, tensor.shape, cast(bytes, data)))


def checked_tensor(datatype: Any, shape: Any, data: Any) -> Tensor:
    """A tensor from parts that anyone may have written. Allocates nothing for what they claim."""
    size = data_size(datatype, shape)
    if type(data) is not bytes:
        raise ValueError(f"needs binary data, not {type(data).__name__}")
    if datatype == BYTES:
        if (found := count_elements(data)) != (count := size // ITEM_SIZES[BYTES]):
            raise ValueError(f"has {found} elements but its shape {list(shape)} needs {count}")
    elif len(data) != size:
        raise ValueError(f"has {len(data)} bytes but {datatype} {list(shape)} needs {size}")
    return as_tensor((datatype, shape, data))


def data_size(datatype: Any, shape: Any) -> int:
    """How many bytes such a tensor has, or for BYTES, the least. Checks both arguments."""
    if type(datatype) is not str or datatype not in ITEM_SIZES:
        raise ValueError(f"has the unknown datatype {brief(datatype)}")
    if type(shape) is not tuple or len(shape) > MAX_RANK:
        raise ValueError(f"needs a shape that is an array of at most {MAX_RANK} sizes")
    extent = 1
    for size in shape:
        if type(size) is not int or size < 0:
            raise ValueError(f"has {brief(size)} in its shape, where sizes are 0 or more")
        extent *= size or 1
    if 0 not in shape:
        return extent * ITEM_SIZES[datatype]
    if extent > _MAX_EXTENT:
        raise ValueError(f"has the shape {list(shape)}, which is too large")
    return 0


#: `data_size`, cached. Pass only sizes that a decoder has typed as integers: `True == 1`, so the
#: shape `(True,)` would find the entry for `(1,)`, and skip the check.
typed_data_size: Callable[[str, Shape], int] = lru_cache(maxsize=1024)(data_size)


def checked_datatype(array: Array) -> str:
    if (datatype := datatype_of(array.dtype)) is None:
        raise ValueError(f"has the dtype {array.dtype}, which no KServe datatype holds")
    return datatype


def from_array(array: Array) -> Tensor:
    datatype = datatype_of(array.dtype) or checked_datatype(array)  # The latter only raises.
    if datatype == BYTES:
        return Tensor(BYTES, array.shape, pack_elements(array.flat))
    if array.dtype.byteorder == ">":
        array = array.astype(numpy_dtype(datatype))
    return as_tensor((datatype, array.shape, array.tobytes()))


def view_of(array: Array) -> Tensor:
    """Like `from_array`, but on the array's own memory if its layout allows."""
    if (datatype := checked_datatype(array)) == BYTES:
        return from_array(array)
    flat = np.ascontiguousarray(array, numpy_dtype(datatype)).reshape(-1)
    return with_data(Tensor(datatype, array.shape, b""), flat.view(np.uint8).data)


def to_array(tensor: Tensor) -> Array:
    """A fresh, aligned and writable array."""
    datatype, shape, data = tensor
    if datatype == BYTES:
        return _object_array([data], shape)
    buffer = bytearray(data) if type(data) is bytes else _copy([data])
    return np.ndarray(shape, numpy_dtype(datatype), buffer)


def join(tensors: list[Tensor], *, flatten: bool = False) -> Array:
    """The tensors' rows in one fresh array. With `flatten`, their elements, whatever the shapes."""
    datatype, shape = tensors[0].datatype, joined_shape(tensors, flatten=flatten)
    pieces = [tensor.data for tensor in tensors]
    if datatype == BYTES:
        return _object_array(pieces, shape)
    try:
        buffer: bytearray | memoryview = bytearray().join(pieces)
    except TypeError:  # A piece is a `Resident`. Looking first would slow down every other batch.
        buffer = _copy(pieces)
    return np.ndarray(shape, numpy_dtype(datatype), buffer)


def joined_shape(tensors: list[Tensor], *, flatten: bool) -> Shape:
    if flatten:
        return (sum(math.prod(tensor.shape) for tensor in tensors),)
    return (sum([tensor.shape[0] for tensor in tensors]), *tensors[0].shape[1:])


def copy_data(pieces: Iterable[bytes | Resident], target: memoryview) -> None:
    """Copy the pieces into `target`, one after another. Raises `TensorLost`."""
    end = 0
    for piece in pieces:
        start, end = end, end + len(piece)
        if isinstance(piece, Resident):
            piece.read_into(target[start:end])
        else:
            target[start:end] = piece


def zeros(datatype: str, shape: Shape) -> Tensor:
    """A tensor of zeros, or for BYTES, of empty elements."""
    return Tensor(datatype, shape, bytes(math.prod(shape) * ITEM_SIZES[datatype]))


def row_offsets(tensor: Tensor) -> Sequence[int]:
    """Where each row starts in the data, and then where the last one ends."""
    rows, size = tensor.shape[0], len(tensor.data)
    if not size:
        return [0] * (rows + 1)
    if tensor.datatype != BYTES:
        return range(0, size + 1, size // rows)
    return element_offsets(tensor.data, every=math.prod(tensor.shape[1:]))


def _copy(pieces: list[bytes]) -> memoryview:
    buffer = np.empty(sum(map(len, pieces)), np.uint8).data
    copy_data(pieces, buffer)
    return buffer


def _object_array(pieces: list[bytes], shape: Shape) -> Array:
    elements: list[bytes] = []
    for piece in pieces:
        if type(piece) is bytes:
            elements += unpack_elements(piece)
        else:
            elements += map(bytes, unpack_elements(_copy([piece])))
    return np.fromiter(elements, object, math.prod(shape)).reshape(shape)
