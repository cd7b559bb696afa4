"""Pads a batch's requests to one length and to an allowed size, and trims what comes back."""

import bisect

import numpy as np
from msgspec.structs import replace

from ...core.config import ModelConfig
from ...core.convert import to_tensor
from ...core.errors import ModelError
from ...core.messages import Result, failure
from ...core.shapes import ANY, Shape
from ...core.tensor import Tensor, to_array
from ..devices.base import Device
from ..scheduling.task import Task


class Padder:
    """Works on each tensor where it is: in main memory, or on the GPU."""

    def __init__(self, config: ModelConfig, device: Device) -> None:
        self._config, self._device = config, device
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
                return [*tasks, tasks[0].padding(lacking, self._repeated)]
        return tasks

    def trim(self, task: Task, result: Result) -> Result:
        """Cut outputs back to the lengths of their inputs in `task`, which must be unpadded.

        The n-th free (-1) dimension of an output is cut to the size of its input's n-th.
        """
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
                array = self._device.array_in_place(tensor)
                result.outputs[name] = self._device.tensor(array[index])
        return result

    def _widened(self, task: Task, name: str, row_shape: Shape) -> Task:
        tensor: Tensor = task.inputs[name]
        if tensor.shape[1:] == row_shape:
            return task
        fill, device = self._fills[name], self._device
        xp = device.xp if device.is_on_gpu(tensor) else np
        array = xp.empty((tensor.shape[0], *row_shape), fill.dtype)
        array[...] = fill
        array[tuple(map(slice, tensor.shape))] = device.array_in_place(tensor)
        return replace(task, inputs=task.inputs | {name: device.tensor(array)})

    def _repeated(self, row: Tensor, count: int) -> Tensor:
        if self._device.is_on_gpu(row):
            return self._device.tensor(self._device.join([row] * count))
        return Tensor(row.datatype, (count, *row.shape[1:]), bytes(row.data) * count)


def _free_axes(full_dims: Shape) -> list[int]:
    """The axes that may have any size, apart from the batch's."""
    return [axis for axis, dim in enumerate(full_dims) if axis and dim == ANY]


def _free_sizes(shape: Shape, full_dims: Shape) -> list[int]:
    return [shape[axis] for axis in _free_axes(full_dims)]
