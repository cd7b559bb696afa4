"""A client's dealings with one model: the way in, the inbox, and the requests between the two."""

import asyncio
import copy
import itertools
import secrets
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from msgspec import Struct

from ..broker.connection.async_client import AsyncRedisClient
from ..broker.queue import routing
from ..broker.queue.admit_log import AdmitLog, lost
from ..broker.queue.job_records import expire_overdue
from ..broker.queue.producer import QueueProducer
from ..broker.queue.retention import retention_of
from ..broker.queue.routing import Admission, Verdict
from ..broker.telemetry import statistics
from ..core import wire
from ..core.cohorts import MAX_MEMBERS, divide_tensors
from ..core.config import ModelConfig
from ..core.errors import BatchlineError, InvalidRequest, Overloaded, Unavailable, Unsupported
from ..core.messages import REPLY_INBOX, Result
from ..core.names import brief
from ..core.normalize import Normalizer
from ..core.tensor import LARGE_BYTES
from ..storage.payloads import Parcel
from .coalescer import Coalescer, settle
from .config_watch import ConfigWatch
from .consumer_watch import ConsumerWatch
from .entries import SHARED, EntryMaker, SharingPolicy
from .follower import Follower
from .job_line import JobLine
from .lending import Lender
from .pacing import LONGEST_PAUSE_S, Pacer
from .payloads import Payloads
from .pending import NOT_KEPT, TIMER_SLACK_S, Pending, PendingRequests, Receiver
from .requests import Inputs, build_request
from .response import Response

#: How much one call of the admit script carries. Consumers see none of it until all is stored, so
#: large requests go a few at a time; but more, if each call waits for a disk or a replica.
_CALL_BYTES, _DURABLE_CALL_BYTES = 2 * 2**20, 16 * 2**20


class _Entrant(Struct):
    """An entry that is ready for the admit script."""

    admission: Admission
    #: For a job, the future of the digest that Redis has for its id, or of why it is refused.
    stored: asyncio.Future[str] | None = None


