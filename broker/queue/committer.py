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

    #: The call whose reply is still to be read.
    call: list[Encoded] = field(default_factory=list)
    #: The connection on which that reply will come. None if the call could not be sent.
    connection: BlockingConnection | None = None
    #: The deliveries that can take no more responses.
    over: set[QueueDelivery] = field(default_factory=set)
    #: The results whose callers get an error in their place, each once for each caller.
    overruled: list[tuple[Result, BatchlineError]] = field(default_factory=list)
    #: `QueueSession._relistings` when this began: see `QueueSession.end_commit`.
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
        self._broker = broker
        self._consumer = consumer
        self._give_up = give_up
        self._on_settled = on_settled
        keys = broker.model_keys(config.name)
        self._anchor = keys.anchor
        self._own_queue = keys.own_queue(consumer)
        #: The errors that callers got in place of final results, until the consumer counts them.
        self.overruled: list[Result] = []
        self.configure(config)

    def configure(self, config: ModelConfig) -> None:
        self._config = config
        self._leading = leading_arguments(config, self._consumer)

    def begin(self, replies: Iterable[Reply]) -> Commit:
        """Send the responses, a call at a time. Only the last call's reply is left for `end`."""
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
        `count`, and the error is added to `overruled`. So the statistics count what callers got.
        """
        if commit.call:
            self._settle(commit, is_in_doubt)
        for original, error in commit.overruled:
            if original.final and original.count:
                original.count -= 1
                self.overruled.append(Result({}, error, cost=original.cost))
        return commit.over

    def _settle(self, commit: Commit, is_in_doubt: bool = False) -> None:
        """Read the reply to `commit.call`, repeating the call if it failed, and note in `commit`
        which responses were refused or replaced by errors.
        """
        call, connection = commit.call, commit.connection
        commit.call, commit.connection = [], None
        try:
            refusals = self._broker.pool.receive(connection) if connection else None
        except redis.RedisError:
            refusals = None
        if refusals is None:
            refusals = self._retry(call)
        elif is_in_doubt:
            self._retry(call)
        if refusals:
            sent = [(d, encoded.original) for encoded in call for d in encoded.addressees()]
            for at, reason in refusals:
                delivery, original = sent[at]
                commit.over.add(delivery)
                if reason != b"taken":  # Its job had ended already, and the reason is that state.
                    kind = Cancelled if reason == b"cancelled" else DeadlineExceeded
                    commit.overruled.append((original, kind()))
        for encoded in call:
            # An error other than the original's comes from `as_failure`: the response was too big.
            if (error := encoded.result.error) is not None and error is not encoded.original.error:
                commit.over.update(encoded.origin.deliveries)
                commit.overruled += [(encoded.original, error)] * encoded.result.count
            self._on_settled(encoded)

    def _retry(self, call: list[Encoded]) -> Any:
        """Repeat a call until Redis takes it, and return the script's reply.

        While it is over Redis's size limit, `call` is changed in place: first divided into single
        responses, and then the largest is replaced by an error.
        """
        while True:
            run = partial(self._broker.run, lua.COMMIT, self._anchor, self._arguments(call))
            try:
                return self._broker.retry(run, self._give_up)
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
