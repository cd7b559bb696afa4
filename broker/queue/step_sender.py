"""A coordinator as a producer: it queues a stateful model's steps, and reads their responses."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

import redis

from ...core import wire
from ...core.config import ModelConfig
from ...core.errors import BatchlineError, InvalidRequest, Unavailable
from ...core.messages import REPLY_INBOX, Request, Result, failure
from ...core.tensor import LARGE_BYTES
from .. import lua
from ..connection.client import Oversized, RedisClient, describe_fault
from . import routing
from .admit_log import AdmitLog, lost
from .notices import ack_text, follow
from .routing import Admission, Verdict

#: The most steps in one call of the admit script.
_CALL_STEPS = 64


class EnsembleRequest(Protocol):
    """The request that a step is for. scripts/lib/sequences.lua says why its owner matters."""

    #: When it was last known to be this coordinator's.
    owned_us: int

    def is_still_ours(self) -> bool: ...


class QueuedStep(NamedTuple):
    config: ModelConfig
    request: Request
    origin: EnsembleRequest


def split_steps(steps: Iterable[QueuedStep]) -> Iterator[list[QueuedStep]]:
    """The steps for each call of the admit script.

    A call has one step of a sequence at most, since one that is in doubt is sent again, and must
    not be overtaken. A large step is alone, which keeps the calls small.
    """
    call: dict[int | str | None, QueuedStep] = {}
    was_large = False
    for step in steps:
        request = step.request
        is_large = sum(len(tensor.data) for tensor in request.inputs.values()) >= LARGE_BYTES
        is_full = was_large or len(call) >= _CALL_STEPS
        if call and (is_full or is_large or request.sequence_id in call):
            yield list(call.values())
            call = {}
        call[request.sequence_id], was_large = step, is_large
    if call:
        yield list(call.values())


class StepSender:
    """Owns the steps that are under way in one model's queues. Any thread may call `on_result`,
    with a step's key and each of its results.
    """

    def __init__(
        self,
        broker: RedisClient,
        model: str,
        name: str,
        on_result: Callable[[str, Result], None],
    ) -> None:
        """`name` must be new, since Redis remembers a sender's latest call."""
        self._broker = broker
        self._on_result = on_result
        self._keys = broker.model_keys(model)
        self._reply = REPLY_INBOX + name
        self._admit_log = AdmitLog(name, broker.address.outage_timeout_s)
        #: The steps that have had no final result yet, by key.
        self._waiting: dict[str, Admission] = {}
        #: One admit call at a time, since the inbox's thread makes them too, in `_audit`.
        self._admit_lock = threading.Lock()
        inbox = self._keys.inbox(self._reply)
        self.close = follow(broker, inbox, self._receive, trim=True, on_turn=self._audit)

    def send(self, steps: Iterable[QueuedStep]) -> None:
        """Queue each step, in order, if its ensemble's request is still this coordinator's."""
        for together in split_steps(steps):
            if encoded := [step for step in together if self._encode(step)]:
                self._send_together(encoded)

    def acknowledge(self, counts: Iterable[tuple[str, int]]) -> None:
        with contextlib.suppress(redis.RedisError):  # The next heartbeat repeats it.
            self._broker.run(lua.NOTIFY, self._keys.anchor, ("ack", ack_text(counts)))

    def _encode(self, step: QueuedStep) -> bool:
        """Make the step's entry. False if the step has failed instead."""
        config, request, _ = step
        request.reply = self._reply
        try:
            self._waiting[request.key] = Admission.of(self._keys, config, request, 1)
        except BatchlineError as error:
            self._fail(step, error)
            return False
        return True

    def _send_together(self, steps: list[QueuedStep]) -> None:
        try:
            in_doubt = self._offer(steps)
        except redis.RedisError as error:
            for step in steps:
                if isinstance(error, Oversized) and len(steps) > 1:  # The others are not at fault.
                    self._send_together([step])
                else:
                    self._fail(step, self._fault(step.config, error))
            return
        for step, checked_us in in_doubt:
            self._resend_if_ours(step, checked_us)

    def _resend_if_ours(self, step: QueuedStep, checked_us: int) -> None:
        """The step goes alone, right after its check. A check soon grows too old to count, so on
        a slow connection, steps that waited for each other's checks would never be queued.
        """
        try:
            while step.origin.is_still_ours():
                step.origin.owned_us = checked_us
                if not (in_doubt := self._offer([step])):
                    return
                [(_, checked_us)] = in_doubt
        except redis.RedisError as error:
            self._fail(step, self._fault(step.config, error))
        else:
            taken = f"{step.config}: the request was taken from its coordinator"
            self._fail(step, Unavailable(taken))

    def _offer(self, steps: list[QueuedStep]) -> list[tuple[QueuedStep, int]]:
        """Send steps in one admit call, and fail those that a limit refuses.

        Returns those that are in doubt, each with the time at which Redis found that. Such a step
        was not queued, since its ensemble's request may have been taken from this coordinator.
        """
        admissions = [self._waiting[step.request.key] for step in steps]
        for step, admission in zip(steps, admissions, strict=True):
            if "sequence" in admission.extras:
                admission.extras["owned_us"] = step.origin.owned_us
        verdicts = self._admit(admissions, self._broker.address.outage_timeout_s)
        in_doubt = []
        for step, verdict in zip(steps, verdicts, strict=True):
            match verdict:
                case [checked_us]:
                    in_doubt.append((step, int(checked_us)))
                case int():
                    self._fail(step, routing.refusal(self._keys.model, verdict))
        return in_doubt

    def _fault(self, config: ModelConfig, error: redis.RedisError) -> BatchlineError:
        if isinstance(error, Oversized):
            return InvalidRequest(f"{config}: the request has {error}")
        return Unavailable(f"{config}: {describe_fault(self._broker.address, error)}")

    def _admit(self, admissions: list[Admission], patience_s: float) -> list[Verdict]:
        """A verdict for each. If Redis has lost earlier calls, their steps fail first.

        A full Redis takes these too, or the ensembles that it holds could not drain.
        """
        broker, admit_log = self._broker, self._admit_log
        due_s = time.monotonic() + patience_s
        with self._admit_lock:
            while True:
                arguments = admit_log.begin(admissions, time.monotonic(), waiting=True)
                call = functools.partial(broker.run, lua.ADMIT_ANYWAY, self._keys.anchor, arguments)
                try:
                    reply = broker.retry(call, lambda: time.monotonic() >= due_s)
                except redis.RedisError as error:
                    if not isinstance(error, Oversized):  # Such a call is known not to have run.
                        admit_log.give_up(admissions)
                    raise
                if type(reply) is list:
                    admit_log.confirm(admissions, reply)
                    return reply
                last_call = admit_log.rewind(reply, time.monotonic())
                for key, admission in list(self._waiting.items()):
                    if admission.call > last_call:
                        self._deliver(key, failure(lost(self._keys.model)))

    def _audit(self) -> None:
        """While steps wait, make an empty admit call at intervals, to learn if Redis lost them."""
        if self._waiting and self._admit_log.needs_audit(time.monotonic()):
            self._admit([], patience_s=0)

    def _receive(self, fields: list[bytes]) -> None:
        for payload in fields[1::2]:
            key, _, result = wire.decode_response(payload)
            if admission := self._waiting.get(key):
                in_order = admission.is_next(result)
                self._deliver(key, result if in_order else failure(lost(self._keys.model)))

    def _fail(self, step: QueuedStep, error: BatchlineError) -> None:
        self._deliver(step.request.key, failure(error))

    def _deliver(self, key: str, result: Result) -> None:
        if result.final:
            self._waiting.pop(key, None)
        self._on_result(key, result)
