"""Runs a subclass of `batchline.Model`."""

import copy
import itertools
from collections.abc import Generator, Mapping
from typing import Any, TypeAlias

from ...core.cohorts import join_results
from ...core.messages import Result, failure
from ...core.model import Model, ModelRequest
from ...core.outputs import OutputError
from ...core.tensor import Array
from ..scheduling.task import Task
from ..spec import InstanceSpec
from ..streams import ResponseStream
from .arrays import ArrayBackend
from .base import EXITS, as_model_error

#: The joined inputs, and a `ModelRequest` for each member of each task that is not a filler.
_Batch: TypeAlias = tuple[dict[str, Array], tuple[ModelRequest, ...]]


class NativeBackend(ArrayBackend[_Batch, Any]):
    """Owns a `batchline.Model`, and gives it whole arrays and a `ModelRequest` for each request."""

    def __init__(self, spec: InstanceSpec, model_class: type[Model]) -> None:
        super().__init__(spec)
        self._generators: dict[ResponseStream, Generator[None, None, None]] = {}
        self._model = model = model_class()
        model.config = copy.deepcopy(spec.config.document)
        model.directory = spec.directory
        model.device = self.device.name
        model.xp = self.device.xp
        model.load()

    def gather(self, tasks: list[Task]) -> _Batch:
        requests = []
        to_array = self.device.array
        max_batch_size = self.config.max_batch_size
        end = 0
        for task in tasks:
            member_rows = task.rows // task.count
            for position in range(task.count):
                start, end = end, end + member_rows
                if not task.filler:
                    rows = slice(start, end) if max_batch_size else slice(None)
                    requests.append(ModelRequest(task, rows, to_array, position))
        return self.join_inputs(tasks), tuple(requests)

    def compute(self, inputs: _Batch) -> Any:
        arrays, requests = inputs
        try:
            return self._model.predict(arrays, list(requests))
        except EXITS as raised:
            raise self.as_exception(raised) from None

    def scatter(self, inputs: _Batch, outputs: Any, tasks: list[Task]) -> list[Result]:
        """`predict` returns a dict of arrays for the whole batch, or an item for each request."""
        _, requests = inputs
        has_parameters = any(request.response_parameters for request in requests)
        if isinstance(outputs, Mapping):
            if not has_parameters:
                return self.split_outputs(outputs, tasks)
            # Each request may have parameters of its own, so cohorts are split into members.
            members = [member for task in tasks for member in task.members()]
            results = self.split_outputs(outputs, members)
        elif not isinstance(outputs, list | tuple):
            raise self.fault(f"predict must return a dict or a list, not {type(outputs).__name__}")
        elif len(outputs) != len(requests):
            raise self.fault(
                f"predict returned {len(outputs)} results for {len(requests)} requests"
            )
        else:
            returned = iter(outputs)
            results = [
                Result({}) if task.filler else self._result_of_item(next(returned), task)
                for task in tasks
                for _ in range(task.count)
            ]
        # There is now a result for each member. Add its parameters, and rejoin each cohort's.
        results_left, requests_left = iter(results), iter(requests)
        joined = []
        for task in tasks:
            of_members = list(itertools.islice(results_left, task.count))
            for result in () if task.filler else of_members:
                request = next(requests_left)
                result.parameters = self.response_parameters(request.response_parameters)
            joined += join_results(of_members)
        return joined

    def advance(self, streams: list[ResponseStream]) -> None:
        [stream] = streams
        if stream not in self._generators:
            self._generators[stream] = self._send_responses(stream)
        next(self._generators[stream], None)

    def release(self, stream: ResponseStream) -> None:
        if generator := self._generators.pop(stream, None):
            generator.close()

    def _send_responses(self, stream: ResponseStream) -> Generator[None, None, None]:
        """Run the model's `stream`, pausing after each response so that others get a turn."""
        arrays, [request] = self.gather([stream.task])
        responses = iter(self._model.stream(arrays, request))
        try:
            for values in responses:
                if not isinstance(values, Mapping):
                    raise self.fault(f"stream must yield dicts, not {type(values).__name__}")
                stream.send(self._next_response(values, request, stream.task))
                yield
        finally:
            if isinstance(responses, Generator):
                responses.close()
        stream.send(Result({}))

    def _next_response(
        self, values: Mapping[str, Any], request: ModelRequest, task: Task
    ) -> Result:
        """Make a stream's next response of `values`. It uses up the request's parameters."""
        outputs = self.own_outputs(values, task)
        parameters = self.response_parameters(request.response_parameters)
        request.response_parameters = {}
        return self.device.deliver_now(task, Result(outputs, None, parameters, final=False))

    def unload(self) -> None:
        self._model.unload()

    def _result_of_item(self, returned: object, task: Task) -> Result:
        """One request's result, from its item in the list that `predict` has returned."""
        if isinstance(returned, Mapping):
            try:
                return Result(self.own_outputs(returned, task))
            except OutputError as error:
                returned = error
        if not isinstance(returned, Exception):
            kind = type(returned).__name__
            returned = self.fault(f"predict's list must hold dicts or exceptions, not {kind}")
        return failure(as_model_error(self.config, returned))
