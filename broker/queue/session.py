"""One consumer of a model's queues: turns entries into requests, and commits their responses."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import redis
from msgspec import Struct

from ...core import wire
from ...core.config import ModelConfig
from ...core.errors import Cancelled, DeadlineExceeded, ModelError, Overloaded, Unavailable
from ...core.messages import Request, Result, failure
from .. import lua
from ..connection.client import RedisClient, T, as_dict
from ..keys import GROUP, entry_time_s
from . import routing
from .reader import REPLAYED, Entry

log = logging.getLogger(__name__)

#: What becomes of a sequence after a request, unless an instance's own queue takes it on.
SEQUENCE_UNCHANGED, SEQUENCE_ENDED, SEQUENCE_LOST = "same", "none", "lost"

# What one script call may carry: Lua unpacks under 8,000 values, and Redis buffers 1 GB a client.
_MAX_CALL_ITEMS = 1000
_MAX_CALL_BYTES = 16 * 2**20
_KEPT_GARBAGE_BYTES = 64 * 2**10
#: How long Redis remembers a sequence beyond its idle time, in case its instance has died.
_SEQUENCE_MEMORY_S = 3600
_REMEMBERED_TURNS = 16384


class QueueDelivery(Struct, eq=False):
    """A request, and the entry that makes it this consumer's to answer."""

    request: Request
    queue: str
    entry: bytes
    #: What the request counts for in the queue's byte limit; 0 if it was not counted.
    admitted_bytes: int
    #: An earlier consumer went away while it held this request.
    retried: bool
    enqueued_s: float
    #: How a notice of cancellation names it. A job's key alone can come round again.
    token: str
    #: For a job, what ties the request to its record; see scripts/lib/jobs.lua.
    job_origin: bytes = b""
    #: Set if the request has its sequence's turn. The next one waits for its final response.
    sequence: str | None = None
    #: The state of that sequence is gone.
    lost: bool = False
    next_owner: str = SEQUENCE_UNCHANGED
    stored_bytes: int = 0
    #: It was pending when its consumer connected, so it may have had responses already.
    replayed: bool = False

    @property
    def deadline_s(self) -> float | None:
        timeout = self.request.timeout
        return None if timeout is None else self.enqueued_s + timeout


Answer: TypeAlias = tuple[QueueDelivery, Result]


