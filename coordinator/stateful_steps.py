"""Sends a stateful model's steps through its queue in Redis, as a client would.

Redis knows which instance holds a sequence, and keeps its requests in order, whichever
coordinators and clients they come from.
"""

from collections import deque
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from ..broker.connection.client import RedisClient
from ..broker.fleet.membership import new_id
from ..broker.keys import entry_time_us
from ..broker.queue.step_sender import QueuedStep, StepSender
from ..core.messages import Result
from .scheduling.router import RoutedStep
from .ticket import Ticket


class StatefulSteps:
    """Stands in for a link, as the router's one peer for a stateful model."""

    def __init__(
        self, broker: RedisClient, model: str, coordinator: str, wake: Callable[[], None]
    ) -> None:
        self._coordinator, self._wake = coordinator, wake
        self._now = broker.now
        #: Results with their steps' ids. Any thread appends them, and the loop takes them.
        self.results: deque[tuple[int, Result]] = deque()
        self._sender = StepSender(broker, model, new_id("steps"), self._on_result)

    def key(self, step_id: int) -> str:
        return f"{self._coordinator}.{step_id}"

    def send(self, steps: list[RoutedStep]) -> None:
        self._sender.send(map(self._as_queued, steps))

    def acknowledge(self, counts: Mapping[int, int]) -> None:
        self._sender.acknowledge((self.key(step_id), count) for step_id, count in counts.items())

    def close(self) -> None:
        self._sender.close()

    def _as_queued(self, step: RoutedStep) -> QueuedStep:
        root = step.run.context.root
        request = replace(step.request, key=self.key(step.id), version=step.version)
        if root.deadline_s is not None:
            request.timeout = max(1e-3, root.deadline_s - self._now())
        ticket: Ticket = root.ticket
        ticket.owned_us = ticket.owned_us or entry_time_us(ticket.delivery.entry)
        return QueuedStep(step.run.planned.config, request, ticket)

    def _on_result(self, key: str, result: Result) -> None:
        self.results.append((int(key.rpartition(".")[2]), result))
        self._wake()
