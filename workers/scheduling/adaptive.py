"""Adaptive batching: the size and the delay follow from what batches are measured to cost."""

import bisect
import math
from collections import deque

from ...core.scheduling import Batching

#: A larger batch size is chosen only if it does this many times the rows a second of smaller ones.
_WORTHWHILE_GAIN = 1.03
#: A size that lost is tried again after this many times its duration, so trials cost little.
_RETRIAL_DURATIONS = 40
#: After a batch, the wait for its callers' next requests is this share of its duration,
_WAIT_SHARE = 0.5
#: within these bounds.
_LEAST_WAIT_S, _LONGEST_WAIT_S = 0.001, 0.01
#: Each wait that brings too few requests doubles a backoff, up to this. Half as many waits as the
#: backoff are then skipped.
_MAX_BACKOFF = 32


class Tuner:
    """Owns the measured rate of each batch size, and the wait for callers who will be back."""

    def __init__(self, settings: Batching) -> None:
        powers = (2**power for power in range(settings.max_rows.bit_length()))
        self._sizes = settings.allowed_rows or sorted({*powers, settings.max_rows})
        #: The latest rows a second, for each size.
        self._rates: list[deque[float]] = [deque(maxlen=3) for _ in self._sizes]
        #: When each size may be tried again.
        self._retrial_s = [0.0] * len(self._sizes)
        #: The most rows that the next batch should have.
        self.limit = self._sizes[0]

        #: The next batch waits for this many rows, but only until `_wait_until_s`. 0 is no wait.
        self._expected_rows = 0
        self._wait_until_s = -math.inf
        self._backoff = self._waits_to_skip = 0

    def due_s(self, waiting_rows: int) -> float:
        """When to run a batch of this many rows, which is long ago unless more are expected."""
        return self._wait_until_s if waiting_rows < self._expected_rows else -math.inf

    def started(self, waiting_rows: int) -> None:
        """A batch starts. Note whether the wait before it, if any, brought the expected rows."""
        if self._expected_rows:
            # Waiting that brings nothing is tried less and less often.
            met = waiting_rows >= self._expected_rows
            self._backoff = 0 if met else min(2 * self._backoff + 1, _MAX_BACKOFF)
            self._waits_to_skip = self._backoff // 2
        self._expected_rows = 0

    def ran(self, rows: int, duration_s: float, now_s: float, waiting_rows: int) -> None:
        """A batch has ended. Note its rate, and choose the next one's size and wait."""
        index = min(bisect.bisect_left(self._sizes, rows), len(self._sizes) - 1)
        rates = self._rates[index]
        rate = rows / max(duration_s, 1e-9)
        # A batch that is short of its size understates that size's rate. So it counts only if it
        # beats the rates that are known.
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
            self._expected_rows = expected
            self._wait_until_s = now_s + wait_s

    def _choose_limit(self, now_s: float) -> None:
        """Choose the smallest size that is nearly the fastest, or the next one up for a trial."""
        # Noise only ever slows a batch, so the best of a few is the truest.
        rates = [max(samples, default=0.0) for samples in self._rates]
        best = next(i for i, rate in enumerate(rates) if rate * _WORTHWHILE_GAIN >= max(rates))
        if best + 1 < len(rates) and now_s >= self._retrial_s[best + 1]:
            best += 1
        self.limit = self._sizes[best]
