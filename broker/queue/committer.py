"""Carries a consumer's responses to scripts/commit.lua, and learns what became of each."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import redis
from msgspec import Struct, field

from ...core.config import ModelConfig
from ...core.errors import BatchlineError, Cancelled, DeadlineExceeded, ModelError
from ...core.messages import Result
from ...core.wire import NEEDS_BYTES
from .. import lua
from ..connection.client import Oversized, RedisClient
from ..connection.resp import BlockingConnection
from .commit_calls import (
    Encoded,
    arguments,
    as_failure,
    leading_arguments,
    one_per_response,
    split_into_calls,
)
from .delivery import QueueDelivery, Reply


class Commit(Struct):
    """Responses that are on their way to Redis. They may take several calls of the script."""

    #: The call whose reply is still to be read, and its connection, unless it could not be sent.
    call: list[Encoded] = field(default_factory=list)
    connection: BlockingConnection | None = None
    #: The deliveries that can take no more responses.
    over: set[QueueDelivery] = field(default_factory=set)
    #: The results whose callers get an error in their place, each once for each caller.
    overruled: list[tuple[Result, BatchlineError]] = field(default_factory=list)
    #: The session's count of relisted entries when this began.
    relistings: int = 0


class Committer:
    """Publishes one consumer's responses for one model. Between `begin` and `end`, the consumer
    can do other work. A call is repeated until Redis accepts it, or `give_up` says to raise.

    `on_settled` is told of each response that Redis has published or refused.
    """

    def __init__(
        self,
        broker: RedisClient,
        consumer: str,
        config: ModelConfig,
        give_up: Callable[[], bool],
        on_settled: Callable[[Encoded], None],
    ) -> None:
        self._broker, self._consumer = broker, consumer
        self._give_up, self._on_settled = give_up, on_settled
        keys = broker.model_keys(config.name)
        self._anchor, self._own_queue = keys.anchor, keys.own_queue(consumer)
        #: For the consumer to take and count: see `end`.
        self.overruled: list[Result] = []
        self.configure(config)

    def configure(self, config: ModelConfig) -> None:
        self._config, self._leading = config, leading_arguments(config, self._consumer)

    def begin(self, replies: Iterable[Reply]) -> Commit:
        commit = Commit()
        for call in split_into_calls(self._config, replies):
            if commit.call:
                self._settle(commit)
            commit.call = call
            commit.connection = self._broker.try_to_send(
                lua.COMMIT, self._anchor, self._arguments(call)
            )
            if commit.connection is None:
                self._settle(commit)
        return commit

    def end(self, commit: Commit, *, is_in_doubt: bool = False) -> set[QueueDelivery]:
        """Returns the deliveries that can take no more responses. A commit that `is_in_doubt` is
        made again, whatever Redis replied.

        A caller that gets an error in place of a final result is taken out of that result's
        `count`, and the error is added to `overruled`, so that each is counted as what it came to.
        """
        if commit.call:
            self._settle(commit, is_in_doubt)
        for original, error in commit.overruled:
            if original.final and original.count:
                original.count -= 1
                self.overruled.append(Result({}, error, cost=original.cost))
        return commit.over

    def _settle(self, commit: Commit, is_in_doubt: bool = False) -> None:
        call, connection = commit.call, commit.connection
        commit.call, commit.connection = [], None
        try:
            refusals = self._broker.pool.receive(connection) if connection else None
        except redis.RedisError:
            refusals = None
        if refusals is None:
            refusals = self._insist(call)
        elif is_in_doubt:
            self._insist(call)
        if refusals:
            sent = [(d, encoded.original) for encoded in call for d in encoded.addressees()]
            for at, reason in refusals:
                delivery, original = sent[at]
                commit.over.add(delivery)
                if reason != b"taken":
                    kind = Cancelled if reason == b"cancelled" else DeadlineExceeded
                    commit.overruled.append((original, kind()))
        for encoded in call:
            if (error := encoded.result.error) is not None and error is not encoded.original.error:
                commit.over.update(encoded.origin.deliveries)
                commit.overruled += [(encoded.original, error)] * encoded.result.count
            self._on_settled(encoded)

    def _insist(self, call: list[Encoded]) -> Any:
        """The script's reply. Responses that Redis will not take become errors in `call`."""
        while True:
            run = partial(self._broker.run, lua.COMMIT, self._anchor, self._arguments(call))
            try:
                return self._broker.insist(run, self._give_up)
            except Oversized as refusal:
                error = ModelError(f"{self._config}: the response has {refusal}")
                before = len(call)
                call[:] = [lone for encoded in call for lone in one_per_response(encoded)]
                if len(call) > before:  # Each member's response may fit by itself.
                    continue
                at = max(range(len(call)), key=lambda at: len(call[at].payloads[0]))
                if call[at].result.count > 1:  # Its callers ask again, each for itself.
                    error = ModelError(f"{error}, and {NEEDS_BYTES} in place of its references")
                call[at] = as_failure(call[at], error)

    def _arguments(self, call: list[Encoded]) -> lua.Command:
        return self._leading + arguments(self._own_queue, call)