class Channel:
    """Owns the ways to one model's queue and back. Requests that start together go in one call."""

    def __init__(self, broker: AsyncRedisClient, model: str) -> None:
        self.broker, self.model, self.producer = broker, model, QueueProducer(broker, model)
        self.keys = self.producer.keys
        self._name = secrets.token_hex(8)
        self._reply = REPLY_INBOX + self._name
        # Each model has its own inbox, since a blocking read cannot span hash tags on a cluster.
        inbox = self.keys.inbox(self._reply)
        #: The keys that are of no use once the channel is closed.
        self.own_keys = (inbox, self.keys.sender(self._name))
        self._admit_log = AdmitLog(self._name, broker.address.outage_timeout_s)
        self.is_closed = False
        self._request_keys = map(f"{self._name}.{{}}".format, itertools.count())
        self._pending = PendingRequests(self.producer, partial(self.count_refusal, None))
        self._by_key = self._pending.by_key
        self.payloads = Payloads(broker, self.keys)
        self._jobs = JobLine(self.payloads, self._admit_job)
        self.config_watch = ConfigWatch(
            self.producer,
            self._pending.has_accepted_any,
            self._pending.fail_accepted,
            self.payloads,
        )
        self._consumers = ConsumerWatch(self.producer)
        self._sharing, self._pacer = SharingPolicy(), Pacer(self._by_key)
        self._lender = Lender(self._by_key)
        self._entries = EntryMaker(self.keys, self._consumers, self._sharing, self._lender)
        self._admissions: Coalescer[_Entrant | Pending] = Coalescer(
            self._admit,
            _DURABLE_CALL_BYTES if broker.address.durability else _CALL_BYTES,
            before_call=self._gather,
        )
        self._acks: Coalescer[tuple[str, int]] = Coalescer(self.producer.acknowledge)
        self._refusals: Coalescer[str] = Coalescer(self.producer.count)
        self._inbox = Follower(
            broker,
            inbox,
            trim=True,
            needed=self._pending.has_accepted_any,
            on_values=self._deliver,
            on_outage=self._pending.fail_accepted,
            on_turn=self._audit,
            on_loss=lambda: self._pending.lose_calls_after(0),
        )

    @property
    def normalizer(self) -> Normalizer | None:
        """None while the model is not known to be registered."""
        return self.config_watch.normalizer

    @property
    def config(self) -> ModelConfig | None:
        normalizer = self.config_watch.normalizer
        return normalizer.config if normalizer else None

    @property
    def retention(self) -> str:
        return retention_of(self.config)

    async def infer(self, inputs: Inputs, fields: dict[str, Any]) -> Response:
        future = asyncio.get_running_loop().create_future()
        pending = self.start(inputs, fields, partial(settle, future))
        try:
            result = await future
        except BaseException:
            pending.cancel()
            raise
        return Response(fields.get("id", ""), result)

    def start(
        self, inputs: Inputs, fields: dict[str, Any], receiver: Receiver, keeps_order: bool = True
    ) -> Pending:
        """Check a request and send it. `receiver` is first called after this has returned."""
        pending = self._pending.add(next(self._request_keys), receiver, fields.get("timeout"))
        pending.keeps_order = keeps_order
        try:
            self.config_watch.when_known(
                self._check_and_queue, self._turn_away, pending, inputs, fields
            )
        except BaseException:
            self._pending.forget(pending)
            raise
        return pending

    def store(
        self, job: Admission, stored: "asyncio.Future[str]", parcels: Sequence[Parcel] = ()
    ) -> None:
        """`stored` is given the job's digest once Redis has it, or else the refusal. The parcels,
        which the job refers to, are written first.
        """
        self._jobs.add(job, stored, parcels)

    def acknowledge(self, key: str, count: int) -> None:
        """Let a stream's sender go on: its reader has taken this many responses."""
        self._acks.add((key, count))

    def count_refusal(
        self, version: int | None, reason: str, config: ModelConfig | None = None
    ) -> None:
        """Put a request that was never admitted into the model's statistics. A caller that has the
        model's `config` passes it, since the channel may have yet to read it.
        """
        if config := config or self.config:
            versions = config.versions
            counted = version if version in versions else versions[-1]
            self._refusals.add(statistics.failure_counter(counted or 0, reason))

    async def expire_jobs(self) -> bool:
        await self.config_watch.refresh_if_due()
        return await expire_overdue(self.broker, self.keys, self.retention)

    async def close(self, error: BatchlineError) -> None:
        self.is_closed = True
        self.payloads.close()
        await self._jobs.flush()
        await self._admissions.flush()
        for key in list(self._by_key):
            self._pending.fail(key, error)
        await self._inbox.close()
        await self.config_watch.close()
        await self._consumers.close()
        self._lender.close()
        for calls in (self._admissions, self._pending.withdrawals, self._acks, self._refusals):
            await calls.flush()

    # The way in

    def _admit_job(self, job: Admission, stored: "asyncio.Future[str]") -> None:
        self._admissions.add(_Entrant(job, stored), len(job.payload))
        self._pacer.hurry()

    def _check_and_queue(self, pending: Pending, inputs: Inputs, fields: dict[str, Any]) -> None:
        """Line a request up for the next call to Redis. One that could share an entry waits as it
        is, until its company is known. Any other is encoded now.
        """
        if pending.key not in self._by_key:  # The request has ended while it stood in line.
            return
        normalizer = self.config_watch.normalizer
        assert normalizer is not None
        config = normalizer.config
        request, layout = build_request(
            self.model, normalizer, pending.key, self._reply, inputs, fields, borrow=True
        )
        assert layout is not None
        if config.decoupled and not request.window:
            raise Unsupported(f"{config} is decoupled; read its responses with client.stream")
        pending.request, pending.layout = request, layout
        for tensor in request.inputs.values():
            pending.size += len(tensor[2])
        if pending.size < LARGE_BYTES and config.takes_cohorts:
            self._admissions.add(pending, pending.size)
            can_wait = True
        else:
            admission = self._entries.entry(config, [pending], layout.rows)
            self._queue_encoded(pending, admission)
            can_wait = pending.size < LARGE_BYTES and not _has_brief_queue_timeout(admission)
        if can_wait:
            self._pacer.note_request(layout.rows)
        else:
            self._pacer.hurry()
        pending.is_accepted = True

    def _send_plainly(self, pending: Pending) -> None:
        """A reference could not be read, by a consumer or here, or a consumer could not read the
        entry that the request shared. To Redis, this is another request.
        """
        self._consumers.assume_plain()
        request, pending.request = pending.request, NOT_KEPT
        self._pending.rename(pending, next(self._request_keys))
        request.key, pending.lent = pending.key, None
        if request.timeout:
            request.timeout = max(TIMER_SLACK_S, pending.due_s - asyncio.get_running_loop().time())
        normalizer = self.normalizer
        try:
            rows = normalizer.check(request, request.inputs).rows if normalizer else 1
            pending.admission = Admission.of(self.keys, self.config, request, rows)
            self._queue_encoded(pending, pending.admission)
            self._pacer.hurry()
        except InvalidRequest as error:
            self._pending.fail(pending.key, error)

    def _queue_encoded(self, pending: Pending, admission: Admission) -> None:
        self._pending.limit_wait(pending, admission)
        self._admissions.add(_Entrant(admission), max(pending.size, len(admission.payload)))

    def _encode(self, ready: list[Pending]) -> list[_Entrant]:
        """Entries for these requests, apart from any that have ended while they stood in line.

        Their model takes cohorts, and so has no queue policy to apply.
        """
        config = self.config
        ready = [pending for pending in ready if pending.request is not NOT_KEPT]
        entrants = []
        for group in self._entries.groups(config, ready):
            try:
                entrants.append(_Entrant(self._entries.entry(config, group)))
            except InvalidRequest as error:
                for pending in group:
                    self._pending.fail(pending.key, error)
        return entrants

    def _turn_away(
        self, error: Exception, pending: Pending, _inputs: Inputs, fields: dict[str, Any]
    ) -> None:
        if isinstance(error, InvalidRequest | Unsupported):
            self.count_refusal(fields.get("version"), statistics.OTHER)
        self._pending.fail(pending.key, error)

    async def _gather(self) -> None:
        config = self.config
        if config and config.takes_cohorts and self._sharing.pays(time.monotonic()):
            await self._pacer.gather(_batch_rows(config))

    async def _admit(self, ready: list[_Entrant | Pending]) -> None:
        self._pacer.begin_call(leaves_some=self._admissions.has_more)
        if self._by_key:
            self._inbox.ensure_running()
        entrants: list[_Entrant] = []
        for kind, run in itertools.groupby(cast(list[Any], ready), type):
            items = list(run)
            entrants += self._encode(items) if kind is Pending else items
        admissions = [entrant.admission for entrant in entrants]
        try:
            verdicts, shortfall = await self._call_admit(admissions)
            if self.config is None and any(admission.is_job for admission in admissions):
                # Not in `submit`, whose caller may be cancelled once the job is stored.
                await self.producer.note_unregistered()
                await self.config_watch.warn_if_unregistered("so its jobs will wait")
        except Exception as error:
            for entrant in entrants:
                if isinstance(error, Overloaded):  # Redis is full.
                    self._count_rejected(entrant.admission)
                self._refuse(entrant, error)
            return
        for entrant, verdict in zip(entrants, verdicts, strict=True):
            admission, stored = entrant.admission, entrant.stored
            if type(verdict) is int:
                self._refuse(entrant, self._refusal(admission, verdict))
            elif stored is not None:
                word = verdict[0].decode() if type(verdict) is list else admission.extras["digest"]
                settle(stored, self._unsafe(admission, shortfall) if shortfall else word)
            for key, reason in admission.abandoned:
                self._pending.take_back(admission, key, reason)
        if (config := self.config) and self._sharing.pays(time.monotonic()):
            await self._pacer.pause(_batch_rows(config))

    async def _call_admit(self, admissions: list[Admission]) -> tuple[list[Verdict], str]:
        calls = self._admit_log
        while True:
            arguments = calls.begin(admissions, time.monotonic(), waiting=bool(self._by_key))
            try:
                reply, shortfall = await self.producer.admit(admissions, arguments)
            except Unavailable:
                calls.give_up(admissions)
                raise
            if type(reply) is list:
                calls.confirm(admissions, reply)
                return reply, shortfall
            self._pending.lose_calls_after(calls.rewind(reply, time.monotonic()))

    def _refusal(self, admission: Admission, verdict: int) -> BatchlineError:
        if verdict == routing.OVERSIZED:
            self.count_refusal(admission.version, statistics.OTHER)
            return InvalidRequest(
                f"model {self.model!r}: the request has {len(admission.payload)} bytes, which is "
                "over Redis's proto-max-bulk-len; split the request, or raise that setting"
            )
        self._count_rejected(admission)
        return routing.refusal(self.model, verdict)

    def _count_rejected(self, admission: Admission) -> None:
        """A job is not counted: in bulk, it waits and is sent again."""
        for _ in self._by_key.keys() & (admission.members or [admission.key]):
            self.count_refusal(admission.version, statistics.REJECTED)

    def _refuse(self, entrant: _Entrant, error: Exception) -> None:
        if entrant.stored is None:
            for key in entrant.admission.members or [entrant.admission.key]:
                self._pending.fail(key, error)
        else:
            settle(entrant.stored, error)

    def _unsafe(self, job: Admission, shortfall: str) -> Unavailable:
        return Unavailable(
            f"model {self.model!r}: the job {brief(job.extras['id'])} is stored, but {shortfall}; "
            "submit the same request_id to wait again"
        )

    # The inbox

    def _deliver(self, payloads: list[bytes]) -> None:
        for payload in payloads:
            keys, _, result = wire.decode_responses(payload)
            if len(keys) > 1:
                self._deliver_to_members(keys, result)
            elif pending := self._by_key.get(keys[0]):
                self._deliver_one(pending, result)
            elif keys[0].endswith(SHARED):  # A consumer has taken the entry for one request.
                for each in list(self._by_key.values()):
                    if each.admission and each.admission.key == keys[0]:
                        self._send_plainly(each)
        if payloads:
            self._sharing.note_response(result, time.monotonic())
            self._lender.note_response(result)
            self._pacer.reconsider()

    def _deliver_to_members(self, keys: Sequence[str], result: Result) -> None:
        if (waiting := next(filter(None, map(self._by_key.get, keys)), None)) is None:
            return
        if waiting.lent and not self._lender.try_copy_outputs(result):
            for unanswered in filter(None, map(self._by_key.get, keys)):
                self._send_plainly(unanswered)
            return
        error, cost, version = result.error, result.cost, result.version
        parts = divide_tensors(result.outputs, range(len(keys) + 1))
        for key, outputs in zip(keys, parts, strict=True):
            if pending := self._by_key.get(key):
                self._pending.forget(pending)
                own_error = error and copy.copy(error)
                pending.deliver(Result(outputs, own_error, result.parameters, cost, version))

    def _deliver_one(self, pending: Pending, result: Result) -> None:
        admission = pending.admission
        if admission and not (admission.members or admission.is_next(result)):
            self._pending.fail(pending.key, lost(self.model))
        elif pending.lent and not self._lender.try_copy_outputs(result):
            self._send_plainly(pending)
        else:
            if result.final:
                self._pending.forget(pending)
            pending.deliver(result)

    def _audit(self) -> None:
        if self._by_key:
            self.config_watch.keep_fresh()
            if self._admit_log.needs_audit(time.monotonic()):
                self._admissions.poke()


def _batch_rows(config: ModelConfig) -> int:
    """How many waiting rows end the pacer's waits."""
    return config.max_batch_size or MAX_MEMBERS


def _has_brief_queue_timeout(admission: Admission) -> bool:
    """Whether the pacer's pause could take much of the time for which the request may wait."""
    timeout_s = admission.queue_timeout_s
    return timeout_s is not None and timeout_s < 10 * LONGEST_PAUSE_S
