"""Drives an instance's own scheduler and runner, with no queue around them."""

import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from ..broker.queue.delivery import QueueDelivery
from ..core.cohorts import divide_result
from ..core.config import ModelConfig
from ..core.errors import BatchlineError, Cancelled, NotFound, Overloaded, Unavailable
from ..core.messages import Request, Result, failure
from ..transport.steps import StepOrigin
from ..workers.backends import load_backend
from ..workers.instance.initial_state import read_initial_state
from ..workers.instance.warmup import warm_up
from ..workers.runners.base import Progress, Runner
from ..workers.runners.executor import Executor
from ..workers.runners.inline import InlineRunner
from ..workers.runners.streaming import StreamingRunner
from ..workers.scheduling.batcher import RunBatch
from ..workers.scheduling.scheduler import InstanceScheduler, Move
from ..workers.scheduling.task import Task
from ..workers.spec import InstanceSpec
from .imports import Imports
from .local import POLL_S, LocalModel, LocalReplies, outside_event_loop, start_thread
from .peers import LocalCaller, Peers


class LocalInstance(LocalModel):
    """Owns a loaded model, and the responses that have yet to be read. Any thread may use it."""

    config: ModelConfig

    def __init__(self, spec: InstanceSpec, peers: Peers) -> None:
        self.config = config = spec.config
        self.version = version = spec.version
        self._imports = Imports(spec)
        self._lock = threading.RLock()
        self._closed = False
        self._imports.activate()
        try:
            self._backend = load_backend(spec, LocalCaller(self.id, peers, self._imports.activate))
            outside_event_loop(lambda: warm_up(self._backend)).result()
            initial_state = read_initial_state(config, spec.model_directory)
        except BaseException:
            self._imports.deactivate()
            raise
        self._tokens = map(str, itertools.count())
        #: For each delivery, its responses that the test has yet to read.
        self._unread: dict[Any, deque[Result]] = {}
        #: The tokens of cancelled requests. The scheduler shares this set.
        self._cancelled: set[str] = set()
        self._runner: Runner = InlineRunner(Executor(self._backend))
        self._streams = config.decoupled or self._backend.batches_streams
        if self._streams:
            self._runner = StreamingRunner(self._backend, wake=lambda: None)
            self._thread = start_thread(self._runner.model_thread.serve)
        self._scheduler = InstanceScheduler(
            config, version, initial_state, self._cancelled, self._check_stop, self._runner.places
        )
        self._scheduler.skips_queue_delay = True

    def open(self, requests: list[Request]) -> list[LocalReplies]:
        if self._closed:
            raise Unavailable(f"{self.config} has been unloaded")
        now_s = time.monotonic()
        deliveries = [self._delivery(request, now_s) for request in requests]
        outside_event_loop(lambda: self._deliver(deque(deliveries))).result()
        return [
            LocalReplies(
                self.config.name,
                functools.partial(self._poll, delivery),
                functools.partial(self._cancel, delivery),
            )
            for delivery in deliveries
        ]

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._imports.activate()
            try:
                if isinstance(runner := self._runner, StreamingRunner):
                    self._cancel(*self._unread)
                    runner.model_thread.stop()
                    self._thread.join()
                outside_event_loop(self._backend.unload).result()
            finally:
                self._closed = True
                self._imports.deactivate()

    def _delivery(self, request: Request, now_s: float) -> QueueDelivery:
        request = replace(request, window=0)  # A test may pause for as long as it likes.
        delivery = QueueDelivery(
            request,
            queue="",
            entry=b"",
            admitted_bytes=0,
            retried=False,
            enqueued_s=now_s,
            token=next(self._tokens),
        )
        if self.config.sequencing and request.sequence_id:
            delivery.sequence = repr(request.sequence_id)
        self._unread[delivery] = deque()
        return delivery

    def _deliver(self, waiting: deque[QueueDelivery]) -> None:
        """Gives the requests to the scheduler, and runs all that can run.

        It keeps the order that Redis would in a server: a sequence's requests go one at a time, and
        a request that starts a sequence waits for a free slot.
        """
        scheduler = self._scheduler
        while self._is_occupied():  # A stream begins as it is opened.
            self._runner.set_contended(True)  # An earlier `execute` must not wait for its reader.
            time.sleep(POLL_S)
        with self._lock:
            while waiting:
                together = _take_until_a_sequence_repeats(waiting)
                for delivery in together:
                    delivery.sequence_is_ours = delivery.sequence in (scheduler.sequences or ())
                scheduler.enqueue(scheduler.accept_deliveries(together, time.monotonic()))
                turned_away = self._turn()
                nothing_ran = len(turned_away) == len(together)
                if nothing_ran:  # No slot has come free, so waiting cannot help the first.
                    delivery, move = turned_away.pop(0)
                    self._unread[delivery].append(failure(self._refusal(delivery, move)))
                waiting.extendleft(delivery for delivery, _ in reversed(turned_away))

    def _is_occupied(self) -> bool:
        """Whether a decoupled model has yet to take its last batch in hand."""
        runner = self._runner
        if not isinstance(runner, StreamingRunner) or self._backend.batches_streams:
            return False
        return bool(runner.model_thread.starting_streams())

    def _turn(self) -> list[tuple[QueueDelivery, Move]]:
        """Run all that can run. Returns the requests that the scheduler has turned away."""
        scheduler, runner = self._scheduler, self._runner
        self._finish(runner.collect(time.monotonic()))
        while not self._is_occupied():
            if not isinstance(due := scheduler.schedule(time.monotonic()), RunBatch):
                break
            self._imports.activate()
            self._finish(runner.run(due.items, time.monotonic()))
        runner.set_contended(bool(scheduler.batcher))
        if (actions := scheduler.take_actions()) is None:
            return []
        for origin, result, _ in actions.outcomes:
            assert not isinstance(origin, StepOrigin)
            for delivery, own in zip(
                origin.deliveries, _per_member(result, origin.count), strict=True
            ):
                self._unread[delivery].append(own)
        return actions.moves

    def _finish(self, reports: Sequence[Progress]) -> None:
        for progress in reports:
            for cohort, whole in zip(progress.tasks, progress.results, strict=True):
                for task, result in zip(
                    cohort.members(), _per_member(whole, cohort.count), strict=True
                ):
                    # A client would have stopped waiting for a result that is too late.
                    error = self._check_stop(task) if result.final else None
                    outcome = failure(error) if error else result
                    self._scheduler.finish([task], [outcome], time.monotonic())

    def _poll(self, delivery: QueueDelivery) -> Result | None:
        with self._lock:
            if self._streams and not self._closed:
                self._turn()
            if not (unread := self._unread[delivery]):
                return None
            result = unread.popleft()
            if not (result.final or self._closed):  # The model goes on once it is acknowledged.
                self._imports.activate()
            self._runner.acknowledge(delivery.token, result.index + 1)
            if result.final:
                del self._unread[delivery]
            return result

    def _cancel(self, *deliveries: QueueDelivery) -> None:
        with self._lock:
            tokens = {delivery.token for delivery in deliveries if delivery in self._unread}
            if tokens and self._streams and not self._closed:
                self._cancelled |= tokens
                waiting = self._scheduler.batcher.remove(lambda task: task.cancelled)
                self._finish([Progress(waiting, [failure(Cancelled()) for _ in waiting])])
                self._runner.note_cancellation()
                self._turn()

    def _check_stop(self, task: Task) -> BatchlineError | None:
        return self._scheduler.reason_to_stop(task, time.monotonic())

    def _refusal(self, delivery: QueueDelivery, move: Move) -> BatchlineError:
        if move is Move.NO_SLOT:
            return Overloaded(f"{self.config}: every slot holds a sequence; end one first")
        asked = delivery.request.version
        return NotFound(f"{self.config}: version {self.version} is loaded, not {asked}")


def _take_until_a_sequence_repeats(waiting: deque[QueueDelivery]) -> list[QueueDelivery]:
    taken: list[QueueDelivery] = []
    sequences: set[str] = set()
    while waiting and waiting[0].sequence not in sequences:
        delivery = waiting.popleft()
        taken.append(delivery)
        if delivery.sequence:
            sequences.add(delivery.sequence)
    return taken


def _per_member(result: Result, count: int) -> list[Result]:
    """A result for each member of a cohort."""
    return divide_result(result, range(count + 1)) if count > 1 else [result]
