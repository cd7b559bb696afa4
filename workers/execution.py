"""Runs one batch on a backend: times it, and keeps one request's fault from the others."""

import logging
import time
from collections import Counter
from typing import Any

from ..core.errors import BatchlineError, InvalidRequest
from ..core.messages import Result, as_cost, failure
from .backends.base import Backend, OutputError, as_model_error
from .task import Task

log = logging.getLogger(__name__)


class Executor:
    def __init__(self, backend: Backend[Any, Any]) -> None:
        self._backend = backend
        #: How many batches of each number of rows have run since this was last cleared.
        self.batch_sizes: Counter[int] = Counter()

    def run(self, tasks: list[Task], now_s: float) -> list[Result]:
        """One result for each task. A batch that raises is run again in halves."""
        try:
            return self._run_once(tasks, now_s)
        except Exception as raised:
            if len(tasks) == 1:
                return [failure(self._explain(raised))]
        middle = len(tasks) // 2
        return self.run(tasks[:middle], now_s) + self.run(tasks[middle:], now_s)

    def _run_once(self, tasks: list[Task], now_s: float) -> list[Result]:
        backend = self._backend
        rows = sum([task.rows for task in tasks])
        self.batch_sizes[rows] += 1
        started = time.perf_counter()
        inputs = backend.gather(tasks)
        gathered = time.perf_counter()
        outputs = backend.compute(inputs)
        computed = time.perf_counter()
        results = backend.scatter(inputs, outputs, tasks)
        input_s, compute_s = gathered - started, computed - gathered
        output_s = time.perf_counter() - computed

        for task, result in zip(tasks, results, strict=True):
            share = task.rows / rows
            own_s = compute_s * share
            queue_s = now_s - task.arrived_s
            result.cost = as_cost((own_s, own_s, queue_s, input_s * share, output_s * share))
            result.version = backend.spec.version
        return results

    def _explain(self, raised: Exception) -> BatchlineError:
        if not isinstance(raised, InvalidRequest | OutputError):
            log.error("a request failed", exc_info=raised)
        return as_model_error(self._backend.spec.config, raised)
