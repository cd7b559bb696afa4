"""One consumer of a model's queues: turns entries into requests, and commits their responses."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import redis

from ..core import wire
from ..core.config import ModelConfig
from ..core.errors import Cancelled, ModelError, Unavailable
from ..core.messages import REPLY_JOB, Request, Result, failure
from . import lua
from .connection import Broker, as_dict
from .keys import entry_time_s
from .reader import Entry, QueueReader

log = logging.getLogger(__name__)

# What one script call may carry: Lua unpacks under 8,000 values, and Redis buffers 1 GB a client.
_MAX_CALL_ITEMS = 1000
_MAX_CALL_BYTES = 64 * 2**20
_KEPT_GARBAGE_BYTES = 64 * 2**10


@dataclass(slots=True, eq=False)
class Delivery:
    """A request, and the entry that makes it this consumer's to answer."""

    request: Request
    queue: str
    entry: bytes
    origin: bytes
    #: What the request counts for in the queue's byte limit; 0 if it was not counted.
    admitted_bytes: int
    #: An earlier consumer went away while it held this request.
    retried: bool
    enqueued_s: float

    @property
    def deadline_s(self) -> float | None:
        timeout = self.request.timeout
        return None if timeout is None else self.enqueued_s + timeout


Answer: TypeAlias = tuple[Delivery, Result]