class QueueSession:
    """Writes are repeated until Redis takes them, or until `give_up` says to raise its error."""

    def __init__(
        self, broker: RedisClient, config: ModelConfig, give_up: Callable[[], bool]
    ) -> None:
        self.broker, self._give_up = broker, give_up
        self.config = config
        self.keys = broker.model_keys(config.name)
        #: The entries that have been read, and are not yet settled.
        self.held: set[tuple[str, bytes]] = set()
        #: Its name in the queues' group, once it reads them.
        self.name = ""
        #: The latest requests of sequences that it has answered. Redis may forget that it has.
        self._turns: dict[str, None] = {}

    def open(self, entries: Iterable[Entry]) -> list[QueueDelivery]:
        """The requests among these entries. The others are refused here."""
        deliveries: list[QueueDelivery] = []
        refusals: list[Answer] = []
        for queue, entry, flat in entries:
            if (queue, entry) in self.held:
                continue  # After a reconnection, Redis lists all that is ours.
            self.held.add((queue, entry))
            fields = as_dict(flat)
            payload = fields.get(b"request", b"")
            try:
                request, error = wire.decode_request(payload), None
            except wire.MalformedRequest as malformed:
                request = malformed.sender or Request("", "", {})
                error = malformed.error.within(str(self.config))
            delivery = _delivery(request, queue, entry, fields)
            if delivery.sequence and delivery.token in self._turns:
                delivery.lost = True  # Its sequence ends, rather than have it applied twice.
            if error is None:
                deliveries.append(delivery)
                continue
            if not request.reply:
                self.bury(payload[:_KEPT_GARBAGE_BYTES], str(error))
            refusals.append((delivery, failure(error)))
        self.commit(refusals)
        return deliveries

    def start(
        self, deliveries: Iterable[QueueDelivery], max_retries: int | None
    ) -> dict[QueueDelivery, Result]:
        """Record that these are about to run. Returns those that must not, with their answers."""
        always = self.config.queueing.has_policies
        recorded = [d for d in deliveries if always or d.retried or d.job_origin or d.replayed]
        if not recorded:
            return {}
        arguments: list[lua.Argument] = [-1 if max_retries is None else max_retries]
        for d in recorded:
            history = 1 if d.retried else 2 if d.replayed else 0
            arguments += d.queue, d.entry, d.request.key, history, d.job_origin
        verdicts = self.run(lua.START, self.keys.anchor, arguments)
        return {
            delivery: self._stop(delivery, verdict)
            for delivery, verdict in zip(recorded, verdicts, strict=True)
            if verdict != b"run"
        }

    def commit(self, answers: Iterable[Answer]) -> set[QueueDelivery]:
        """Publish responses. Returns the deliveries that can take no more of them."""
        over: set[QueueDelivery] = set()
        idle_s = self.config.sequencing.idle_s if self.config.sequencing else 0
        for call in self._calls(answers, over):
            headers = []
            for delivery, result, _ in call:
                headers.append(  # All as text, since Lua's MessagePack has no binary type.
                    (
                        delivery.queue,
                        delivery.entry.decode(),
                        delivery.admitted_bytes,
                        delivery.request.key,
                        delivery.request.reply,
                        delivery.job_origin.decode(errors="replace"),
                        _state(result),
                        result.index,
                        self._take_turn(delivery, result) if delivery.sequence else "",
                        delivery.request.id if result.index else "",
                    )
                )
                if result.final:
                    self.held.discard((delivery.queue, delivery.entry))
            arguments: lua.Command = (
                math.ceil(self.config.result_ttl_s * 1000),
                math.ceil((idle_s + _SEQUENCE_MEMORY_S) * 1000),
                self.name,
                wire.pack(headers),
                *[payload for _, _, payload in call],
            )
            over.update(call[at][0] for at in self.run(lua.COMMIT, self.keys.anchor, arguments))
        return over

    def forward(self, delivery: QueueDelivery, queue: str) -> None:
        """Move a request to the queue where it belongs."""
        self.run(lua.MOVE, (delivery.queue, queue), ("", delivery.entry))
        self.held.discard((delivery.queue, delivery.entry))

    def retry(self, delivery: QueueDelivery) -> None:
        """Hand a request back, as if its consumer had died."""
        self.run(lua.MOVE, (delivery.queue, self.keys.retry), ("again", delivery.entry))
        self.held.discard((delivery.queue, delivery.entry))

    def join_sequence(self, delivery: QueueDelivery, route: tuple[str, str]) -> bool:
        """Move a request into its sequence. False while an earlier one has yet to be moved."""
        if moved := self.run(lua.JOIN_SEQUENCE, (delivery.queue,), (delivery.entry, *route)):
            self.held.discard((delivery.queue, delivery.entry))
        return bool(moved)

    def owns(self, delivery: QueueDelivery) -> bool:
        """False once it has been taken back, as when this process was presumed dead."""
        return bool(self._pending(delivery.queue, delivery.entry, delivery.entry, 1, self.name))

    def pending(self, queue: str, count: int) -> Any:
        """The oldest entries that any consumer holds."""
        return self._pending(queue, "-", "+", count)

    def run(
        self, script: lua.Script, keys: Sequence[str], arguments: Sequence[lua.Argument]
    ) -> Any:
        return self.insist(lambda: self.broker.run(script, keys, arguments))

    def call(self, *command: lua.Argument) -> Any:
        return self.insist(lambda: self.broker.call(*command))

    def insist(self, action: Callable[[], T]) -> T:
        return self.broker.insist(action, self._give_up)

    def _pending(self, queue: str, *selection: lua.Argument) -> Any:
        def read() -> Any:
            try:
                return self.broker.call("XPENDING", queue, GROUP, *selection)
            except redis.ResponseError as error:
                if not str(error).startswith("NOGROUP"):
                    raise

        return self.insist(read) or []

    def _calls(
        self, answers: Iterable[Answer], over: set[QueueDelivery]
    ) -> Iterator[list[tuple[QueueDelivery, Result, bytes]]]:
        call: list[tuple[QueueDelivery, Result, bytes]] = []
        size = 0
        for delivery, result in answers:
            payload = wire.encode_response(delivery.request, result)
            is_ordinary = result.final and len(payload) <= wire.MAX_MESSAGE_BYTES
            if not is_ordinary and (error := self._too_large(delivery, result, len(payload))):
                result = Result({}, error, index=result.index)
                payload = wire.encode_response(delivery.request, result)
                over.add(delivery)
            call.append((delivery, result, payload))
            size += len(payload)
            if len(call) == _MAX_CALL_ITEMS or size > _MAX_CALL_BYTES:
                yield call
                call, size = [], 0
        if call:
            yield call

    def _take_turn(self, delivery: QueueDelivery, result: Result) -> str:
        self._turns[delivery.token] = None
        if len(self._turns) > _REMEMBERED_TURNS:
            del self._turns[next(iter(self._turns))]
        return _sequence_turn(delivery, result)

    def _too_large(
        self, delivery: QueueDelivery, result: Result, size: int
    ) -> ModelError | Overloaded | None:
        if size > wire.MAX_MESSAGE_BYTES:
            return ModelError(
                f"{self.config}: the response has {size} bytes "
                f"but the limit is {wire.MAX_MESSAGE_BYTES}; ask for fewer rows or outputs"
            )
        if not result.final and not delivery.request.window:  # No reader holds this stream back.
            delivery.stored_bytes += size
            if delivery.stored_bytes > routing.MAX_QUEUED_BYTES:
                return Overloaded(
                    f"{self.config}: a stored stream may have {routing.MAX_QUEUED_BYTES:,} bytes; "
                    "read a longer one with client.stream"
                )
        return None

    def _stop(self, delivery: QueueDelivery, verdict: bytes | int) -> Result:
        if verdict == b"over":
            return failure(Cancelled())  # Clears the entry away; the script publishes nothing.
        if isinstance(verdict, int):
            error = Unavailable(f"{self.config}: its process went away after {verdict} responses")
            return Result({}, error, index=verdict)
        killer = self.config.died_too_often()
        self.bury(wire.encode_request(delivery.request), str(killer), delivery.request.id)
        return failure(killer)

    def bury(self, payload: bytes, error: str, request_id: str = "") -> None:
        log.warning("%s; it is kept in %s", error, self.keys.dead, extra={"request_id": request_id})
        self.run(lua.BURY, (self.keys.dead,), (payload, error))


