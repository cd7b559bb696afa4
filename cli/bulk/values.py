"""Turns one row's value for an input into an array. Faults are raised as `ValueError`."""

import ast
import base64
import contextlib
import decimal
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.config import TensorSpec
from ...core.convert import as_array
from ...core.datatypes import BYTES, numpy_dtype
from ...core.names import brief
from ...core.shapes import ANY, fits
from ...core.tensor import Array
from .numbers import Notation
from .rows import Arrays

_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
#: One string in a list that Python or numpy has printed: 'a', b"a" or np.str_('a'). `gap` is the
#: space before the next string, where numpy prints no comma.
_PRINTED_TEXT = re.compile(
    r"""(?P<call>np\.(?:str|bytes)_\()?
    (?P<literal>b?(?P<quote>['"])(?:\\.|(?!(?P=quote))[^\\\n])*+(?P=quote)?)
    (?(call)\))
    (?P<gap>\s+(?=b?['"]))?""",
    re.VERBOSE,
)
_PRINTED_NULL = re.compile(r"None|<NA>|nan|np\.float64\(nan\)")


def row_inputs(
    specs: Mapping[str, TensorSpec],
    values: Mapping[str, Sequence[Any]],
    convert: Callable[[Any, TensorSpec], object],
) -> Arrays:
    """`values` has an item for each of an input's columns. `convert` gives None for no value."""
    inputs = {}
    for name, items in values.items():
        spec = specs[name]
        try:
            parts = [convert(item, spec) for item in items]
            if spec.optional and all(part is None for part in parts):
                continue
            if ANY in spec.dims and len(items) == 1:
                _check_one_number(items[0], parts[0])
            if ANY in spec.dims:  # A short row leaves its last columns empty.
                while len(parts) > 1 and parts[-1] is None:
                    parts.pop()
            if any(part is None for part in parts):
                raise ValueError("has no value" if len(parts) == 1 else "lacks one of its values")
            inputs[name] = _shaped(_typed(parts, spec.datatype), spec)
        except ValueError as error:
            raise ValueError(f"input {name!r} {error}") from None
        except RecursionError:
            raise ValueError(f"input {name!r} nests too deeply") from None
    return inputs


def block_input(columns: Sequence[Array], spec: TensorSpec, notation: Notation) -> Array:
    """What `row_inputs` makes of each row of these arrays of numbers, for all rows at once."""
    parts: list[Any] = [from_array(column, spec, notation) for column in columns]
    block: Array = parts[0] if len(parts) == 1 else np.stack(parts, axis=1)
    return block.reshape(len(block), *_shaped(block[0, ...], spec).shape)


def fixed_elements(dims: Sequence[int]) -> int:
    """How many elements a row has if each size that may vary is 1."""
    return math.prod(size for size in dims if size != ANY)


def from_cell(cell: str | None, spec: TensorSpec, notation: Notation) -> object:
    """A text cell as bytes, a number, a bool or a list, for this input. None for no value."""
    if cell is None:
        return None
    if spec.datatype == BYTES:
        if cell.startswith("[") and any(size != 1 for size in spec.dims):
            with contextlib.suppress(ValueError):
                return from_json(json.loads(cell), spec, notation)
            if _is_printed_list(cell):
                return from_json(_printed_list(cell), spec, notation)
        return _encoded(cell) if cell or not spec.optional else None
    if not (cell := cell.strip()):
        return None
    if spec.datatype == "BOOL" and cell.lower() in _TRUTHS:
        return _TRUTHS[cell.lower()]
    if not cell.startswith("["):
        return notation.parse(cell, whole=spec.datatype == "BOOL" or "INT" in spec.datatype)
    try:
        value = json.loads(cell)
    except ValueError as error:
        raise ValueError(f"holds {brief(cell)}, which is not a JSON list: {error}") from None
    return from_json(value, spec, notation)


