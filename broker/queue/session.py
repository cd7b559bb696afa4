"""One consumer's dealings with one model's queues. Instances and coordinators both use it.

The session connects these parts:

    Prefetcher    decides when to read, from which queues, and how much
      QueueReader   makes those reads, on a connection of its own
    entries       decodes each stream entry into a `QueueDelivery`
    routing       says which queue a request belongs in
    postponing    says how long a request waits after its model raised `Retry`
    Committer     publishes responses, and acknowledges their entries
      commit_calls  encodes them as the commit script's arguments
"""

import logging
import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import redis
from msgspec.structs import replace

from ...core import wire
from ...core.config import ModelConfig
from ...core.errors import (
    BatchlineError,
    Cancelled,
    Postponed,
    Unavailable,
)
from ...core.messages import Request, Result, failure
from .. import lua
from ..connection.client import Oversized, RedisClient, as_dict
from ..fleet.membership import read_fleet
from ..fleet.registry import registered_versions
from ..keys import GROUP, entry_at
from . import postponing, routing
from .backlog import read_backlog
from .commit_calls import Encoded
from .committer import Commit, Committer
from .delivery import QueueDelivery, RankedQueue, Reply
from .entries import read_delivery, standalone_payloads
from .object_ledger import stored_ids
from .prefetcher import Prefetcher
from .reader import Entry

log = logging.getLogger(__name__)

T = TypeVar("T")

_queue_and_entry = attrgetter("queue", "entry")
_ATTEMPT = lua.Script("attempt")
_DIVIDE = lua.Script("divide")
_FIND_MOVED = lua.Script("find_moved")
#: The arguments with which scripts/find_moved.lua searches from the start of the retry queue.
_SEARCH_FROM_START = (b"0-0", b"0-0")
#: How much a dead letter keeps of a payload that is unreadable, or too large for Redis.
_TRUNCATED_LETTER_BYTES = 64 * 2**10
#: The most tokens in `_answered_in_sequence`.
_REMEMBERED_ANSWERS = 16384
#: How soon `_join_sequences` tries again, while another consumer holds an earlier request.
_SEQUENCE_RETRY_S = 0.002


