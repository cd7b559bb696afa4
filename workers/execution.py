"""Runs one batch on a backend: pads it, times it, and keeps one request's fault from the others."""

import logging
import time
from typing import Any

from ..broker.statistics import Statistics
from ..core.errors import BatchlineError, InvalidRequest, Unavailable
from ..core.messages import Result, as_cost, failure
from .backends.base import Backend, OutputError, as_model_error
from .padding import Padder
from .task import Task
from .watchdog import NO_WATCHDOG, Watchdog

log = logging.getLogger(__name__)


class Executor:
    def __init__(
        self,
        backend: Backend[Any, Any],
        statistics: Statistics | None = None,
        watchdog: Watchdog = NO_WATCHDOG,
    ) -> None:
        self._backend, self._statistics, self._watchdog = backend, statistics, watchdog
        self._config = config = backend.config
        self._padder = Padder(config) if config.pad or config.batching.allowed_rows else None

    def run(self, tasks: list[Task], now_s: float) -> list[Result]:
        """One result for each task. A batch that raises is run again in halves, if it can be."""
        try:
            return self._run_once(tasks, now_s)
        except Exception as raised:
            if len(tasks) == 1 or self._config.stateful:
                error = explain(self._backend, raised)
                if sum(not task.filler for task in tasks) > 1:
                    # A second run could apply a step twice, and nobody knows how far this one got.
                    error = Unavailable(
                        f"{self._config}: a request in this batch raised {type(raised).__name__}, "
                        "so the sequence's state is lost; start it again"
                    )
                return [failure(error) for _ in tasks]
        middle = len(tasks) // 2
        return self.run(tasks[:middle], now_s) + self.run(tasks[middle:], now_s)

    def _run_once(self, tasks: list[Task], now_s: float) -> list[Result]:
        backend, padder = self._backend, self._padder
        started = time.perf_counter()
        batch = padder.pad(tasks) if padder else tasks
        all_rows = sum([task.rows for task in batch])
        rows = sum([task.rows for task in tasks if not task.filler])
        inputs = backend.gather(batch)
        gathered = time.perf_counter()
        with self._watchdog:
            outputs = backend.compute(inputs)
        computed = time.perf_counter()
        results = backend.scatter(inputs, outputs, batch)
        if padder:
            results = list(map(padder.trim, tasks, results))
        input_s, compute_s = gathered - started, computed - gathered
        output_s = time.perf_counter() - computed

        if self._statistics:
            requests = sum([not task.filler for task in tasks])
            self._statistics.add_batch(rows, requests, (input_s, compute_s, output_s))
            self._statistics.add("padding_rows", all_rows - rows)
        for task, result in zip(tasks, results, strict=True):
            share, own_s = task.rows / rows, compute_s * task.rows / all_rows
            queue_s = now_s - task.arrived_s
            result.cost = as_cost(
                (own_s, compute_s * share, queue_s, input_s * share, output_s * share)
            )
            result.version = backend.spec.version
        return results


def explain(backend: Backend[Any, Any], raised: Exception) -> BatchlineError:
    """What the caller sees. What was not meant for the caller is logged with its traceback."""
    if not isinstance(raised, InvalidRequest | OutputError):
        log.error("a request failed", exc_info=raised)
    return as_model_error(backend.config, raised)
