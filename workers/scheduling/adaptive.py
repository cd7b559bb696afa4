"""Adaptive batching: the size and the delay follow from what batches are measured to cost."""

import bisect
import math
from collections import deque

from ...core.scheduling import Batching

#: A size is worth having only if it beats the smaller ones by this much.
_WORTHWHILE = 1.03
#: A size that lost is tried again after this many times its duration, so trials cost little.
_RETRIAL_DURATIONS = 40
_WAIT_SHARE, _LEAST_WAIT_S, _LONGEST_WAIT_S = 0.5, 0.001, 0.01
_MOST_SKIPPED_WAITS = 32


class Tuner:
    """Owns the measured rate of each batch size, and the wait for callers who will be back."""

    def __init__(self, settings: Batching) -> None:
        powers = (2**power for power in range(settings.max_rows.bit_length()))
        self._sizes = settings.allowed_rows or sorted({*powers, settings.max_rows})
        #: The latest rows a second, for each size.
        self._rates: list[deque[float]] = [deque(maxlen=3) for _ in self._sizes]
        self._retrial_s = [0.0] * len(self._sizes)
        #: The most rows that the next batch should have.
        self.limit = self._sizes[0]

        self._expected_rows = 0
        self._wait_until_s = -math.inf
        self._misses = self._waits_to_skip = 0

    def due_s(self, waiting_rows: int) -> float:
        """When to run a batch of this many rows, which is long ago unless more are expected."""
        return self._wait_until_s if waiting_rows < self._expected_rows else -math.inf

    def started(self, waiting_rows: int) -> None:
        if self._expected_rows:
            # Waiting that brings nothing is tried less and less often.
            met = waiting_rows >= self._expected_rows
            self._misses = 0 if met else min(2 * self._misses + 1, _MOST_SKIPPED_WAITS)
            self._waits_to_skip = self._misses // 2
        self._expected_rows = 0

    def ran(self, rows: int, duration_s: float, now_s: float, waiting_rows: int) -> None:
        index = min(bisect.bisect_left(self._sizes, rows), len(self._sizes) - 1)
        # A batch well short of a size says little about it, unless nothing else does yet.
        rates, rate = self._rates[index], rows / max(duration_s, 1e-9)
        if rows >= self._sizes[index] or rate > max(rates, default=0):
            rates.append(rate)
        self._retrial_s[index] = now_s + _RETRIAL_DURATIONS * duration_s
        self._choose_limit(now_s)

        # The callers just answered tend to come straight back. Running without them would split
        # a steady load into two half batches for good.
        self._expected_rows = 0
        if self._waits_to_skip:
            self._waits_to_skip -= 1
        elif (expected := min(self.limit, rows + waiting_rows)) > max(1, waiting_rows):
            wait_s = min(max(duration_s * _WAIT_SHARE, _LEAST_WAIT_S), _LONGEST_WAIT_S)
            self._expected_rows, self._wait_until_s = expected, now_s + wait_s

    def _choose_limit(self, now_s: float) -> None:
        # Noise only ever slows a batch, so the best of a few is the truest.
        rates = [max(samples, default=0.0) for samples in self._rates]
        best = next(i for i, rate in enumerate(rates) if rate * _WORTHWHILE >= max(rates))
        if best + 1 < len(rates) and now_s >= self._retrial_s[best + 1]:
            best += 1
        self.limit = self._sizes[best]
