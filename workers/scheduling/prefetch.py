"""Decides how many batches an instance takes at once."""

import math
from collections.abc import Sequence

from ...core.cohorts import BUSY_S, MAX_SERIES
from ...core.config import ModelConfig
from .series import allows_series, can_wait
from .task import Task

#: How many batches to take at once for a series.
_DEEP_BATCHES = 4
#: A batch that has room for more requests than this shares its costs well enough by itself.
_FEW_REQUESTS = MAX_SERIES // 2


class PrefetchDepth:
    """One batch, or enough for a series while a light model is busy with batches of few requests.

    Other instances cannot have what this one has taken, so the depth lasts only as long as its use.
    """

    def __init__(self, config: ModelConfig) -> None:
        batching = config.batching
        self._batch_rows = batching.max_rows
        self._may_deepen = (
            batching.merges
            and allows_series(config)
            and not batching.pads  # It holds as many already, to sort them by length.
            and not batching.splits  # One request may be any number of batches.
            and not config.queueing.has_policies  # Queue limits assume that one batch is held.
        )
        #: The depth: how many batches to take at once.
        self.batches = 1
        #: When to `reset`, unless another batch has had to wait by then.
        self._expires_s = math.inf
        #: The instance may hold more than a slow model should, until that has run or gone back.
        self._has_surplus = False

    def note_light_batch(self, ended: Sequence[Task], now_s: float, *, had_to_wait: bool) -> None:
        """Raise the depth, or keep it raised, after a batch of few requests that had to wait.

        A batch of many requests does not reset the depth, but leaves it to expire. Otherwise mixed
        request sizes would change it at every other batch, with a message to every coordinator.
        """
        if not (self._may_deepen and all(map(can_wait, ended))):
            self.reset()
        elif had_to_wait and self._has_few(ended):
            self.batches = _DEEP_BATCHES
            self._expires_s = now_s + BUSY_S
            self._has_surplus = True

    def reset(self) -> None:
        self.batches = 1
        self._expires_s = math.inf

    def tend(self, now_s: float, *, holds_requests: bool) -> float:
        """Ends a depth that has gone unused. Returns when to call this again."""
        if now_s >= self._expires_s:
            self.reset()
        if self.batches == 1 and not holds_requests:
            self._has_surplus = False
        return self._expires_s

    def take_surplus(self) -> bool:
        """Whether requests that were taken at depth may still wait. The caller gives them back."""
        had_surplus, self._has_surplus = self._has_surplus, False
        return had_surplus

    def _has_few(self, batch: Sequence[Task]) -> bool:
        """Whether few requests like these would fill a batch."""
        requests = rows = 0
        for task in batch:
            requests, rows = requests + task.count, rows + task.rows
        return requests * self._batch_rows // rows <= _FEW_REQUESTS
