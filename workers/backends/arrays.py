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
        """Join the tasks' rows into one array for each input, and add Triton's `batch_input`s.

        The arrays are on the device if the model takes them there. Shape tensors never are.
        """
        arrays = {}
        device = self.device if self.takes_gpu_inputs else _MAIN_MEMORY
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

    def unwrap_scalar_inputs(
        self, inputs: dict[str, Array], scalars: Iterable[str], tasks: list[Task]
    ) -> dict[str, Array]:
        """Make 0-d arrays of the inputs named in `scalars`, which Triton configures with dims of 1.

        In a batch of several requests such an input has several values, and a graph could apply one
        request's to another's rows. So that batch raises, and its requests are rerun separately.
        """
        for name in scalars:
            if name not in inputs:
                continue
            if inputs[name].size == 1:
                inputs[name] = inputs[name].reshape(())
            elif self.can_run_apart(tasks):
                raise self.fault(f"input {name!r} is a scalar in the graph, so it cannot batch")
        return inputs

    def wrap_scalar_outputs(self, outputs: dict[str, Array]) -> dict[str, Array]:
        """Give each 0-d output the dims of 1 with which Triton configures a scalar, if they fit."""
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
            self._scatter_batch_outputs(values, tasks, parts)
        for spec, array in self._checked_arrays(values):
            if spec.batched and len(array) != rows:
                raise self.fault(
                    f"output {spec.name!r} has {len(array)} rows but the batch has {rows}"
                )
            whole = self._tensor(spec, array)
            row_shape = whole.shape[1:]
            row_bytes = ITEM_SIZES[spec.datatype] * array.size // rows
            name, datatype, data = spec.name, spec.datatype, whole.data
            end = 0
            for task, outputs in zip(tasks, parts, strict=True):
                start, end = end, end + task.rows
                if name not in task.outputs:
                    continue
                if not spec.batched:
                    outputs[name] = whole
                    continue
                if task.rows == rows:
                    part = data
                elif datatype == BYTES:  # Its rows differ in size, so they are encoded again.
                    part = self._tensor(spec, array[start:end]).data
                else:
                    part = data[start * row_bytes : end * row_bytes]
                # A cohort's tensor has one member's shape, and the data of all its members.
                outputs[name] = as_tensor((datatype, (task.rows // task.count, *row_shape), part))
        return [
            Result(self._require_all_outputs(outputs, task), count=task.count)
            for outputs, task in zip(parts, tasks, strict=True)
        ]

    def own_outputs(self, values: Mapping[str, Any], task: Task) -> dict[str, Tensor]:
        """Outputs that were made for one request, and may have any number of rows."""
        outputs = {
            spec.name: self._tensor(spec, array)
            for spec, array in self._checked_arrays(values)
            if spec.name in task.outputs
        }
        return self._require_all_outputs(outputs, task)

    def _scatter_batch_outputs(
        self, values: dict[str, Any], tasks: list[Task], parts: list[dict[str, Tensor]]
    ) -> None:
        """Remove each of Triton's `batch_output`s from `values`, and share it out among `parts`.

        Such an output is flat. A task's source input gives the shape of that task's piece.
        """
        for item in self.config.document["batch_output"]:
            for name in values.keys() & item["target_name"]:
                spec = self.config.outputs[name]
                source = item["source_input"][0]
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
                    [(_, array)] = self._checked_arrays({name: piece.reshape(shape)})
                    if name in task.outputs:
                        outputs[name] = self._tensor(spec, array)

    def _checked_arrays(self, values: Mapping[str, Any]) -> list[tuple[TensorSpec, Array]]:
        """Make an array of each value that the model returned, and check it against its spec."""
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

    def _require_all_outputs(self, outputs: dict[str, Tensor], task: Task) -> dict[str, Tensor]:
        # An ensemble's step is not `pulled`. Its coordinator reports a missing output instead,
        # since it knows which tensor of the ensemble is left waiting.
        if len(outputs) < len(task.outputs) and task.pulled and not self.config.decoupled:
            name = next(name for name in task.outputs if name not in outputs)
            raise self.fault(f"output {name!r} was not returned")
        return outputs

    def _tensor(self, spec: TensorSpec, array: Array) -> Tensor:
        try:
            return reshape_output(self.config, spec, self.device.tensor(array))
        except ValueError as error:
            raise self.fault(f"output {spec.name!r} {error}") from None
