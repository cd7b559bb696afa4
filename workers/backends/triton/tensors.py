"""`Tensor`, and the helpers for Triton's names and numbers of datatypes."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from ....core.datatypes import BF16, BYTES, ITEM_SIZES, datatype_of, from_config_name, numpy_dtype
from ....core.elements import unpack_elements
from ....core.tensor import LARGE_BYTES, Array, Tensor, from_array
from ...devices.base import ArenaArray, Device
from . import dlpack
from .errors import TritonModelException
from .text import as_text

#: In the order of `TRITONSERVER_DataType`, which counts from 1.
_NUMBERED = (
    *("BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", BYTES, BF16),
)
TRITON_STRING_TO_NUMPY: dict[str, type] = {
    "TYPE_STRING" if datatype == BYTES else f"TYPE_{datatype}": numpy_dtype(datatype).type
    for datatype in ITEM_SIZES
    if datatype != BF16
}

#: The tensors that may lie in the arena, by id, and the lock under which one enters or leaves it.
_IN_ARENA: "weakref.WeakValueDictionary[int, TritonTensor]" = weakref.WeakValueDictionary()
_ARENA_LOCK = threading.RLock()


class TritonTensor:
    """`pb_utils.Tensor`: a name and an array, in main memory or on a GPU."""

    __slots__ = ("__weakref__", "_array", "_name")

    #: Copies a large array into the arena, which saves a second copy when it becomes an output.
    #: The backend sets it only during a batch whose outputs may stay there.
    _copy_large: ClassVar[Callable[[Array], Array] | None] = None

    def __init__(self, name: str | bytes, numpy_array: Array) -> None:
        self._name: str = name if type(name) is str else as_text(name)
        # A copy, so that a model may fill one buffer again and again while it answers a batch.
        copy = TritonTensor._copy_large
        if copy and type(numpy_array) is np.ndarray and numpy_array.nbytes >= LARGE_BYTES:
            self._array = copy(numpy_array)
            with _ARENA_LOCK:
                _IN_ARENA[id(self)] = self
        else:
            self._array = np.array(numpy_array, order="C")

    @classmethod
    def from_dlpack(cls, name: str | bytes, dlpack_tensor: Any) -> Self:
        """Shares the memory of a capsule, or of an object that has `__dlpack__`."""
        return cls._around(as_text(name), dlpack.from_dlpack(dlpack_tensor))

    @classmethod
    def _around(cls, name: str, array: Array) -> Self:
        """A tensor that shares the array, where the constructor would copy it."""
        tensor = cls.__new__(cls)
        tensor._name, tensor._array = name, array
        return tensor

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        if type(self._array) is ArenaArray:  # The model may write to what it gets, or keep it.
            self._leave_arena()
        if isinstance(self._array, np.ndarray):
            return self._array
        raise TritonModelException(f"tensor {self._name!r} is on a GPU; use to_dlpack")

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int | None:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, stream: object = None, **options: Any) -> Any:
        if self.is_cpu():
            return dlpack.to_capsule(self.as_numpy(), **options)
        return dlpack.to_gpu_capsule(self._array, stream, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU_DEVICE if self.is_cpu() else self._array.__dlpack_device__()

    def __getstate__(self) -> object:
        """Leave the arena before a `copy` or `pickle`: `_IN_ARENA` would not know of the copy."""
        self._leave_arena()
        return super().__getstate__()

    def _detached(self) -> Self:
        """With a copy of any main memory that the model may share, as it does through DLPack."""
        if type(self._array) is np.ndarray:
            return self._around(self._name, self._array.copy())
        return self

    def _leave_arena(self) -> None:
        """Copy the array out of the arena. The lock makes racing threads share one copy."""
        with _ARENA_LOCK:
            if type(self._array) is ArenaArray:
                self._array = np.array(self._array)

    def _to_wire(self) -> Tensor:
        """The tensor as an input of a call to another model. Raises `ValueError`."""
        array: Any = self._array
        if not self.is_cpu():
            array = dlpack.to_host(array)
        return from_array(_stringified(array) if array.dtype.hasobject else array)

    def _to_output(self, device: Device) -> Tensor:
        """The tensor as an output. It may be a view of the array until `Device.deliver`."""
        array = self._array
        if isinstance(array, np.ndarray):
            return device.tensor(_stringified(array) if array.dtype.hasobject else array)
        return self._to_wire() if device.index is None else device.tensor(device.adopt(array, None))


def _before_fork() -> None:
    """Copy every tensor out of the arena.

    A forked child shares the arena, so its tensors would change as its parent reuses the blocks.
    """
    # Held across the fork, or the child might find it held by a thread that it does not have.
    _ARENA_LOCK.acquire()
    for tensor in _IN_ARENA.values():
        tensor._leave_arena()


os.register_at_fork(
    before=_before_fork, after_in_parent=_ARENA_LOCK.release, after_in_child=_ARENA_LOCK.release
)


def triton_string_to_numpy(triton_type_string: str) -> type:
    scalar_type: type = numpy_dtype(from_config_name(triton_type_string)).type
    return scalar_type


def triton_to_numpy_type(data_type: int) -> type | None:
    return numpy_dtype(_NUMBERED[data_type - 1]).type if 0 < data_type <= len(_NUMBERED) else None


def numpy_to_triton_type(data_type: Any) -> int | None:
    datatype = datatype_of(np.dtype(data_type))
    return _NUMBERED.index(datatype) + 1 if datatype else None


def serialize_byte_tensor(input_tensor: Array) -> bytes | None:
    """Each element after its length. None if the array is not one of text."""
    tensor = TritonTensor._around("", input_tensor)
    return tensor._to_wire().data if datatype_of(input_tensor.dtype) == BYTES else None


def deserialize_bytes_tensor(encoded_tensor: Any) -> Array:
    return np.array(unpack_elements(bytes(encoded_tensor)), object)


def _stringified(array: Array) -> Array:
    """Replace each element that is not bytes with its `str`, as Triton does."""
    if set(map(type, array.flat)) <= {bytes, str}:
        return array
    elements = (e if isinstance(e, bytes) else str(e) for e in array.flat)
    return np.fromiter(elements, object, array.size).reshape(array.shape)