class QueueSession:
    """Owns the entries that its consumer holds, from the read until they are answered or moved.

    Requests gather in `arrived` as the prefetcher reads them. The consumer `take`s them, may
    `start` them, and then must `commit` or give back each one. Writes are repeated until Redis
    accepts them, or until `give_up` says to raise its error.
    """

    prefetcher: Prefetcher

    def __init__(
        self,
        broker: RedisClient,
        name: str,
        config: ModelConfig,
        give_up: Callable[[], bool],
        resolve: wire.Resolver | None = None,
    ) -> None:
        """`name` is the consumer's name in the queues' consumer group. `resolve` opens the inputs
        that a caller has left in its own shared memory.
        """
        self.broker = broker
        self.name = name
        self.config = config
        self._give_up = give_up
        self._resolve = resolve
        self._committer = Committer(broker, name, config, give_up, self._note_settled)
        self.keys = broker.model_keys(config.name)
        self._own_queue = self.keys.own_queue(name)
        #: The queue and the id of each entry that has been read, and is not yet settled.
        self.held: set[tuple[str, bytes]] = set()
        #: Held entries that Redis listed as pending again after a reconnection. Redis may have
        #: lost their commits.
        self._relisted: set[tuple[str, bytes]] = set()
        #: How many times that has happened in all, so `end_commit` can tell if it has meanwhile.
        self._relistings = 0
        #: Requests that have been read, and that the consumer has yet to `take`.
        self.arrived: list[QueueDelivery] = []
        #: Requests that have yet to be moved into their sequences, each with its `sequence_route`.
        self._unjoined: deque[tuple[QueueDelivery, tuple[str, str]]] = deque()
        #: The tokens of the latest sequence requests answered here, oldest first. If Redis loses
        #: a commit and delivers one again, it must not be applied to the sequence's state twice.
        self._answered_in_sequence: OrderedDict[str, None] = OrderedDict()
        #: Any thread sets this when tenants' requests may be waiting in Redis.
        self.tenants_wait = threading.Event()
        #: Whether any request so far has let its outputs go to a payload store. Until one has, no
        #: response needs to be measured, which would cost a stream of small ones a few percent.
        self.has_met_result_store = False
        #: When a postponed request is next due, as far as is known here, on the monotonic clock.
        self._resume_due_s = math.inf
        #: Where `has_retries` goes on searching the retry queue: scripts/find_moved.lua's cursor.
        self._retry_search: Sequence[bytes] = _SEARCH_FROM_START

    def configure(self, config: ModelConfig) -> None:
        self.config = config
        self._committer.configure(config)

    # Taking requests

    def subscribe(
        self, queues: Sequence[RankedQueue], wanted: Callable[[RankedQueue], int]
    ) -> None:
        """Begin to read. `wanted` says how many more requests there is room for from a queue."""
        self.prefetcher = Prefetcher(
            self.broker, self.name, self.config, queues, wanted, self.take_in, self.tenants_wait
        )

    def read_only_retries(self) -> None:
        """Leave new requests to others. Models' calls still come, since they enter as retries."""
        self.prefetcher.switch_to(self.config, [RankedQueue(self.keys.retry)])

    def listen(self) -> float:
        """Ask for what there is room for. Returns how long the consumer may sleep."""
        if self.arrived:
            return 0.0
        if self._unjoined and not self._join_sequences():
            return _SEQUENCE_RETRY_S
        if self._resume_due_s < math.inf:
            return min(self._resume_postponed(), self.prefetcher.listen())
        return self.prefetcher.listen()

    def take(self) -> list[QueueDelivery]:
        arrived, self.arrived = self.arrived, []
        return arrived

    def take_in(self, entries: list[Entry]) -> bool:
        """Add the requests among these entries to `arrived`. True if there were any entries."""
        refusals: list[Reply] = []
        may_be_misplaced = self.config.stateful or self.config.queueing.levels
        for queue, entry, flat in entries:
            if (place := (queue, entry)) in self.held:
                self._relisted.add(place)
                self._relistings += 1
                continue
            self.held.add(place)
            try:
                delivery = self._delivery(queue, entry, flat)
            except wire.MalformedRequest as malformed:
                refusals += self._refuse(queue, entry, flat, malformed)
                continue
            # A tenant's request that came in queue order may have other tenants' behind it.
            if delivery.request.tenant and not delivery.taken_from:
                self.tenants_wait.set()
            if delivery.request.result_store:
                self.has_met_result_store = True
            if not ((may_be_misplaced or delivery.shared) and self._reroute(delivery)):
                self.arrived.append(delivery)
        if refusals:
            self.commit(refusals)
        return bool(entries)

    # Starting and answering them

    def start(
        self, deliveries: Iterable[QueueDelivery], max_retries: int | None
    ) -> dict[QueueDelivery, Result]:
        """Record that these are about to run. Returns those that must not, with their answers.

        Redis is told only of those for which it keeps track: jobs, requests that may have run
        before, and those that count towards a queue policy or a tenant's limit while they wait.
        """
        has_policies = self.config.queueing.has_policies
        tenant_share = self.config.tenants.share
        recorded = [
            d
            for d in deliveries
            if has_policies
            or d.retried
            or d.job_origin
            or d.replayed
            or (d.request.tenant and tenant_share(d.request.tenant).max_queue_size)
        ]
        if not recorded:
            return {}
        # The instances of a stalled worker run on with no lease, and have their requests taken
        # back again and again. None of those runs ends in a death, so none is an attempt.
        is_attempt = (
            max_retries is not None and any(d.retried for d in recorded) and self._has_lease()
        )
        retry_limit = -1 if max_retries is None else max_retries
        arguments: list[lua.Argument] = [retry_limit, int(is_attempt)]
        for d in recorded:
            history = "retried" if d.retried else "replayed" if d.replayed else "new"
            arguments += d.queue, d.entry, d.request.key, history, d.job_origin
        verdicts = self._run(lua.START, self.keys.anchor, arguments)
        return {
            delivery: self._refuse_start(delivery, verdict)
            for delivery, verdict in zip(recorded, verdicts, strict=True)
            if verdict != b"run"
        }

    def commit(self, replies: Iterable[Reply]) -> set[QueueDelivery]:
        """Publish responses. Returns the deliveries that can take no more of them."""
        return self.end_commit(self.begin_commit(replies))

    def begin_commit(self, replies: Iterable[Reply]) -> Commit:
        """Send responses, and leave Redis's reply for `end_commit`. Their entries stay held."""
        # A busy consumer does not call `listen`, so postponed requests are resumed here too.
        if self._resume_due_s < math.inf:
            self._resume_postponed()
        commit = self._committer.begin(replies)
        commit.relistings = self._relistings
        return commit

    def end_commit(self, commit: Commit) -> set[QueueDelivery]:
        """Wait for Redis's reply. Returns the deliveries that can take no more responses."""
        # An entry that was listed as pending since the commit began may mean that Redis has lost
        # the commit, as in a failover. The committer then repeats it.
        return self._committer.end(commit, is_in_doubt=commit.relistings < self._relistings)

    def take_overruled(self) -> list[Result]:
        """The errors that callers have got in place of final results, for the statistics."""
        overruled, self._committer.overruled = self._committer.overruled, []
        return overruled

    def bury(self, delivery: QueueDelivery, error: BatchlineError) -> None:
        """Keep a dead letter. It is copied from the entry, since the inputs may have been freed."""
        for payload in self._read_standalone(delivery):
            self._bury(payload, error, delivery.request.id)

    def restore_inputs(self, delivery: QueueDelivery) -> bool:
        """Read the dropped inputs of a request from its entry again. False if the request needs
        nothing more: its entry is gone, or it has just been answered with an error.
        """
        if not (payload := self._read_payload(delivery)):
            self.held.discard((delivery.queue, delivery.entry))
            return False
        try:
            delivery.request.inputs = wire.decode_request(payload, self._resolve).inputs
        except wire.MalformedRequest as malformed:  # Its caller's memory has gone.
            self.commit([(delivery, failure(malformed.error))])
            return False
        delivery.lacks_inputs = False
        return True

    def count_attempt(self, suspect: str) -> int:
        """Count a start of a suspect: a step that an instance held when it died. Returns how many
        attempts came before this one, including the first, which ran before it was a suspect.
        """
        return int(self._run(_ATTEMPT, (f"{self.keys.progress}:{suspect}",), ()))

    def forget_attempts(self, suspect: str) -> None:
        self._call("DEL", f"{self.keys.progress}:{suspect}")

    # Giving them back

    def postpone(self, replies: Iterable[Reply]) -> list[tuple[QueueDelivery, Result]]:
        """Let requests whose model raised `Retry` wait for their next attempts. Returns those that
        cannot, each with the result to `commit`.
        """
        ended, waiting = [], []
        now_s = self.broker.now()
        arguments: list[lua.Argument] = []
        for origin, result in replies:
            retry = result.error
            assert isinstance(retry, Postponed)
            for at in range(origin.count):
                [lone] = origin.part(at, at + 1).deliveries
                if error := postponing.refusal(self.config, lone, result):
                    ended.append((lone, replace(result, error=error, count=1)))
                    continue
                wait_s, item = postponing.postponement(self.keys, self.config, lone, retry, now_s)
                self._resume_due_s = min(self._resume_due_s, time.monotonic() + wait_s)
                # A member of a shared entry needs a payload of its own. Others keep their entry's.
                payloads = self._read_standalone(lone) if lone.shared else []
                arguments += item, b"".join(payloads)
                waiting.append(lone)
        if waiting:
            self._run(postponing.POSTPONE, self.keys.anchor, arguments)
        for lone in waiting:
            self._release([lone])
        return ended

    def forward(self, delivery: QueueDelivery, queue: str, *, as_retry: bool = False) -> None:
        """Move a request to another queue, or from a twin to that queue's twin. As a retry, it is
        as if its consumer had died. The members of a shared entry get an entry each.
        """
        keys = delivery.queue, queue
        if (shared := delivery.shared) is None:
            lane = queue != self.keys.retry and routing.lane(self.config, delivery.request)
            move = ("retry", delivery.entry) if as_retry else ("entry", delivery.entry, lane or "")
            self._run(lua.MOVE, keys, move)
        elif payloads := self._read_standalone(delivery):
            origin = entry_at(delivery.enqueued_s)
            cohort = shared.key, origin, shared.size, delivery.admitted_bytes, delivery.first
            retry_mark = "again" if as_retry else "retried" if delivery.retried else ""
            self._run(_DIVIDE, keys, (delivery.entry, *cohort, retry_mark, *payloads))
        self._release([delivery])

    def forward_home(self, delivery: QueueDelivery, *, late: bool = False) -> None:
        """Move a request to the queue of its version and its priority."""
        self.forward(delivery, routing.home(self.keys, self.config, delivery.request, late=late))

    def release_sequence(self, name: str) -> bool:
        """Give up an idle sequence. False if a request of it is on its way here."""
        return bool(self._run(lua.RELEASE_SEQUENCE, (self._own_queue,), (name,)))

    # Queries

    def owns(self, delivery: QueueDelivery) -> bool:
        """False once it has been taken back, as when this process was presumed dead."""
        return bool(self._pending(delivery.queue, delivery.entry, delivery.entry, 1, self.name))

    def pending(self, queue: str, count: int) -> list[bytes]:
        """The ids of the `count` oldest entries that any consumer holds."""
        return self._pending(queue, "-", "+", count)

    def has_retries(self) -> bool:
        """Whether any request that was taken back may be unanswered. Calls between models share
        the retry queue and do not count, so the queue is searched, a part at each call.
        """
        retry = self.keys.retry
        if self._call("XLEN", self.keys.stored(retry)):
            return True
        if not self._call("XLEN", retry):
            self._retry_search = _SEARCH_FROM_START
            return False
        may_have, *self._retry_search = self._run(_FIND_MOVED, (retry,), self._retry_search)
        return bool(may_have)

    def has_backlog(self) -> bool:
        return bool(self._retry(lambda: read_backlog(self.broker, self.config.name)).waiting)

    def is_registered(self, version: int | None) -> bool:
        return version in self._retry(lambda: registered_versions(self.broker, self.config.name))

    # Internals

    def _delivery(
        self, queue: str, entry: bytes, flat: list[bytes], sender: Request | None = None
    ) -> QueueDelivery:
        delivery = read_delivery(queue, entry, as_dict(flat), self._resolve, sender)
        if delivery.sequence:
            # A request that was answered here before ends its sequence, and is not applied twice.
            delivery.lost |= delivery.token in self._answered_in_sequence
            delivery.sequence_is_ours = queue == self._own_queue and not delivery.lost
        return delivery

    def _refuse(
        self, queue: str, entry: bytes, flat: list[bytes], malformed: wire.MalformedRequest
    ) -> list[Reply]:
        """The error replies to commit for an entry that cannot be read as a request. An entry that
        does not even say where to reply is also kept as a dead letter.
        """
        sender = malformed.sender or Request("", "", {})
        error = malformed.error.within(str(self.config))
        if not sender.reply:
            self._bury(as_dict(flat).get(b"request", b"")[:_TRUNCATED_LETTER_BYTES], error)
        delivery = self._delivery(queue, entry, flat, sender)
        if not delivery.shared:
            return [(delivery, failure(error))]
        # Some members may have been answered before. The others come back, to be refused alone.
        self.forward(delivery, delivery.source)
        self.prefetcher.expect_more()
        return []

    def _read_payload(self, delivery: QueueDelivery) -> bytes | None:
        found = self._call("XRANGE", delivery.queue, delivery.entry, delivery.entry)
        return as_dict(found[0][1])[b"request"] if found else None

    def _read_standalone(self, delivery: QueueDelivery) -> list[bytes]:
        """A self-contained payload for each of the delivery's requests, read from its entry.
        Empty if the entry has been taken back.
        """
        payload = self._read_payload(delivery)
        return [] if payload is None else standalone_payloads(delivery, payload, self._resolve)

    def _release(self, deliveries: list[QueueDelivery]) -> None:
        """Stop holding these deliveries' entries. A shared one is held until its last member."""
        first = deliveries[0]
        if (shared := first.shared) is not None:
            shared.unsettled -= first.count
            if shared.unsettled:
                return
            if _queue_and_entry(first) in self._relisted:
                # Redis may have lost the commit of some members. Then the entry is still pending.
                self._run(lua.MOVE, (first.queue, self.keys.retry), ("retry", first.entry))
        self.held.difference_update(map(_queue_and_entry, deliveries))
        if self._relisted:
            self._relisted &= self.held

    def _reroute(self, delivery: QueueDelivery) -> bool:
        """Move a request that cannot be served from where it is. True if it is not to run now.

        A shared entry may have to be divided. And a producer that had no configuration has put
        its request neither into its sequence nor at its priority level.
        """
        keys, config, request = self.keys, self.config, delivery.request
        # Some members of a cohort that was held before may have been answered, or be at fault.
        if delivery.shared and (delivery.retried or delivery.replayed or not config.takes_cohorts):
            self.forward(delivery, delivery.source)
            self.prefetcher.expect_more()
            return True
        if not delivery.sequence and (route := routing.sequence_route(keys, config, request)):
            self._unjoined.append((delivery, route))
            self._join_sequences()
            return True
        unsorted = keys.plain(delivery.source) in (keys.intake, keys.queue(request.version))
        if config.queueing.levels and unsorted and request.version in (None, *config.versions):
            self.forward_home(delivery)
            return True
        return False

    def _resume_postponed(self) -> float:
        """Requeue the postponed requests that are due. Returns the seconds until the next is."""
        if time.monotonic() >= self._resume_due_s:
            next_ms = self._run(postponing.RESUME, self.keys.anchor, ())
            self._resume_due_s = math.inf if next_ms is None else time.monotonic() + next_ms / 1000
            self.prefetcher.expect_more()
        return max(0.0, self._resume_due_s - time.monotonic())

    def _join_sequences(self) -> bool:
        """Move the `_unjoined` requests into their sequences, in order. False if the next must
        wait for an earlier request, which another consumer holds and has yet to move.
        """
        while self._unjoined:
            delivery, route = self._unjoined[0]
            if not self._run(lua.JOIN_SEQUENCE, (delivery.queue,), (delivery.entry, *route)):
                return False
            self._unjoined.popleft()
            self.held.discard((delivery.queue, delivery.entry))
            self.prefetcher.expect_more()
        return True

    def _note_settled(self, response: Encoded) -> None:
        deliveries = response.origin.deliveries
        if response.result.final:
            self._release(deliveries)
        if deliveries[0].sequence:
            self._remember_answer(deliveries[0])

    def _remember_answer(self, delivery: QueueDelivery) -> None:
        self._answered_in_sequence[delivery.token] = None
        if len(self._answered_in_sequence) > _REMEMBERED_ANSWERS:
            self._answered_in_sequence.popitem(last=False)

    def _refuse_start(self, delivery: QueueDelivery, verdict: bytes | int) -> Result:
        """The result for a request that scripts/start.lua has not allowed to run."""
        if verdict == b"over":
            return failure(Cancelled())  # Clears the entry away; the script publishes nothing.
        if isinstance(verdict, int):  # An earlier run has published this many responses.
            error = Unavailable(f"{self.config}: its process went away after {verdict} responses")
            return Result({}, error, index=verdict)
        exhausted = self.config.died_too_often()
        self.bury(delivery, exhausted)
        return failure(exhausted)

    def _bury(self, payload: bytes, error: BatchlineError, request_id: str = "") -> None:
        log.warning("%s; it is kept in %s", error, self.keys.dead, extra={"request_id": request_id})
        try:
            self._run(lua.BURY, (self.keys.dead,), (payload, str(error), *stored_ids(payload)))
        except Oversized:  # Redis's limit has been lowered since the request was queued.
            self._run(lua.BURY, (self.keys.dead,), (payload[:_TRUNCATED_LETTER_BYTES], str(error)))

    def _pending(self, queue: str, *selection: lua.Argument) -> list[bytes]:
        def read() -> Any:
            try:
                return self.broker.call("XPENDING", queue, GROUP, *selection)
            except redis.ResponseError as error:
                if not str(error).startswith("NOGROUP"):
                    raise

        return [row[0] for row in self._retry(read) or ()]

    def _has_lease(self) -> bool:
        return self.name in self._retry(partial(read_fleet, self.broker)).consumers()

    def _run(
        self, script: lua.Script, keys: Sequence[str], arguments: Sequence[lua.Argument]
    ) -> Any:
        return self.broker.retry(partial(self.broker.run, script, keys, arguments), self._give_up)

    def _call(self, *command: lua.Argument) -> Any:
        return self._retry(lambda: self.broker.call(*command))

    def _retry(self, action: Callable[[], T]) -> T:
        return self.broker.retry(action, self._give_up)
