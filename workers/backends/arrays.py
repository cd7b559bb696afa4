"""Joins requests into one array for each input, and splits outputs back, checking them strictly."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ...core.config import TensorSpec
from ...core.convert import as_array
from ...core.datatypes import BYTES, ITEM_SIZES, datatype_of
from ...core.outputs import output_problem, reshape_output
from ...core.tensor import Array, Tensor, as_tensor, from_array, join, to_array
from ..task import Task
from .base import Backend

Gathered = TypeVar("Gathered")
Computed = TypeVar("Computed")


class ArrayBackend(Backend[Gathered, Computed]):
    """A backend whose model sees a batch as whole arrays."""

    def join_inputs(self, tasks: list[Task]) -> dict[str, Array]:
        arrays = {}
        for name, first in tasks[0].inputs.items():
            spec = self.config.inputs[name]
            if spec.batched:
                arrays[name] = join([task.inputs[name] for task in tasks], flatten=spec.ragged)
            else:  # There is only one request, or it is a shape tensor and they all agree.
                arrays[name] = to_array(first)
        return arrays

    def split_outputs(
        self, values: Mapping[str, Any], tasks: list[Task]
    ) -> list[dict[str, Tensor]]:
        """Each task's rows of the batch's outputs."""
        rows = sum([task.rows for task in tasks])
        parts: list[dict[str, Tensor]] = [{} for _ in tasks]
        for spec, array in self._checked(values, tasks):
            if spec.batched and len(array) != rows:
                raise self.fault(
                    f"output {spec.name!r} has {len(array)} rows but the batch has {rows}"
                )
            whole = self._tensor(spec, array)
            row_shape, row_bytes = whole.shape[1:], ITEM_SIZES[spec.datatype] * array.size // rows
            end = 0
            for task, outputs in zip(tasks, parts, strict=True):
                start, end = end, end + task.rows
                if spec.name not in task.outputs:
                    continue
                if not spec.batched or task.rows == rows:
                    outputs[spec.name] = whole
                elif spec.datatype == BYTES:
                    outputs[spec.name] = self._tensor(spec, array[start:end])
                else:
                    data = whole.data[start * row_bytes : end * row_bytes]
                    outputs[spec.name] = as_tensor((spec.datatype, (task.rows, *row_shape), data))
        return parts

    def own_outputs(self, values: Mapping[str, Any], task: Task) -> dict[str, Tensor]:
        """Outputs that were made for one request, and may have any number of rows."""
        return {
            spec.name: self._tensor(spec, array)
            for spec, array in self._checked(values, [task])
            if spec.name in task.outputs
        }

    def _checked(
        self, values: Mapping[str, Any], tasks: list[Task]
    ) -> list[tuple[TensorSpec, Array]]:
        checked = []
        for name, value in values.items():
            spec = self.config.outputs.get(name)
            try:
                array = as_array(value, spec.datatype if spec else None)
            except ValueError as error:
                raise self.fault(f"output {name!r} {error}") from None
            datatype = datatype_of(array.dtype) or str(array.dtype)
            if problem := output_problem(self.config, name, datatype, array.shape):
                raise self.fault(problem)
            checked.append((self.config.outputs[name], array))
        for name in self.config.outputs.keys() - values.keys():
            # For a step, the coordinator reports this: it knows which tensor is left waiting.
            if any(task.pulled and name in task.outputs for task in tasks):
                raise self.fault(f"output {name!r} was not returned")
        return checked

    def _tensor(self, spec: TensorSpec, array: Array) -> Tensor:
        try:
            return reshape_output(self.config, spec, from_array(array))
        except ValueError as error:
            raise self.fault(f"output {spec.name!r} {error}") from None
