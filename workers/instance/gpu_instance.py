"""The loop of an instance on a GPU, which prepares the next batch while the last one computes."""

import math
from typing import Any

from ...broker.connection.client import RedisClient
from ..backends.base import Backend
from ..runners.executor import Flight
from ..scheduling.task import Task
from ..spec import ControlChannel
from .loop import InstanceLoop

#: How often it looks whether the GPU has finished, and for how long. After that it just waits:
#: a batch so slow gains nothing from overlap, and the watchdog must see one that hangs.
_POLL_S, _LONGEST_POLL_S = 0.0002, 0.1


class GpuInstance(InstanceLoop):
    def __init__(
        self, name: str, backend: Backend[Any, Any], broker: RedisClient, control: ControlChannel
    ) -> None:
        super().__init__(name, backend, broker, control)
        self._flight: Flight | None = None
        self._landed_s = -math.inf

    def _has_work(self) -> bool:
        return super()._has_work() or self._flight is not None

    def _advance(self) -> float:
        if (flight := self._flight) is not None:
            is_slow = self._now() > flight.started_s + _LONGEST_POLL_S
            if is_slow or flight.transfer is None or flight.transfer.is_done:
                self._land()
            elif not flight.transfer.is_computed:
                self._fill()
                if not self._desk.batcher.is_full():  # It could not start yet, so let it grow.
                    return self._now() + _POLL_S
        wake_s = super()._advance()
        return wake_s if self._flight is None else min(wake_s, self._now() + _POLL_S)

    def _run_batch(self, tasks: list[Task]) -> None:
        # A model that waits for the GPU itself would keep the last batch's answers waiting too.
        transfer = self._flight and self._flight.transfer
        if not (overlaps := self._may_overlap(tasks)) or (transfer and transfer.is_computed):
            self._land()
        tasks, started_s = self._begin(tasks)
        if tasks:
            flight = self._executor.launch(tasks, started_s)
            self._land()
            self._flight = flight
            if not overlaps:
                self._land()

    def _may_overlap(self, tasks: list[Task]) -> bool:
        """Not if a crash would be blamed on the wrong batch, or if one depends on the last."""
        config = self._config
        if config.stateful or config.max_attempts == 1 or self._backend.calls_models:
            return False
        return not any(task.alone or task.parts for task in tasks)

    def _land(self) -> None:
        if (flight := self._flight) is not None:
            self._flight = None
            results = self._executor.finish(flight)
            self._backend.device.report(self._desk.statistics)
            self._tracer.ran(flight.tasks, results, flight.started_s)
            self._end(flight.tasks, results, max(flight.started_s, self._landed_s))
            self._landed_s = self._now()
