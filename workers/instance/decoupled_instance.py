"""The loop of a decoupled model's instance, which sends responses while the model makes more."""

import logging
import math
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from ...broker.connection.client import RedisClient
from ...broker.queue.notices import READER_SILENCE_S
from ...broker.queue.routing import RankedQueue
from ...broker.queue.session import QueueDelivery
from ...core.errors import Cancelled
from ...transport.messages import Launched
from ...transport.steps import LinkSession, StepOrigin
from ..backends.base import Backend
from ..runners.model_thread import ModelThread
from ..runners.streams import OpenStreams, ResponseStream
from ..scheduling.task import Task
from ..spec import ControlChannel
from .loop import SWEEP_S, InstanceLoop

log = logging.getLogger(__name__)


class DecoupledInstance(InstanceLoop):
    """The model keeps the thread that loaded it, and the loop moves to another."""

    def __init__(
        self, name: str, backend: Backend[Any, Any], broker: RedisClient, control: ControlChannel
    ) -> None:
        super().__init__(name, backend, broker, control)
        self._streams = OpenStreams(backend.spec.version, self._waker.wake, self._watchdog)
        self._runner = ModelThread(backend, self._streams, self._waker.wake)
        self._reap_due_s = 0.0

    def run(self) -> None:
        sys.setswitchinterval(0.001)  # A response must not wait long for a model that has the GIL.
        loop = threading.Thread(target=self._run_loop, name="loop", daemon=True)
        loop.start()
        self._runner.serve()

    def _run_loop(self) -> None:
        try:
            super().run()
        except BaseException:
            log.exception("the instance has failed")
            os._exit(1)  # The model's thread may be waiting for this one.
        self._runner.stop()

    def _has_work(self) -> bool:
        return super()._has_work() or bool(self._streams.open)

    def _wanted(self, line: RankedQueue) -> int:
        may_pull = (
            self._runner.can_start() or self._streams.stalled or self._desk.sequences is not None
        )
        return super()._wanted(line) if may_pull else 0

    def _credit_rows(self) -> int:
        return min(super()._credit_rows(), self._batch_rows)

    def _note(self, subject: Hashable, count: int | None) -> None:
        super()._note(subject, count)
        if count is None:
            self._reap_due_s = 0.0
        else:
            self._streams.acknowledge(subject, count)

    def _advance(self) -> float:
        now_s = self._now()
        if now_s >= self._reap_due_s:
            self._reap(now_s)
        self._free_credit()
        wake_s = math.inf
        if self._runner.can_start():
            wake_s = super()._advance()
        elif self._desk.needs_sweep:
            self._desk.sweep(now_s)
        self._streams.set_contended(bool(self._desk.batcher))
        return min(wake_s, self._reap_due_s) if self._streams.open else wake_s

    def _run_batch(self, tasks: list[Task]) -> None:
        if tasks := self._desk.startable(tasks):
            fillers = sum(task.filler for task in tasks)
            self._desk.statistics.add_batch(sum(task.rows for task in tasks) - fillers)
            self._desk.statistics.add("padding_rows", fillers)
            self._tracer.launched(tasks)
            self._runner.start(
                [self._streams.add(_name(task), task, self._now()) for task in tasks]
            )
            self._batch_s = 0.0
            self._feed.withdraw()

    def _send_answers(self) -> None:
        streams = self._streams
        collected = streams.collect()
        self._backend.device.report(self._desk.statistics)
        for task, result in collected:
            self._tracer.streamed(task, result)
            self._desk.settle(task, result)
            if result.final:
                streams.open.pop(_name(task), None)
        for delivery in self._desk.answers.send():
            if stream := streams.open.get(delivery.token):
                streams.abort(stream, Cancelled())
        for task, result in collected:
            if not task.request.window:  # Nobody reads along, so Redis's pace is the only one.
                streams.acknowledge(_name(task), result.index + 1)

    def _free_credit(self) -> None:
        """A step that streams, or that waits for its reader, leaves room for the next."""
        launched = list(self._runner.occupying()) if self._streams.stalled else []
        while self._runner.launched:
            launched.append(self._runner.launched.popleft())
        by_session: defaultdict[LinkSession, list[int]] = defaultdict(list)
        for stream in launched:
            if isinstance(origin := stream.task.origin, StepOrigin) and not stream.announced:
                stream.announced = True
                by_session[origin.session].append(origin.step_id)
        for session, steps in by_session.items():
            self._links.send(session, Launched(steps))

    def _reap(self, now_s: float) -> None:
        timed = False
        for stream in list(self._streams.open.values()):
            timed |= stream.task.deadline_s is not None
            if error := self._desk.reason_to_stop(stream.task, now_s):
                self._streams.abort(stream, error)
            elif _is_abandoned(stream):
                self._streams.abort(
                    stream, Cancelled(f"{self._config}: the stream's reader has gone")
                )
        self._reap_due_s = now_s + (SWEEP_S if timed else 10 * SWEEP_S)


def _name(task: Task) -> Hashable:
    """What an acknowledgement calls a stream."""
    return task.origin.token if isinstance(task.origin, QueueDelivery) else task.origin


def _is_abandoned(stream: ResponseStream) -> bool:
    paced = stream.task.pulled and stream.task.request.window
    return bool(paced) and time.monotonic() - stream.heard_s > READER_SILENCE_S
