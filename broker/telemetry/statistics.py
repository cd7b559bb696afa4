"""A model's counters: gathered in each process, added up in Redis, and read by whoever reports."""

import contextlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from operator import mul

import redis

from ...core.errors import BatchlineError, Cancelled, DeadlineExceeded, InvalidRequest, Overloaded
from ...core.messages import Cost, Result
from .. import lua
from ..connection.client import RedisClient, as_dict
from ..keys import ModelKeys

#: The least time between two writes. The first after a lull goes at once.
_INTERVAL_S = 0.03
_FIELD = re.compile(r"(?:all|v(?P<version>[0-9]+)):(?P<name>.+)")
_TIMES = (None, "compute_ns", "queue_ns", "input_ns", "output_ns")  # In the order of `Cost`.

#: Under this, `read_statistics` has what scripts count for the model as a whole.
ANY_VERSION = -1
#: The parts of a batch's run.
PHASES = ("input", "compute", "output")
#: Why a request failed, in Triton's words.
REJECTED, CANCELED, BACKEND, OTHER = REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")
_REASONS: dict[type[BatchlineError], str] = {
    Overloaded: REJECTED,
    DeadlineExceeded: REJECTED,
    Cancelled: CANCELED,
    InvalidRequest: OTHER,
}


def failure_counter(version: int, reason: str) -> str:
    return f"v{version}:failures:{reason}"


def ceiling_power(number: int) -> int:
    """The least power of two that is no smaller."""
    return 1 << max(0, number - 1).bit_length()


def read_statistics(broker: RedisClient, model: str) -> defaultdict[int, Counter[str]]:
    """The fleet's counters, by version. Leaves out fields of a form that a later release has."""
    versions: defaultdict[int, Counter[str]] = defaultdict(Counter)
    fields = as_dict(broker.call("HGETALL", broker.model_keys(model).statistics))
    for field, count in fields.items():
        if (found := _FIELD.fullmatch(field.decode())) and count.removeprefix(b"-").isdigit():
            versions[int(found["version"] or ANY_VERSION)][found["name"]] = int(count)
    return versions


def reset_statistics(broker: RedisClient, models: Iterable[str]) -> None:
    for model in models:
        broker.call("DEL", broker.model_keys(model).statistics)


def reset_statistics_of_new(broker: RedisClient, models: Iterable[str]) -> None:
    """As in Triton, a model that was unloaded starts again from zero."""
    registered = map(bytes.decode, broker.call("HKEYS", broker.registry_keys.models))
    reset_statistics(broker, set(models).difference(registered))


def claim_counters(broker: RedisClient, exporter: str, duration_ms: int) -> bool:
    """Take or keep the duty of serving the fleet's counters, unless another has it. 0 ends it."""
    return bool(broker.run(lua.CLAIM, (broker.registry_keys.exporter,), (exporter, duration_ms)))


class Statistics:
    """Owns what one process has counted for one version since its last write to Redis."""

    def __init__(self, broker: RedisClient, keys: ModelKeys, version: int) -> None:
        self._broker, self._key, self._prefix = broker, keys.statistics, f"v{version}:"
        self._counts: Counter[str] = Counter()
        #: By rows: how many batches, and the seconds of each phase. Named only in `flush`.
        self._batches: dict[int, list[float]] = {}
        self._shared_s = [0.0, 0.0, 0.0]
        #: Each result's cost, with how many requests had it.
        self._results: list[tuple[Cost, int]] = []
        #: Requests, by their rows, and by the number of bits in their microseconds of waiting.
        self._successes: defaultdict[int | None, int] = defaultdict(int)
        self._waits: defaultdict[int, int] = defaultdict(int)
        self._flushed_s = -math.inf
        #: When to call `flush`, on Redis's clock.
        self.due_s = math.inf
        self._totals: Counter[str] = Counter()

    def add(self, name: str, amount: int = 1) -> None:
        if amount:
            self._counts[name] += amount
            self.due_s = self._flushed_s + _INTERVAL_S

    def add_batch(self, rows: int, requests: int = 1, phases_s: Sequence[float] = ()) -> None:
        """A request's cost is its share of a batch, but it sits through all of it."""
        sums = self._batches.setdefault(rows, [0, 0.0, 0.0, 0.0])
        sums[0] += 1
        for at, seconds in enumerate(phases_s):
            sums[at + 1] += seconds
            self._shared_s[at] += seconds * (requests - 1)
        self.due_s = self._flushed_s + _INTERVAL_S

    def add_runs(self, rows: int, requests: int) -> None:
        """For an ensemble, of which each request counts as a batch of its own."""
        self._batches.setdefault(rows, [0, 0.0, 0.0, 0.0])[0] += requests

    def add_durations(self, arrivals_s: Sequence[float]) -> None:
        """For requests that end now, and whose time is not the sum of their costs."""
        total_s = len(arrivals_s) * self._broker.now() - math.fsum(arrivals_s)
        self.add("request_ns", max(0, round(total_s * 1e9)))

    def add_result(self, result: Result, rows: int | None = None) -> None:
        """`rows` are those of each request that it answers, if they were given to the model.

        Results are only collected here. Summing them once in `flush` costs far less.
        """
        self._results.append((result.cost, result.count))
        if result.error is not None:
            self._counts[f"failures:{_REASONS.get(type(result.error), BACKEND)}"] += result.count
        else:
            if result.final:
                self._successes[rows] += result.count
            if not result.index:
                self._waits[int(result.cost[2] * 1e6).bit_length()] += result.count
        self.due_s = self._flushed_s + _INTERVAL_S

    def requests_and_batches(self) -> tuple[int, int]:
        """How many this process has run, as far as it has flushed."""
        totals = self._totals.items()
        requests = sum(n for name, n in totals if name.startswith(("successes", "failures:")))
        return requests, sum(n for name, n in totals if name.startswith("batches:"))

    def flush(self) -> None:
        """Not repeated on a fault, which could count things twice."""
        counts = self._counts
        for rows, (batches, *phases_s) in self._batches.items():
            counts[f"batches:{rows}"] = int(batches)
            for phase, seconds in zip(PHASES, phases_s, strict=True):
                counts[f"batch_{phase}_ns:{rows}"] = round(seconds * 1e9)
        for phase, seconds in zip(PHASES, self._shared_s, strict=True):
            counts[f"shared_{phase}_ns"] = round(seconds * 1e9)
        for size, requests in self._successes.items():
            counts["successes"] += requests
            if size is not None:
                counts["rows"] += size * requests
                counts[f"requests_of:{ceiling_power(size)}"] += requests
        for bits, requests in self._waits.items():
            counts[f"waits_us:{1 << bits}"] = requests
        if self._results:
            costs, weights = zip(*self._results, strict=True)
            for name, costs_s in zip(_TIMES, zip(*costs, strict=True), strict=True):
                if name:
                    counts[name] = round(sum(map(mul, costs_s, weights)) * 1e9)
        for collected in (self._results, self._successes, self._waits):
            collected.clear()
        if counts := +counts:
            arguments = [part for name, n in counts.items() for part in (self._prefix + name, n)]
            with contextlib.suppress(redis.RedisError):
                self._broker.run(lua.COUNT, (self._key,), arguments)
            self._totals.update(counts)
        self._counts, self._batches, self._shared_s = Counter(), {}, [0.0, 0.0, 0.0]
        self._flushed_s, self.due_s = self._broker.now(), math.inf
