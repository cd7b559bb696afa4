"""A model's counters: gathered in each process, added up in Redis, and read by whoever reports."""

import contextlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from operator import mul

import redis

from ...core.errors import BatchlineError, Cancelled, DeadlineExceeded, InvalidRequest, Overloaded
from ...core.messages import Cost, Result
from .. import lua
from ..connection.client import RedisClient, as_dict
from ..keys import ModelKeys

#: The gap between two writes to Redis. The first write after a lull goes at once. Under a steady
#: load the gap doubles up to the longest, since a write costs as much as a few small batches.
_SHORTEST_GAP_S = 0.03
_LONGEST_GAP_S = 0.25
#: A field of a model's statistics hash: `v<version>:<name>`, or `all:<name>` for the whole model.
_FIELD = re.compile(r"(?:all|v(?P<version>[0-9]+)):(?P<name>.+)")
#: The counter that sums each field of `Cost`. The first field, without padding, has none.
_COST_COUNTERS = (None, "compute_ns", "queue_ns", "input_ns", "output_ns")

#: How many of a stream's first responses are counted by position. Each position adds fields to the
#: hash, so there has to be a limit.
_COUNTED_RESPONSES = 64
#: How many tenants get counters of their own in a model, besides those that it lists. The others
#: share one, under a name that no tenant can have.
MAX_UNLISTED_TENANTS = 100
OTHER_TENANTS = "(other)"
_COUNT_TENANTS = lua.Script("count_tenants")

#: The version under which `read_statistics` gives what scripts count for the model as a whole.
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
    """Reset those that are not registered: as in Triton, an unloaded model starts from zero."""
    registered = map(bytes.decode, broker.call("HKEYS", broker.registry_keys.models))
    reset_statistics(broker, set(models).difference(registered))


def claim_counters(broker: RedisClient, exporter: str, duration_ms: int) -> bool:
    """Take or keep the duty of serving the fleet's counters, unless another exporter has it.

    Returns whether this one has it. A `duration_ms` of 0 gives it up.
    """
    return bool(
        broker.run(lua.CLAIM_DUTY, (broker.registry_keys.exporter,), (exporter, duration_ms))
    )


