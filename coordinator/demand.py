"""Publishes how many steps wait for each model, for queue limits that hold across the fleet."""

from collections.abc import Iterable
from typing import Any

from ..broker.connection.client import RedisClient
from ..broker.queue.backlog import exchange_demand
from ..core.config import ModelConfig
from .scheduling.scheduler import EnsembleScheduler

#: How often counts are exchanged. The short interval is for a model with queue policies, whose
#: limits depend on them.
_SHORT_INTERVAL_S, _LONG_INTERVAL_S = 0.05, 1.0


class Demand:
    """Tells Redis how much work waits in this coordinator, and tells the scheduler how much waits
    for the same models elsewhere.
    """

    def __init__(
        self, broker: RedisClient, coordinator: str, scheduler: EnsembleScheduler[Any]
    ) -> None:
        self._broker, self._coordinator, self._scheduler = broker, coordinator, scheduler
        self._due_s: dict[str, float] = {}
        #: The models and the ensembles whose last published count was not 0.
        self._published_models: dict[str, ModelConfig] = {}
        self._published_ensembles: set[str] = set()

    @property
    def has_published(self) -> bool:
        return bool(self._published_models or self._published_ensembles)

    def exchange(self, leaves: Iterable[ModelConfig], now_s: float) -> None:
        """Exchange the counts of the models that are due. One that is no longer among the `leaves`
        is still reported, until none of its steps waits.
        """
        for name, config in (self._published_models | {c.name: c for c in leaves}).items():
            queueing = config.queueing
            if now_s < self._due_s.get(name, 0.0):
                continue
            interval_s = _SHORT_INTERVAL_S if queueing.has_policies else _LONG_INTERVAL_S
            self._due_s[name] = now_s + interval_s
            ours = self._scheduler.router.demand(name)
            if not (queueing.has_policies or ours["rows"] or name in self._published_models):
                continue
            levels = range(1, queueing.levels + 1) if queueing.levels else [0]
            counts = {str(level): ours[str(level)] for level in levels}
            counts["rows"] = ours["rows"]
            if others := exchange_demand(self._broker, name, self._coordinator, counts):
                self._scheduler.waiting_elsewhere[name] = others
                if ours["rows"]:
                    self._published_models[name] = config
                else:
                    self._published_models.pop(name, None)

    def forget(self, ensemble: str) -> None:
        """For an ensemble that has gone. A count that was published for it expires in Redis."""
        self._published_ensembles.discard(ensemble)
        self._due_s.pop(ensemble, None)

    def report_set_aside(self, ensemble: str, count: int, now_s: float) -> None:
        """Publish how many of an ensemble's requests are set aside. They belong to its backlog,
        though Redis sees them as held by this coordinator.
        """
        published = self._published_ensembles
        if (count or ensemble in published) and now_s >= self._due_s.get(ensemble, 0.0):
            self._due_s[ensemble] = now_s + _LONG_INTERVAL_S
            exchange_demand(self._broker, ensemble, self._coordinator, {"set_aside": count})
            if count:
                published.add(ensemble)
            else:
                published.discard(ensemble)
