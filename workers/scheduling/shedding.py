"""Under overload, passes over the requests that could only finish too late.

First come, first served would otherwise start each request just before its deadline, and so
finish none in time.
"""

import math
import statistics
from collections import deque

#: A request is taken to need this many times its estimated duration,
_SAFETY_FACTOR = 1.25
#: plus a margin of a tenth of its timeout, up to this.
_MAX_MARGIN_S = 0.05
#: The model counts as overloaded for this long after a missed deadline, plus two batches.
_OVERLOAD_LASTS_S = 1.0


class Shedder:
    """Owns the recent batches' durations, and how long to count the model as overloaded."""

    def __init__(self) -> None:
        self._durations_s: deque[float] = deque(maxlen=5)
        self._typical_s = 0.0
        self._overloaded_until_s = -math.inf

    def ran(self, duration_s: float) -> None:
        self._durations_s.append(duration_s)

    def missed(self, now_s: float) -> None:
        """A deadline was missed. Nothing is shed without this evidence, since batches vary."""
        if len(self._durations_s) >= 3:
            self._typical_s = statistics.median(self._durations_s)
            self._overloaded_until_s = now_s + _OVERLOAD_LASTS_S + 2 * self._typical_s

    def is_hopeless(self, sent_s: float, deadline_s: float, reserve_s: float, now_s: float) -> bool:
        """Whether to fail a request now, because it could only finish after its deadline.

        `reserve_s` is the time that it needs after this model, in an ensemble.
        """
        if now_s >= self._overloaded_until_s:
            return False
        budget_s = deadline_s - sent_s
        margin_s = min(budget_s / 10, _MAX_MARGIN_S)
        needed_s = (self._typical_s + reserve_s) * _SAFETY_FACTOR + margin_s
        # A request that has hardly waited gets its chance, or an estimate could never come down.
        return deadline_s - now_s < needed_s and now_s - sent_s > budget_s / 4
