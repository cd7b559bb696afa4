"""Sends a client's requests to one model's queue, and hands the responses to their callers.

A request goes through `Channel.start`, `_check_and_queue` and `_admit` into Redis, and its response
comes back through `_deliver`. A job joins that path by `store`, and `JobBoard` reads its response.

The channel connects these parts:

    ConfigWatch      has the model's configuration, and holds requests back while it is fetched
    PendingRequests  has the requests whose callers wait, with their timers; withdraws them
    EntryMaker       encodes requests as stream entries, with the help of
      SharingPolicy    whether the model is fast enough for requests to share an entry
      ConsumerWatch    whether its consumers can read shared entries, and this process's memory
      Lender           which keeps large tensors in shared memory, out of Redis
    JobLine          keeps jobs in order while `Payloads` writes their large inputs to a store
    Coalescer        gathers what is ready into one call to Redis; there is one for each purpose
    Pacer            delays an admit call briefly under load, so that it carries more requests
    QueueProducer    makes the calls to Redis
    AdmitLog         numbers the admit calls, so a repeat is harmless and lost data is noticed
    Follower         reads the inbox: the stream on which this channel's responses arrive
"""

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
from .entries import SHARED_KEY_SUFFIX, EntryMaker, SharingPolicy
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
_CALL_BYTES = 2 * 2**20
_DURABLE_CALL_BYTES = 16 * 2**20


class _EncodedEntry(Struct):
    """An entry that is ready for the admit script."""

    admission: Admission
    #: Only a job has this: the future that was passed to `Channel.store`.
    stored: asyncio.Future[str] | None = None