class Statistics:
    """Owns what one process has counted for one version since its last write to Redis."""

    def __init__(self, broker: RedisClient, keys: ModelKeys, version: int) -> None:
        self._broker = broker
        self._key = keys.statistics
        self._prefix = f"v{version}:"
        #: What the next write adds to each counter. `flush` sums the collections below into it.
        self._counts: defaultdict[str, int] = defaultdict(int)
        #: The arguments of each `add_batch`.
        self._batches: list[tuple[int, int, int, tuple[float, float, float]]] = []
        #: Each result's cost, with how many requests had it. Those that end a request with an
        #: error are kept apart, since failures have no times.
        self._results: list[tuple[Cost, int]] = []
        self._failures: list[tuple[Cost, int]] = []
        #: How many requests succeeded, by their rows. None for those that the model never saw.
        self._successes: defaultdict[int | None, int] = defaultdict(int)
        #: A histogram of queue times: bucket n has those from 2**(n-1) to under 2**n microseconds.
        self._waits: defaultdict[int, int] = defaultdict(int)
        #: The seconds that streams' responses took, by their outcome and their position.
        self._responses_s: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
        #: Seconds of computing, by tenant and whether the model lists it.
        self._compute_s: defaultdict[tuple[str, bool], float] = defaultdict(float)
        #: The gap that follows the last write, and when it is over.
        self._gap_s = _SHORTEST_GAP_S
        self._gap_ends_s = -math.inf
        #: Whether anything has been counted since `tend` last looked.
        self._has_news = False
        #: When `tend` is to write. Infinite while it knows of nothing to write.
        self._due_s = math.inf
        #: Whether the latest slow batch began with no lull before it, which shows a steady load.
        self._runs_back_to_back = False
        #: All that this process has flushed.
        self._totals: Counter[str] = Counter()
        #: Called before each write. An instance finishes its open commit here, so that a batch is
        #: not written without its results.
        self.before_flush: Callable[[], object] = lambda: None

    def add(self, name: str, amount: int = 1) -> None:
        if amount:
            self._counts[name] += amount
            self._has_news = True

    def add_batch(
        self, rows: int, padded_rows: int, requests: int, phases_s: tuple[float, float, float]
    ) -> None:
        self._batches.append((rows, padded_rows, requests, phases_s))
        self._has_news = True

    def add_untimed_batches(self, rows: int, count: int) -> None:
        """Like `add_batch`, for `count` batches that are not timed: those that start a decoupled
        model's streams, and an ensemble's requests, each of which counts as a batch.
        """
        self.add(f"batches:{rows}", count)

    def add_padding(self, rows: int, padded_rows: int) -> None:
        """Count one batch's padding. The batch itself is counted elsewhere, under `rows`."""
        if padded_rows > rows:
            self.add("padding_rows", padded_rows - rows)
            self.add(f"padded_from:{rows}")
            self.add(f"padded_to:{padded_rows}")

    def add_duration(self, arrived_s: float, requests: int) -> None:
        """For requests that end now, and whose time is not the sum of their costs."""
        total_s = requests * (self._broker.now() - arrived_s)
        self.add("request_ns", max(0, round(total_s * 1e9)))

    def add_result(self, result: Result, rows: int | None = None) -> None:
        """`rows` are those of each request that it answers, if they were given to the model.

        Results are only collected here. Summing them once in `flush` costs far less.
        """
        if result.error is not None and result.final:
            self._failures.append((result.cost, result.count))
            self._counts[f"failures:{_REASONS.get(type(result.error), BACKEND)}"] += result.count
        else:
            self._results.append((result.cost, result.count))
            if result.final:
                self._successes[rows] += result.count
            if not result.index:  # Count the wait once for a stream. `cost[2]` is `queue_seconds`.
                self._waits[int(result.cost[2] * 1e6).bit_length()] += result.count
        self._has_news = True

    def add_compute(self, tenant: str, seconds: float, *, is_listed: bool) -> None:
        if seconds:
            self._compute_s[tenant, is_listed] += seconds
            self._has_news = True

    def add_response(self, result: Result) -> None:
        """One of a decoupled model's responses, which are also counted by their position."""
        if (index := result.index) >= _COUNTED_RESPONSES:
            return
        if result.error is not None:
            outcome = "cancel" if isinstance(result.error, Cancelled) else "fail"
        else:
            outcome = "success" if result.outputs else "empty_response"
        self._responses_s[outcome, index].append(result.cost[0])  # `compute_seconds`

    def requests_and_batches(self) -> tuple[int, int]:
        """How many this process has run, as far as it has flushed."""
        totals = self._totals.items()
        requests = sum(n for name, n in totals if name.startswith(("successes", "failures:")))
        return requests, sum(n for name, n in totals if name.startswith("batches:"))

    def tend(self, now_s: float) -> float:
        """Write if that is due. Returns when to call again, if nothing is counted meanwhile."""
        if self._has_news:
            self._has_news = False
            # Write when the gap is over, or sooner if nothing more is counted for a moment.
            self._due_s = min(self._gap_ends_s, now_s + _SHORTEST_GAP_S)
        if now_s >= self._due_s:
            self.flush()
            self._runs_back_to_back = False
        return self._due_s

    def flush_before_blocking(self, expected_s: float) -> None:
        """Write now what would fall due while a slow batch blocks the loop for `expected_s`."""
        has_any = self._has_news or self._due_s < math.inf
        now_s = self._broker.now()
        self._runs_back_to_back = has_any or now_s < self._gap_ends_s
        if has_any and self._gap_ends_s <= now_s + max(expected_s, _SHORTEST_GAP_S):
            self.flush()

    def flush(self) -> None:
        """Write the counts. If Redis fails they are dropped, since a retry could add them twice."""
        self.before_flush()
        was_busy = len(self._results) + len(self._failures) > 1
        self._sum_batches()
        self._sum_results()
        if counts := {name: count for name, count in self._counts.items() if count > 0}:
            arguments = [part for name, n in counts.items() for part in (self._prefix + name, n)]
            with contextlib.suppress(redis.RedisError):
                self._broker.run(lua.COUNT, (self._key,), arguments)
            self._totals.update(counts)
        self._counts.clear()
        if self._compute_s:
            self._flush_tenants()
        # Widen the gap if the load is steady: slow batches follow one another, or several results
        # have come and this write falls at the end of the last gap.
        now_s = self._broker.now()
        is_on_time = abs(now_s - self._gap_ends_s) < _SHORTEST_GAP_S
        is_steady = self._runs_back_to_back or (was_busy and is_on_time)
        self._gap_s = min(2 * self._gap_s, _LONGEST_GAP_S) if is_steady else _SHORTEST_GAP_S
        self._gap_ends_s = now_s + self._gap_s
        self._due_s = math.inf
        self._has_news = False

    def _flush_tenants(self) -> None:
        arguments: list[lua.Argument] = [MAX_UNLISTED_TENANTS, OTHER_TENANTS]
        for (tenant, is_listed), seconds in self._compute_s.items():
            arguments += tenant, int(is_listed), round(seconds * 1e9)
        self._compute_s.clear()
        with contextlib.suppress(redis.RedisError):
            self._broker.run(_COUNT_TENANTS, (self._key,), arguments)

    def _sum_batches(self) -> None:
        """Count the batches by their rows, and the time that their requests shared.

        A request sits through all of its batch, but its cost, which `<phase>_ns` sums, is only its
        share. `shared_<phase>_ns` sums the rest: the time that it spent on the others' shares.
        The two together are the requests' whole time in that phase.
        """
        counts = self._counts
        by_rows: defaultdict[int, list[tuple[float, float, float]]] = defaultdict(list)
        shared_s = [0.0, 0.0, 0.0]  # For each of `PHASES`.
        for rows, padded_rows, requests, phases_s in self._batches:
            by_rows[rows].append(phases_s)
            self.add_padding(rows, padded_rows)
            for at, seconds in enumerate(phases_s if requests > 1 else ()):
                shared_s[at] += seconds * (requests - 1)
        for rows, batches in by_rows.items():
            counts[f"batches:{rows}"] += len(batches)
            for phase, each_s in zip(PHASES, zip(*batches, strict=True), strict=True):
                counts[f"batch_{phase}_ns:{rows}"] += round(sum(each_s) * 1e9)
        for at, (phase, seconds) in enumerate(zip(PHASES, shared_s, strict=True)):
            if seconds and self._failures:
                seconds *= 1 - self._failed_part(at)
            counts[f"shared_{phase}_ns"] += round(seconds * 1e9)
        self._batches.clear()
        self._failures.clear()

    def _failed_part(self, at: int) -> float:
        """The part, from 0 to 1, of the batches' time in `PHASES[at]` that failures have cost.

        A result does not say which batch it ran in, so all since the last write are taken together.
        """
        field = _COST_COUNTERS.index(f"{PHASES[at]}_ns")
        failed_s = sum(cost[field] * count for cost, count in self._failures)
        return min(1.0, failed_s / sum(phases_s[at] for *_, phases_s in self._batches))

    def _sum_results(self) -> None:
        counts = self._counts
        for size, requests in self._successes.items():
            counts["successes"] += requests
            if size is not None:
                counts["rows"] += size * requests
                counts[f"requests_of:{ceiling_power(size)}"] += requests
        for bits, requests in self._waits.items():
            counts[f"waits_us:{1 << bits}"] = requests
        for (outcome, index), each_s in self._responses_s.items():
            counts[f"responses_{outcome}:{index}"] = len(each_s)
            counts[f"responses_{outcome}_ns:{index}"] = round(sum(each_s) * 1e9)
        if self._results:
            costs, weights = zip(*self._results, strict=True)
            for name, costs_s in zip(_COST_COUNTERS, zip(*costs, strict=True), strict=True):
                if name:
                    counts[name] = round(sum(map(mul, costs_s, weights)) * 1e9)
        for collected in (self._results, self._successes, self._waits, self._responses_s):
            collected.clear()
