"""A coordinator as a producer: it queues a stateful model's steps, and reads their responses."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import redis

from ...core import wire
from ...core.config import ModelConfig
from ...core.errors import BatchlineError, InvalidRequest, Unavailable
from ...core.messages import REPLY_INBOX, Request, Result, failure
from .. import lua
from ..connection.client import Oversized, RedisClient, describe_fault
from . import routing
from .admit_log import AdmitLog, lost
from .notices import ack_text, follow
from .routing import Admission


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

    def send(
        self, config: ModelConfig, request: Request, owned_us: int, owns: Callable[[], bool]
    ) -> int:
        """Queue a step, if its ensemble's request is still this coordinator's.

        `owned_us` is when that was last known, and the new time is returned. `owns` finds out,
        where scripts/lib/sequences.lua is in doubt.
        """
        request.reply = self._reply
        try:
            admission = self._waiting[request.key] = Admission.of(self._keys, config, request, 1)
            while True:
                if "sequence" in admission.extras:
                    admission.extras["owned_us"] = owned_us
                [verdict] = self._admit([admission], self._broker.address.outage_timeout_s)
                if type(verdict) is int:
                    raise routing.refusal(config.name, verdict)
                if type(verdict) is not list:
                    break
                if not owns():
                    raise Unavailable(f"{config}: the request was taken from its coordinator")
                owned_us = int(verdict[0])
        except BatchlineError as error:
            self._put(request.key, failure(error))
        except Oversized as error:
            self._put(request.key, failure(InvalidRequest(f"{config}: the request has {error}")))
        except redis.RedisError as error:
            fault = describe_fault(self._broker.address, error)
            self._put(request.key, failure(Unavailable(f"{config}: {fault}")))
        return owned_us

    def acknowledge(self, counts: Iterable[tuple[str, int]]) -> None:
        with contextlib.suppress(redis.RedisError):  # The next heartbeat repeats it.
            self._broker.run(lua.NOTIFY, self._keys.anchor, ("ack", ack_text(counts)))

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
