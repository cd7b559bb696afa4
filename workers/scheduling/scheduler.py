"""What an instance does with a request around the model: checks, queues and settles it."""

import contextlib
import math
from typing import TypeAlias

from msgspec.structs import replace

from ...broker import lua
from ...broker.fleet.registry import registered_versions
from ...broker.queue import routing
from ...broker.queue.cache import ResponseCache
from ...broker.queue.dead_letters import count_attempt
from ...broker.queue.notices import Notices
from ...broker.queue.routing import RankedQueue
from ...broker.queue.session import (
    SEQUENCE_ENDED,
    SEQUENCE_UNCHANGED,
    QueueDelivery,
    QueueSession,
    breaks_sequence,
)
from ...broker.telemetry.statistics import Statistics
from ...core.errors import BatchlineError, Cancelled, DeadlineExceeded, NotFound
from ...core.messages import Request, Result, failure
from ...core.normalize import Normalizer
from ...core.outputs import empty_outputs
from ...core.scheduling import rank
from ...core.tensor import TensorLost
from ...transport.links import Links
from ...transport.steps import LinkSession, StepOrigin, StepRequest
from ..instance.outbox import Outbox
from ..spec import InstanceSpec
from .batcher import LOOKAHEAD_BATCHES, Batcher
from .sequences import Sequences, mark_not_ready
from .shedding import Shedder
from .slot_batcher import SlotBatcher
from .task import Task

Origin: TypeAlias = QueueDelivery | StepOrigin