def from_json(value: Any, spec: TensorSpec, notation: Notation) -> object:
    if type(value) is list:
        return [from_json(item, spec, notation) for item in value]
    if spec.datatype == BYTES:
        if type(value) is dict and type(encoded := value.get("base64")) is str:
            try:
                return base64.b64decode(encoded, validate=True)
            except ValueError:
                raise ValueError(f"holds {brief(encoded)}, which is not base64") from None
        return _encoded(value) if type(value) is str else value
    if type(value) is decimal.Decimal:  # Parquet has these.
        return int(value) if value == int(value) else float(value)
    if type(value) is str:
        return from_cell(value, spec, notation)
    # Beyond 2**53, the digits that were written may be gone already.
    if type(value) is float and "INT" in spec.datatype and abs(value) <= 2**53:
        return int(value) if value.is_integer() else value
    return value


def from_array(value: Any, spec: TensorSpec, notation: Notation) -> object:
    """Converts as a list would be converted, without making one."""
    array = np.asarray(value)
    if spec.datatype == BYTES or array.dtype.kind not in "biuf":
        return from_json(array.tolist(), spec, notation)
    dtype = numpy_dtype(spec.datatype)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, copy=False)
    exact = dtype.kind in "biu"
    survived = converted == array if exact else np.isfinite(converted) == np.isfinite(array)
    if not survived.all():
        raise ValueError(f"holds {array[~survived].flat[0]}, which does not fit {spec.datatype}")
    return converted


def _check_one_number(cell: object, value: object) -> None:
    """Refuses a cell such as "1 234" for an input of variable size: it may be two numbers."""
    if isinstance(cell, str) and type(value) in (int, float) and " " in cell.strip():
        raise ValueError(
            f"holds {brief(cell)}, which may be one number or several; "
            "write it without spaces, or as a JSON list"
        )


def _is_printed_list(cell: str) -> bool:
    """Whether it is texts as pandas saves them: `['a', 'b']`, or from an array, `['a' 'b']`."""
    rest, texts = _PRINTED_TEXT.subn("", cell)
    rest, nulls = _PRINTED_NULL.subn("", rest)
    # With strings and nulls gone, only brackets, commas, numbers and numpy's "..." may be left.
    return texts + nulls > 0 and re.fullmatch(r"[][,.\s\d-]*]", rest) is not None


def _printed_list(cell: str) -> object:
    def as_json(text: re.Match[str]) -> str:
        if type(value := ast.literal_eval(text["literal"])) is bytes:
            value = {"base64": base64.b64encode(value).decode()}
        return json.dumps(value) + ("," if text["gap"] else "")

    try:
        return json.loads(_PRINTED_TEXT.sub(as_json, cell))
    except (ValueError, SyntaxError):
        raise ValueError(
            f"holds {brief(cell)}, which looks like a list with items missing; save it as JSON"
        ) from None


def _encoded(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds bytes that are not text in the file's --encoding") from None


def _typed(parts: list[Any], datatype: str) -> Array:
    """One array from the converted values of an input's columns."""
    if len(parts) == 1 and isinstance(parts[0], np.ndarray):
        return parts[0]
    if all(isinstance(part, np.ndarray) and part.shape == parts[0].shape for part in parts):
        return np.asarray(parts)
    parts = [part.tolist() if isinstance(part, np.ndarray) else part for part in parts]
    value = parts[0] if len(parts) == 1 else parts
    if datatype != BYTES:
        return as_array(value, datatype)
    array = np.array(value, object)
    for element in array.flat:
        if type(element) is not bytes:
            raise ValueError(f"holds {brief(element)}, but BYTES takes text")
    return array


def _shaped(array: Array, spec: TensorSpec) -> Array:
    """Flat values fill the dims in order. Others may only gain or lose leading sizes of one."""
    dims, shape = spec.dims, array.shape
    if len(shape) <= 1 and dims.count(ANY) <= 1:
        fixed = fixed_elements(dims)
        if array.size == fixed or (ANY in dims and fixed and array.size % fixed == 0):
            return array.reshape(dims)
    while len(shape) > len(dims) and shape[0] == 1:
        shape = shape[1:]
    shape = (1,) * (len(dims) - len(shape)) + shape
    if not fits(dims, shape):
        found = f"shape {list(array.shape)}" if array.ndim else "one value"
        raise ValueError(f"has {found} but a row must have shape {list(dims)}")
    return array.reshape(shape)
