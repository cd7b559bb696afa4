"""A client's dealings with one model: its configuration, the way in, and the inbox."""

import asyncio
import copy
import itertools
import math
import secrets
import time
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from ..broker.connection.async_client import AsyncRedisClient
from ..broker.fleet.registry import RESTORATION_S
from ..broker.queue import routing
from ..broker.queue.admit_log import AdmitLog, lost
from ..broker.queue.job_records import expire_overdue
from ..broker.queue.producer import OVERSIZED, QueueProducer
from ..broker.queue.routing import Admission
from ..broker.telemetry import statistics
from ..core import wire
from ..core.config import DEFAULT_RESULT_TTL_S
from ..core.errors import (
    BatchlineError,
    DeadlineExceeded,
    InvalidRequest,
    NotFound,
    Unavailable,
    Unsupported,
)
from ..core.messages import REPLY_INBOX, Request
from ..core.names import brief, suggest
from ..core.normalize import Normalizer
from .coalescer import Coalescer, Receiver, settle
from .follower import Follower
from .requests import Inputs, build_request
from .response import Response

T = TypeVar("T")

_CONFIG_MAX_AGE_S = 2.0
_TIMER_SLACK_S = 0.001
#: Nothing in a call is read before all of it is stored, so large requests go a few at a time.
#: A call that waits for a disk or a replica is better full.
_CALL_BYTES, _WAITED_CALL_BYTES = 2 * 2**20, 16 * 2**20
#: A request, why it goes, and for a queue timeout, whom to tell if it was still waiting.
_Withdrawal: TypeAlias = tuple[Admission, str, Receiver | None]


