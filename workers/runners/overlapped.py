"""Runs batches on a GPU, and prepares the next while the last one computes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..backends.base import Backend
from ..scheduling.task import Task
from .base import Progress, Runner
from .executor import Executor, Flight

#: How often to look whether the GPU has finished, and for how long. After that the runner just
#: waits: a batch so slow gains nothing from overlap, and the watchdog must see one that hangs.
_POLL_S, _LONGEST_POLL_S = 0.0002, 0.1


class OverlappedRunner(Runner):
    """Owns the one batch that the GPU is working on while the loop goes on."""

    def __init__(
        self, backend: Backend[Any, Any], executor: Executor, now: Callable[[], float]
    ) -> None:
        self._backend, self._executor, self._now = backend, executor, now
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
        return (
            self._await_batch() if is_slow or not flight.transfer or flight.transfer.is_done else ()
        )

    def make_way_for(self, batch: list[Task]) -> Sequence[Progress]:
        # A model that waits for the GPU itself would keep the last batch's answers waiting too.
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
        """Not if a crash would be blamed on the wrong batch, or if one depends on the last."""
        config = self._backend.config
        if config.stateful or config.max_attempts == 1 or self._backend.calls_models:
            return False
        # The next batch may be the first to call a model, and that one may wait for this answer.
        return not any(task.alone or task.parts or task.request.callers for task in batch)

    def _await_batch(self) -> list[Progress]:
        if (flight := self._flight) is None:
            return []
        self._flight = None
        results = self._executor.finish(flight)
        started_s, self._last_end_s = max(flight.started_s, self._last_end_s), self._now()
        return [Progress(flight.tasks, results, started_s, unstarted=flight.unstarted)]
