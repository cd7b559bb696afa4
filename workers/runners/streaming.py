"""Runs a decoupled model on one thread, while the loop sends its responses from another."""

import gc
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from ...broker.queue.delivery import QueueDelivery
from ...broker.queue.notices import READER_SILENCE_S
from ...broker.telemetry.statistics import Statistics
from ...core.errors import Cancelled, ModelError
from ...transport.steps import StepOrigin
from ..backends.base import Backend
from ..scheduling.places import Places
from ..scheduling.scheduler import SWEEP_S
from ..scheduling.task import Task
from ..streams import OpenStreams, ResponseStream
from ..watchdog import NO_WATCHDOG, Watchdog
from .base import Progress, Runner
from .model_thread import ModelThread

log = logging.getLogger(__name__)

#: After how long a stream's silence garbage is collected, and how often at most.
_COLLECT_AFTER_S, _COLLECT_EVERY_S = 2.0, 10.0


class StreamingRunner(Runner):
    """Owns the open streams. The model's thread calls `wake` when there is something to collect."""

    blocks_loop = False

    def __init__(
        self,
        backend: Backend[Any, Any],
        wake: Callable[[], None],
        statistics: Statistics | None = None,
        watchdog: Watchdog = NO_WATCHDOG,
    ) -> None:
        self._config, self._statistics = backend.config, statistics
        self._streams = OpenStreams(backend.spec.version, wake, watchdog)
        self.model_thread = ModelThread(backend, self._streams, wake)
        #: Whether statistics count each call of the model's `step` as a batch.
        self._counts_calls = backend.batches_streams
        if backend.batches_streams and not self._config.stateful:  # A sequence has its own slot.
            iteration = self._config.iteration
            rows = iteration.slots if iteration else self._config.batching.max_rows
            self.places = Places(rows, self._streams.open.values())
        #: The deliveries that stream, by token. A request that was taken from this instance can
        #: come back to it while the first run is still under way.
        self._runs: dict[str, list[QueueDelivery]] = {}
        #: The streams that nobody reads along, each with how many responses are being sent.
        self._unpaced: dict[Hashable, int] = {}
        self._reap_due_s = self._collect_due_s = 0.0

    def host(self, loop: Callable[[], None]) -> None:
        """The model keeps the thread that loaded it, so the loop moves to another."""

        def run_loop() -> None:
            try:
                loop()
            except BaseException:
                log.exception("the instance has failed")
                os._exit(1)  # The model's thread may be waiting for this one.
            self.model_thread.stop()

        sys.setswitchinterval(0.001)  # A response must not wait long for a model that has the GIL.
        threading.Thread(target=run_loop, name="loop", daemon=True).start()
        self.model_thread.serve()

    def run(self, batch: list[Task], now_s: float) -> Sequence[Progress]:
        if self._statistics and not self._counts_calls:
            padded_rows = sum(task.rows for task in batch)
            rows = padded_rows - sum(task.filler for task in batch)
            self._statistics.add_untimed_batches(rows, 1)
            self._statistics.add_padding(rows, padded_rows)
        for task in batch:
            if isinstance(task.origin, QueueDelivery):
                self._runs.setdefault(task.origin.token, []).append(task.origin)
        self.model_thread.start([self._streams.add(task.origin, task, now_s) for task in batch])
        return ()

    def collect(self, now_s: float) -> Sequence[Progress]:
        if now_s >= self._reap_due_s:
            self._reap(now_s)
        self._count_calls()
        launched, tasks, results = self._take_launched(), [], []
        for task, result in self._streams.collect():
            tasks.append(task)
            results.append(result)
            if result.final:
                self._forget(task)
            elif not task.request.window:
                self._unpaced[task.origin] = result.index + 1
        return [Progress(tasks, results, None, launched)] if tasks or launched else ()

    def can_start(self, *, is_full: bool) -> bool:
        return self.model_thread.can_start()

    def wants_requests(self) -> bool:
        return (
            self.model_thread.can_start()
            or self._streams.execute_awaits_reader
            or self._config.stateful
        )

    def is_busy(self) -> bool:
        return bool(self._streams.open)

    def wake_s(self, now_s: float) -> float:
        return self._reap_due_s if self._streams.open else math.inf

    def acknowledge(self, name: str | StepOrigin, count: int) -> None:
        for origin in self._runs.get(name, ()) if isinstance(name, str) else [name]:
            self._streams.acknowledge(origin, count)

    def note_cancellation(self) -> None:
        self._reap_due_s = 0.0

    def set_contended(self, contended: bool) -> None:
        self._streams.set_contended(contended)

    def note_sent(self, over: Iterable[QueueDelivery]) -> None:
        for delivery in over:
            if stream := self._streams.open.get(delivery):
                self._streams.abort(stream, Cancelled())
        while self._unpaced:  # With no reader, Redis's pace is the only one.
            self._streams.acknowledge(*self._unpaced.popitem())

    def _forget(self, task: Task) -> None:
        self._streams.open.pop(origin := task.origin, None)
        if isinstance(origin, QueueDelivery) and len(runs := self._runs.pop(origin.token)) > 1:
            self._runs[origin.token] = [other for other in runs if other is not origin]

    def _count_calls(self) -> None:
        while self.model_thread.step_times:
            rows, streams, seconds = self.model_thread.step_times.popleft()
            if self._statistics:
                self._statistics.add_batch(rows, rows, streams, (0.0, seconds, 0.0))

    def _take_launched(self) -> list[StepOrigin]:
        """The ensembles' steps that now stream, or wait for readers, and so need no credit."""
        streams = list(self.model_thread.occupying()) if self._streams.execute_awaits_reader else []
        while self.model_thread.launched:
            streams.append(self.model_thread.launched.popleft())
        steps = []
        for stream in streams:
            if isinstance(origin := stream.task.origin, StepOrigin) and not stream.announced:
                stream.announced = True
                steps.append(origin)
        return steps

    def _reap(self, now_s: float) -> None:
        """End the streams that are cancelled, past their deadlines, without readers, or hung."""
        timed = False
        if self.places is not None:
            self.places.note_time(time.monotonic())
        for stream in list(self._streams.open.values()):
            timed |= stream.task.deadline_s is not None
            if error := stream.task.check_stop(stream.task):
                self._streams.abort(stream, error)
            elif _is_abandoned(stream):
                gone = Cancelled(f"{self._config}: the stream's reader has gone")
                self._streams.abort(stream, gone)
            elif stream.is_left_to_threads and not stream.closed:
                self._check_silence(stream, now_s)
        self._reap_due_s = now_s + (SWEEP_S if timed else 10 * SWEEP_S)

    def _check_silence(self, stream: ResponseStream, now_s: float) -> None:
        """The model's thread may hang, or may have dropped the stream's sender into a cycle."""
        silent_s, limit_s = stream.silent_s, self._config.execution_timeout_s
        quiet_s = time.monotonic() - self._streams.last_sent_s
        # A stream with no response yet may only be waiting in the model's own queue.
        if limit_s and silent_s > limit_s and (stream.count or quiet_s > limit_s):
            problem = f"it ran past its execution_timeout_seconds of {limit_s:g}"
            self._streams.abort(stream, ModelError(f"{self._config}: {problem}"))
        elif silent_s > _COLLECT_AFTER_S and now_s >= self._collect_due_s:
            gc.collect()
            self._collect_due_s = now_s + _COLLECT_EVERY_S


def _is_abandoned(stream: ResponseStream) -> bool:
    paced = stream.task.pulled and stream.task.request.window
    return bool(paced) and time.monotonic() - stream.heard_s > READER_SILENCE_S