class InstanceScheduler:
    def __init__(
        self, name: str, spec: InstanceSpec, consumer: QueueSession, links: Links, notices: Notices
    ) -> None:
        self._config = config = spec.config
        self._version, self._consumer, self._notices = spec.version, consumer, notices
        self._now, self._keys = consumer.broker.now, consumer.keys
        self._normalize = Normalizer(config)
        self.statistics = Statistics(consumer.broker, self._keys, spec.version)
        self._cache = None
        if config.fingerprint:
            self._cache = ResponseCache(
                consumer.broker, self._keys, config.fingerprint, spec.version
            )
        self.answers = Outbox(consumer, links, self.statistics, self._cache)
        self.shedder = Shedder()
        #: Whether anything that waits could expire or has been cancelled.
        self.needs_sweep = False

        self.batcher: Batcher[Task] | SlotBatcher[Task] = Batcher(config.batching)
        self.lines = routing.lines(self._keys, config, spec.version, spec.is_default)
        self.sequences: Sequences | None = None
        self._own_queue = self._keys.own_queue(name)
        self._starts = self._keys.starts(None if spec.is_default else spec.version)
        if config.sequencing:
            self.sequences = Sequences(config, spec.model_directory)
            self.lines = [
                RankedQueue(self._starts, 0),
                RankedQueue(self._own_queue, 0),
                *self.lines,
            ]
            if config.sequencing.direct:
                self.batcher = SlotBatcher(config.batching, config.sequencing)

    def wanted(self, line: RankedQueue, draining: bool) -> int:
        if self.sequences is not None:
            if draining and line.queue != self._own_queue:
                return 0
            # Only a start needs a slot. The rest is always read, or an end could stay hidden.
            free = self.sequences.free_slots
            return free if line.queue == self._starts else free + len(self.sequences) + 1
        orderer = self.answers.orderer
        backed_up = orderer and len(orderer) >= LOOKAHEAD_BATCHES * self.batcher.batch_rows
        if draining or (orderer and backed_up and not orderer.is_blocked_on_retry()):
            return 0
        return self.batcher.wanted(line.rank)

    def accept_deliveries(self, deliveries: list[QueueDelivery]) -> None:
        now_s, tasks = self._now(), []
        for delivery in deliveries:
            request = delivery.request
            if request.version is not None and request.version != self._version:
                self._forward_pinned(delivery, request.version)
            elif delivery.sequence and self._needs_other_slot(delivery, delivery.sequence):
                self._consumer.forward(delivery, self._starts)
            elif task := self._task(
                delivery,
                request,
                min(now_s, delivery.enqueued_s),
                delivery.deadline_s,
                delivery.retried,
            ):
                tasks.append(task)
        self._enqueue(tasks)

    def accept_steps(self, session: LinkSession, steps: list[StepRequest]) -> None:
        now_s, tasks = self._now(), []
        for step_id, suspect_id, ready_s, deadline_s, reserve_s, kept, request in steps:
            suspect = f"{session.coordinator}.{suspect_id}" if suspect_id else ""
            origin = StepOrigin(session, step_id, suspect)
            if task := self._task(origin, request, min(now_s, ready_s), deadline_s, bool(suspect)):
                task.reserve_s, task.kept_on_gpu = reserve_s or 0.0, kept
                tasks.append(task)
        self._enqueue(tasks)

    def sweep(self, now_s: float) -> bool:
        """Settle what waits but should not run. True if any step was too late."""
        self.needs_sweep = False

        def should_go(task: Task) -> bool:
            self.needs_sweep |= task.deadline_s is not None or task.start_by_s is not None
            started = task.parts is not None
            return (
                (task.parts is not None and task.parts.settled)
                or self.reason_to_stop(task, now_s) is not None
                or (not started and self._is_overdue(task, now_s))
                or (not started and self._is_hopeless(task, now_s))
            )

        gone = self.batcher.remove(should_go)
        late_steps = False
        for task in gone:
            error = self.reason_to_stop(task, now_s)
            overdue = self._is_overdue(task, now_s)
            delays = self._config.queueing.policy(task.rank // 2).delays
            if overdue and delays and error is None:
                self._delay(task)
                continue
            if overdue and not delays:  # Its client may have withdrawn it for the same reason.
                error = DeadlineExceeded(f"{self._config}: the queue timeout passed")
            elif task.deadline_s is not None and not isinstance(error, Cancelled):
                self.shedder.missed(now_s)
                late_steps |= not task.pulled
            late = f"{self._config}: it is overloaded, and could not have met the deadline"
            self.settle(task, failure(error or DeadlineExceeded(late)))
        return late_steps

    def startable(self, tasks: list[Task]) -> list[Task]:
        """Record that a batch starts. Returns what is left of it, which may be nothing."""
        deliveries = [
            task.origin
            for task in tasks
            if type(task.origin) is QueueDelivery and not (task.parts and task.parts.started)
        ]
        first = tasks[0]
        if first.alone and self._is_lethal_step(first):
            self.settle(first, failure(self._config.died_too_often()))
            return []
        if stopped := self._consumer.start(deliveries, self._config.max_runs - 1):
            for task in tasks:
                if isinstance(task.origin, QueueDelivery) and task.origin in stopped:
                    self.settle(task, stopped[task.origin])
            if isinstance(self.batcher, SlotBatcher):  # The others must keep their rows.
                tasks = [task.null() if task.origin in stopped else task for task in tasks]
            else:
                tasks = [task for task in tasks if task.origin not in stopped]
        if isinstance(self.batcher, SlotBatcher):
            for task in tasks:
                if task.filler:
                    mark_not_ready(task)
        return [] if all(task.filler for task in tasks) else tasks

    def settle(self, task: Task, result: Result) -> None:
        if task.origin is None:
            return
        rows = task.rows
        if task.parts is not None:
            if (joined := task.parts.add(result)) is None:
                self.needs_sweep |= task.parts.settled
                return
            result, rows, self.needs_sweep = joined, task.parts.cut_rows, True
        elif self.sequences is not None and isinstance(task.origin, QueueDelivery):
            self.sequences.keep_state(task.origin.sequence or "", task, result)
        self._answer(task.origin, result, rows, task.cache_key)

    def settle_batch(self, tasks: list[Task], results: list[Result]) -> None:
        simple = self.sequences is None and not self._config.batching.splits
        for task, result in zip(tasks, results, strict=True):
            if task.cache_key and task.cancelled:
                task.cache_key = None  # The model may have seen that, and stopped half-way.
            if simple and task.origin is not None:
                self.answers.add(task.origin, result, task.rows, task.cache_key)
            else:
                self.settle(task, result)

    def reason_to_stop(self, task: Task, now_s: float) -> BatchlineError | None:
        origin = task.origin
        if task.deadline_s is not None and now_s >= task.deadline_s:
            return DeadlineExceeded(f"{self._config}: the deadline passed")
        if isinstance(origin, QueueDelivery):
            cancelled = bool(self._notices.cancelled) and origin.token in self._notices.cancelled
        else:
            cancelled = task.request.key in self._notices.cancelled or bool(
                origin and origin.session.over
            )
        return Cancelled(f"{self._config}: the request was cancelled") if cancelled else None

    def expire_sequences(self, now_s: float) -> float:
        """Free the slots of idle sequences. Returns when to call again."""
        if self.sequences is None:
            return math.inf
        for name in self.sequences.idle(now_s):
            released = self._consumer.run(lua.RELEASE_SEQUENCE, (self._own_queue,), (name,))
            self.sequences.leave(name, now_s, ends=bool(released))
        return self.sequences.next_expiry_s()

    def _task(
        self,
        origin: Origin,
        request: Request,
        arrived_s: float,
        deadline_s: float | None,
        alone: bool,
    ) -> Task | None:
        """None if the request has been answered already."""
        config = self._config
        try:
            fit = self._normalize(request)
            if fit.rows == 0:
                outputs = {} if config.decoupled else empty_outputs(config, fit.outputs)
                self._answer(origin, Result(outputs, version=self._version))
                return None
            task = Task(
                config,
                origin,
                request,
                fit.inputs,
                fit.outputs,
                fit.rows,
                fit.batch_key,
                fit.length,
                arrived_s,
                deadline_s,
                alone,
                type(origin) is QueueDelivery,
                self._is_cancelled,
                rank(fit.level),
            )
            if self.sequences is not None and isinstance(origin, QueueDelivery):
                is_ours = origin.queue == self._own_queue and not origin.lost
                was_lost = origin.lost or origin.retried
                self.sequences.enter(
                    origin.sequence or "", task, is_ours=is_ours, was_lost=was_lost
                )
        except BatchlineError as error:
            self._answer(origin, failure(error))
            return None
        if config.queueing.has_policies:
            self._apply_policy(task, fit.level)
        if deadline_s is not None or self._notices.cancelled:
            self.needs_sweep = True
        return task

    def _apply_policy(self, task: Task, level: int) -> None:
        if isinstance(task.origin, QueueDelivery) and task.origin.queue.endswith(":late"):
            task.rank = rank(level, late=True)
        elif timeout_s := self._config.queueing.policy(level).timeout_s(task.request.queue_timeout):
            task.start_by_s, self.needs_sweep = task.arrived_s + timeout_s, True

    def _enqueue(self, tasks: list[Task]) -> None:
        if self._cache is not None and tasks:
            for task in tasks:
                with contextlib.suppress(TensorLost):  # It will be reported when it runs.
                    task.cache_key = self._cache.digest(replace(task.request, outputs=task.outputs))
            found = self._cache.look_up([task.cache_key or b"" for task in tasks])
            for task, hit in zip(tasks, found, strict=True):
                self.statistics.add("cache_hits" if hit else "cache_misses")
                if hit and task.origin:
                    self._answer(task.origin, hit)
            tasks = [task for task, hit in zip(tasks, found, strict=True) if not hit]
        for task in tasks:
            self.batcher.add(task)

    def _answer(
        self, origin: Origin, result: Result, rows: int = 0, cache_key: bytes | None = None
    ) -> None:
        if self.sequences is not None and result.final and isinstance(origin, QueueDelivery):
            ends = origin.request.sequence_end
            held = self.sequences.leave(
                origin.sequence or "", self._now(), ends=ends or breaks_sequence(result)
            )
            origin.next_owner = (
                self._own_queue if held else SEQUENCE_ENDED if ends else SEQUENCE_UNCHANGED
            )
        self.answers.add(origin, result, rows, cache_key)

    def _is_lethal_step(self, task: Task) -> bool:
        """Counted here and not by the coordinator, which cannot know what had really started."""
        if not isinstance(task.origin, StepOrigin) or (task.parts and task.parts.started):
            return False
        return count_attempt(self._consumer, task.origin.suspect) >= self._config.max_runs

    def _is_cancelled(self, task: Task) -> bool:
        return self.reason_to_stop(task, self._now()) is not None

    def _is_overdue(self, task: Task, now_s: float) -> bool:
        return task.start_by_s is not None and now_s >= task.start_by_s

    def _is_hopeless(self, task: Task, now_s: float) -> bool:
        if task.deadline_s is None or task.request.timeout is None or self.sequences is not None:
            return False
        sent_s = task.deadline_s - task.request.timeout  # For a step, when its ensemble's was.
        return self.shedder.is_hopeless(sent_s, task.deadline_s, task.reserve_s, now_s)

    def _delay(self, task: Task) -> None:
        if isinstance(task.origin, QueueDelivery):
            queue = routing.home(self._keys, self._config, task.request, late=True)
            self._consumer.forward(task.origin, queue)
        else:
            task.rank, task.start_by_s = task.rank + 1, None
            self.batcher.add(task)

    def _needs_other_slot(self, delivery: QueueDelivery, name: str) -> bool:
        """A start that was taken back from a dead instance, and that this one has no room for."""
        starts = delivery.request.sequence_start
        return starts and self.sequences is not None and not self.sequences.has_room_for(name)

    def _forward_pinned(self, delivery: QueueDelivery, version: int) -> None:
        """Another worker may have a version that this one's repository lacks."""
        config, consumer = self._config, self._consumer
        try:
            if version not in config.versions and version not in consumer.insist(
                lambda: registered_versions(consumer.broker, config.name)
            ):
                config.resolve_version(version)
        except NotFound as error:
            self._answer(delivery, failure(error))
        else:
            consumer.forward(delivery, routing.home(self._keys, config, delivery.request))
