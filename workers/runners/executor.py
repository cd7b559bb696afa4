"""Runs one batch on a backend: pads it, times it, and keeps one request's fault from the others."""

import logging
import time
from itertools import accumulate
from typing import Any

from msgspec import Struct

from ...broker.telemetry.statistics import Statistics
from ...core.cohorts import MAX_SERIES, SERIES_S, join_results
from ...core.messages import Result, as_cost, failure
from ..backends.base import Backend, error_for_callers, may_run_again
from ..devices.base import Transfer
from ..scheduling.task import Task, divided_like
from ..watchdog import NO_WATCHDOG, Watchdog
from .padding import Padder

log = logging.getLogger(__name__)


class Flight(Struct):
    """A batch that the model has been given. A GPU may still be working on it."""

    #: One for each result. A cohort whose members got different results has been divided.
    tasks: list[Task]
    results: list[Result]
    started_s: float
    #: The rows, with the padding. 0 if `Executor.finish` has nothing to wait for or to account: the
    #: batch failed, or ran in parts that were finished one by one.
    all_rows: int = 0
    #: How long it took to gather the inputs, to compute, and to scatter the outputs.
    phases_s: tuple[float, float, float] = (0.0, 0.0, 0.0)
    #: Only on a GPU: the copying of the outputs, which may still be under way.
    transfer: Transfer | None = None
    #: Only on a GPU: the points before and after the model's work, for `Device.seconds`.
    marks: tuple[Any, Any] = (None, None)
    #: The members of a series for which there was no time.
    unstarted: Task | None = None


