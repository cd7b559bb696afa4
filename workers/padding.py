"""Pads a batch's requests to one length and to an allowed size, and trims what comes back."""

import bisect
import dataclasses

import numpy as np

from ..core.config import ModelConfig
from ..core.convert import to_tensor
from ..core.errors import ModelError
from ..core.messages import Result, failure
from ..core.shapes import ANY, Shape
from ..core.tensor import Tensor, from_array, to_array
from .task import Task


class Padder:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._fills = {
            name: to_array(to_tensor(value, config.inputs[name].datatype))
            for name, value in config.pad.items()
        }

    def pad(self, tasks: list[Task]) -> list[Task]:
        """The same requests in the same order, and after them a filler if rows are lacking."""
        for name in self._fills.keys() & tasks[0].inputs.keys():
            shapes = {task.inputs[name].shape[1:] for task in tasks}
            if len(shapes) > 1:
                widest = tuple(map(max, zip(*shapes, strict=True)))
                tasks = [self._widened(task, name, widest) for task in tasks]
        if allowed := self._config.batching.allowed_rows:
            rows = sum(task.rows for task in tasks)
            if lacking := allowed[bisect.bisect_left(allowed, rows)] - rows:
                return [*tasks, tasks[0].padding(lacking)]
        return tasks

    def trim(self, task: Task, result: Result) -> Result:
        """`task` is as it was before padding. Free dimensions pair up in their order."""
        config = self._config
        for name, source in config.trim.items():
            if name not in result.outputs or source not in task.inputs:
                continue
            tensor, dims = result.outputs[name], config.outputs[name].full_dims
            lengths = _free_sizes(task.inputs[source].shape, config.inputs[source].full_model_dims)
            cuts = dict(zip(_free_axes(dims), lengths, strict=True))
            if len(tensor.shape) != len(dims) or any(tensor.shape[a] < n for a, n in cuts.items()):
                return failure(
                    ModelError(
                        f"{config}: output {name!r} has shape {list(tensor.shape)}, which cannot "
                        f"be trimmed to the length {lengths} of input {source!r}"
                    )
                )
            if any(tensor.shape[axis] > size for axis, size in cuts.items()):
                index = tuple(slice(cuts.get(axis)) for axis in range(len(dims)))
                result.outputs[name] = from_array(to_array(tensor)[index])
        return result

    def _widened(self, task: Task, name: str, row_shape: Shape) -> Task:
        tensor: Tensor = task.inputs[name]
        if tensor.shape[1:] == row_shape:
            return task
        fill = self._fills[name]
        array = np.empty((tensor.shape[0], *row_shape), fill.dtype)
        array[...] = fill
        array[tuple(map(slice, tensor.shape))] = to_array(tensor)
        return dataclasses.replace(task, inputs=task.inputs | {name: from_array(array)})


def _free_axes(full_dims: Shape) -> list[int]:
    return [axis for axis, dim in enumerate(full_dims) if axis and dim == ANY]


def _free_sizes(shape: Shape, full_dims: Shape) -> list[int]:
    return [shape[axis] for axis in _free_axes(full_dims)]
