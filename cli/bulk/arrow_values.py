"""Turns batches of Arrow data into a model's inputs, with no Python object for each number."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.config import TensorSpec
from ...core.datatypes import BYTES
from ...core.shapes import fits
from ...core.tensor import Array
from .numbers import Notation
from .rows import Arrays
from .values import block_input, from_array, from_json, row_inputs


class ArrowBlock:
    """The inputs of one batch's rows."""

    def __init__(
        self,
        arrays: Mapping[str, Sequence[Any]],
        specs: Mapping[str, TensorSpec],
        notation: Notation,
    ) -> None:
        """`arrays` has each input's columns."""
        self._specs = specs
        self._convert = functools.partial(_from_arrow, notation=notation)
        self._cells = {
            name: [_cells(a, specs[name]) for a in group] for name, group in arrays.items()
        }
        #: The inputs that could be converted for the whole batch at once. The others stay in
        #: `_cells` and are converted row by row, so that a bad value fails only its own row.
        self._whole: Arrays = {}
        for name, columns in list(self._cells.items()):
            if specs[name].datatype != BYTES and all(type(c) is np.ndarray for c in columns):
                with contextlib.suppress(ValueError):
                    self._whole[name] = block_input(columns, specs[name], notation)
                    del self._cells[name]

    def inputs(self, index: int) -> Arrays:
        """Raises `ValueError`."""
        inputs = {name: block[index, ...] for name, block in self._whole.items()}
        if self._cells:
            values = {
                name: [cells[index] for cells in group] for name, group in self._cells.items()
            }
            inputs |= row_inputs(self._specs, values, self._convert)
        return inputs


def as_python(array: Any) -> list[Any]:
    """An Arrow array as a list. Times become text, since Python's own stop at microseconds."""
    if isinstance(array.type, pa.FixedShapeTensorType):
        rows = as_python(array.storage)
        return [row and _tensors(np.array([row], object), array.type)[0].tolist() for row in rows]
    if (kind := _retyped(array.type, _time_as_text)) != array.type:
        array = array.cast(kind)
    values: list[Any] = array.to_pylist()
    return values


def without_dictionaries(kind: Any) -> Any:
    return _retyped(kind, lambda each: each.value_type if pa.types.is_dictionary(each) else each)


def _time_as_text(kind: Any) -> Any:
    return pa.string() if pa.types.is_timestamp(kind) or pa.types.is_time(kind) else kind


def _retyped(kind: Any, change: Callable[[Any], Any]) -> Any:
    """The same type, with `change` applied at every depth."""
    kind = change(kind)
    fields = [kind.field(at) for at in range(kind.num_fields)]
    changed = [field.with_type(_retyped(field.type, change)) for field in fields]
    if changed == fields:
        return kind
    if pa.types.is_map(kind):
        return pa.map_(*changed[0].type)
    return pa.struct(changed) if pa.types.is_struct(kind) else pa.large_list(changed[0])


def _from_arrow(value: Any, spec: TensorSpec, notation: Notation) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return from_array(value, spec, notation)
    return from_json(value, spec, notation)


def _cells(array: Any, spec: TensorSpec) -> Any:
    """Something that gives each row's value by its index: one array, if the rows are alike."""
    if isinstance(array, pa.FixedShapeTensorArray):
        array = _fitted_tensors(array, spec.dims)
    elif isinstance(array, pa.ExtensionArray):
        array = array.storage
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    numbers = _numbers(array)
    return as_python(array) if numbers is None else numbers


def _fitted_tensors(array: Any, dims: Sequence[int]) -> Any:
    """Reshapes a column of fixed-shape tensors towards an input's `dims`, where that is safe.

    Tensors that are not permuted may fill a flat input, or gain or lose dimensions of 1.
    """
    kind = array.type
    if kind.permutation and kind.permutation != sorted(kind.permutation):
        return array
    if len(dims) <= 1:
        return array.storage
    sizes = [size for size in kind.shape if size != 1]
    if not fits(tuple(size for size in dims if size != 1), tuple(sizes)):
        return array
    fitted = pa.fixed_shape_tensor(kind.value_type, [1 if d == 1 else sizes.pop(0) for d in dims])
    return pa.ExtensionArray.from_storage(fitted, array.storage)


def _numbers(array: Any) -> Array | list[Any] | None:
    """A column as one numpy array, or as a list of arrays if its rows differ in length.

    None unless the values are numbers, or lists of them, with no nulls.
    """
    kind = array.type
    if array.null_count or not len(array):
        return None
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return _view(array)
    if isinstance(kind, pa.FixedShapeTensorType):
        rows = _numbers(array.storage)
        return _tensors(rows, kind) if isinstance(rows, np.ndarray) else None
    if pa.types.is_fixed_size_list(kind):
        offsets = np.arange(len(array) + 1) * kind.list_size
        flat = array.values.slice(array.offset * kind.list_size, offsets[-1])
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        offsets = _view(array.offsets)
        flat = array.values.slice(offsets[0], offsets[-1] - offsets[0])
        offsets = offsets - offsets[0]
    else:
        return None
    if not isinstance(items := _numbers(flat), np.ndarray):
        return None
    if (np.diff(offsets) == offsets[1]).all():
        return items.reshape(len(array), offsets[1], *items.shape[1:])
    return [items[start:end] for start, end in itertools.pairwise(offsets.tolist())]


def _tensors(rows: Array, kind: Any) -> Array:
    """Gives flat rows the shape of the tensor type `kind`, then applies its permutation."""
    order = kind.permutation or range(len(kind.shape))
    return rows.reshape(len(rows), *kind.shape).transpose(0, *(at + 1 for at in order))


def _view(array: Any) -> Array:
    """Numbers as a numpy view. `to_numpy` imports pandas, which is slower than many a run."""
    kind = array.type
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    dtype = np.dtype(f"<{letter}{kind.byte_width}")
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
