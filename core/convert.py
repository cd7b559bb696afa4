"""Turns what people pass, arrays or plain lists, into tensors without changing a value silently."""

import numbers
from typing import Any

import numpy as np

from .datatypes import BYTES, numpy_dtype
from .names import brief
from .tensor import Array, Tensor, from_array

#: DLPack's numbers for CUDA's own memory, and for its managed memory.
GPU_MEMORY = (2, 13)
UNEVEN_ROWS = "is a list whose rows differ in length or nest too deeply"
_MASKED = "has masked values, which a tensor cannot mark; fill them with .filled()"


def is_typed(value: object) -> bool:
    """Arrays bring their own datatype. Lists and Python scalars take the declared one."""
    return hasattr(value, "__array__") or type(value) is Tensor or hasattr(value, "__dlpack__")


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in GPU_MEMORY


def to_tensor(value: object, datatype: str | None) -> Tensor:
    """Raises `ValueError`. With no `datatype`, a list gets the widest one of its kind."""
    if type(value) is np.ndarray:
        return from_array(value)
    array = as_array(value, datatype)
    # Conversion drops a mask silently, so look for one in what the caller gave.
    rows = value if isinstance(value, list | tuple) and array.ndim > 1 else [value]
    if any(isinstance(row, np.ndarray) and np.ma.is_masked(row) for row in rows):
        raise ValueError(_MASKED)
    return from_array(array)


def as_array(value: Any, datatype: str | None) -> Array:
    """Raises `ValueError`. Only lists and scalars are converted to `datatype`: see `is_typed`."""
    if type(value) is np.ndarray:
        return value
    if is_typed(value):
        try:
            has_only_dlpack = not hasattr(value, "__array__") and hasattr(value, "__dlpack__")
            return np.from_dlpack(value) if has_only_dlpack else np.asarray(value)
        except (BufferError, TypeError, RuntimeError) as error:
            raise ValueError(f"cannot be read as an array: {error}") from None
    # dtype=object, because numpy's own guess turns [1, "a"] into text and [1, 2**63] into floats.
    try:
        elements = np.array(_buffers_as_bytes(value) if datatype == BYTES else value, dtype=object)
        kinds = set(map(type, elements.flat))
        if any(map(_is_array, kinds)):
            _unwrap_scalars(elements)
            kinds = set(map(type, elements.flat))
    except (ValueError, RuntimeError):
        raise ValueError(UNEVEN_ROWS) from None
    if any(issubclass(kind, list | tuple | np.ndarray) for kind in kinds):
        raise ValueError(_MASKED if type(np.ma.masked) in kinds else UNEVEN_ROWS)
    datatype = datatype or _widest(elements, kinds)
    if datatype == BYTES:
        return elements
    dtype = numpy_dtype(datatype)
    wants_integers = dtype.kind in "biu"
    allowed = (numbers.Integral if wants_integers else numbers.Real, np.bool_, dtype.type)
    if not all(issubclass(kind, allowed) for kind in kinds):
        odd = next(element for element in elements.flat if not isinstance(element, allowed))
        expected = "integers" if wants_integers else "numbers"
        raise ValueError(f"holds {brief(odd)}, but {datatype} takes {expected}")
    return _integers(elements, datatype) if wants_integers else _floats(elements, datatype)


def _is_array(kind: type) -> bool:
    return hasattr(kind, "__array__") and not issubclass(kind, np.generic)


def _unwrap_scalars(elements: Array) -> None:
    """Replace each 0-d array by its value, which numpy does not do in an array of objects."""
    for index, element in np.ndenumerate(elements):
        if _is_array(type(element)):
            elements[index] = np.asanyarray(element)[()]


def _buffers_as_bytes(value: object) -> object:
    """numpy would take a `bytearray` or a `memoryview` for a row of numbers."""
    if isinstance(value, list | tuple):
        return [_buffers_as_bytes(item) for item in value]
    return bytes(value) if isinstance(value, bytearray | memoryview) else value


def _widest(elements: Array, kinds: set[type]) -> str:
    """The datatype for elements of these Python types, when none is declared."""
    if any(issubclass(kind, str | bytes | bytearray) for kind in kinds):
        return BYTES
    if kinds <= {bool, np.bool_}:
        return "BOOL"
    if all(issubclass(kind, numbers.Integral) for kind in kinds):
        return "UINT64" if elements.max() >= 2**63 else "INT64"
    return "FP64"


def _integers(elements: Array, datatype: str) -> Array:
    dtype = numpy_dtype(datatype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for extreme in (elements.min(initial=0), elements.max(initial=0)):
        if not low <= int(extreme) <= high:
            raise ValueError(f"holds {brief(extreme)}, outside {datatype}'s {low} to {high}")
    return elements.astype(dtype)


def _floats(elements: Array, datatype: str) -> Array:
    try:
        wide = elements.astype(np.float64)
    except OverflowError:
        raise ValueError(f"holds an integer that is too large for {datatype}") from None
    with np.errstate(over="ignore"):
        narrow = wide.astype(numpy_dtype(datatype))
    if (overflowed := np.isfinite(wide) & ~np.isfinite(narrow)).any():
        raise ValueError(f"holds {wide[overflowed].flat[0]}, which is too large for {datatype}")
    return narrow