class Executor:
    """`launch` gives a batch to the model, and `finish` waits for it and shares out its cost."""

    def __init__(
        self,
        backend: Backend[Any, Any],
        statistics: Statistics | None = None,
        watchdog: Watchdog = NO_WATCHDOG,
    ) -> None:
        self._backend = backend
        self._statistics = statistics
        self._config = config = backend.config
        self._device = device = backend.device
        # Any call to CUDA, even an allocation, may wait for a kernel that hangs. So on a GPU the
        # whole of a batch is timed, and not only the model's part.
        self._model_watchdog = watchdog if device.index is None else NO_WATCHDOG
        self._gpu_watchdog = NO_WATCHDOG if device.index is None else watchdog
        pads = config.pad or config.batching.allowed_rows
        self._padder = Padder(config, device) if pads else None

    def run(self, tasks: list[Task], now_s: float) -> list[Result]:
        """The results of the tasks' members, in order."""
        return self.finish(self.launch(tasks, now_s))

    def launch(self, tasks: list[Task], now_s: float, *, has_freed_memory: bool = False) -> Flight:
        """Give a batch to the model. If it raises, run it again in halves where that is allowed, so
        that only the request at fault fails.

        A lone request that runs out of GPU memory is tried once more, with `has_freed_memory`.
        """
        if tasks[0].count > 1 and not self._config.batching.merges:
            return self._run_members_in_turn(tasks[0], now_s)
        try:
            with self._gpu_watchdog:
                return self._launch(tasks, now_s)
        except Exception as raised:
            with self._gpu_watchdog:
                self._device.check()
            is_out_of_memory = self._device.is_out_of_memory(raised)
            requests = sum(task.count for task in tasks)
            may_rerun = may_run_again(self._config, raised)
            reruns = may_rerun and (requests > 1 or (is_out_of_memory and not has_freed_memory))
            failures = [] if reruns else self._failures(tasks, raised)
        if is_out_of_memory:  # Outside the `except`, whose traceback keeps the model's arrays.
            log.warning("%d requests ran out of GPU memory", requests)
            self._device.release_caches()
        if failures:
            return Flight(tasks, failures, now_s)
        if requests == 1:
            return self.launch(tasks, now_s, has_freed_memory=True)
        tasks = [member for task in tasks for member in task.members()]
        middle = requests // 2
        results = self.run(tasks[:middle], now_s) + self.run(tasks[middle:], now_s)
        return Flight(tasks, results, now_s)

    def finish(self, flight: Flight) -> list[Result]:
        """Wait for a batch's outputs, count it, and give each result its cost and version."""
        tasks, results, all_rows = flight.tasks, flight.results, flight.all_rows
        if not all_rows:
            return results
        input_s, compute_s, output_s = flight.phases_s
        if flight.transfer is not None:
            with self._gpu_watchdog:
                flight.transfer.wait()
            compute_s = self._device.seconds(*flight.marks)

        rows = requests = 0
        for task in tasks:
            if not task.filler:
                rows, requests = rows + task.rows, requests + task.count
        if self._statistics:
            self._statistics.add_batch(rows, all_rows, requests, (input_s, compute_s, output_s))
        started_s = flight.started_s
        version = self._backend.spec.version
        # From here on, the times are for one row. `padded_s` includes a share of the padding's.
        own_s, padded_s = compute_s / all_rows, compute_s / rows
        input_s, output_s = input_s / rows, output_s / rows
        for task, result in zip(tasks, results, strict=True):
            n = task.rows // task.count  # A cohort's result has the cost of one member.
            queue_s = started_s - task.arrived_s
            result.cost = as_cost((own_s * n, padded_s * n, queue_s, input_s * n, output_s * n))
            result.version = version
        return results

    def _run_members_in_turn(self, cohort: Task, now_s: float) -> Flight:
        """For a model with no batching, each member is a batch of its own."""
        results: list[Result] = []
        began_s = time.perf_counter()
        for member in cohort.members()[:MAX_SERIES]:
            results += self.run([member], now_s)
            if time.perf_counter() - began_s > SERIES_S:
                break
        results = _joined_series(results)
        # The cohort is divided into a task for each result, and one for any members that are left.
        cuts = sorted({0, *accumulate(result.count for result in results), cohort.count})
        tasks = cohort.divide(cuts) if len(cuts) > 2 else [cohort]
        unstarted = tasks.pop() if len(tasks) > len(results) else None
        return Flight(tasks, results, now_s, unstarted=unstarted)

    def _launch(self, tasks: list[Task], now_s: float) -> Flight:
        backend, padder, device = self._backend, self._padder, self._device
        started = time.perf_counter()
        batch = padder.pad(tasks) if padder else tasks
        all_rows = sum([task.rows for task in batch])
        inputs = backend.gather(batch)
        gathered, before = time.perf_counter(), device.mark()
        with self._model_watchdog:
            outputs = backend.compute(inputs)
        computed, after = time.perf_counter(), device.mark()
        results = backend.scatter(inputs, outputs, batch)
        if len(results) > len(batch):  # Some cohort's members have got different results.
            tasks = divided_like(tasks, results)
        if padder:
            results = list(map(padder.trim, tasks, results))
        transfer = device.deliver(tasks, results) if device.has_views else None
        phases_s = gathered - started, computed - gathered, time.perf_counter() - computed
        return Flight(tasks, results, now_s, all_rows, phases_s, transfer, (before, after))

    def _failures(self, tasks: list[Task], raised: Exception) -> list[Result]:
        error = error_for_callers(self._backend, raised, tasks)
        return [failure(error) for _ in tasks]


def _joined_series(results: list[Result]) -> list[Result]:
    """Join each run of alike results into one, whose cost is their mean.

    A last call that was slow stays apart, so that the quick ones are not charged for it.
    """
    slow = results[-1:] if results[-1].cost.compute_seconds > SERIES_S else []
    joined = join_results(results[: len(results) - len(slow)])
    start = 0
    for result in joined:
        members = results[start : start + result.count]
        start += result.count
        by_field = zip(*[each.cost for each in members], strict=True)
        result.cost = as_cost([sum(seconds) / len(members) for seconds in by_field])
        result.version = members[0].version
    return joined + slow