def _delivery(
    request: Request, queue: str, entry: bytes, fields: dict[bytes, bytes]
) -> QueueDelivery:
    origin = fields.get(b"origin", entry)
    try:
        enqueued_s = entry_time_s(origin)
    except (ValueError, OverflowError):
        origin, enqueued_s = entry, entry_time_s(entry)
    size = len(fields.get(b"request", b"")) if b"admitted" in fields else 0
    delivery = QueueDelivery(
        request, queue, entry, size, b"retried" in fields, enqueued_s, request.key
    )
    if REPLAYED in fields:
        delivery.replayed = True
    if request.is_job:
        delivery.token = f"{request.key}@{origin.decode(errors='replace')}"
        delivery.job_origin = origin + b"!" if size else origin
    if (sequence := fields.get(b"sequence")) and sequence.isalnum():
        delivery.sequence, delivery.lost = sequence.decode(), b"lost" in fields
    return delivery


def _state(result: Result) -> str:
    if not result.final:
        return "running"
    if result.error is None:
        return "succeeded"
    return "cancelled" if isinstance(result.error, Cancelled) else "failed"


def breaks_sequence(result: Result) -> bool:
    """After these, nobody can say whether the request was applied to its sequence's state."""
    return isinstance(result.error, Cancelled | DeadlineExceeded | Unavailable)


def _sequence_turn(delivery: QueueDelivery, result: Result) -> str:
    owner = delivery.next_owner
    if breaks_sequence(result):
        owner = SEQUENCE_ENDED if delivery.request.sequence_end else SEQUENCE_LOST
    return f"{delivery.sequence} {owner}"
