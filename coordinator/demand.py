"""Publishes how many steps wait for each model, for queue limits that hold across the fleet."""

from collections.abc import Iterable
from typing import Any

from ..broker.connection.client import RedisClient
from ..broker.queue.backlog import exchange_demand
from ..core.config import ModelConfig
from .scheduling.scheduler import EnsembleScheduler

#: How stale the figures may be, for a model that has queue limits and for one that has none.
_LIMITED_S, _UNLIMITED_S = 0.05, 1.0


class Demand:
    """Owns the timing of the exchange, and gives the scheduler what waits elsewhere."""

    def __init__(
        self, broker: RedisClient, coordinator: str, scheduler: EnsembleScheduler[Any]
    ) -> None:
        self._broker, self._coordinator, self._scheduler = broker, coordinator, scheduler
        self._due_s: dict[str, float] = {}
        #: The models for which Redis has a figure of ours.
        self.published: set[str] = set()

    def exchange(self, models: Iterable[ModelConfig], now_s: float) -> None:
        for config in models:
            name, queueing = config.name, config.queueing
            if now_s < self._due_s.get(name, 0.0):
                continue
            self._due_s[name] = now_s + (_LIMITED_S if queueing.has_policies else _UNLIMITED_S)
            ours = self._scheduler.router.demand(name)
            if not (queueing.has_policies or ours["rows"] or name in self.published):
                continue
            counts = {
                str(level): ours[str(level)] for level in range(1, queueing.levels + 1) or [0]
            }
            counts["rows"] = ours["rows"]
            if others := exchange_demand(self._broker, name, self._coordinator, counts):
                self._scheduler.waiting_elsewhere[name] = others
                (self.published.add if ours["rows"] else self.published.discard)(name)

    def report_set_aside(self, ensemble: str, count: int, now_s: float) -> None:
        """Those requests are waiting, though Redis sees them as held by this coordinator."""
        if (count or ensemble in self.published) and now_s >= self._due_s.get(ensemble, 0.0):
            self._due_s[ensemble] = now_s + _UNLIMITED_S
            exchange_demand(self._broker, ensemble, self._coordinator, {"set_aside": count})
            (self.published.add if count else self.published.discard)(ensemble)
