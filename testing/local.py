"""What answers requests inside a test's process: a model, an ensemble, or a function."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import replace

from ..core.config import ModelConfig
from ..core.convert import to_tensor
from ..core.errors import Cancelled, ModelError
from ..core.messages import Request, Result
from ..core.normalize import Normalizer
from ..core.outputs import empty_outputs, output_problem, reshape_output
from ..core.tensor import Array, Tensor, to_array

T = TypeVar("T")
Outputs: TypeAlias = Mapping[str, Any]
Function: TypeAlias = Callable[[dict[str, Array]], Outputs | Iterable[Outputs]]

POLL_S = 0.001


@dataclass
class LocalReplies:
    """The responses to one request. No loop runs in the background: `poll` moves the work on."""

    model: str
    #: The next response, or None if it has yet to be made.
    poll: Callable[[], Result | None]
    on_cancel: Callable[[], None] = lambda: None
    cancelled: bool = False

    def take(self) -> list[Result]:
        while not self.cancelled:
            if (result := self.poll()) is not None:
                return [result]
            time.sleep(POLL_S)
        raise Cancelled(f"model {self.model!r}: the stream was left")

    def cancel(self) -> None:
        self.cancelled = True
        self.on_cancel()

    def __iter__(self) -> Iterator[Result]:
        final = False
        while not final:
            [result] = self.take()
            final = result.final
            yield result


class LocalModel:
    """Whatever answers a test's requests: a loaded model, an ensemble or a function."""

    #: None for a function that stands for a model of which nothing is known.
    config: ModelConfig | None = None
    version: int | None = None

    @property
    def id(self) -> str:
        """The model's name among a request's `callers`."""
        return f"local-{id(self)}"

    def open(self, requests: list[Request]) -> list[LocalReplies]:
        """Take requests as if they had arrived together. Raises `Unavailable` once closed."""
        raise NotImplementedError

    def close(self) -> None:
        """Cancel what is under way, and unload."""


class LocalFunction(LocalModel):
    """A function that returns outputs, or yields them as a decoupled model would."""

    def __init__(self, name: str, function: Function) -> None:
        self._name, self.function = name, function

    def open(self, requests: list[Request]) -> list[LocalReplies]:
        return [LocalReplies(self._name, self._results(request).__next__) for request in requests]

    def _results(self, request: Request) -> Iterator[Result]:
        returned = self.function({name: to_array(t) for name, t in request.inputs.items()})
        if not isinstance(returned, Iterable):
            raise TypeError(f"the function for {self._name!r} must return a dict, or yield dicts")
        if isinstance(returned, Mapping):
            yield self._result(request, returned, final=True)
        else:
            yield from (self._result(request, outputs, final=False) for outputs in returned)
            yield Result({})

    def _result(self, request: Request, outputs: Outputs, *, final: bool) -> Result:
        names = outputs.keys() & (request.outputs or outputs)
        tensors = {n: to_tensor(v, None) for n, v in outputs.items() if n in names}
        return Result(tensors, final=final)


class LocalStandIn(LocalFunction):
    """A function in place of a step's model, and held to that model's configuration."""

    config: ModelConfig

    def __init__(self, config: ModelConfig, function: Function) -> None:
        super().__init__(config.name, function)
        self.config, self._normalize = config, Normalizer(config)

    def _results(self, request: Request) -> Iterator[Result]:
        config, fit = self.config, self._normalize(request)
        if fit.rows == 0:
            yield Result({} if config.decoupled else empty_outputs(config, fit.outputs))
            return
        for result in super()._results(replace(request, inputs=fit.inputs)):
            if not (result.final or config.decoupled):
                raise TypeError(
                    f"the function for {config.name!r} must return a dict, "
                    "because that model is not decoupled"
                )
            yield result

    def _result(self, request: Request, outputs: Outputs, *, final: bool) -> Result:
        tensors = {name: self._output(name, value) for name, value in outputs.items()}
        return Result({n: t for n, t in tensors.items() if n in request.outputs}, final=final)

    def _output(self, name: str, value: object) -> Tensor:
        config, spec = self.config, self.config.model_outputs.get(name)
        try:
            tensor = to_tensor(value, spec.datatype if spec else None)
        except ValueError as error:
            raise ModelError(f"{config}: output {name!r} {error}") from None
        if problem := output_problem(config, name, tensor.datatype, tensor.shape):
            raise ModelError(f"{config}: {problem}")
        return reshape_output(config, config.model_outputs[name], tensor)


def outside_event_loop(action: Callable[[], T]) -> Future[T]:
    """Runs `action` on this thread, or on a new one if an event loop is running on this.

    A model's coroutines need a loop of their own, and a thread can run only one.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    if asyncio._get_running_loop() is None:
        run()
    else:
        start_thread(run)
    return future


def start_thread(target: Callable[[], None]) -> threading.Thread:
    """Starts a thread with this one's context variables, which a model may have set on loading."""
    thread = threading.Thread(target=contextvars.copy_context().run, args=[target], daemon=True)
    thread.start()
    return thread