class Consumer:
    """Writes are repeated until Redis takes them, or until `give_up` says to raise its error."""

    def __init__(
        self,
        broker: Broker,
        config: ModelConfig,
        queues: Sequence[str],
        name: str,
        give_up: Callable[[], bool],
    ) -> None:
        self._broker, self._give_up = broker, give_up
        self.config = config
        self.keys = broker.model_keys(config.name)
        self.reader = QueueReader(broker, self.keys, queues, name)

    def open(self, entries: Iterable[Entry]) -> list[Delivery]:
        """The requests among these entries. The others are refused here."""
        deliveries: list[Delivery] = []
        refusals: list[Answer] = []
        for queue, entry, flat in entries:
            fields = as_dict(flat)
            payload = fields.get(b"request", b"")
            try:
                request, error = wire.decode_request(payload), None
            except wire.MalformedRequest as malformed:
                request = malformed.sender or Request("", "", {})
                error = malformed.error.within(str(self.config))
            origin = fields.get(b"origin", entry)
            try:
                enqueued_s = entry_time_s(origin)
            except (ValueError, OverflowError):
                origin, enqueued_s = entry, entry_time_s(entry)
            size = len(payload) if b"admitted" in fields else 0
            retried = b"retried" in fields
            delivery = Delivery(request, queue, entry, origin, size, retried, enqueued_s)
            if error is None:
                deliveries.append(delivery)
                continue
            if not request.reply:
                self._bury(payload[:_KEPT_GARBAGE_BYTES], str(error))
            refusals.append((delivery, failure(error)))
        self.commit(refusals)
        return deliveries

    def start(self, deliveries: Iterable[Delivery], max_retries: int | None) -> set[Delivery]:
        """Record that these are about to run. Returns those that must not, which are settled."""
        recorded = [d for d in deliveries if d.retried or d.request.reply == REPLY_JOB]
        if not recorded:
            return set()
        keys = lua.KeyList(self.keys.progress)
        arguments: list[lua.Argument] = [-1 if max_retries is None else max_retries]
        for delivery in recorded:
            key = delivery.request.key
            job = keys.position(self.keys.job(key)) if delivery.request.reply == REPLY_JOB else 0
            arguments += keys.position(delivery.queue), delivery.entry, key, job
            arguments.append(int(delivery.retried))
        verdicts = self._run(lua.START, keys.keys(), arguments)
        stopped = [
            (delivery, self._stop(delivery, verdict))
            for delivery, verdict in zip(recorded, verdicts, strict=True)
            if verdict != b"run"
        ]
        self.commit(stopped)
        return {delivery for delivery, _ in stopped}

    def commit(self, answers: Iterable[Answer]) -> set[Delivery]:
        """Publish responses. Returns the deliveries that turned out to be no longer ours."""
        lost: set[Delivery] = set()
        for call in self._calls(answers):
            keys = lua.KeyList(self.keys.load, self.keys.progress, self.keys.job_events)
            arguments: list[lua.Argument] = [max(1, round(self.config.result_ttl_s * 1000))]
            for delivery, result, payload in call:
                request = delivery.request
                if request.reply == REPLY_JOB:
                    destination, origin = self.keys.job(request.key), delivery.origin
                else:
                    destination, origin = request.reply and self.keys.inbox(request.reply), b""
                arguments += (
                    keys.position(delivery.queue),
                    delivery.entry,
                    delivery.admitted_bytes,
                    request.key,
                    keys.position(destination) if destination else 0,
                    origin,
                    _state(result),
                    result.index,
                    payload,
                )
                if result.final:
                    self.reader.held.discard((delivery.queue, delivery.entry))
            lost.update(call[at][0] for at in self._run(lua.COMMIT, keys.keys(), arguments))
        return lost

    def forward(self, delivery: Delivery, queue: str) -> None:
        """Move a request to the queue where it belongs."""
        self._run(lua.MOVE, (delivery.queue, queue, self.keys.queues), ("", delivery.entry))
        self.reader.held.discard((delivery.queue, delivery.entry))

    def count(self, increments: Mapping[str, int]) -> None:
        """Add to the model's statistics. Not repeated on a fault, which could count them twice."""
        arguments = [part for pair in increments.items() for part in pair]
        with contextlib.suppress(redis.RedisError):
            self._broker.run(lua.COUNT, (self.keys.statistics,), arguments)

    def _calls(self, answers: Iterable[Answer]) -> Iterator[list[tuple[Delivery, Result, bytes]]]:
        call: list[tuple[Delivery, Result, bytes]] = []
        size = 0
        for delivery, result in answers:
            payload = wire.encode_response(delivery.request, result)
            if len(payload) > wire.MAX_MESSAGE_BYTES:
                error = ModelError(
                    f"{self.config}: the response has {len(payload)} bytes "
                    f"but the limit is {wire.MAX_MESSAGE_BYTES}; ask for fewer rows or outputs"
                )
                result = Result({}, error, index=result.index)
                payload = wire.encode_response(delivery.request, result)
            call.append((delivery, result, payload))
            size += len(payload)
            if len(call) == _MAX_CALL_ITEMS or size > _MAX_CALL_BYTES:
                yield call
                call, size = [], 0
        if call:
            yield call

    def _stop(self, delivery: Delivery, verdict: bytes | int) -> Result:
        if verdict == b"over":
            return failure(Cancelled())  # Clears the entry away; the script publishes nothing.
        if isinstance(verdict, int):
            error = Unavailable(f"{self.config}: its process went away after {verdict} responses")
            return Result({}, error, index=verdict)
        message = (
            f"{self.config}: its process died on every attempt at this request "
            f"(max_attempts is {self.config.max_attempts})"
        )
        self._bury(wire.encode_request(delivery.request), message)
        return failure(ModelError(message))

    def _bury(self, payload: bytes, error: str) -> None:
        log.warning("%s; it is kept in %s", error, self.keys.dead)
        self._run(lua.BURY, (self.keys.dead,), (payload, error))

    def _run(
        self, script: lua.Script, keys: Sequence[str], arguments: Sequence[lua.Argument]
    ) -> Any:
        return self._broker.insist(lambda: self._broker.run(script, keys, arguments), self._give_up)


def _state(result: Result) -> bytes:
    if not result.final:
        return b"running"
    if result.error is None:
        return b"succeeded"
    return b"cancelled" if isinstance(result.error, Cancelled) else b"failed"
