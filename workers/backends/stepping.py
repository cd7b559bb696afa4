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
from .base import as_model_error, explain
from .native import NativeBackend


def backend_for(spec: InstanceSpec, model_class: type[Model]) -> NativeBackend | None:
    """None if the class lacks the method that the configuration calls for."""
    ways = {"stream": NativeBackend, "step": SteppingBackend}
    for method, backend in (ways if spec.config.decoupled else {"predict": NativeBackend}).items():
        if getattr(model_class, method) is not getattr(Model, method):
            return backend(spec, model_class)
    return None


class SteppingBackend(NativeBackend):
    """Owns the `ModelStream` of each stream that the model has been given, until its release."""

    batches_streams = True

    def __init__(self, spec: InstanceSpec, model_class: type[Model]) -> None:
        ways = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any(is_deferred(model_class.step) for is_deferred in ways):
            raise ConfigError(
                f"{model_class.__name__}.step must be a plain method, with no async and no yield"
            )
        super().__init__(spec, model_class)
        self._given: dict[ResponseStream, ModelStream] = {}

    def step_key(self, stream: ResponseStream) -> Hashable:
        return None  # Each stream has its own inputs, so their shapes may differ.

    def advance(self, streams: list[ResponseStream]) -> None:
        if given := [own for stream in streams if (own := self._own(stream))]:
            self._model.step(given)

    def restart(self, stream: ResponseStream) -> None:
        if own := self._given.get(stream):
            own._restart()

    def release(self, stream: ResponseStream) -> None:
        if own := self._given.pop(stream, None):
            self._model.release(own)

    def _own(self, stream: ResponseStream) -> ModelStream | None:
        """None if the stream's inputs cannot be had, which ends it and no other."""
        own = self._given.get(stream) or ModelStream(
            stream.task, self.device.array, functools.partial(self._send, stream)
        )
        try:
            _ = own.inputs
        except Exception as raised:
            stream.send(failure(explain(self, raised, [stream.task])))
            return None
        self._given[stream] = own
        return own

    def _send(
        self, stream: ResponseStream, sent: Mapping[str, Any] | Exception | None, own: ModelStream
    ) -> None:
        """None ends the stream well. A response that is at fault ends its stream and no other."""
        if stream.has_ended:
            return
        try:
            if isinstance(sent, Exception):
                result = failure(as_model_error(self.config, sent))
            elif sent is None:
                result = Result({}, None, self.response_parameters(own.response_parameters))
            else:
                result = self._next_response(sent, own, stream.task)
                result.left_out = stream.is_partial(result)
        except OutputError as error:
            result = failure(as_model_error(self.config, error))
        stream.send(result)
