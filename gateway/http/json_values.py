"""JSON as KServe uses it. What is written here is always valid JSON."""

import json
import math
import struct
from typing import Any, TypeVar

import msgspec
import numpy as np

from ...core.convert import as_array
from ...core.datatypes import BF16, BYTES, ITEM_SIZES
from ...core.errors import InvalidRequest
from ...core.names import brief
from ...core.tensor import Array, Tensor, to_array

T = TypeVar("T")

_FLOATS = ("FP16", BF16, "FP32", "FP64")
#: JSON has no such numbers, so they travel as text, spelt as in protobuf's JSON.
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_CODES: dict[Any, Any] = {
    **{f"INT{8 << at}": code for at, code in enumerate("bhiq")},
    **{f"UINT{8 << at}": code for at, code in enumerate("BHIQ")},
    "FP32": "f",
    "FP64": "d",
}
_KINDS = {
    dict: "an object",
    list: "an array",
    str: "a string",
    int: "an integer",
    bool: "a boolean",
}
_encoder = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


def load_object(text: bytes) -> dict[str, Any]:
    try:
        value = _load(text)
    except RecursionError:
        raise InvalidRequest("the JSON nests too deeply") from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    return expect(value, dict, "the body")


def _load(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError:  # Python's own parser is slower, but takes NaN and says where a fault is.
        return json.loads(text)


def dump(value: object) -> bytes:
    """Always ASCII, so that nothing in it can be taken for the end of a line."""
    try:
        if (text := msgspec.json.encode(value)).isascii():
            return text
    except (TypeError, UnicodeEncodeError):
        pass
    return _encoder.encode(value).encode()


def expect(value: object, kind: type[T], what: str) -> T:
    if type(value) is not kind:
        found = "missing" if value is None else _KINDS.get(type(value)) or brief(value)
        raise InvalidRequest(f"{what} must be {_KINDS[kind]}, but is {found}")
    return value


def member(parent: dict[str, Any], name: str, default: T) -> T:
    """An optional member, which must be of its default's kind."""
    value = parent.get(name)
    return default if value is None else expect(value, type(default), repr(name))


def array_from_json(data: object, datatype: object) -> Array:
    """An array in the shape in which the data is nested. Raises `ValueError`."""
    if type(datatype) is not str or datatype not in ITEM_SIZES:
        raise ValueError(f"has the unknown datatype {brief(datatype)}")
    try:
        return as_array(data, datatype)
    except ValueError:
        if datatype not in _FLOATS:
            raise
    try:
        return as_array(_with_numbers(data), datatype)
    except RecursionError:
        raise ValueError("nests too deeply") from None


def pack_flat(data: list[Any], datatype: object) -> bytes | None:
    """The quick way for a flat list of numbers that fit. None leaves it to `array_from_json`."""
    try:
        return struct.pack(f"<{len(data)}{_CODES[datatype]}", *data)
    except (KeyError, TypeError, OverflowError, struct.error):
        return None


def tensor_to_json(name: str, tensor: Tensor) -> list[Any]:
    """The tensor's elements in a flat list."""
    if code := _CODES.get(tensor.datatype):
        numbers = memoryview(tensor.data).cast(code).tolist()
        if math.isfinite(sum(numbers)):
            return numbers
    array = to_array(tensor).reshape(-1)
    if tensor.datatype == BYTES:
        try:
            return [element.decode() for element in array]
        except UnicodeDecodeError:
            raise InvalidRequest(
                f"output {name!r} is not UTF-8, so JSON cannot hold it; ask for it as binary data"
            ) from None
    if tensor.datatype == BF16:
        array = array.astype(np.float32)
    values: list[Any] = array.tolist()
    if tensor.datatype in _FLOATS and not np.isfinite(array).all():
        return list(map(plain, values))
    return values


def plain(value: object) -> object:
    """A number that is not finite becomes text."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _with_numbers(data: object) -> object:
    if type(data) is list:
        return [_with_numbers(item) for item in data]
    return _NOT_FINITE.get(data, data) if type(data) is str else data
