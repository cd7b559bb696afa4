"""Takes requests through one backend as an instance would, with no queue around it."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from ..broker.queue.session import breaks_sequence
from ..client.requests import Inputs, build_request
from ..core.errors import BatchlineError, DeadlineExceeded, NotFound, Overloaded
from ..core.messages import Request, Result, failure
from ..core.normalize import Normalizer
from ..core.outputs import empty_outputs
from ..core.scheduling import rank
from ..workers.backends.base import Backend
from ..workers.runners.executor import Executor
from ..workers.scheduling.batcher import Batcher, RunBatch
from ..workers.scheduling.sequences import Sequences, mark_not_ready
from ..workers.scheduling.slot_batcher import SlotBatcher
from ..workers.scheduling.task import Task


class Bench:
    """Not safe to share between threads."""

    def __init__(self, backend: Backend[Any, Any]) -> None:
        self._config = config = backend.config
        self._version = backend.spec.version
        self._normalize = Normalizer(config)
        self._executor = Executor(backend)
        self._keys = map(str, itertools.count())
        self._batcher: Batcher[Task] | SlotBatcher[Task] = Batcher(config.batching)
        self._sequences: Sequences | None = None
        self._started: set[str] = set()
        if config.sequencing:
            self._sequences = Sequences(config, backend.spec.model_directory)
            if config.sequencing.direct:
                self._batcher = SlotBatcher(config.batching, config.sequencing)

    def task(self, inputs: Inputs, fields: dict[str, Any]) -> Task:
        """Raises what a client would."""
        config, now_s = self._config, time.monotonic()
        request, _ = build_request(
            config.name, self._normalize, next(self._keys), "", inputs, fields
        )
        if request.version not in (None, self._version):
            raise NotFound(f"{config}: version {self._version} is loaded, not {request.version}")
        fit = self._normalize(request)
        task = Task(config, None, request, fit.inputs, fit.outputs, fit.rows, fit.batch_key)
        task.length, task.arrived_s, task.rank = fit.length, now_s, rank(fit.level)
        task.pulled, task.is_cancelled = True, lambda task: self.reason_to_stop(task) is not None
        task.deadline_s = request.timeout and now_s + request.timeout
        return task

    def run(self, tasks: list[Task]) -> list[Result]:
        """As if they had arrived together. A sequence's requests still run one after another."""
        results: dict[str, Result] = {}
        waiting = deque(tasks)
        while waiting:
            for task in self._next_round(waiting):
                if (result := self.admit(task)) is not None:
                    results[task.request.key] = result
            for batch in self.batches():
                outcomes = self._executor.run(batch, time.monotonic())
                for task, outcome in zip(batch, outcomes, strict=True):
                    if not task.filler and (result := self.settle(task, outcome)) is not None:
                        results[task.request.key] = result
        return [results[task.request.key] for task in tasks]

    def admit(self, task: Task) -> Result | None:
        """Its answer, if the model has no part in that."""
        config = self._config
        if task.rows == 0:
            return Result({} if config.decoupled else empty_outputs(config, task.outputs))
        if (sequences := self._sequences) is not None:
            name = _sequence(task.request)
            try:
                if task.request.sequence_start and not sequences.has_room_for(name):
                    raise Overloaded(f"{config}: every slot holds a sequence; end one first")
                sequences.enter(name, task, is_ours=name in self._started, was_lost=False)
            except BatchlineError as error:
                return failure(error)
            self._started.add(name)
        self._batcher.add(task)
        return None

    def batches(self) -> Iterator[list[Task]]:
        while isinstance(due := self._batcher.poll(time.monotonic(), hurry=True), RunBatch):
            for task in due.items:
                if task.filler:
                    mark_not_ready(task)
            yield due.items

    def settle(self, task: Task, result: Result) -> Result | None:
        """What the caller gets, which for a part of a split request may be nothing."""
        if result.final and (error := self.reason_to_stop(task)):
            result = failure(error)
        if task.parts is not None:
            return task.parts.add(result)
        if (sequences := self._sequences) is not None:
            name = _sequence(task.request)
            sequences.keep_state(name, task, result)
            ends = task.request.sequence_end or breaks_sequence(result)
            if result.final and not sequences.leave(name, time.monotonic(), ends=ends):
                self._started.discard(name)
        return result

    def reason_to_stop(self, task: Task) -> BatchlineError | None:
        if task.deadline_s is not None and time.monotonic() >= task.deadline_s:
            return DeadlineExceeded(f"{self._config}: the deadline passed")
        return None

    def _next_round(self, waiting: deque[Task]) -> list[Task]:
        """All that waits, up to the first request that may depend on an earlier one."""
        taken: dict[str, Task] = {}
        while waiting:
            request = waiting[0].request
            name = request.key if self._sequences is None else _sequence(request)
            lacks_slot = self._sequences is not None and (
                len(self._started | taken.keys() | {name})
                > len(self._sequences) + self._sequences.free_slots
            )
            if taken and (name in taken or lacks_slot):
                break
            taken[name] = waiting.popleft()
        return list(taken.values())


def _sequence(request: Request) -> str:
    return repr(request.sequence_id)
