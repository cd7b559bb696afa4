"""Runs batches on a GPU, and prepares the next while the last one computes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..backends.base import Backend
from ..scheduling.task import Task
from .base import Progress, Runner
from .executor import Executor, Flight

#: How often to check whether the GPU has finished.
_POLL_S = 0.0002
#: After this long the runner stops polling and blocks: a batch so slow gains nothing from overlap,
#: and the watchdog, which times that wait, must see one that hangs.
_LONGEST_POLL_S = 0.1


class OverlappedRunner(Runner):
    """Owns the one batch that the GPU is working on while the loop goes on."""

    def __init__(
        self, backend: Backend[Any, Any], executor: Executor, now: Callable[[], float]
    ) -> None:
        self._backend = backend
        self._executor = executor
        self._now = now
        self._flight: Flight | None = None
        self._last_end_s = -math.inf

    def run(self, batch: list[Task], now_s: float) -> Sequence[Progress]:
        """Queue this batch on the GPU, and then wait for the previous one. A batch that may not
        overlap is waited for too.
        """
        overlaps = self._may_overlap(batch)
        flight = self._executor.launch(batch, now_s)
        previous = self._await_batch()
        self._flight = flight
        return previous if overlaps else previous + self._await_batch()

    def collect(self, now_s: float) -> Sequence[Progress]:
        if (flight := self._flight) is None:
            return ()
        is_slow = now_s > flight.started_s + _LONGEST_POLL_S
        if is_slow or not flight.transfer or flight.transfer.is_done:
            return self._await_batch()
        return ()

    def make_way_for(self, batch: list[Task]) -> Sequence[Progress]:
        # A batch that the GPU has computed is answered first even if the next may overlap it. If
        # the model blocks until the GPU is done, those answers would wait for the whole next batch.
        return self._await_batch() if not self._may_overlap(batch) or self._is_gpu_free() else ()

    def can_start(self, *, is_full: bool) -> bool:
        """A batch that the GPU could not start yet is left to grow."""
        return is_full or self._is_gpu_free()

    def is_busy(self) -> bool:
        return self._flight is not None

    def wake_s(self, now_s: float) -> float:
        return math.inf if self._flight is None else now_s + _POLL_S

    def _is_gpu_free(self) -> bool:
        transfer = self._flight and self._flight.transfer
        return not transfer or transfer.is_computed

    def _may_overlap(self, batch: list[Task]) -> bool:
        """Whether this batch may be on the GPU at the same time as another.

        It may not if a crash would be blamed on the wrong one, or if one may need the other's end.
        """
        config = self._backend.config
        if config.stateful or config.max_attempts == 1 or self._backend.calls_models:
            return False
        # As for `callers`: `calls_models` is not known until the first call. The next batch may
        # make it, to the very model that is waiting for this batch's answer.
        return not any(task.alone or task.parts or task.request.callers for task in batch)

    def _await_batch(self) -> list[Progress]:
        if (flight := self._flight) is None:
            return []
        self._flight = None
        results = self._executor.finish(flight)
        # The time spent waiting behind the previous batch is no part of this one's duration.
        started_s = max(flight.started_s, self._last_end_s)
        self._last_end_s = self._now()
        return [Progress(flight.tasks, results, started_s, unstarted=flight.unstarted)]
