"""The metrics that models define for themselves, summed over the fleet.

Counters and histograms are added to one hash for each model, so they outlive instances. A gauge
is the sum of what the live instances last reported.
"""

import contextlib
import json
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias, get_args

import redis

from .. import lua
from ..connection.client import RedisClient, as_dict
from ..fleet.membership import read_live_fleet

Kind: TypeAlias = Literal["counter", "gauge", "histogram"]
Labels: TypeAlias = tuple[tuple[str, str], ...]

#: These gauges describe a card and not an instance, so those that share one are not summed.
GPU_PREFIX = "nv_gpu_"

_METER = lua.Script("meter")
#: In a model's hash, a field with this prefix has a family's kind and description. A field that is
#: a `Series` in JSON has that series' total.
_FAMILY_PREFIX = "family:"
_REPORT_INTERVAL_S = 0.5
#: An instance with nothing new still reports this often. That keeps its gauges from expiring, and
#: restores them if Redis has lost them.
_REPEAT_S = 30.0
_GAUGE_TTL_S = 600


@dataclass
class Family:
    """A Prometheus metric family, as it is read back from Redis."""

    name: str
    description: str
    kind: Kind
    #: Each sample's full Prometheus name, its labels and its value.
    samples: list[tuple[str, dict[str, str], float]] = field(default_factory=list)


class Series(NamedTuple):
    family: str
    #: Sorted by name.
    labels: Labels
    #: Only for a histogram: `_bucket`, `_count` or `_sum`, and a bucket's upper bound.
    suffix: str = ""
    bound: float = 0.0


class Meter:
    """One instance's metrics. Safe to share between threads, and does no IO."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: Each family's kind and description.
        self._families: dict[str, tuple[Kind, str]] = {}
        self._values: defaultdict[Series, float] = defaultdict(float)
        #: What has been added to counters and histograms since the last report.
        self._increments: defaultdict[Series, float] = defaultdict(float)
        self.has_news = False

    def declare(self, name: str, description: str, kind: Kind) -> None:
        """Raises `ValueError` if the name is taken by another kind."""
        with self._lock:
            known, _ = self._families.setdefault(name, (kind, description))
            if known != kind:
                raise ValueError(f"the metric family {name!r} exists already, as a {known}")
            self.has_news = True

    def add(self, amounts: Mapping[Series, float]) -> None:
        with self._lock:
            for series, amount in amounts.items():
                self._values[series] += amount
                if not self._is_gauge(series):
                    self._increments[series] += amount
            self.has_news = True

    def set(self, gauge: Series, value: float) -> None:
        with self._lock:
            self._values[gauge] = value
            self.has_news = True

    def value(self, series: Series) -> float:
        return self._values.get(series, 0.0)

    def take_report(self) -> list[lua.Argument]:
        """The arguments of scripts/meter.lua that follow the report's number."""
        with self._lock:
            families = dict(self._families)
            gauges = {s: value for s, value in self._values.items() if self._is_gauge(s)}
            increments, self._increments = self._increments, defaultdict(float)
            self.has_news = False
        encoded = json.dumps({json.dumps(series): value for series, value in gauges.items()})
        report: list[lua.Argument] = [encoded, _GAUGE_TTL_S, len(families)]
        for name, description in families.items():
            report += _FAMILY_PREFIX + name, json.dumps(description)
        for series, amount in increments.items():
            report += json.dumps(series), repr(amount)
        return report

    def _is_gauge(self, series: Series) -> bool:
        return self._families[series.family][0] == "gauge"


class Reporter:
    """Sends a meter's news to Redis, from a thread of its own."""

    def __init__(self, broker: RedisClient, model: str, instance: str, meter: Meter) -> None:
        self._broker = broker
        self._meter = meter
        keys = broker.model_keys(model)
        self._keys = keys.metrics, keys.gauges(instance)
        self._number = 0
        self._sent_s = -math.inf
        #: The report that Redis has yet to take. Its number makes it safe to repeat.
        self._report: list[lua.Argument] | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(
            target=self._report_until_closed, name="metrics", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Sends what is left."""
        self._closed.set()
        self._thread.join()

    def _report_until_closed(self) -> None:
        closed = False
        while not closed:
            closed = self._closed.wait(_REPORT_INTERVAL_S)
            with contextlib.suppress(redis.RedisError):
                self._send_pending()  # If the last report failed, it must go before a new one.
                if self._meter.has_news or time.monotonic() - self._sent_s > _REPEAT_S:
                    self._number += 1
                    self._report = [self._number, *self._meter.take_report()]
                    self._send_pending()

    def _send_pending(self) -> None:
        if self._report is not None:
            self._broker.run(_METER, self._keys, self._report)
            self._report = None
            self._sent_s = time.monotonic()


def read_families(broker: RedisClient, models: Iterable[str]) -> list[Family]:
    """Sorted by name. Models that use the same name and kind share a family."""
    families: dict[str, Family] = {}
    values: defaultdict[Series, float] = defaultdict(float)
    for model in sorted(models):
        own, samples = _read_model(broker, model)
        for family in own:
            families.setdefault(family.name, family)
        fitting = {family.name for family in own if families[family.name].kind == family.kind}
        for series, value in samples:
            if series.family not in fitting:
                continue
            if series.family.startswith(GPU_PREFIX):
                values[series] = max(values[series], value)
            else:
                values[series] += value
    for (name, labels, suffix, bound), value in sorted(values.items()):
        le = {"le": "+Inf" if bound == math.inf else repr(bound)} if suffix == "_bucket" else {}
        families[name].samples.append((name + suffix, dict(labels) | le, value))
    return [families[name] for name in sorted(families)]


def _read_model(broker: RedisClient, model: str) -> tuple[list[Family], list[tuple[Series, float]]]:
    """One model's families, and its samples: totals, and each live instance's gauges.

    Leaves out the fields and kinds that only a later release knows.
    """
    keys = broker.model_keys(model)
    families, totals = {}, []
    for key, value in as_dict(broker.call("HGETALL", keys.metrics)).items():
        if (name := key.decode()).startswith(_FAMILY_PREFIX):
            name = name.removeprefix(_FAMILY_PREFIX)
            kind, description, *_ = json.loads(value)
            if kind in get_args(Kind):
                families[name] = Family(name, description, kind)
        elif name.startswith("["):  # A `Series` in JSON.
            totals.append((_series(name), float(value)))
    kinds = {name: family.kind for name, family in families.items()}
    # What the model once recorded under the same name, but as another kind, is left out.
    samples = [
        (series, total)
        for series, total in totals
        if kinds.get(series.family) == ("histogram" if series.suffix else "counter")
    ]
    if "gauge" in kinds.values():
        for instance in read_live_fleet(broker).instances_of(model):
            report = json.loads(broker.call("HGET", keys.gauges(instance), "gauges") or "{}")
            gauges = [(_series(text), value) for text, value in report.items()]
            samples += [g for g in gauges if kinds.get(g[0].family) == "gauge"]
    return list(families.values()), samples


def _series(text: str) -> Series:
    family, labels, suffix, bound, *_ = json.loads(text)
    return Series(family, tuple(map(tuple, labels)), suffix, bound)
