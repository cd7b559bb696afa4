"""Sends a stateful model's steps through its queue in Redis, as a client would.

Redis knows which instance holds a sequence, and keeps its requests in order, whichever
coordinators and clients they come from.
"""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from ..broker import lua
from ..broker.connection.client import RedisClient, RedisError, describe_fault
from ..broker.keys import entry_time_us
from ..broker.queue import routing
from ..broker.queue.admit_log import AdmitLog, lost
from ..broker.queue.notices import ack_text, follow
from ..broker.queue.routing import Admission
from ..core import wire
from ..core.errors import BatchlineError, Unavailable
from ..core.messages import REPLY_INBOX, Result, failure
from .intake import Ticket
from .scheduling.context import Run
from .scheduling.router import Routed


class StatefulSteps:
    def __init__(
        self, broker: RedisClient, model: str, coordinator: str, wake: Callable[[], None]
    ) -> None:
        self._broker, self._coordinator, self._wake = broker, coordinator, wake
        self._keys, self._reply = broker.model_keys(model), REPLY_INBOX + coordinator
        #: For the owner to take: each step's id, and a result of it.
        self.results: deque[tuple[int, Result]] = deque()
        self._ledger = AdmitLog(coordinator, broker.address.outage_timeout_s)
        self._waiting: dict[int, Admission] = {}
        self._calling = threading.Lock()
        inbox = self._keys.inbox(self._reply)
        follow(broker, inbox, self._receive, trim=True, on_turn=self._audit)

    def key(self, step_id: int) -> str:
        return f"{self._coordinator}.{step_id}"

    def send(self, steps: list[Routed[Run]]) -> None:
        for step in steps:
            config = step.owner.step.config
            request = replace(
                step.request, key=self.key(step.id), reply=self._reply, version=step.version
            )
            if (deadline_s := step.owner.context.root.deadline_s) is not None:
                request.timeout = max(1e-3, deadline_s - self._broker.now())
            try:
                admission = self._waiting[step.id] = Admission.of(self._keys, config, request, 1)
                self._admit_step(admission, step.owner.context.root.ticket)
            except BatchlineError as error:
                self._put(step.id, failure(error))
            except RedisError as error:
                fault = describe_fault(self._broker.address, error)
                self._put(step.id, failure(Unavailable(f"{config}: {fault}")))

    def acknowledge(self, counts: Mapping[int, int]) -> None:
        text = ack_text((self.key(step_id), count) for step_id, count in counts.items())
        with contextlib.suppress(RedisError):  # The next heartbeat repeats it.
            self._broker.run(lua.NOTIFY, self._keys.anchor, ("ack", text))

    def _admit_step(self, admission: Admission, ticket: Ticket) -> None:
        """Only while its request is still this coordinator's; see scripts/lib/sequences.lua."""
        model = self._keys.model
        while True:
            if "sequence" in admission.extras:
                owned_us = ticket.owned_us or entry_time_us(ticket.delivery.entry)
                admission.extras["owned_us"] = owned_us
            [verdict] = self._admit([admission], self._broker.address.outage_timeout_s)
            if type(verdict) is int:
                raise routing.refusal(model, verdict)
            if type(verdict) is not list:
                return
            if not ticket.desk.owns(ticket):
                raise Unavailable(f"model {model!r}: the request was taken from its coordinator")
            ticket.owned_us = int(verdict[0])

    def _admit(self, admissions: list[Admission], patience_s: float) -> list[Any]:
        """A full Redis must take these too, or the ensembles that it holds could not drain."""
        broker, ledger, due_s = self._broker, self._ledger, time.monotonic() + patience_s
        with self._calling:
            while True:
                arguments = ledger.begin(admissions, time.monotonic(), waiting=True)
                call = functools.partial(broker.run, lua.ADMIT_ANYWAY, self._keys.anchor, arguments)
                try:
                    reply = broker.insist(call, lambda: time.monotonic() >= due_s)
                except RedisError:
                    ledger.give_up(admissions)
                    raise
                if type(reply) is list:
                    ledger.confirm(admissions, reply)
                    return reply
                last_call = ledger.rewind(reply, time.monotonic())
                for step_id, admission in list(self._waiting.items()):
                    if admission.call > last_call:
                        self._put(step_id, failure(lost(self._keys.model)))

    def _audit(self) -> None:
        if self._waiting and self._ledger.needs_audit(time.monotonic()):
            self._admit([], patience_s=0)

    def _receive(self, fields: list[bytes]) -> None:
        for payload in fields[1::2]:
            key, _, result = wire.decode_response(payload)
            if admission := self._waiting.get(step_id := int(key.rpartition(".")[2])):
                in_order = admission.is_next(result)
                self._put(step_id, result if in_order else failure(lost(self._keys.model)))

    def _put(self, step_id: int, result: Result) -> None:
        if result.final:
            self._waiting.pop(step_id, None)
        self.results.append((step_id, result))
        self._wake()
