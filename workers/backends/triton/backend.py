"""Runs a `TritonPythonModel`, which sees a batch as a list of separate requests."""

import asyncio
import functools
import inspect
import json
import logging
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from ....core import errors
from ....core.messages import Result, failure
from ....core.outputs import output_problem, reshape_output
from ....core.shapes import Shape
from ....core.tensor import Array, Tensor, from_array
from ...spec import InstanceSpec
from ...streams import Stream
from ...task import Task
from ..base import Backend, as_model_error
from .pb_utils import InferenceRequest, InferenceResponse, ResponseSender, TritonError

log = logging.getLogger(__name__)

_ERRORS: dict[int, type[errors.BatchlineError]] = {
    TritonError.NOT_FOUND: errors.NotFound,
    TritonError.INVALID_ARG: errors.InvalidRequest,
    TritonError.UNAVAILABLE: errors.Unavailable,
    TritonError.UNSUPPORTED: errors.Unsupported,
    TritonError.ALREADY_EXISTS: errors.InvalidRequest,
    TritonError.CANCELLED: errors.Cancelled,
}


class TritonBackend(Backend[list[InferenceRequest], Any]):
    def __init__(self, spec: InstanceSpec, model_class: Any) -> None:
        super().__init__(spec)
        if not hasattr(model_class, "execute"):
            raise errors.ConfigError(f"TritonPythonModel in {spec.model_file} has no execute")
        if hasattr(model_class, "auto_complete_config"):
            log.warning("auto_complete_config is ignored in this release")
        if spec.config.document["batch_input"] or spec.config.document["batch_output"]:
            log.warning(
                "batch_input and batch_output are ignored: this model gets separate requests"
            )
        self._warned: set[str] = set()
        self._check = functools.lru_cache(maxsize=1024)(self._warn_if_unlike_config)
        self._runner = asyncio.Runner()
        self._model = model_class()
        if hasattr(self._model, "initialize"):
            self._model.initialize(
                {
                    "model_config": json.dumps(spec.config.document),
                    "model_instance_kind": spec.kind.removeprefix("KIND_"),
                    "model_instance_name": spec.name,
                    "model_instance_device_id": "0",
                    "model_repository": str(spec.model_directory),
                    "model_version": str(spec.version),
                    "model_name": spec.config.name,
                }
            )

    def gather(self, tasks: list[Task]) -> list[InferenceRequest]:
        return [InferenceRequest._of(task) for task in tasks]

    def compute(self, inputs: list[InferenceRequest]) -> Any:
        responses = self._model.execute(inputs)
        return self._runner.run(responses) if inspect.iscoroutine(responses) else responses

    def scatter(self, inputs: object, outputs: Any, tasks: list[Task]) -> list[Result]:
        if not isinstance(outputs, list | tuple):
            raise self.fault(f"execute must return a list, not {type(outputs).__name__}")
        if len(outputs) != len(tasks):
            raise self.fault(f"execute returned {len(outputs)} responses for {len(tasks)} requests")
        results = []
        for response, task in zip(outputs, tasks, strict=True):
            try:
                results.append(Result({}) if task.filler else self._result(response, task))
            except errors.ModelError as error:
                results.append(failure(error))
        return results

    def begin(self, streams: list[Stream]) -> list[tuple[Stream, Iterator[None]]]:
        requests = self.gather([stream.task for stream in streams])
        for request, stream in zip(requests, streams, strict=True):
            request._sender = ResponseSender(stream, functools.partial(self._send, stream))
        if self.compute(requests) is not None:
            raise self.fault("it is decoupled, so execute must send its responses and return None")
        for request, stream in zip(requests, streams, strict=True):
            # Once the model lets go of a sender, nothing could ever end its request.
            forgotten = self.fault("it dropped a request without sending the final flag")
            weakref.finalize(
                request._sender, stream.send, failure(as_model_error(self.config, forgotten))
            )
        return []

    def _send(self, stream: Stream, response: object, final: bool) -> None:
        try:
            result = Result({}) if response is None else self._result(response, stream.task)
        except errors.ModelError as error:
            result = failure(as_model_error(self.config, error))
        result.final = final or result.error is not None
        stream.send(result)

    def unload(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()
        self._runner.close()

    def _result(self, response: object, task: Task) -> Result:
        if not isinstance(response, InferenceResponse):
            raise self.fault(
                f"execute returned {type(response).__name__}, not an InferenceResponse"
            )
        if (error := response._error) is not None:
            kind = _ERRORS.get(error.code(), errors.ModelError)
            return failure(kind(f"{self.config}: {error.message()}"))
        outputs = {}
        for returned in response._tensors:
            name = returned._name
            spec = self.config.model_outputs.get(name)
            if spec is None:
                self._check(name, "", ())
            elif name in task.outputs:
                tensor = self._tensor(name, returned._array)
                self._check(name, tensor.datatype, tensor.shape)
                outputs[name] = reshape_output(self.config, spec, tensor)
        return Result(outputs, None, self.response_parameters(response._parameters))

    def _tensor(self, name: str, array: Array) -> Tensor:
        if array.dtype.hasobject:  # Triton writes out whatever is not bytes as its text.
            elements = (e if isinstance(e, bytes) else str(e) for e in array.flat)
            array = np.fromiter(elements, object, array.size).reshape(array.shape)
        try:
            return from_array(array)
        except ValueError as error:
            raise self.fault(f"output {name!r} {error}") from None

    def _warn_if_unlike_config(self, name: str, datatype: str, shape: Shape) -> None:
        """Only a warning: Triton does not check outputs, and working repositories rely on that."""
        problem = output_problem(self.config, name, datatype, shape)
        if problem and name not in self._warned:
            self._warned.add(name)
            log.warning("%s: %s", self.config, problem)
