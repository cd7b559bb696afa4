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
        #: The models and the ensembles for which Redis has a figure of ours.
        self._published_models: dict[str, ModelConfig] = {}
        self._published_ensembles: set[str] = set()

    @property
    def has_published(self) -> bool:
        return bool(self._published_models or self._published_ensembles)

    def exchange(self, leaves: Iterable[ModelConfig], now_s: float) -> None:
        """A model that is no ensemble's leaf any more is reported until none of its steps waits."""
        for name, config in (self._published_models | {c.name: c for c in leaves}).items():
            queueing = config.queueing
            if now_s < self._due_s.get(name, 0.0):
                continue
            self._due_s[name] = now_s + (_LIMITED_S if queueing.has_policies else _UNLIMITED_S)
            ours = self._scheduler.router.demand(name)
            if not (queueing.has_policies or ours["rows"] or name in self._published_models):
                continue
            counts = {
                str(level): ours[str(level)] for level in range(1, queueing.levels + 1) or [0]
            }
            counts["rows"] = ours["rows"]
            if others := exchange_demand(self._broker, name, self._coordinator, counts):
                self._scheduler.waiting_elsewhere[name] = others
                if ours["rows"]:
                    self._published_models[name] = config
                else:
                    self._published_models.pop(name, None)

    def report_set_aside(self, ensemble: str, count: int, now_s: float) -> None:
        """Those requests are waiting, though Redis sees them as held by this coordinator."""
        published = self._published_ensembles
        if (count or ensemble in published) and now_s >= self._due_s.get(ensemble, 0.0):
            self._due_s[ensemble] = now_s + _UNLIMITED_S
            exchange_demand(self._broker, ensemble, self._coordinator, {"set_aside": count})
            (published.add if count else published.discard)(ensemble)
