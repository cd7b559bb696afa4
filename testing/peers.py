"""Answers a model's calls to other models with what the test has supplied."""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from ..core.errors import InvalidRequest, NotFound
from ..core.messages import Request, Result
from ..core.names import suggest
from ..workers.bls.caller import ModelCall, ModelCaller, Replies, needs_stream
from .local import LocalModel, LocalReplies, outside_event_loop

T = TypeVar("T")


class Peers(NamedTuple):
    """The `models` of a load. They are looked up at each call, since a test may add to them."""

    names: Collection[str]
    get: Callable[[str], LocalModel]


class LocalCaller(ModelCaller):
    """`resume` is called whenever the calling model carries on after another may have run."""

    def __init__(self, name: str, peers: Peers, resume: Callable[[], None]) -> None:
        self._name, self._peers, self._resume = name, peers, resume

    def infer(self, call: ModelCall) -> Future[Result]:
        peer, request = self._find(call)

        def infer() -> Result:
            if not (peer.config and peer.config.decoupled):
                [result] = peer.open([request])[0].take()
                if result.final:
                    return result
            raise needs_stream(call.model)

        return outside_event_loop(lambda: self._resuming(infer))

    def stream(self, call: ModelCall) -> Replies:
        peer, request = self._find(call)
        [replies] = self._resuming(lambda: peer.open([request]))
        return LocalReplies(
            call.model, lambda: self._resuming(replies.poll), lambda: self._resuming(replies.cancel)
        )

    def is_ready(self, model: str, version: int | None) -> bool:
        if model not in self._peers.names:
            return False
        return version is None or self._peers.get(model).version in (None, version)

    def _find(self, call: ModelCall) -> tuple[LocalModel, Request]:
        if call.model not in self._peers.names:
            hint = suggest(call.model, self._peers.names)
            raise NotFound(f"there is no model {call.model!r} in load's `models`; {hint}")
        peer = self._peers.get(call.model)
        callers = (*(name for task in call.tasks for name in task.request.callers), self._name)
        if peer.config and peer.id in callers:
            raise InvalidRequest(
                f"the call to model {call.model!r} would deadlock, because it is among its callers"
            )
        return peer, replace(Request("", "", call.inputs, **call.fields), callers=callers)

    def _resuming(self, action: Callable[[], T]) -> T:
        try:
            return action()
        finally:
            self._resume()
