"""Drives a coordinator's own scheduler, with the steps' models in the same process."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from ..coordinator.scheduling.plan import Ensemble
from ..coordinator.scheduling.root import Root
from ..coordinator.scheduling.router import RoutedStep
from ..coordinator.scheduling.scheduler import EnsembleScheduler
from ..core.config import ModelConfig
from ..core.errors import BatchlineError, Cancelled, Unavailable
from ..core.messages import Request, Result, failure
from ..core.window import DEFAULT_WINDOW, Window
from .local import LocalModel, LocalReplies


@dataclass
class _RunningStep:
    step: RoutedStep
    replies: LocalReplies
    window: Window


class LocalEnsemble(LocalModel):
    """Owns the steps that are under way. `steps` has what runs each model's version, and `owned`
    those of them that were loaded for this ensemble.
    """

    config: ModelConfig

    def __init__(
        self,
        ensemble: Ensemble,
        version: int,
        steps: Mapping[tuple[str, int | None], LocalModel],
        owned: list[LocalModel],
    ) -> None:
        self.config = ensemble.config
        self.version = version
        self._ensemble = ensemble
        self._steps, self._owned = steps, owned
        self._lock = threading.RLock()
        self._closed = False
        self._running: dict[int, _RunningStep] = {}
        #: Each request's ticket is the list of its unread responses.
        self._scheduler: EnsembleScheduler[deque[Result]] = EnsembleScheduler()
        #: The requests that have yet to end, in the order of their arrival.
        self._roots: dict[Root[deque[Result]], Request] = {}
        # There are no links to instances here, so route every step as if to a queue in Redis.
        self._scheduler.router.queue_models = {model for model, _ in steps}

    def open(self, requests: list[Request]) -> list[LocalReplies]:
        if self._closed:
            raise Unavailable(f"{self.config} has been unloaded")
        opened = []
        now_s = time.monotonic()
        with self._lock:
            for request in requests:
                request.version = self.version if request.version is None else request.version
                deadline_s = request.timeout and now_s + request.timeout
                root: Root[deque[Result]] = Root(deque(), self.config, deadline_s, waited_s=0.0)
                self._roots[root] = request
                poll, cancel = partial(self._poll, root), partial(self._cancel, root)
                opened.append(LocalReplies(self.config.name, poll, cancel))
            self._advance()
        return opened

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._cancel(*self._roots)
            for model in self._owned:
                model.close()

    def _poll(self, root: Root[deque[Result]]) -> Result | None:
        with self._lock:
            if not root.ticket:
                self._advance()
            if not root.ticket:
                return None
            result = root.ticket.popleft()
            self._scheduler.acknowledge(root, result.index + 1)
            return result

    def _cancel(self, *roots: Root[deque[Result]]) -> None:
        with self._lock:
            for root in roots:
                self._scheduler.abort(root, Cancelled(f"{self.config}: the request was cancelled"))
            self._turn()

    def _advance(self) -> None:
        """Turn until a response has been made, or the steps have nothing more to give for now."""
        try:
            while not self._turn() and self._read_steps():
                pass
        except BaseException:
            # A stand-in's exception goes to the test, which then reads no more of these requests.
            self._cancel(*self._roots)
            self._roots.clear()
            self._running.clear()
            raise

    def _turn(self) -> bool:
        """Carry out what the scheduler decides. Returns whether that included a response."""
        self._admit(time.monotonic())
        self._scheduler.expire(time.monotonic())
        actions = self._scheduler.decide(time.monotonic())
        for steps in actions.steps.values():
            for name, same in itertools.groupby(steps, lambda step: (step.model, step.version)):
                self._start(self._steps[name], list(same))
        for counts in actions.acks.values():
            for step_id in counts.keys() & self._running.keys():
                self._running[step_id].window.acknowledge(counts[step_id])
        for step in actions.cancels:
            self._scheduler.router.free(step.peer, step.id, finished=True)
            if running := self._running.pop(step.id, None):  # None if opening the step raised.
                running.replies.cancel()
        for root, result in actions.responses:
            root.ticket.append(result)
            if result.final:
                del self._roots[root]
        return bool(actions.responses)

    def _admit(self, now_s: float) -> None:
        """Gives waiting requests to the scheduler, those of one sequence one at a time.

        In a server, Redis keeps that order. A request that is past its deadline does not wait its
        turn, so that it fails at once.
        """
        busy: set[int | str] = set()
        for root, request in self._roots.items():
            if request.sequence_id in busy and now_s < (root.deadline_s or math.inf):
                if self.config.decoupled:
                    continue  # The stream before it may never be read, so others must get past.
                break  # A start that comes later may need the slot that this one frees.
            if root.context is None and not root.is_retired:
                self._scheduler.admit(root, self._ensemble, request, now_s)
            if self.config.stateful and request.sequence_id:
                busy.add(request.sequence_id)

    def _start(self, model: LocalModel, steps: list[RoutedStep]) -> None:
        for step, replies in zip(steps, model.open([s.request for s in steps]), strict=True):
            window = Window(step.request.window or DEFAULT_WINDOW)
            self._running[step.id] = _RunningStep(step, replies, window)

    def _read_steps(self) -> bool:
        """Pass the next result of each step on to the scheduler. True if there was any."""
        any_read = False
        for running in [running for running in self._running.values() if running.window.is_open]:
            try:
                result = running.replies.poll()
            except BatchlineError as error:  # From a function that stands for the step's model.
                result = failure(error)
            if result is None:
                continue
            step, any_read = running.step, True
            running.window.add(result.size)
            if result.final:
                del self._running[step.id]
            self._scheduler.step_result(step.peer, step.id, result, time.monotonic())
        return any_read
