"""Checks a request against its model's configuration and puts it in the form the model expects."""

import functools
import math
from collections.abc import Hashable
from typing import TypeAlias

from msgspec import Struct

from .config import ModelConfig, TensorSpec
from .convert import to_tensor
from .errors import InvalidRequest
from .messages import Request
from .names import brief, suggest
from .shapes import ANY, Shape, fits, reshaped
from .tensor import Tensor, to_array

#: An input's name, datatype and shape.
_Input: TypeAlias = tuple[str, str, Shape]


class Normalized(Struct):
    """A request that has passed its checks, as a scheduler needs it."""

    #: The inputs, in the shapes that the model takes.
    inputs: dict[str, Tensor]
    #: The batch size, or 1 for a model that does not batch.
    rows: int
    #: Requests may share a batch only if these are equal.
    batch_key: Hashable
    #: Never empty: a request that names no outputs wants them all.
    outputs: tuple[str, ...]
    #: The priority level, which is 0 if the model has none.
    level: int
    #: How many positions a row has in the padded inputs' free dimensions.
    length: int


class Layout(Struct, eq=False):
    """All that follows from the names, datatypes and shapes of a request, and the outputs that it
    asks for. Requests that have the same `Layout` object agree in all of those.
    """

    rows: int
    batch_key: Hashable
    #: The inputs that the model takes in another shape than they came in, with that shape.
    #: `Normalized` explains the other fields.
    new_shapes: dict[str, Shape]
    outputs: tuple[str, ...]
    length: int


class Normalizer:
    """Checks one model's requests, and remembers the layouts that have passed."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self._shape_tensors = [name for name, s in config.inputs.items() if s.is_shape_tensor]
        # Traffic repeats a few signatures, so nearly every request is checked by one look-up.
        self._layout = functools.lru_cache(maxsize=1024)(self._work_out_layout)

    def __call__(self, request: Request) -> Normalized:
        """Raises `InvalidRequest`."""
        inputs = self._typed_inputs(request) if request.untyped else request.inputs
        layout = self.check(request, inputs)
        batch_key = layout.batch_key
        if new_shapes := layout.new_shapes:
            inputs = inputs | {name: inputs[name].with_shape(s) for name, s in new_shapes.items()}
        if self._shape_tensors:  # A batch has one value of each, so their data must agree too.
            batch_key = (batch_key, *(inputs.get(name) for name in self._shape_tensors))
        level = self.config.queueing.level(request.priority)
        return Normalized(inputs, layout.rows, batch_key, layout.outputs, level, layout.length)

    def check(self, request: Request, inputs: dict[str, Tensor]) -> Layout:
        """Check a request without reshaping it, which is all that a producer needs.

        `inputs` are the request's, with any untyped ones converted. Raises `InvalidRequest`.
        """
        signature = []
        for name, (datatype, shape, _) in inputs.items():
            signature.append((name, datatype, shape))
        layout = self._layout(request.outputs, *signature)
        if self.config.sequencing:
            self._check_sequence(request, layout.rows)
        return layout

    def _check_sequence(self, request: Request, rows: int) -> None:
        if not request.sequence_id:
            raise self._invalid("it is stateful, so it needs a sequence_id other than 0 or ''")
        if rows != 1:
            raise self._invalid(f"it is stateful, so a request must have 1 row, not {rows}")

    def _typed_inputs(self, request: Request) -> dict[str, Tensor]:
        """The inputs, with each untyped one converted to the datatype that the model declares."""
        inputs = dict(request.inputs)
        for name in inputs.keys() & request.untyped & self.config.inputs.keys():
            try:
                array, datatype = to_array(inputs[name]), self.config.inputs[name].datatype
                if array.size:
                    inputs[name] = to_tensor(array.tolist(), datatype)
                else:
                    inputs[name] = Tensor(datatype, array.shape, b"")
            except ValueError as error:
                raise self._invalid(f"input {name!r} {error}") from None
        return inputs

    def _work_out_layout(self, outputs: tuple[str, ...], *signature: _Input) -> Layout:
        self._check_names([name for name, _, _ in signature], outputs)
        rows: dict[str, int] = {}
        batch_key: list[tuple[str, Shape | None]] = []
        new_shapes: dict[str, Shape] = {}
        length = 0
        for name, datatype, shape in sorted(signature):
            spec = self.config.inputs[name]
            model_shape = self._model_shape(spec, datatype, shape)
            if model_shape != shape:
                new_shapes[name] = model_shape
            if spec.batched:
                rows[name] = shape[0]
            padded = name in self.config.pad
            if padded:
                free = (size for size, dim in zip(shape[1:], spec.dims, strict=True) if dim == ANY)
                length = max(length, math.prod(free))
            batch_key.append((name, None if spec.ragged or padded else model_shape[1:]))
        wanted = tuple(dict.fromkeys(outputs or self.config.outputs))
        return Layout(self._batch_size(rows), tuple(batch_key), new_shapes, wanted, length)

    def _check_names(self, inputs: list[str], outputs: tuple[str, ...]) -> None:
        config = self.config
        missing = [n for n, spec in config.inputs.items() if not spec.optional and n not in inputs]
        for name in inputs:
            if name not in config.inputs:
                hint = suggest(name, config.inputs)
                raise self._invalid(f"there is no input {brief(name)}; {hint}")
        if missing:
            raise self._invalid(f"required input {', '.join(map(repr, missing))} is missing")
        for name in outputs:
            if name not in config.outputs:
                hint = suggest(name, config.outputs)
                raise self._invalid(f"there is no output {brief(name)}; {hint}")

    def _model_shape(self, spec: TensorSpec, datatype: str, shape: Shape) -> Shape:
        """Check one input against its spec, and return the shape in which the model takes it."""
        if datatype != spec.datatype:
            raise self._invalid(f"input {spec.name!r} is {datatype} but must be {spec.datatype}")
        if spec.batched and spec.dims == (1,) and len(shape) == 1:
            shape = (*shape, 1)  # A plain list of values can only mean one for each row.
        if spec.batched and shape[:1] == (0,) and len(shape) == len(spec.full_dims):
            # An empty batch may come from a step that had no rows, and so gave 0 for each size
            # that it could not know. Where the spec fixes a size, that replaces the 0.
            sizes = zip(shape, spec.full_dims, strict=True)
            shape = tuple(size or (0 if dim == ANY else dim) for size, dim in sizes)
        if not fits(spec.full_dims, shape):
            note = " (the first dimension is the batch)" if spec.batched else ""
            raise self._invalid(
                f"input {spec.name!r} has shape {list(shape)} "
                f"but must have {list(spec.full_dims)}{note}"
            )
        return reshaped(shape, spec.full_dims, spec.full_model_dims)

    def _batch_size(self, rows: dict[str, int]) -> int:
        if not rows:
            return 1
        if len(set(rows.values())) > 1:
            sizes = ", ".join(f"{name!r} has {count}" for name, count in rows.items())
            raise self._invalid(f"all inputs must have the same number of rows, but {sizes}")
        name, count = next(iter(rows.items()))
        if count > self.config.max_batch_size and not self.config.batching.splits:
            raise self._invalid(
                f"input {name!r} has {count} rows but max_batch_size is "
                f"{self.config.max_batch_size}; split the request, raise max_batch_size "
                "or set batchline.split_large_requests"
            )
        return count

    def _invalid(self, problem: str) -> InvalidRequest:
        return InvalidRequest(f"{self.config}: {problem}")
