"""Runs a decoupled model on a thread of its own, for a test that reads its responses."""

import threading
from collections import deque
from typing import Any

from ..core.errors import BatchlineError, Cancelled
from ..core.messages import Result
from ..workers.backends.base import Backend
from ..workers.runners.model_thread import ModelThread
from ..workers.runners.streams import OpenStreams
from ..workers.scheduling.task import Task
from .bench import Bench

#: How often a reader that waits looks at its deadline.
_LOOK_S = 0.02


class Streamer:
    """Whichever reader is waiting does the part of an instance's loop."""

    def __init__(self, backend: Backend[Any, Any], bench: Bench) -> None:
        self._config, self._bench = backend.config, bench
        self._streams = OpenStreams(backend.spec.version, self._wake)
        self._changed = self._streams.changed
        self._runner = ModelThread(backend, self._streams, self._wake)
        self._unread: dict[Task, deque[Result]] = {}
        self._thread = threading.Thread(target=self._runner.serve, name=str(self._config))
        self._thread.daemon = True
        self._thread.start()

    def start(self, task: Task) -> None:
        with self._changed:
            # An `execute` that waits for the reader of an earlier stream must not wait now.
            self._streams.set_contended(True)
            self._changed.wait_for(lambda: not self._runner.occupying())
            self._streams.set_contended(False)
            self._collect()
            refusal = self._bench.admit(task)
            self._unread[task] = deque([] if refusal is None else [refusal])
            for batch in self._bench.batches():
                self._runner.start([self._streams.add(t, t, task.arrived_s) for t in batch])

    def take(self, task: Task) -> Result:
        with self._changed:
            unread = self._unread[task]
            while not unread:
                if error := self._bench.reason_to_stop(task):
                    self._abort(task, error)
                if not self._collect():
                    self._changed.wait(_LOOK_S)
            result = unread.popleft()
            self._streams.acknowledge(task, result.index + 1)
            if result.final:
                del self._unread[task]
        return result

    def cancel(self, task: Task) -> None:
        with self._changed:
            if task in self._streams.open:
                task.is_cancelled = lambda _: True
                self._abort(task, Cancelled(f"{self._config}: the request was cancelled"))
                self._collect()

    def close(self) -> None:
        for task in list(self._unread):
            self.cancel(task)
        self._runner.stop()
        self._thread.join()
        self._runner._turns.clear()  # Which closes the generators that it had not come to.

    def _abort(self, task: Task, error: BatchlineError) -> None:
        if stream := self._streams.open.get(task):
            self._streams.abort(stream, error)

    def _collect(self) -> bool:
        self._runner.launched.clear()
        collected = self._streams.collect()
        for task, result in collected:
            self._unread[task].append(self._bench.settle(task, result) or result)
            if result.final:
                del self._streams.open[task]
        return bool(collected)

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()
