"""Builds Arrow arrays from the tensors of many rows.

They are made from buffers: `pyarrow.array` takes an object for each number, and imports pandas.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.config import TensorSpec
from ...core.datatypes import BF16, BYTES, numpy_dtype
from ...core.shapes import ANY, Shape
from ...core.tensor import Array, Tensor, join, to_array, zeros

#: Datatypes that are written as FP32: Parquet has no BF16, and few of its readers know FP16.
_WIDENED = ("FP16", BF16)


class OutputColumn:
    """One output's type, which `survey` learns from every row before `array` makes the first."""

    def __init__(self, spec: TensorSpec, *, may_be_scalar: bool) -> None:
        self._datatype = spec.datatype
        self._may_be_scalar = may_be_scalar
        #: Whether every BYTES element so far is UTF-8. If not, the column is binary.
        self._is_text = True
        #: Each size that all rows share, or else `ANY`. As declared, until a row has the output.
        self._dims: Shape = tuple(spec.dims)
        self._last_shape: Shape | None = None
        self._is_sometimes_absent = False

    @property
    def pads_failures(self) -> bool:
        """Whether a failed row has a list of NaN or of nulls, and not a null."""
        return bool(self._levels) and self._levels[0] != ANY

    @property
    def filler_bytes(self) -> int:
        """The most that the elements or the empty lists of a failed row take."""
        return 8 * math.prod(itertools.takewhile(lambda size: size != ANY, self._levels))

    @property
    def type(self) -> Any:
        kind = self._element_type
        for size in reversed(self._levels):
            kind = pa.list_(kind, size)
        return kind

    def survey(self, tensor: Sequence[Any] | None) -> None:
        """Fits the type to a successful row's tensor, which is None if the model left it out."""
        if tensor is None:
            self._is_sometimes_absent = True
            return
        datatype, shape, _ = tensor
        if shape != self._last_shape:
            dims = shape if self._last_shape is None else self._dims
            rank = max(len(dims), len(shape))
            pairs = zip(_padded(dims, rank), _padded(shape, rank), strict=True)
            self._dims = tuple(size if size == other else ANY for size, other in pairs)
            self._last_shape = shape
        if datatype == BYTES and self._is_text:
            try:
                for element in to_array(Tensor(*tensor)).flat:
                    element.decode()
            except UnicodeDecodeError:
                self._is_text = False

    def array(self, tensors: Sequence[Sequence[Any] | None]) -> Any:
        """A row with no tensor is null, unless it is a list of a fixed size.

        Most releases of pyarrow cannot read a file in which such a list is null, so its elements
        are instead. Floats are NaN, since one null makes DuckDB's vector functions refuse them all.
        """
        levels = self._levels
        filler = zeros(self._datatype, tuple(max(size, 0) for size in levels))
        filled = [filler if tensor is None else tensor for tensor in tensors]
        present = np.array([tensor is not None for tensor in tensors])
        rank = len(levels)
        shapes = np.array([_padded(shape, rank) for _, shape, _ in filled], np.int64)
        counts = shapes.prod(axis=1)
        flat = join([Tensor(*tensor) for tensor in filled], flatten=True)
        valid = None if present.all() else present.repeat(counts)
        if valid is not None and rank and pa.types.is_floating(self._element_type):
            flat[~valid], valid = np.nan, None
        array = self._elements(flat, valid)
        # Wrap the flat elements in one level of lists after another, from the innermost out.
        for depth in reversed(range(rank)):
            lengths = shapes[:, depth].repeat(shapes[:, :depth].prod(axis=1))
            buffers = [None]
            if levels[depth] == ANY:
                buffers = [None if depth else _bits(present), _offsets(lengths)]
            kind = pa.list_(array.type, levels[depth])
            array = pa.Array.from_buffers(kind, len(lengths), buffers, children=[array])
        return array

    @property
    def _levels(self) -> Shape:
        """The size of each level of lists. A list of a fixed size cannot be empty."""
        if self._may_be_scalar and all(size == 1 for size in self._dims):
            return ()
        levels = tuple(size or ANY for size in self._dims)
        # An output that the model left out must be null, since NaN with no error beside it would
        # pass for a result. Only a list of variable size can be null.
        return (ANY, *levels[1:]) if levels and self._is_sometimes_absent else levels

    @property
    def _element_type(self) -> Any:
        if self._datatype == BYTES:
            return pa.string() if self._is_text else pa.binary()
        widened = "FP32" if self._datatype in _WIDENED else self._datatype
        return pa.from_numpy_dtype(numpy_dtype(widened))

    def _elements(self, flat: Array, valid: Array | None) -> Any:
        if self._datatype == BYTES:
            buffers = _binary_buffers(flat.tolist())
        elif self._datatype == "BOOL":
            buffers = [_bits(flat)]
        else:
            buffers = [
                pa.py_buffer(flat.astype(np.float32) if self._datatype in _WIDENED else flat)
            ]
        validity = None if valid is None else _bits(valid)
        return pa.Array.from_buffers(self._element_type, len(flat), [validity, *buffers])


def numbers_array(numbers: range) -> Any:
    values = np.arange(numbers.start, numbers.stop, dtype=np.int64)
    return pa.Array.from_buffers(pa.int64(), len(values), [None, pa.py_buffer(values)])


def text_array(texts: Sequence[str | None]) -> Any:
    validity = _bits(np.array([text is not None for text in texts]))
    buffers = _binary_buffers([text.encode() if text else b"" for text in texts])
    return pa.Array.from_buffers(pa.string(), len(texts), [validity, *buffers])


def _padded(shape: Shape, rank: int) -> Shape:
    """The shape with leading dimensions added (of size 1) or dropped, so that it has this rank."""
    return shape if len(shape) == rank else ((1,) * rank + shape)[len(shape) :]


def _bits(flags: Array) -> Any:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _offsets(lengths: Array) -> Any:
    return pa.py_buffer(np.concatenate([[0], lengths.cumsum()]).astype(np.int32))


def _binary_buffers(elements: Sequence[bytes]) -> list[Any]:
    lengths = np.fromiter(map(len, elements), np.int64, len(elements))
    return [_offsets(lengths), pa.py_buffer(b"".join(elements))]
