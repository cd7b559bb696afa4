"""DLPack. CuPy does the work on a GPU. In main memory numpy does, and this fills its gaps.

Numpy takes no bare capsule, makes what it imports read-only, and lacks BF16. That type passes
through numpy as UINT16, with the type code in the capsule changed on the way.
"""

import ctypes
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from ....core.convert import GPU_MEMORY, is_on_gpu
from ....core.datatypes import BF16, BYTES, datatype_of, numpy_dtype
from ....core.tensor import Array
from .errors import TritonModelException

#: What `__dlpack_device__` returns for main memory: kDLCPU, and device 0.
CPU_DEVICE = (1, 0)

_HOST_DEVICES = (1, 3)  # kDLCPU, and kDLCUDAHost, which is pinned main memory.
_UINT, _BFLOAT = 1, 4  # The type codes kDLUInt and kDLBfloat.
#: Where the `DLTensor` starts in each kind of capsule. In a versioned one, it follows a version
#: and flags of 8 bytes each, and two pointers.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 16 + 2 * ctypes.sizeof(ctypes.c_void_p)}

_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensorHeader(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Holder:
    """Offers a bare capsule to numpy."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, /, **_: object) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU_DEVICE


def to_capsule(array: Array, **options: Any) -> Any:
    """A capsule that shares the array's memory. The options are those of `__dlpack__`."""
    datatype = datatype_of(array.dtype)
    if datatype == BYTES:
        raise TritonModelException("DLPack cannot hold a BYTES tensor; use as_numpy")
    if datatype != BF16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _header(capsule).type_code = _BFLOAT
    return capsule


def to_gpu_capsule(array: Any, stream: object, **options: Any) -> Any:
    import cupy

    with array.device:  # CuPy has a current stream for each GPU, and a model may use several.
        if stream is None:  # Nobody knows on which stream the array will be used.
            cupy.cuda.get_current_stream().synchronize()
        return array.__dlpack__(stream=stream, **options)


def to_host(array: Any) -> Any:
    with array.device:
        return array.get()


def from_dlpack(source: Any) -> Array:
    """An array on the memory of a capsule, or of anything that has `__dlpack__`."""
    if isinstance(source, np.ndarray):
        return source if source.flags.writeable else source.copy()
    try:
        if is_on_gpu(source):
            return _on_gpu(source)
        capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
        header = _header(capsule)
        if header.device_type in GPU_MEMORY:
            return _on_gpu(capsule)
        if header.device_type not in _HOST_DEVICES:
            raise ValueError("it is neither in main memory nor in CUDA's; copy it to the CPU first")
        if is_bf16 := (header.type_code, header.bits) == (_BFLOAT, 16):
            header.type_code = _UINT
        is_versioned = _is_valid(capsule, b"dltensor_versioned")
        array = np.from_dlpack(_Holder(capsule))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TritonModelException(f"cannot take this DLPack tensor: {error}") from None
    if not array.flags.writeable:
        array = array.copy() if is_versioned or not array.size else _writable(array)
    return array.view(numpy_dtype(BF16)) if is_bf16 else array


def _on_gpu(source: Any) -> Array:
    try:
        import cupy
    except ImportError:
        raise ValueError(
            "it is not in main memory, and CuPy is not installed; copy it to the CPU first"
        ) from None
    array = cupy.from_dlpack(source.detach() if hasattr(source, "detach") else source)
    if hasattr(source, "__dlpack__"):  # As Triton does. The model may be on a stream of its own.
        with array.device:
            cupy.cuda.get_current_stream().synchronize()
    return cast(Array, array)


def _header(capsule: object) -> _DLTensorHeader:
    for name, offset in _OFFSETS.items():
        if _is_valid(capsule, name):
            return _DLTensorHeader.from_address(_pointer(capsule, name) + offset)
    raise ValueError(f"{type(capsule).__name__} is not a capsule, or it has been used already")


def _writable(array: Array) -> Array:
    """A writable view of an array that numpy has imported from a capsule with no version.

    That is safe: such a capsule cannot mark memory read-only, so exporters put none in it.
    """
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
