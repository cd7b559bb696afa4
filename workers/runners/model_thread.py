"""Runs a decoupled model on one thread, while the instance's loop runs on another."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ...core.errors import BatchlineError, Postponed
from ...core.messages import failure
from ...core.window import MAX_OPEN_STREAMS
from ..backends.base import (
    EXITS,
    Backend,
    error_for_callers,
    error_for_each,
    fail_or_rerun,
    may_run_again,
)
from ..scheduling.places import plan_steps
from ..streams import OpenStreams, ResponseStream, max_streams


class ModelThread:
    """Owns the streams that are being started, and those that go on step by step.

    A step is one call that advances some streams. A generator's turn is a step with one stream.
    """

    def __init__(
        self, backend: Backend[Any, Any], streams: OpenStreams, wake: Callable[[], None]
    ) -> None:
        self._backend = backend
        self._streams = streams
        self._wake = wake
        self._max_streams = max_streams(backend.config, has_generators=backend.has_generators)
        #: The streams that wait for `Backend.begin`, or are in it. Two threads use this list, so it
        #: is replaced and never changed in place.
        self._starting: list[ResponseStream] = []
        #: The streams that go on through `Backend.advance`, as an ordered set.
        self._stepping: dict[ResponseStream, None] = {}
        #: For the loop to take: streams whose batch no longer occupies the model.
        self.launched: deque[ResponseStream] = deque()
        #: For the loop to take, if the model batches streams: a step's rows, streams and seconds.
        self.step_times: deque[tuple[int, int, float]] = deque()
        self._stopped = False

    def can_start(self) -> bool:
        streams = self._streams.open.values()
        if len(streams) >= MAX_OPEN_STREAMS:
            return False
        if self._backend.batches_streams:  # All that come during one step join the next.
            return True
        # Streams that wait for their readers do not count. The first test only saves the sum.
        limit = self._max_streams
        return not self._starting and (
            len(streams) < limit or sum(s.window.is_open for s in streams) < limit
        )

    def start(self, batch: list[ResponseStream]) -> None:
        with self._streams.changed:
            self._starting = self._starting + batch
            self._streams.changed.notify_all()

    def starting_streams(self) -> list[ResponseStream]:
        """The streams that have been passed to `start`, and are not yet `launched`."""
        return self._starting

    def stop(self) -> None:
        with self._streams.changed:
            self._stopped = True
            self._streams.changed.notify_all()

    def serve(self) -> None:
        """Run the model on the calling thread, until `stop`."""
        max_rows, key = self._backend.config.batching.max_rows, self._backend.step_key
        while True:
            with self._streams.changed:
                self._streams.changed.wait_for(self._has_work)
            if self._stopped:
                break
            if batch := self._starting:
                self._begin(batch)
                self.launched += batch
                with self._streams.changed:
                    self._starting = self._starting[len(batch) :]
                self._wake()
            self._release_ended(list(self._stepping))
            ready = [stream for stream in self._stepping if stream.window.is_open]
            for streams in plan_steps(ready, max_rows, key):
                if streams := [stream for stream in streams if not stream.closed]:
                    self._step(streams)
        for stream in list(self._stepping):
            self._release(stream)

    def _has_work(self) -> bool:
        ready = any(stream.closed or stream.window.is_open for stream in self._stepping)
        return ready or self._stopped or bool(self._starting)

    def _begin(self, batch: list[ResponseStream]) -> None:
        """Give the model a batch. If it raises, streams that it had not touched may begin again,
        each alone.
        """
        self._streams.executing = batch
        try:
            with self._streams.watchdog:
                for stream in self._backend.begin(batch):
                    self._stepping[stream] = None
                    stream.takes_steps = True
            self._backend.wait_until_free(self._streams.watchdog.timeout_s, self._end_if_hung)
            return
        except (Exception, *EXITS) as raised:
            error = self._explain(raised, batch)
        finally:
            self._streams.executing = ()
        for stream in fail_or_rerun(self._backend.config, batch, error):
            self._begin([stream])

    def _end_if_hung(self) -> None:
        """A coroutine that blocks its event loop cannot be cancelled, so it ends the process."""
        streams, limit_s = self._streams, self._streams.watchdog.timeout_s
        awaits_reader = any(stream.waiting for stream in list(streams.open.values()))
        if limit_s and not awaits_reader and time.monotonic() - streams.last_sent_s > limit_s:
            streams.watchdog.expire()

    def _step(self, streams: list[ResponseStream]) -> None:
        for stream in streams:
            stream.held = []
        started_s = time.perf_counter()
        try:
            with self._streams.watchdog:
                self._backend.advance(streams)
        except (Exception, *EXITS) as raised:
            self._recover(streams, self._explain(raised, streams))
        seconds = time.perf_counter() - started_s
        rows = sum(s.task.rows for s in streams)
        for stream in streams:
            stream.unbilled_s += seconds * stream.task.rows / rows
        if self._backend.batches_streams:
            self.step_times.append((rows, len(streams), seconds))
        self._release_ended(streams)
        self._streams.send_held(streams)

    def _recover(self, streams: list[ResponseStream], error: BatchlineError) -> None:
        """After a step has raised, nobody knows how far it got with each stream. So each either
        ends or starts afresh, and the latter only if its reader has seen nothing of it.
        """
        config = self._backend.config
        is_shared = len(streams) > 1
        error = error_for_each(config, len(streams), error)
        for stream in streams:
            if stream.has_ended:
                continue
            if is_shared and not stream.count and may_run_again(config, error):
                stream.held = []  # What it sent in the failed step is dropped.
                stream.is_suspect = True
                self._backend.restart(stream)
                continue
            if isinstance(error, Postponed) and (is_shared or not stream.count):
                stream.held = []  # Only a request that has sent nothing can wait and run again.
            stream.send(failure(error))

    def _release_ended(self, streams: list[ResponseStream]) -> None:
        for stream in streams:
            if stream.has_ended or not stream.takes_steps:
                self._release(stream)

    def _release(self, stream: ResponseStream) -> None:
        del self._stepping[stream]
        try:
            with self._streams.watchdog:
                self._backend.release(stream)
        except (Exception, *EXITS) as raised:
            self._explain(raised, [stream])  # Only to log it: the stream has had its outcome.

    def _explain(self, raised: BaseException, batch: list[ResponseStream]) -> BatchlineError:
        device = self._backend.device
        if isinstance(raised, Exception) and device.is_out_of_memory(raised):
            device.release_caches()  # Or one library's idle memory would fail the next step too.
        tasks = [stream.task for stream in batch]
        return error_for_callers(self._backend, self._backend.as_exception(raised), tasks)
