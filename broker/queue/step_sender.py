"""A coordinator as a producer: it queues a stateful model's steps, and reads their responses."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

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
from .routing import Admission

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
    """The steps in runs that can share a call of the admit script.

    A run has one step of a sequence at most, since one that is in doubt is sent again, and must not
    be overtaken. A large step is alone, since Redis may refuse the whole call for its size.
    """
    run: dict[int | str | None, QueuedStep] = {}
    was_large = False
    for step in steps:
        request = step.request
        is_large = sum(len(tensor.data) for tensor in request.inputs.values()) >= LARGE_BYTES
        if run and (is_large or was_large or request.sequence_id in run or len(run) >= _CALL_STEPS):
            yield list(run.values())
            run = {}
        run[request.sequence_id], was_large = step, is_large
    if run:
        yield list(run.values())


class StepSender:
    """Owns the steps that are under way in one model's queues. Any thread may call `on_result`,
    with a step's key and each of its results.
    """

    def __init__(
        self,
        broker: RedisClient,
        model: str,
        coordinator: str,
        on_result: Callable[[str, Result], None],
    ) -> None:
        self._broker, self._on_result = broker, on_result
        self._keys, self._reply = broker.model_keys(model), REPLY_INBOX + coordinator
        self._admit_log = AdmitLog(coordinator, broker.address.outage_timeout_s)
        self._waiting: dict[str, Admission] = {}
        self._calling = threading.Lock()
        follow(broker, self._keys.inbox(self._reply), self._receive, trim=True, on_turn=self._audit)

    def send(self, steps: Iterable[QueuedStep]) -> None:
        """Queue each step, in order, if its ensemble's request is still this coordinator's."""
        for together in split_steps(steps):
            unsent = {step.request.key: step for step in together}
            try:
                self._send_together(unsent)
            except redis.RedisError as error:
                for key, step in unsent.items():
                    self._put(key, failure(self._fault(step.config, error)))

    def acknowledge(self, counts: Iterable[tuple[str, int]]) -> None:
        with contextlib.suppress(redis.RedisError):  # The next heartbeat repeats it.
            self._broker.run(lua.NOTIFY, self._keys.anchor, ("ack", ack_text(counts)))

    def _send_together(self, unsent: dict[str, QueuedStep]) -> None:
        """Takes each step out of `unsent` once it is queued or has failed."""
        for key, (config, request, _) in list(unsent.items()):
            request.reply = self._reply
            try:
                self._waiting[key] = Admission.of(self._keys, config, request, 1)
            except BatchlineError as error:
                del unsent[key]
                self._put(key, failure(error))
        while unsent:
            for key, checked_us in self._offer(unsent).items():
                config, _, origin = unsent[key]
                if origin.is_still_ours():
                    origin.owned_us = checked_us
                else:
                    del unsent[key]
                    taken = f"{config}: the request was taken from its coordinator"
                    self._put(key, failure(Unavailable(taken)))

    def _offer(self, unsent: dict[str, QueuedStep]) -> dict[str, int]:
        """Leaves only the steps that are in doubt, and returns when Redis has checked each."""
        for key, step in unsent.items():
            if "sequence" in (extras := self._waiting[key].extras):
                extras["owned_us"] = step.origin.owned_us
        offered, in_doubt = [self._waiting[key] for key in unsent], {}
        verdicts = self._admit(offered, self._broker.address.outage_timeout_s)
        for key, verdict in zip(list(unsent), verdicts, strict=True):
            if type(verdict) is list:
                in_doubt[key] = int(verdict[0])
                continue
            del unsent[key]
            if type(verdict) is int:
                self._put(key, failure(routing.refusal(self._keys.model, verdict)))
        return in_doubt

    def _fault(self, config: ModelConfig, error: redis.RedisError) -> BatchlineError:
        if isinstance(error, Oversized):
            return InvalidRequest(f"{config}: the request has {error}")
        return Unavailable(f"{config}: {describe_fault(self._broker.address, error)}")

    def _admit(self, admissions: list[Admission], patience_s: float) -> list[Any]:
        """A full Redis must take these too, or the ensembles that it holds could not drain."""
        broker, admit_log, due_s = self._broker, self._admit_log, time.monotonic() + patience_s
        with self._calling:
            while True:
                arguments = admit_log.begin(admissions, time.monotonic(), waiting=True)
                call = functools.partial(broker.run, lua.ADMIT_ANYWAY, self._keys.anchor, arguments)
                try:
                    reply = broker.insist(call, lambda: time.monotonic() >= due_s)
                except redis.RedisError:
                    admit_log.give_up(admissions)
                    raise
                if type(reply) is list:
                    admit_log.confirm(admissions, reply)
                    return reply
                last_call = admit_log.rewind(reply, time.monotonic())
                for key, admission in list(self._waiting.items()):
                    if admission.call > last_call:
                        self._put(key, failure(lost(self._keys.model)))

    def _audit(self) -> None:
        if self._waiting and self._admit_log.needs_audit(time.monotonic()):
            self._admit([], patience_s=0)

    def _receive(self, fields: list[bytes]) -> None:
        for payload in fields[1::2]:
            key, _, result = wire.decode_response(payload)
            if admission := self._waiting.get(key):
                in_order = admission.is_next(result)
                self._put(key, result if in_order else failure(lost(self._keys.model)))

    def _put(self, key: str, result: Result) -> None:
        if result.final:
            self._waiting.pop(key, None)
        self._on_result(key, result)
