"""The ordinary way to run a batch: on the loop's own thread, from start to end."""

from collections.abc import Sequence

from ..scheduling.task import Task
from .base import Progress, Runner
from .executor import Executor


class InlineRunner(Runner):
    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def run(self, batch: list[Task], now_s: float) -> Sequence[Progress]:
        flight = self._executor.launch(batch, now_s)
        results = self._executor.finish(flight)
        return [Progress(flight.tasks, results, now_s, unstarted=flight.unstarted)]