class Channel:
    """Owns one client's traffic with one model. Requests that start together go in one call."""

    def __init__(self, broker: AsyncRedisClient, model: str) -> None:
        self.broker = broker
        self.model = model
        self.producer = QueueProducer(broker, model)
        self.keys = self.producer.keys
        self.is_closed = False

        sender = secrets.token_hex(8)
        self._reply = REPLY_INBOX + sender
        # Each model has its own inbox, since a blocking read cannot span hash tags on a cluster.
        inbox = self.keys.inbox(self._reply)
        #: The Redis keys that only this channel uses. The client deletes them when it closes.
        self.own_keys = (inbox, self.keys.sender(sender))
        self._admit_log = AdmitLog(sender, broker.address.outage_timeout_s)
        #: Yields "<sender>.0", "<sender>.1" and so on.
        self._request_keys = map(f"{sender}.{{}}".format, itertools.count())

        self._pending = PendingRequests(self.producer, partial(self.count_refusal, None))
        self._by_key = self._pending.by_key
        self.payloads = Payloads(broker, self.keys)
        self._job_line = JobLine(self.payloads, self._admit_job)
        self.config_watch = ConfigWatch(
            self.producer,
            is_awaited=self._pending.has_accepted_any,
            on_unloaded=self._pending.fail_accepted,
            payloads=self.payloads,
        )

        self._consumers = ConsumerWatch(self.producer)
        self._sharing = SharingPolicy()
        self._lender = Lender(self._by_key)
        self._entry_maker = EntryMaker(self.keys, self._consumers, self._sharing, self._lender)

        self._pacer = Pacer(self._by_key)
        #: What waits for the next admit call. A request that may share an entry is not encoded yet.
        self._admissions: Coalescer[_EncodedEntry | Pending] = Coalescer(
            self._admit,
            _DURABLE_CALL_BYTES if broker.address.durability else _CALL_BYTES,
            before_call=self._gather,
        )
        self._acks: Coalescer[tuple[str, int]] = Coalescer(self.producer.acknowledge)
        self._refusal_counts: Coalescer[str] = Coalescer(self.producer.count)

        self._inbox = Follower(
            broker,
            inbox,
            trim=True,
            needed=self._pending.has_accepted_any,
            on_values=self._deliver,
            on_outage=self._pending.fail_accepted,
            on_turn=self._audit,
            # Nothing says whose responses were deleted, so every admitted request fails.
            on_loss=lambda: self._pending.fail_admitted_after(0),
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
        """How long finished jobs are kept, as an argument for any script that may end a job."""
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
        """Check a request and send it. `receiver` is first called after this has returned.

        Without `keeps_order`, it may overtake earlier requests in order to share an entry.
        """
        pending = self._pending.add(next(self._request_keys), receiver, fields.get("timeout"))
        pending.keeps_order = keeps_order
        try:
            self.config_watch.when_known(
                self._check_and_queue, self._fail_unsent, pending, inputs, fields
            )
        except BaseException:
            self._pending.forget(pending)
            raise
        return pending

    def store(
        self, job: Admission, stored: "asyncio.Future[str]", parcels: Sequence[Parcel] = ()
    ) -> None:
        """Send a job to Redis, after writing its `parcels` (large inputs) to the payload store.

        `stored` gets the digest of the inputs that Redis holds under the job's id, which may be an
        earlier job's. Or it gets the script's reason for refusing that id, or an exception.
        """
        self._job_line.add(job, stored, parcels)

    def acknowledge(self, key: str, count: int) -> None:
        """Tell a stream's sender that `count` responses have been read, so it may send more."""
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
            self._refusal_counts.add(statistics.failure_counter(counted or 0, reason))

    async def expire_jobs(self) -> bool:
        """End some of the jobs that are past their deadlines. True if more may be left."""
        await self.config_watch.refresh_if_due()
        return await expire_overdue(self.broker, self.keys, self.retention)

    async def close(self, error: BatchlineError) -> None:
        """Wait for the admit calls to end, then fail each unanswered request with `error`."""
        self.is_closed = True
        self.payloads.close()
        await self._job_line.flush()
        await self._admissions.flush()
        for key in list(self._by_key):
            self._pending.fail(key, error)
        await self._inbox.close()
        await self.config_watch.close()
        await self._consumers.close()
        self._lender.close()
        await self._admissions.flush()
        await self._pending.withdrawals.flush()
        await self._acks.flush()
        await self._refusal_counts.flush()

    # Sending

    def _admit_job(self, job: Admission, stored: "asyncio.Future[str]") -> None:
        self._admissions.add(_EncodedEntry(job, stored), len(job.payload))
        self._pacer.hurry()

    def _check_and_queue(self, pending: Pending, inputs: Inputs, fields: dict[str, Any]) -> None:
        """Check a request against the configuration, and queue it for the next admit call.

        One that could share an entry stays unencoded until that call, when it is known which others
        go with it. Any other is encoded now, which also copies the caller's large arrays.
        """
        if pending.key not in self._by_key:  # It ended while the configuration was being fetched.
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
            pending.size += len(tensor[2])  # The tensor's data.
        if pending.size < LARGE_BYTES and config.takes_cohorts:
            self._admissions.add(pending, pending.size)
            can_wait = True
        else:
            admission = self._entry_maker.entry(config, [pending], layout.rows)
            self._queue_encoded(pending, admission)
            can_wait = pending.size < LARGE_BYTES and not _has_brief_queue_timeout(admission)
        if can_wait:
            self._pacer.note_request(layout.rows)
        else:
            self._pacer.hurry()
        pending.is_accepted = True

    def _resend_plainly(self, pending: Pending) -> None:
        """Send a request again under a new key, in an entry of its own and with inputs as bytes.

        This is the fallback when a consumer could not read a shared entry, or when either side
        could not read the other's shared memory.
        """
        self._consumers.assume_plain()
        request = pending.request
        pending.request = NOT_KEPT
        self._pending.rename(pending, next(self._request_keys))
        request.key = pending.key
        pending.lent = None
        if request.timeout:  # The original deadline still holds.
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
        self._pending.start_queue_timer(pending, admission)
        self._admissions.add(_EncodedEntry(admission), max(pending.size, len(admission.payload)))

    def _encode(self, ready: list[Pending]) -> list[_EncodedEntry]:
        """Make entries of the requests that were queued unencoded, skipping any that have ended.

        They need no queue timer: a model that takes cohorts has no queue policy.
        """
        config = self.config
        ready = [pending for pending in ready if pending.request is not NOT_KEPT]
        entries = []
        for group in self._entry_maker.groups(config, ready):
            try:
                entries.append(_EncodedEntry(self._entry_maker.entry(config, group)))
            except InvalidRequest as error:
                for pending in group:
                    self._pending.fail(pending.key, error)
        return entries

    def _fail_unsent(
        self, error: Exception, pending: Pending, _inputs: Inputs, fields: dict[str, Any]
    ) -> None:
        """Fail a request because `_check_and_queue` raised, or its model could not be looked up."""
        if isinstance(error, InvalidRequest | Unsupported):
            self.count_refusal(fields.get("version"), statistics.OTHER)
        self._pending.fail(pending.key, error)

    async def _gather(self) -> None:
        """Before an admit call, wait briefly for more requests if they could share its entries."""
        config = self.config
        if config and config.takes_cohorts and self._sharing.pays(time.monotonic()):
            await self._pacer.gather(_batch_rows(config))

    async def _admit(self, ready: list[_EncodedEntry | Pending]) -> None:
        """Append what is ready to the model's queue in one call, and act on each entry's verdict.

        `ready` is empty when `_audit` has asked for the call.
        """
        self._pacer.begin_call(leaves_some=self._admissions.has_more)
        if self._by_key:
            self._inbox.ensure_running()
        entries: list[_EncodedEntry] = []
        # Each run of unencoded requests is encoded where it stands, which keeps the order.
        for kind, run in itertools.groupby(cast(list[Any], ready), type):
            items = list(run)
            entries += self._encode(items) if kind is Pending else items
        admissions = [entry.admission for entry in entries]
        try:
            verdicts, shortfall = await self._call_admit(admissions)
            if self.config is None and any(admission.is_job for admission in admissions):
                # Done here, since `submit` may be cancelled as soon as its job is stored.
                await self.producer.note_unregistered()
                await self.config_watch.warn_if_unregistered("so its jobs will wait")
        except Exception as error:
            for entry in entries:
                if isinstance(error, Overloaded):  # Redis is full.
                    self._count_rejected(entry.admission)
                self._fail_entry(entry, error)
            return
        for entry, verdict in zip(entries, verdicts, strict=True):
            admission, stored = entry.admission, entry.stored
            if type(verdict) is int:
                self._fail_refused(entry, verdict)
            elif stored is not None:
                if shortfall:
                    settle(stored, self._durability_error(admission, shortfall))
                elif type(verdict) is list:  # An earlier job's digest, or why the id is refused.
                    settle(stored, verdict[0].decode())
                else:
                    settle(stored, admission.extras["digest"])
            # Requests that ended before Redis had given their entry an id can be withdrawn now.
            for key, reason in admission.abandoned:
                self._pending.withdraw(admission, key, reason)
        if (config := self.config) and self._sharing.pays(time.monotonic()):
            await self._pacer.pause(_batch_rows(config))

    async def _call_admit(self, admissions: list[Admission]) -> tuple[list[Verdict], str]:
        """Run the admit script. Returns a verdict for each entry, and the shortfall: how the write
        missed the durability that the URL asks for, or "" if it did not.
        """
        admit_log = self._admit_log
        while True:
            arguments = admit_log.begin(admissions, time.monotonic(), waiting=bool(self._by_key))
            try:
                reply, shortfall = await self.producer.admit(admissions, arguments)
            except Unavailable:
                admit_log.give_up(admissions)
                raise
            if type(reply) is list:
                admit_log.confirm(admissions, reply)
                return reply, shortfall
            # The script admitted nothing, because Redis has lost earlier calls or the inbox.
            last_intact_call = admit_log.rewind(reply, time.monotonic())
            self._pending.fail_admitted_after(last_intact_call)

    def _fail_refused(self, entry: _EncodedEntry, verdict: int) -> None:
        """Count and fail an entry that the admit script refused as too large, or over a limit."""
        admission = entry.admission
        error: BatchlineError
        if verdict == routing.OVERSIZED:
            self.count_refusal(admission.version, statistics.OTHER)
            error = InvalidRequest(
                f"model {self.model!r}: the request has {len(admission.payload)} bytes, which is "
                "over Redis's proto-max-bulk-len; split the request, or raise that setting"
            )
        else:
            self._count_rejected(admission)
            error = routing.refusal(self.model, verdict)
        self._fail_entry(entry, error)

    def _count_rejected(self, admission: Admission) -> None:
        """Count a rejection for each request of the entry whose caller still waits.

        Jobs are not counted, since `submit_many` sends a rejected job again until it fits.
        """
        for _ in self._by_key.keys() & (admission.members or [admission.key]):
            self.count_refusal(admission.version, statistics.REJECTED)

    def _fail_entry(self, entry: _EncodedEntry, error: Exception) -> None:
        if entry.stored is None:
            for key in entry.admission.members or [entry.admission.key]:
                self._pending.fail(key, error)
        else:
            settle(entry.stored, error)

    def _durability_error(self, job: Admission, shortfall: str) -> Unavailable:
        return Unavailable(
            f"model {self.model!r}: the job {brief(job.extras['id'])} is stored, but {shortfall}; "
            "submit the same request_id to wait again"
        )

    # Receiving

    def _deliver(self, payloads: list[bytes]) -> None:
        """Hand the responses of one inbox entry to their callers, if those still wait."""
        for payload in payloads:
            keys, _, result = wire.decode_responses(payload)
            if len(keys) > 1:
                self._deliver_to_members(keys, result)
            elif pending := self._by_key.get(keys[0]):
                self._deliver_one(pending, result)
            elif keys[0].endswith(SHARED_KEY_SUFFIX):
                self._resend_members(keys[0])
        if payloads:  # The last response stands for them all.
            self._sharing.note_response(result, time.monotonic())
            self._lender.note_response(result)
            self._pacer.reconsider()
            self.config_watch.note_response()

    def _resend_members(self, entry_key: str) -> None:
        """Send each request of a shared entry again by itself. A response under the entry's own key
        means that its consumer mistook the entry for a single request.
        """
        for pending in list(self._by_key.values()):
            if pending.admission and pending.admission.key == entry_key:
                self._resend_plainly(pending)

    def _deliver_to_members(self, keys: Sequence[str], result: Result) -> None:
        """Split a cohort's response among the requests that `keys` names."""
        if (waiting := next(filter(None, map(self._by_key.get, keys)), None)) is None:
            return
        # The members of an entry have one `lent` between them, so any of them can be asked.
        if waiting.lent and not self._lender.try_copy_outputs(result):
            for unanswered in filter(None, map(self._by_key.get, keys)):
                self._resend_plainly(unanswered)
            return
        error, cost, version = result.error, result.cost, result.version
        parts = divide_tensors(result.outputs, range(len(keys) + 1))
        for key, outputs in zip(keys, parts, strict=True):
            if pending := self._by_key.get(key):
                self._pending.forget(pending)
                own_error = error and copy.copy(error)  # Callers must not share a traceback.
                pending.deliver(Result(outputs, own_error, result.parameters, cost, version))

    def _deliver_one(self, pending: Pending, result: Result) -> None:
        admission = pending.admission
        # A gap or a repeat among a request's responses means that Redis has lost data. The members
        # of a shared entry are not checked: each has one response, and they share the counter.
        if admission and not (admission.members or admission.is_next(result)):
            self._pending.fail(pending.key, lost(self.model))
        elif pending.lent and not self._lender.try_copy_outputs(result):
            self._resend_plainly(pending)
        else:
            if result.final:
                self._pending.forget(pending)
            pending.deliver(result)

    def _audit(self) -> None:
        """While callers wait, look out for what would leave them waiting for ever.

        Fetching the configuration shows whether the model was unloaded, and an admit call, even an
        empty one, shows whether Redis has lost requests or the inbox.
        """
        if self._by_key:
            self.config_watch.keep_fresh()
            if self._admit_log.needs_audit(time.monotonic()):
                self._admissions.poke()


def _batch_rows(config: ModelConfig) -> int:
    """The rows of a full batch. Once that many are waiting, the pacer sends them at once."""
    return config.max_batch_size or MAX_MEMBERS


def _has_brief_queue_timeout(admission: Admission) -> bool:
    """Whether the pacer's pause could take much of the time for which the request may wait."""
    timeout_s = admission.queue_timeout_s
    return timeout_s is not None and timeout_s < 10 * LONGEST_PAUSE_S
