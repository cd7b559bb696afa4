"""A tensor's elements as JSON has them: in a list, which a request may nest."""

import contextlib
import functools
import math
import operator
import struct
from typing import Any

import numpy as np

from ...core.convert import UNEVEN_ROWS, to_tensor
from ...core.datatypes import BF16, BYTES
from ...core.elements import pack_elements, unpack_elements
from ...core.errors import InvalidRequest
from ...core.shapes import Shape
from ...core.tensor import MAX_RANK, Tensor, to_array
from .json_values import plain

_FLOATS = ("FP16", BF16, "FP32", "FP64")
#: JSON has no such numbers, so they travel as text, spelt as in protobuf's JSON.
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
#: The datatypes that a `memoryview` can read, with their format characters.
_CODES: dict[Any, Any] = {
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "FP32": "f",
    "FP64": "d",
}
#: The datatypes that `struct` can pack. BOOL is packed as a byte, since `?` accepts any value.
_PACKING_CODES = _CODES | {"FP16": "e", "BOOL": "B"}


def flatten(data: list[Any]) -> tuple[Shape, list[Any]]:
    """The shape in which the data is nested, and its elements. Raises `ValueError`."""
    shape = [len(data)]
    while data and type(data[0]) is list:
        shape.append(len(data[0]))
        is_even = set(map(type, data)) == {list} and len(set(map(len, data))) == 1
        if not is_even or len(shape) > MAX_RANK:
            raise ValueError(UNEVEN_ROWS)
        data = functools.reduce(operator.iadd, data, [])
    return tuple(shape), data


def data_from_json(elements: list[Any], datatype: str) -> bytes:
    """The data of a tensor of these elements, which `flatten` has given. Raises `ValueError`."""
    if datatype == BYTES:
        return pack_elements(elements)
    # `struct` is the fast path. Whatever it cannot pack is left to `to_tensor`, which also knows
    # BF16, and whose error names the element that does not fit.
    with contextlib.suppress(KeyError, OverflowError, struct.error):
        data = struct.Struct(f"<{len(elements)}{_PACKING_CODES[datatype]}").pack(*elements)
        if datatype != "BOOL" or not data.strip(b"\0\1"):
            return data
    if datatype in _FLOATS and str in map(type, elements):
        elements = [_NOT_FINITE.get(e, e) if type(e) is str else e for e in elements]
    return to_tensor(elements, datatype).data


def tensor_to_json(name: str, tensor: Tensor) -> list[Any]:
    """The tensor's elements in a flat list."""
    if tensor.datatype == BYTES:
        try:
            return [element.decode() for element in unpack_elements(bytes(tensor.data))]
        except UnicodeDecodeError:
            raise InvalidRequest(
                f"output {name!r} is not UTF-8, so JSON cannot hold it; "
                "ask for it as binary data, from /infer or over gRPC"
            ) from None
    if code := _CODES.get(tensor.datatype):
        numbers = memoryview(tensor.data).cast(code).tolist()
        if math.isfinite(sum(numbers)):  # A quick check that none is NaN or infinite.
            return numbers
    array = to_array(tensor).reshape(-1)
    if tensor.datatype == BF16:
        array = array.astype(np.float32)
    values: list[Any] = array.tolist()
    if tensor.datatype in _FLOATS and not np.isfinite(array).all():
        return list(map(plain, values))
    return values
