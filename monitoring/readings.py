"""Each model's state across the fleet, as Redis has it now."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from ..broker.connection.client import RedisClient
from ..broker.fleet.membership import SERVING, Fleet
from ..broker.fleet.registry import unregistered_models
from ..broker.queue.backlog import Backlog, read_backlog
from ..broker.telemetry.statistics import read_statistics
from ..core.config import ModelConfig
from ..core.graph import with_steps
from ..core.names import is_safe_name


@dataclass(frozen=True)
class ModelReading:
    #: None for a model that is not registered, but has jobs or has failed to load.
    config: ModelConfig | None
    #: The counters of each version. Those of the model as a whole are under `ANY_VERSION`.
    counts: defaultdict[int, Counter[str]]
    backlog: Backlog
    #: How many instances are ready. For an ensemble, how many coordinators.
    instances: int

    @property
    def unfinished(self) -> int:
        return self.backlog.unfinished


def take_readings(
    broker: RedisClient, models: Mapping[str, ModelConfig], fleet: Fleet
) -> dict[str, ModelReading]:
    serving = [member for member in fleet.members if member.state == SERVING]
    coordinators = sum(member.endpoint is not None for member in serving)
    ready = Counter(
        instance["model"]
        for member in serving
        for instance in member.instances.values()
        if instance["ready"]
    )
    faulty = {name for member in serving for name in member.faults if is_safe_name(name)}
    readings = {}
    for name in sorted(models.keys() | unregistered_models(broker) | faulty):
        config = models.get(name)
        counts, backlog = read_statistics(broker, name), read_backlog(broker, name)
        instances = coordinators if config and config.is_ensemble else ready[name]
        readings[name] = ModelReading(config, counts, backlog, instances)
    return readings


def demand(readings: Mapping[str, ModelReading]) -> dict[str, int]:
    """How much work each model has coming, which is what to scale it by.

    Coordinators take in only a few of an ensemble's requests at a time, so its steps' models do not
    see the rest. Those are added to the demand of each step that has work waiting. All other steps
    of a busy ensemble get at least 1, so that a scaler starts them all together.

    An idle model that is not registered is left out, which is a scaler's cue to start its worker.
    """
    configs = {name: reading.config for name, reading in readings.items() if reading.config}
    demands = {name: reading.unfinished for name, reading in readings.items()}
    for name, reading in readings.items():
        if not reading.unfinished:
            continue
        for step in (with_steps([name], configs) - {name}) & readings.keys():
            held_back = reading.backlog.waiting if readings[step].backlog.waiting else 0
            demands[step] = max(1, demands[step] + held_back)
    return {name: n for name, n in demands.items() if n or readings[name].config is not None}