class Channel:
    """Owns one model's configuration as a client knows it, and the requests that await it."""

    def __init__(self, broker: AsyncRedisClient, model: str) -> None:
        self.broker, self.model, self.producer = broker, model, QueueProducer(broker, model)
        self.keys = self.producer.keys
        #: None while the model is not known to be registered.
        self.normalizer: Normalizer | None = None
        self._config_due_s = self._config_stale_s = 0.0
        self._deserted_since_s: float | None = None
        self._fetch: asyncio.Task[BatchlineError | None] | None = None
        self._turn, self._in_line = asyncio.Lock(), 0

        self._name = secrets.token_hex(8)
        self._reply = REPLY_INBOX + self._name
        inbox = self.keys.inbox(self._reply)
        #: The keys that are of no use once the channel is closed.
        self.own_keys = (inbox, self.keys.sender(self._name))
        self._admit_log = AdmitLog(self._name, broker.address.outage_timeout_s)
        self._numbers = itertools.count()
        self._waiting: dict[str, tuple[Admission, Receiver]] = {}
        self._admissions: Coalescer[tuple[Admission, Receiver]] = Coalescer(
            self._admit, _WAITED_CALL_BYTES if broker.address.durability else _CALL_BYTES
        )
        self._withdrawals: Coalescer[_Withdrawal] = Coalescer(self._withdraw)
        self._acks: Coalescer[tuple[str, int]] = Coalescer(self.producer.acknowledge)
        self._refusals: Coalescer[str] = Coalescer(self.producer.count)
        self._inbox = Follower(
            broker,
            inbox,
            trim=True,
            needed=lambda: bool(self._waiting),
            on_values=self._deliver,
            on_outage=self._fail_all,
            on_turn=self._audit,
            on_loss=lambda: self._lose_calls_after(0),
        )

    @property
    def result_ttl_ms(self) -> int:
        ttl_s = self.normalizer.config.result_ttl_s if self.normalizer else DEFAULT_RESULT_TTL_S
        return math.ceil(ttl_s * 1000)

    async def infer(self, inputs: Inputs, fields: dict[str, Any]) -> Response:
        future = asyncio.get_running_loop().create_future()
        request, admission, due_s = await self.prepare(inputs, fields)
        finish = self.send(request, admission, due_s, future)
        answered = False
        try:
            result = await future
            answered = True
            return Response(request.id, result)
        finally:
            finish(answered)

    async def prepare(
        self, inputs: Inputs, fields: dict[str, Any]
    ) -> tuple[Request, Admission, float | None]:
        """The first arguments of `send`. The last is the deadline, on the loop's clock."""
        key, timeout_s = f"{self._name}.{next(self._numbers)}", fields.get("timeout")
        due_s = timeout_s and asyncio.get_running_loop().time() + timeout_s
        try:
            request, admission = await self.build(
                lambda: self._admission(key, inputs, fields), timeout_s, must_exist=True
            )
        except (InvalidRequest, Unsupported):
            self.count_refusal(fields.get("version"), statistics.OTHER)
            raise
        return request, admission, due_s

    def send(
        self, request: Request, admission: Admission, due_s: float | None, receiver: Receiver
    ) -> Callable[[bool], None]:
        """Responses go to `receiver`. The function returned must be called at the end, with
        whether the final response came. If it did not, the request is withdrawn.
        """
        key, loop, timers = request.key, asyncio.get_running_loop(), []
        if due_s:
            timers.append(loop.call_at(due_s, settle, receiver, self._late(request.timeout)))
        if wait_s := admission.queue_timeout_s:
            timers.append(loop.call_later(wait_s, self._time_out, admission, receiver))

        def finish(answered: bool) -> None:
            del self._waiting[key]
            for timer in timers:
                timer.cancel()
            if not answered and admission.entry is not None:
                late = due_s and loop.time() >= due_s - _TIMER_SLACK_S
                reason = statistics.REJECTED if late else statistics.CANCELED
                self._withdrawals.add((admission, reason, None))

        self._waiting[key] = admission, receiver
        self.enqueue(admission, receiver)
        self._inbox.ensure_running()
        return finish

    async def build(
        self, make: Callable[[], T], timeout_s: float | None = None, *, must_exist: bool = False
    ) -> T:
        """Call `make`, with a newer configuration if need be. Callers keep their order."""
        if not self._in_line and (made := self._try(make)):
            return made
        self._in_line += 1
        try:
            async with asyncio.timeout(timeout_s), self._turn:
                if made := self._try(make):
                    return made
                await self.refresh()
                if must_exist and self.normalizer is None:
                    hint = suggest(self.model, await self.producer.model_names())
                    raise NotFound(f"there is no model {self.model!r}; {hint}")
                return make()
        except TimeoutError:
            raise self._late(timeout_s) from None
        finally:
            self._in_line -= 1

    async def refresh(self) -> None:
        if error := await asyncio.shield(self._start_fetch()):
            raise copy.copy(error)

    def enqueue(self, admission: Admission, receiver: Receiver) -> None:
        """A refusal is set on `receiver`. So is a job's digest, once that job is stored."""
        self._admissions.add((admission, receiver), len(admission.payload))

    def acknowledge(self, key: str, count: int) -> None:
        """Let a stream's sender go on: its reader has taken this many responses."""
        self._acks.add((key, count))

    def count_refusal(self, version: int | None, reason: str) -> None:
        """Put a request that was never admitted into the model's statistics."""
        if self.normalizer is not None:
            versions = self.normalizer.config.versions
            counted = version if version in versions else versions[-1]
            self._refusals.add(statistics.failure_counter(counted or 0, reason))

    async def expire_jobs(self) -> None:
        await expire_overdue(self.broker, self.keys, self.result_ttl_ms)

    async def close(self, error: BatchlineError) -> None:
        await self._admissions.flush()
        self._fail_all(error)
        await self._inbox.close()
        await self._withdrawals.flush()
        await self._acks.flush()
        await self._refusals.flush()
        if self._fetch is not None:
            await self._fetch

    def _try(self, make: Callable[[], T]) -> T | None:
        if self.normalizer is None:
            return None
        if (now_s := time.monotonic()) > self._config_due_s:
            self._start_fetch()
        if now_s > self._config_stale_s:
            return None  # The channel has been idle, and the model may have gone meanwhile.
        try:
            return make()
        except (InvalidRequest, NotFound, Unsupported):
            return None  # The request may fit a newer configuration.

    def _admission(
        self, key: str, inputs: Inputs, fields: dict[str, Any]
    ) -> tuple[Request, Admission]:
        assert self.normalizer is not None
        config = self.normalizer.config
        request, rows = build_request(
            self.model, self.normalizer, key, self._reply, inputs, fields, borrow=True
        )
        if config.decoupled and not request.window:
            raise Unsupported(f"{config} is decoupled; read its responses with client.stream")
        return request, Admission.of(self.keys, config, request, rows)

    def _start_fetch(self) -> "asyncio.Task[BatchlineError | None]":
        if self._fetch is None or self._fetch.done():
            self._config_due_s = time.monotonic() + _CONFIG_MAX_AGE_S
            self._fetch = asyncio.create_task(self._fetch_config())
        return self._fetch

    async def _fetch_config(self) -> BatchlineError | None:
        """Returns any error, because there may be nobody to raise it to."""
        try:
            config = await self.producer.config()
            await self._note_desertion(config is None)
        except BatchlineError as error:
            return error
        self._config_stale_s = time.monotonic() + 2 * _CONFIG_MAX_AGE_S
        if config is None:
            self.normalizer = None
        elif self.normalizer is None or self.normalizer.config != config:
            self.normalizer = Normalizer(config)
        return None

    async def _note_desertion(self, is_unregistered: bool) -> None:
        """Ends the wait for a model that is unloaded, once no worker is finishing its queue."""
        if not (is_unregistered and self._waiting) or await self.producer.is_being_served():
            self._deserted_since_s = None
        elif self._deserted_since_s is None:
            self._deserted_since_s = time.monotonic()
        elif time.monotonic() - self._deserted_since_s > RESTORATION_S:
            self._fail_all(NotFound(f"model {self.model!r} was unloaded before it could answer"))

    def _audit(self) -> None:
        if self._waiting and time.monotonic() > self._config_due_s:
            self._start_fetch()
        if self._waiting and self._admit_log.needs_audit(time.monotonic()):
            self._admissions.poke()

    async def _admit(self, items: list[tuple[Admission, Receiver]]) -> None:
        try:
            verdicts, shortfall = await self._call_admit([admission for admission, _ in items])
            if self.normalizer is None and any(admission.is_job for admission, _ in items):
                await self.producer.note_unregistered()  # Here, since the callers may have left.
        except Exception as error:
            for _, receiver in items:
                settle(receiver, error)
            return
        for (admission, receiver), verdict in zip(items, verdicts, strict=True):
            if type(verdict) is int:
                self._refuse(admission, receiver, verdict)
            elif digest := admission.extras.get("digest"):
                stored = verdict[0].decode() if type(verdict) is list else digest
                settle(receiver, self._unsafe(admission, shortfall) if shortfall else stored)
            elif admission.key not in self._waiting:  # The caller left during this call.
                self._withdrawals.add((admission, statistics.CANCELED, None))

    def _refuse(self, admission: Admission, receiver: Receiver, verdict: int) -> None:
        error: BatchlineError = routing.refusal(self.model, verdict)
        if verdict == OVERSIZED:
            error = InvalidRequest(
                f"model {self.model!r}: the request has {len(admission.payload)} bytes, which is "
                "over Redis's proto-max-bulk-len; split the request, or raise that setting"
            )
            self.count_refusal(admission.version, statistics.OTHER)
        elif admission.key in self._waiting:  # A job in bulk waits, and is sent again.
            self.count_refusal(admission.version, statistics.REJECTED)
        settle(receiver, error)

    async def _call_admit(self, admissions: list[Admission]) -> tuple[list[Any], str]:
        log = self._admit_log
        while True:
            arguments = log.begin(admissions, time.monotonic(), waiting=bool(self._waiting))
            try:
                reply, shortfall = await self.producer.admit(admissions, arguments)
            except Unavailable:
                log.give_up(admissions)
                raise
            if type(reply) is list:
                log.confirm(admissions, reply)
                return reply, shortfall
            self._lose_calls_after(log.rewind(reply, time.monotonic()))

    def _lose_calls_after(self, last_call: int) -> None:
        for admission, receiver in list(self._waiting.values()):
            if admission.call > last_call:
                settle(receiver, lost(self.model))

    def _unsafe(self, job: Admission, shortfall: str) -> Unavailable:
        return Unavailable(
            f"model {self.model!r}: the job {brief(job.extras['id'])} is stored, but {shortfall}; "
            "submit the same request_id to wait again"
        )

    def _time_out(self, admission: Admission, receiver: Receiver) -> None:
        if admission.entry is not None:
            self._withdrawals.add((admission, statistics.REJECTED, receiver))
        elif not receiver.done():  # The request is still on its way to Redis.
            asyncio.get_running_loop().call_later(0.005, self._time_out, admission, receiver)

    async def _withdraw(self, items: list[_Withdrawal]) -> None:
        items = [item for item in items if item[0].entry is not None]
        try:
            verdicts = await self.producer.withdraw((a, why, bool(r)) for a, why, r in items)
        except BatchlineError as error:  # The requests run, expire at a consumer, or are gone.
            for *_, receiver in items:
                if receiver:
                    settle(receiver, error)
            return
        for (admission, _, receiver), withdrawn in zip(items, verdicts, strict=True):
            if receiver and withdrawn:
                admission.entry = None
                late = DeadlineExceeded(f"model {self.model!r}: the queue timeout passed")
                settle(receiver, late)

    def _deliver(self, payloads: list[bytes]) -> None:
        for payload in payloads:
            key, _, result = wire.decode_response(payload)
            if waiting := self._waiting.get(key):
                admission, receiver = waiting
                if not admission.is_next(result):
                    settle(receiver, lost(self.model))
                elif not receiver.done():
                    receiver.set_result(result)

    def _late(self, timeout_s: float | None) -> DeadlineExceeded:
        return DeadlineExceeded(f"model {self.model!r}: no answer within {timeout_s:g} s")

    def _fail_all(self, error: BatchlineError) -> None:
        for _, receiver in list(self._waiting.values()):
            settle(receiver, error)
