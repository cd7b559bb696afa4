"""Answers a model's calls to other models with what the test has supplied."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from ..core.convert import to_tensor
from ..core.errors import Cancelled, InvalidRequest, NotFound
from ..core.messages import Result
from ..core.names import suggest
from ..core.tensor import Array, to_array
from ..workers.bls.caller import ModelCall, ModelCaller, Replies, needs_stream

if TYPE_CHECKING:
    from .loaded import LoadedModel

T = TypeVar("T")
Outputs: TypeAlias = Mapping[str, Any]
Function: TypeAlias = Callable[[dict[str, Array]], Outputs | Iterable[Outputs]]


class Peers(ModelCaller):
    """`resume` is called whenever the model carries on after another may have run."""

    def __init__(
        self, name: str, models: Mapping[str, "LoadedModel | Function"], resume: Callable[[], None]
    ) -> None:
        self._name, self._models, self._resume = name, models, resume

    def infer(self, call: ModelCall) -> Future[Result]:
        peer, fields = self._find(call)

        def infer() -> Result:
            try:
                if callable(peer):
                    outputs = peer(_arrays(call))
                    if not isinstance(outputs, Mapping):
                        raise needs_stream(call.model)
                    return _result(call, outputs, final=True)
                if peer._config.decoupled:
                    raise needs_stream(call.model)
                return peer._run([peer._task(call.inputs, fields)])[0]
            finally:
                self._resume()

        return outside_event_loop(infer)

    def stream(self, call: ModelCall) -> Replies:
        peer, fields = self._find(call)
        try:
            if callable(peer):
                return Listed(call.model, _results(call, peer), self._resume)
            replies = peer._open(call.inputs, fields)
            return Listed(call.model, read(replies), self._resume, replies.cancel)
        finally:
            self._resume()

    def is_ready(self, model: str, version: int | None) -> bool:
        peer = self._models.get(model)
        return peer is not None and (callable(peer) or version in (None, peer.version))

    def _find(self, call: ModelCall) -> tuple["LoadedModel | Function", dict[str, Any]]:
        if (peer := self._models.get(call.model)) is None:
            hint = suggest(call.model, self._models)
            raise NotFound(f"there is no model {call.model!r} in load's `models`; {hint}")
        callers = (*(name for task in call.tasks for name in task.request.callers), self._name)
        if not callable(peer) and peer._id in callers:
            raise InvalidRequest(
                f"the call to model {call.model!r} would deadlock, because it is among its callers"
            )
        return peer, call.fields | {"callers": callers}


class Listed:
    """Replies from an iterator."""

    def __init__(
        self,
        model: str,
        results: Iterator[Result],
        resume: Callable[[], None] = lambda: None,
        cancel: Callable[[], None] = lambda: None,
    ) -> None:
        self._model, self._results, self._resume, self._cancel = model, results, resume, cancel
        self._cancelled = False

    def take(self) -> list[Result]:
        if self._cancelled:
            raise Cancelled(f"model {self._model!r}: the stream was left")
        try:
            return [next(self._results)]
        finally:
            self._resume()

    def cancel(self) -> None:
        self._cancelled = True
        self._cancel()


def read(replies: Replies) -> Iterator[Result]:
    while True:
        for result in replies.take():
            yield result
            if result.final:
                return


def outside_event_loop(action: Callable[[], T]) -> Future[T]:
    """On this thread, unless a loop runs on it: a model's coroutines need a loop of their own."""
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
        threading.Thread(target=run, daemon=True).start()
    return future


def _arrays(call: ModelCall) -> dict[str, Array]:
    return {name: to_array(tensor) for name, tensor in call.inputs.items()}


def _results(call: ModelCall, function: Function) -> Iterator[Result]:
    returned = function(_arrays(call))
    if isinstance(returned, Mapping):
        yield _result(call, returned, final=True)
    else:
        yield from (_result(call, outputs, final=False) for outputs in returned)
        yield Result({})


def _result(call: ModelCall, outputs: Outputs, *, final: bool) -> Result:
    wanted = call.fields["outputs"] or outputs
    return Result({n: to_tensor(v, None) for n, v in outputs.items() if n in wanted}, final=final)
