"""Under overload, passes over the requests that could only finish too late.

First come, first served would otherwise start each request just before its deadline, and so
finish none in time.
"""

import math
import statistics
from collections import deque

_SAFETY = 1.25
_CALM_S = 1.0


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
            self._overloaded_until_s = now_s + _CALM_S + 2 * self._typical_s

    def is_hopeless(
        self, arrived_s: float, deadline_s: float, reserve_s: float, now_s: float
    ) -> bool:
        """`reserve_s` is what the request needs after this model, in an ensemble."""
        if now_s >= self._overloaded_until_s:
            return False
        budget_s = deadline_s - arrived_s
        needed_s = (self._typical_s + reserve_s) * _SAFETY + min(budget_s / 10, 0.05)
        # A request that has hardly waited gets its chance, or an estimate could never come down.
        return deadline_s - now_s < needed_s and now_s - arrived_s > budget_s / 4
