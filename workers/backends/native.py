"""Runs a subclass of `batchline.Model`."""

import copy
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from ...core.messages import Result, check_parameters, failure
from ...core.model import Model, ModelRequest
from ...core.tensor import Array
from ..spec import InstanceSpec
from ..task import Task
from .arrays import ArrayBackend
from .base import OutputError, as_model_error

_Batch: TypeAlias = tuple[dict[str, Array], tuple[ModelRequest, ...]]


class NativeBackend(ArrayBackend[_Batch, Any]):
    def __init__(self, spec: InstanceSpec, model_class: type[Model]) -> None:
        super().__init__(spec)
        self._model = model = model_class()
        model.config = copy.deepcopy(spec.config.document)
        model.directory, model.device, model.xp = spec.directory, "cpu", np
        model.load()

    def gather(self, tasks: list[Task]) -> _Batch:
        requests = []
        end = 0
        for task in tasks:
            start, end = end, end + task.rows
            rows = slice(start, end) if self.config.max_batch_size else slice(None)
            requests.append(ModelRequest(task.request, task.inputs, rows))
        return self.join_inputs(tasks), tuple(requests)

    def compute(self, inputs: _Batch) -> Any:
        arrays, requests = inputs
        return self._model.predict(arrays, list(requests))

    def scatter(self, inputs: _Batch, outputs: Any, tasks: list[Task]) -> list[Result]:
        if isinstance(outputs, Mapping):
            results = [Result(part) for part in self.split_outputs(outputs, tasks)]
        elif not isinstance(outputs, list | tuple):
            raise self.fault(f"predict must return a dict or a list, not {type(outputs).__name__}")
        elif len(outputs) != len(tasks):
            raise self.fault(f"predict returned {len(outputs)} results for {len(tasks)} requests")
        else:
            results = [self._own_result(*pair) for pair in zip(outputs, tasks, strict=True)]

        for request, result in zip(inputs[1], results, strict=True):
            if request.response_parameters:
                try:
                    check_parameters(request.response_parameters)
                except ValueError as error:
                    raise self.fault(f"response {error}") from None
                result.parameters = dict(request.response_parameters)
        return results

    def unload(self) -> None:
        self._model.unload()

    def _own_result(self, returned: object, task: Task) -> Result:
        if isinstance(returned, Mapping):
            try:
                return Result(self.own_outputs(returned, task))
            except OutputError as error:
                returned = error
        if not isinstance(returned, Exception):
            kind = type(returned).__name__
            returned = self.fault(f"predict's list must hold dicts or exceptions, not {kind}")
        return failure(as_model_error(self.config, returned))
