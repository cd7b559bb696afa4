"""How long an instance's model has lately taken, which decides how much work it holds."""

import math

from ...core.cohorts import LIGHT_S

#: Work that is held while a batch this long runs would be better off with another instance.
SLOW_BATCH_S = 0.005
#: After a batch that is shorter than this, a round trip for the next is a loss worth avoiding.
_BRIEF_BATCH_S = 0.025
#: What is left of the estimate of a batch's duration, after each batch that is quicker.
_BATCH_DECAY = 0.9
#: The weight of the latest call in the moving average of a call's duration.
_CALL_WEIGHT = 0.2


class Pace:
    """Owns the running estimates of a batch's duration, and of one call of the model."""

    def __init__(self) -> None:
        #: A batch's duration, as a maximum that decays. Slow until shown otherwise.
        self.batch_s = 2 * SLOW_BATCH_S
        #: When the latest batch ended.
        self._ended_s = -math.inf
        #: The model's own time in one call, as a moving average.
        self._call_s = 0.0

    @property
    def is_slow(self) -> bool:
        return self.batch_s > SLOW_BATCH_S

    @property
    def is_brief(self) -> bool:
        """Whether batches have been measured, and are short enough for a round trip to matter.

        The limit is above that of `is_slow`, so both can be true.
        """
        return self.batch_s < _BRIEF_BATCH_S and self._ended_s > -math.inf

    @property
    def is_light(self) -> bool:
        """Whether a call is so quick that several may run in a series."""
        return self._call_s < LIGHT_S and not self.is_slow

    def had_to_wait(self, arrived_s: float) -> bool:
        """Whether a batch had come before the one ahead of it ended. Ask before `note_batch`."""
        return arrived_s < self._ended_s

    def note_batch(self, duration_s: float, now_s: float) -> None:
        self.batch_s = max(duration_s, self.batch_s * _BATCH_DECAY)
        self._ended_s = now_s

    def note_call(self, duration_s: float) -> None:
        self._call_s += _CALL_WEIGHT * (duration_s - self._call_s)
