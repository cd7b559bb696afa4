"""Joins requests into one array for each input, and splits outputs back, checking them strictly."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ...core.cohorts import stacked
from ...core.config import TensorSpec
from ...core.datatypes import BYTES, ITEM_SIZES, datatype_of
from ...core.errors import InvalidRequest
from ...core.messages import Result
from ...core.outputs import output_problem, reshape_output
from ...core.shapes import fits
from ...core.tensor import Array, Tensor, as_tensor, from_array, to_array
from ..devices.base import Device
from ..scheduling.task import Task
from .base import Backend, Computed, Gathered
from .ragged import batch_input, scattered_shape

_MAIN_MEMORY = Device()


class ArrayBackend(Backend[Gathered, Computed]):
    """A backend whose model sees a batch as whole arrays."""

    #: Whether an output of another shape than the configured one is an error, or a single warning.
    strict_shapes = True

    def join_inputs(self, tasks: list[Task]) -> dict[str, Array]:
        """One array for each input, where the model takes it. Shape tensors stay in main memory."""
        arrays, device = {}, self.device if self.takes_gpu_inputs else _MAIN_MEMORY
        for name, first in tasks[0].inputs.items():
            spec = self.config.model_inputs[name]
            if spec.batched:
                tensors = [stacked(task.inputs[name], task.count) for task in tasks]
                arrays[name] = device.join(tensors, flatten=spec.ragged)
            else:  # The batch has one request, or all of its requests agree on this shape tensor.
                arrays[name] = to_array(first) if spec.is_shape_tensor else device.array(first)
        for item in self.config.document["batch_input"]:
            array = device.array(from_array(batch_input(item, tasks)))
            arrays |= dict.fromkeys(item["target_name"], array)
        return arrays

    def decoded(self, name: str, array: Array) -> Array:
        """A BYTES input as text, for libraries whose strings are text."""
        try:
            texts = np.fromiter((element.decode() for element in array.flat), object, array.size)
        except UnicodeDecodeError:
            raise InvalidRequest(f"{self.config}: input {name!r} is not UTF-8") from None
        return texts.reshape(array.shape)

    def wanted_outputs(self, tasks: list[Task]) -> list[str]:
        """The outputs that any of the tasks asks for, in the configuration's order."""
        wanted = {name for task in tasks for name in task.outputs}
        return [name for name in self.config.model_outputs if name in wanted]

    def can_run_apart(self, tasks: list[Task]) -> bool:
        """Whether the batch has several requests, and would be run in halves if it raised."""
        return not self.config.stateful and sum(t.count for t in tasks if not t.filler) > 1

    def with_scalars_bare(
        self, inputs: dict[str, Array], scalars: Iterable[str], tasks: list[Task]
    ) -> dict[str, Array]:
        """The inputs that a graph takes as `scalars` lose the dims of 1 that Triton gives them.

        A graph could apply one request's scalar to another's rows. So such a batch raises, and its
        requests run one at a time.
        """
        for name in scalars:
            if name not in inputs:
                continue
            if inputs[name].size == 1:
                inputs[name] = inputs[name].reshape(())
            elif self.can_run_apart(tasks):
                raise self.fault(f"input {name!r} is a scalar in the graph, so it cannot batch")
        return inputs

    def with_scalars_shaped(self, outputs: dict[str, Array]) -> dict[str, Array]:
        """Triton spells a scalar with dims of 1, so a scalar that is configured so gets them."""
        for name, array in outputs.items():
            if not array.ndim:
                dims = self.config.model_outputs[name].full_model_dims
                if fits(dims, ones := (1,) * len(dims)):
                    outputs[name] = array.reshape(ones)
        return outputs

    def split_outputs(self, values: Mapping[str, Any], tasks: list[Task]) -> list[Result]:
        """Each task's rows of the batch's outputs."""
        rows = sum([task.rows for task in tasks])
        parts: list[dict[str, Tensor]] = [{} for _ in tasks]
        if self.config.document["batch_output"]:
            values = dict(values)
            self._scatter_flat(values, tasks, parts)
        for spec, array in self._checked(values):
            if spec.batched and len(array) != rows:
                raise self.fault(
                    f"output {spec.name!r} has {len(array)} rows but the batch has {rows}"
                )
            whole = self._tensor(spec, array)
            row_shape, row_bytes = whole.shape[1:], ITEM_SIZES[spec.datatype] * array.size // rows
            name, datatype, data, end = spec.name, spec.datatype, whole.data, 0
            for task, outputs in zip(tasks, parts, strict=True):
                start, end = end, end + task.rows
                if name not in task.outputs:
                    continue
                if not spec.batched:
                    outputs[name] = whole
                    continue
                if task.rows == rows:
                    part = data
                elif datatype == BYTES:
                    part = self._tensor(spec, array[start:end]).data
                else:
                    part = data[start * row_bytes : end * row_bytes]
                outputs[name] = as_tensor((datatype, (task.rows // task.count, *row_shape), part))
        return [
            Result(self._complete(outputs, task), count=task.count)
            for outputs, task in zip(parts, tasks, strict=True)
        ]

    def own_outputs(self, values: Mapping[str, Any], task: Task) -> dict[str, Tensor]:
        """Outputs that were made for one request, and may have any number of rows."""
        wanted = [(spec, a) for spec, a in self._checked(values) if spec.name in task.outputs]
        return self._complete({spec.name: self._tensor(spec, a) for spec, a in wanted}, task)

    def _scatter_flat(
        self, values: dict[str, Any], tasks: list[Task], parts: list[dict[str, Tensor]]
    ) -> None:
        """Move each `batch_output` from `values` into the parts."""
        for item in self.config.document["batch_output"]:
            for name in values.keys() & item["target_name"]:
                spec, source = self.config.outputs[name], item["source_input"][0]
                try:
                    flat = self.device.adopt(values.pop(name), spec.datatype).reshape(-1)
                    shapes = [scattered_shape(spec, task.inputs[source].shape) for task in tasks]
                    ends = list(itertools.accumulate(map(math.prod, shapes)))
                    if ends[-1] != flat.size:
                        raise ValueError(
                            f"has {flat.size} elements but {source!r} calls for {ends[-1]}"
                        )
                except ValueError as error:
                    raise self.fault(f"output {name!r} {error}") from None
                pieces = [flat[start:end] for start, end in itertools.pairwise([0, *ends])]
                for task, outputs, piece, shape in zip(tasks, parts, pieces, shapes, strict=True):
                    [(_, array)] = self._checked({name: piece.reshape(shape)})
                    if name in task.outputs:
                        outputs[name] = self._tensor(spec, array)

    def _checked(self, values: Mapping[str, Any]) -> list[tuple[TensorSpec, Array]]:
        checked = []
        for name, value in values.items():
            spec = self.config.model_outputs.get(name)
            try:
                array = self.device.adopt(value, spec.datatype if spec else None)
            except ValueError as error:
                raise self.fault(f"output {name!r} {error}") from None
            datatype = datatype_of(array.dtype) or str(array.dtype)
            if problem := output_problem(self.config, name, datatype, array.shape):
                usable = spec and spec.datatype == datatype and array.ndim >= spec.batched
                if self.strict_shapes or not usable:
                    raise self.fault(problem)
                self.warn_once(name, problem)
            checked.append((self.config.model_outputs[name], array))
        return checked

    def _complete(self, outputs: dict[str, Tensor], task: Task) -> dict[str, Tensor]:
        # For a step, the coordinator reports a gap: it knows which tensor is left waiting.
        if len(outputs) < len(task.outputs) and task.pulled and not self.config.decoupled:
            name = next(name for name in task.outputs if name not in outputs)
            raise self.fault(f"output {name!r} was not returned")
        return outputs

    def _tensor(self, spec: TensorSpec, array: Array) -> Tensor:
        try:
            return reshape_output(self.config, spec, self.device.tensor(array))
        except ValueError as error:
            raise self.fault(f"output {spec.name!r} {error}") from None
