"""A model's counters, gathered in a process and added to the fleet's now and then."""

import contextlib
import math
from collections import Counter
from collections.abc import Sequence

import redis

from ..core.messages import Result
from . import lua
from .connection import Broker
from .keys import ModelKeys

_DELAY_S = 0.5
_TIMES = (None, "compute_ns", "queue_ns", "input_ns", "output_ns")  # In the order of `Cost`.

#: Why a request failed, in Triton's words.
REJECTED, CANCELED, BACKEND, OTHER = REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")


def failure_counter(version: int, reason: str) -> str:
    return f"v{version}:failures:{reason}"


class Statistics:
    def __init__(self, broker: Broker, keys: ModelKeys, version: int) -> None:
        self._broker, self._key, self._prefix = broker, keys.statistics, f"v{version}:"
        self._counts: Counter[str] = Counter()
        #: When to call `flush`, on Redis's clock.
        self.due_s = math.inf
        #: This process's own, since it started.
        self.totals: Counter[str] = Counter()

    def add(self, name: str, amount: int = 1) -> None:
        if amount:
            self._counts[name] += amount
            if self.due_s == math.inf:
                self.due_s = self._broker.now() + _DELAY_S

    def add_results(self, results: Sequence[Result]) -> None:
        failures = sum([result.error is not None for result in results])
        self.add("failures", failures)
        self.add("successes", sum([result.final for result in results]) - failures)
        for name, seconds in zip(
            _TIMES, zip(*[r.cost for r in results], strict=True), strict=False
        ):
            if name:
                self.add(name, round(sum(seconds) * 1e9))

    def flush(self) -> None:
        """Not repeated on a fault, which could count things twice."""
        if counts := self._counts:
            arguments = [part for name, n in counts.items() for part in (self._prefix + name, n)]
            with contextlib.suppress(redis.RedisError):
                self._broker.run(lua.COUNT, (self._key,), arguments)
            self.totals.update(counts)
            counts.clear()
        self.due_s = math.inf
