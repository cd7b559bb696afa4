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
from ...core.names import brief
from ...processes.warner import Warner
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

#: Once a stream has been silent this long, the garbage collector is run: see `_check_silence`.
_GC_AFTER_SILENCE_S = 2.0
#: The least time between two such runs.
_GC_EVERY_S = 10.0
#: A sequence's request that stays open and silent this long may be waiting for the next one.
_STUCK_SEQUENCE_S = 10.0
#: How often the streams are checked while none has a deadline. A cancellation does not wait for it.
_RELAXED_SWEEP_S = 10 * SWEEP_S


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
        self._counts_steps_as_batches = backend.batches_streams
        if backend.batches_streams and not self._config.stateful:  # A sequence has its own slot.
            iteration = self._config.iteration
            rows = iteration.slots if iteration else self._config.batching.max_rows
            self.places = Places(rows, self._streams.open.values())
        #: The deliveries that stream. A token may have several, since a request that was taken from
        #: this instance can come back to it while the first run is still under way.
        self._deliveries_by_token: dict[str, list[QueueDelivery]] = {}
        #: Streams that have no reader to acknowledge their responses, such as a job's, each with
        #: how many have been collected. `note_sent` acknowledges them in the reader's place.
        self._unpaced: dict[Hashable, int] = {}
        self._reap_due_s = self._gc_due_s = 0.0
        self._warner = Warner(log)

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
        if self._statistics and not self._counts_steps_as_batches:
            padded_rows = sum(task.rows for task in batch)
            rows = padded_rows - sum(task.filler for task in batch)
            self._statistics.add_untimed_batches(rows, 1)
            self._statistics.add_padding(rows, padded_rows)
        for task in batch:
            if isinstance(task.origin, QueueDelivery):
                self._deliveries_by_token.setdefault(task.origin.token, []).append(task.origin)
        self.model_thread.start([self._streams.add(task.origin, task, now_s) for task in batch])
        return ()

    def collect(self, now_s: float) -> Sequence[Progress]:
        if now_s >= self._reap_due_s:
            self._reap(now_s)
        self._count_steps()
        launched = self._take_launched()
        tasks, results = [], []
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
        origins = self._deliveries_by_token.get(name, ()) if isinstance(name, str) else [name]
        for origin in origins:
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
        origin = task.origin
        self._streams.open.pop(origin, None)
        if isinstance(origin, QueueDelivery):
            deliveries = self._deliveries_by_token.pop(origin.token)
            if len(deliveries) > 1:
                self._deliveries_by_token[origin.token] = [d for d in deliveries if d is not origin]

    def _count_steps(self) -> None:
        while self.model_thread.step_times:
            rows, streams, seconds = self.model_thread.step_times.popleft()
            if self._statistics:
                self._statistics.add_batch(rows, rows, streams, (0.0, seconds, 0.0))

    def _take_launched(self) -> list[StepOrigin]:
        """The ensembles' steps that now stream, or wait for readers, and so need no credit."""
        streams = (
            list(self.model_thread.starting_streams())
            if self._streams.execute_awaits_reader
            else []
        )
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
        has_deadlines = False
        if self.places is not None:
            self.places.note_time(time.monotonic())
        for stream in list(self._streams.open.values()):
            has_deadlines |= stream.task.deadline_s is not None
            if error := stream.task.check_stop(stream.task):
                self._streams.abort(stream, error)
            elif _is_abandoned(stream):
                gone = Cancelled(f"{self._config}: the stream's reader has gone")
                self._streams.abort(stream, gone)
            elif stream.is_left_to_threads and not stream.closed:
                self._check_silence(stream, now_s)
        self._reap_due_s = now_s + (SWEEP_S if has_deadlines else _RELAXED_SWEEP_S)

    def _check_silence(self, stream: ResponseStream, now_s: float) -> None:
        """Deal with a stream that is left to the model's own threads, if it has gone silent.

        Its thread may hang, so it fails after the execution timeout. Or the model has dropped its
        sender, which ends the stream, but in a reference cycle only once garbage is collected.
        In a stateful model it also holds up its sequence's next request, so the log says that.
        """
        silent_s, limit_s = stream.silent_s, self._config.execution_timeout_s
        all_silent_s = time.monotonic() - self._streams.last_sent_s
        # A stream with no response yet may only be waiting in the model's own queue.
        if limit_s and silent_s > limit_s and (stream.count or all_silent_s > limit_s):
            problem = f"it ran past its execution_timeout_seconds of {limit_s:g}"
            self._streams.abort(stream, ModelError(f"{self._config}: {problem}"))
        elif silent_s > _GC_AFTER_SILENCE_S and now_s >= self._gc_due_s:
            gc.collect()
            self._gc_due_s = now_s + _GC_EVERY_S
        elif silent_s > _STUCK_SEQUENCE_S and self._config.stateful:
            self._warner.warn(
                f"{self._config}: a request of sequence {brief(stream.task.request.sequence_id)} "
                f"has sent nothing for {silent_s:.0f} s; a sequence's next request starts only "
                "once the model has sent the final flag for the one before"
            )


def _is_abandoned(stream: ResponseStream) -> bool:
    """Whether a client that should acknowledge the stream's responses has long been silent."""
    paced = stream.task.pulled and stream.task.request.window
    return bool(paced) and time.monotonic() - stream.heard_s > READER_SILENCE_S
