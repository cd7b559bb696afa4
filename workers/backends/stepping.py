"""Runs a subclass of `batchline.Model` that defines `step`."""

import functools
import inspect
from collections.abc import Hashable, Mapping
from typing import Any

from ...core.errors import ConfigError
from ...core.messages import Result, failure
from ...core.model import Model, ModelStream
from ...core.outputs import OutputError
from ..spec import InstanceSpec
from ..streams import ResponseStream
from .base import as_model_error, error_for_callers
from .native import NativeBackend


def backend_for(spec: InstanceSpec, model_class: type[Model]) -> NativeBackend | None:
    """Load a `batchline.Model`. None if it lacks the method that its configuration needs."""
    if spec.config.decoupled:
        backends = {"stream": NativeBackend, "step": SteppingBackend}
    else:
        backends = {"predict": NativeBackend}
    for method, backend in backends.items():
        if getattr(model_class, method) is not getattr(Model, method):
            return backend(spec, model_class)
    return None


class SteppingBackend(NativeBackend):
    """Owns the `ModelStream` of each stream that the model has been given, until its release."""

    batches_streams = True

    def __init__(self, spec: InstanceSpec, model_class: type[Model]) -> None:
        step = model_class.step
        if (
            inspect.iscoroutinefunction(step)
            or inspect.isgeneratorfunction(step)
            or inspect.isasyncgenfunction(step)
        ):
            raise ConfigError(
                f"{model_class.__name__}.step must be a plain method, with no async and no yield"
            )
        super().__init__(spec, model_class)
        self._model_streams: dict[ResponseStream, ModelStream] = {}

    def step_key(self, stream: ResponseStream) -> Hashable:
        return None  # Inputs are not joined, so streams of any shapes may share a step.

    def advance(self, streams: list[ResponseStream]) -> None:
        if ready := [found for stream in streams if (found := self._model_stream_for(stream))]:
            self._model.step(ready)

    def restart(self, stream: ResponseStream) -> None:
        if model_stream := self._model_streams.get(stream):
            model_stream._restart()

    def release(self, stream: ResponseStream) -> None:
        if model_stream := self._model_streams.pop(stream, None):
            self._model.release(model_stream)

    def _model_stream_for(self, stream: ResponseStream) -> ModelStream | None:
        """The model's view of a stream. If its inputs are unreadable, fail it and return None."""
        model_stream = self._model_streams.get(stream) or ModelStream(
            stream.task, self.device.array, functools.partial(self._send, stream)
        )
        try:
            _ = model_stream.inputs  # Read now, so that a failure does not fail the whole step.
        except Exception as raised:
            stream.send(failure(error_for_callers(self, raised, [stream.task])))
            return None
        self._model_streams[stream] = model_stream
        return model_stream

    def _send(
        self,
        stream: ResponseStream,
        sent: Mapping[str, Any] | Exception | None,
        model_stream: ModelStream,
    ) -> None:
        """Send what the model gave: outputs, an exception, or None for a normal end.

        Invalid outputs fail this stream, and are not raised into the step that others share.
        """
        if stream.has_ended:
            return
        try:
            if isinstance(sent, Exception):
                result = failure(as_model_error(self.config, sent))
            elif sent is None:
                result = Result(
                    {}, None, self.response_parameters(model_stream.response_parameters)
                )
            else:
                result = self._next_response(sent, model_stream, stream.task)
                result.left_out = stream.is_partial(result)
        except OutputError as error:
            result = failure(as_model_error(self.config, error))
        stream.send(result)
