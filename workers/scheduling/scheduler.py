"""Decides which of an instance's requests run next, and what answer each gets.

The scheduler connects these parts:

    Batcher          holds the waiting tasks and forms batches. In its place there may be
      SlotBatcher      for sequences with Triton's direct strategy
      Places           for continuous batching
    Sequences        has the slot and the state of each sequence, if the model is stateful
    Pace             estimates how long the model takes
    BatchSeries      lets a light model run several batches before their answers are sent
    Capacity         says how much more work to take
      PrefetchDepth    one batch at a time, or several for a series
    Shedder          under overload, picks the requests that could only finish too late
"""

import enum
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

from msgspec import Struct, field

from ...broker.queue.cohorts import as_cohorts, one_by_one, replies
from ...broker.queue.delivery import QueueCohort, QueueDelivery, QueueOrigin
from ...core import cohorts
from ...core.config import ModelConfig
from ...core.errors import BatchlineError, Cancelled, DeadlineExceeded, queue_timeout
from ...core.messages import Request, Result, failure
from ...core.normalize import Normalizer
from ...core.outputs import empty_outputs, with_bytes
from ...core.scheduling import level_of, rank
from ...core.tensor import Tensor
from ...transport.steps import LinkSession, StepOrigin, StepRequest
from .batcher import Batcher, RunBatch, WakeAt
from .capacity import Capacity
from .pace import Pace
from .places import Places
from .sequences import Sequences
from .series import BatchSeries, must_await_commits
from .shedding import Shedder
from .slot_batcher import SlotBatcher
from .task import Origin, Task

#: How often deadlines are looked at while something waits.
SWEEP_S = 0.02
#: After a batch this long, a round trip to Redis is too small a cost to overlap with the next, and
#: any further batches that were read ahead go back to the queue.
_LONG_BATCH_S = 0.05
#: How long to give a coordinator to replace steps that were too late, before running without.
_REFILL_S = 0.003

#: A response and whom it is for, with its task unless the request was answered on arrival.
Outcome: TypeAlias = tuple[Origin, Result, Task | None]


class Move(enum.Enum):
    """Why a request goes back to Redis unanswered."""

    OTHER_VERSION = "it names a version that this instance does not run"
    NO_SLOT = "it starts a sequence, and every slot here is taken"
    SLOW = "it was taken for a light model, and other instances would now start it sooner"
    LATE = "its queue timeout has passed, under a policy that delays it"


class InstanceActions(Struct):
    """What the scheduler leaves for the outbox: answers to send, and requests to put back."""

    outcomes: list[Outcome] = field(default_factory=list)
    moves: list[tuple[QueueDelivery, Move]] = field(default_factory=list)


class InstanceScheduler:
    """Owns the requests that an instance holds, from their arrival until they have an outcome.

    A request is `accept`ed and `enqueue`d, leaves in a batch from `schedule`, and comes back with
    its result to `finish`. What is to be sent gathers for `take_actions`.

    `cancelled` has the tokens of cancelled requests, and may grow at any time. `check_stop` is
    handed to each task, for its model to call: it is `reason_to_stop` at the time of the call.
    With `places`, requests join the streams that are under way, and form no batches of their own.
    """

    def __init__(
        self,
        config: ModelConfig,
        version: int,
        initial_state: dict[str, Tensor],
        cancelled: Collection[str],
        check_stop: Callable[[Task], BatchlineError | None],
        places: Places | None = None,
    ) -> None:
        self._config = config
        self._version = version
        self._cancelled = cancelled
        self._check_stop = check_stop
        self._normalize = Normalizer(config)
        self._shedder = Shedder()
        self._actions = InstanceActions()
        sequencing = config.sequencing
        self.sequences = Sequences(config, initial_state) if sequencing else None
        self.batcher: Batcher[Task] | SlotBatcher[Task] | Places
        if places is not None:
            self.batcher = places
        elif sequencing and sequencing.direct:
            self.batcher = SlotBatcher(config.batching, sequencing)
        else:
            self.batcher = Batcher(config.batching)
        self._merges = config.batching.merges or places is not None
        self._is_streaming = config.decoupled or places is not None
        self._may_overlap = not must_await_commits(config)
        #: The model has no batching, and so gets a cohort's members one after another.
        self._runs_members_in_turn = config.takes_cohorts and not self._merges
        self.series = BatchSeries(config)
        self.pace = Pace()
        self.capacity = Capacity(config, self.batcher, self.sequences, self.pace)
        self._depth = self.capacity.depth
        #: Whether anything that waits could expire or has been cancelled.
        self.needs_sweep = False
        #: No batch waits to grow, because the instance is stopping.
        self.skips_queue_delay = False
        #: Until when a batch waits for steps in place of those that were too late.
        self._refill_due_s = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self.batcher or self.sequences)

    def accept_deliveries(self, deliveries: list[QueueDelivery], now_s: float) -> list[Task]:
        """Check requests from Redis. Returns those that need the model."""
        tasks, sequences = [], self.sequences
        for origin, request in self._as_cohorts(deliveries):
            first = origin.deliveries[0]
            if request.version is not None and request.version != self._version:
                self._actions.moves += [(each, Move.OTHER_VERSION) for each in origin.deliveries]
                continue
            if first.shared and self._runs_members_in_turn and self.pace.is_slow:
                self._actions.moves.append((first, Move.SLOW))
                continue
            if request.sequence_start and sequences and not sequences.has_slot_for(first):
                self._actions.moves.append((first, Move.NO_SLOT))
                continue
            due_s = cohorts.deadline_s(request.members) if request.members else first.deadline_s
            alone = first.runs_alone
            if task := self._accept(origin, request, first.enqueued_s, due_s, alone, now_s):
                task.has_readers_nearby = request.receipt is not None
                if task.rank and request.callers:  # Another model's call, with a priority level.
                    self.capacity.new_call_rows += task.rows
                self.capacity.has_new_start |= request.sequence_start
                tasks.append(task)
        return tasks

    def accept_steps(self, link: LinkSession, steps: list[StepRequest], now_s: float) -> list[Task]:
        """Check steps from a coordinator. Returns those that need the model."""
        tasks = []
        for step in steps:
            request = step.request
            suspect = f"{link.coordinator}.{step.suspect_id}" if step.suspect_id else ""
            origin = StepOrigin(link, step.id, suspect, request.count)
            alone = bool(suspect) or request.is_last_attempt
            if task := self._accept(origin, request, step.ready_s, step.deadline_s, alone, now_s):
                task.reserve_s = step.reserve_s or 0.0
                task.has_readers_nearby = step.kept is not None
                task.kept_on_gpu = step.kept or ()
                tasks.append(task)
        return tasks

    def enqueue(self, tasks: list[Task]) -> None:
        for task in tasks:
            self.batcher.add(task)

    def sweep(self, now_s: float) -> None:
        """Take out the waiting tasks that are cancelled, past a deadline or a queue timeout, or to
        be shed, and fail or delay them. Call it when `needs_sweep`.
        """
        self.needs_sweep = False

        def should_go(task: Task) -> bool:
            # While any task has a time limit, another sweep will be needed.
            self.needs_sweep |= task.deadline_s is not None or task.start_by_s is not None
            if self.reason_to_stop(task, now_s) is not None:
                return True
            if task.parts is not None:
                return task.parts.settled
            return _is_overdue(task, now_s) or self._is_hopeless(task, now_s)

        for task, reason in self._with_reasons(self.batcher.remove(should_go), now_s):
            if task.parts is not None and task.parts.settled:
                continue  # The rest of a split request that has had its answer.
            is_overdue = _is_overdue(task, now_s)
            if is_overdue and not self._config.queueing.policy(level_of(task.rank)).delays:
                # This outranks a cancellation, which may be the client's own queue timeout.
                self._settle(task, failure(queue_timeout(str(self._config))), now_s)
            elif is_overdue and reason is None:
                self._delay(task)
            else:
                self._drop(task, reason, now_s)

    def schedule(self, now_s: float) -> RunBatch[Task] | WakeAt | None:
        """The batch that is due, or when one will be."""
        if now_s < self._refill_due_s and not self.batcher.is_full():
            return WakeAt(self._refill_due_s)
        due = self.batcher.poll(now_s, hurry=self.skips_queue_delay or self.capacity.draining)
        if type(due) is RunBatch:
            self.series.note_start(due.items, now_s)
        if due is not None:
            self.capacity.new_call_rows = 0
            self.capacity.has_new_start = False
        return due

    def answer_stopped(
        self, batch: list[Task], stopped: Mapping[Any, Result], now_s: float
    ) -> list[Task]:
        """Answer the requests that may not start after all, and return the rest of the batch.

        `stopped` has their answers, by origin.
        """
        left = []
        for task in [member for cohort in batch for member in cohort.members()]:
            if task.origin not in stopped:
                left.append(task)
                continue
            self._settle(task, stopped[task.origin], now_s)
            if isinstance(self.batcher, SlotBatcher):  # The other sequences must keep their rows.
                left.append(task.slot_filler())
        return [] if all(task.filler for task in left) else left

    def finish(self, tasks: Sequence[Task], results: Sequence[Result], now_s: float) -> None:
        """Take a batch's results, or responses of streams."""
        for task, result in zip(tasks, results, strict=True):
            may_have_stopped = result.final and (task.deadline_s or self._cancelled)
            if may_have_stopped and self.reason_to_stop(task, now_s):
                self._settle_stopped(task, result, now_s)
            else:
                self._settle(task, result, now_s)
        if results and not self._is_streaming:
            self._note_batch(tasks, results[-1].cost.compute_seconds, now_s)

    def fail(self, task: Task, error: BatchlineError, now_s: float) -> None:
        """End a task that has not been enqueued."""
        self._settle_stopped(task, failure(error), now_s)

    def put_back(self, unstarted: Task) -> None:
        """Take the members of a cohort for which its series had no time."""
        assert isinstance(self.batcher, Batcher)
        self.batcher.put_back(unstarted)
        self.needs_sweep |= unstarted.deadline_s is not None or bool(self._cancelled)

    def should_overlap(self, batch: Sequence[Task], duration_s: float) -> bool:
        """Whether to go on to the next batch while this one is committed. Call before `measure`.

        That pays only if the next is there already, which is likely if this one had to wait for
        the one before. A request that runs alone is committed first, in case the next crashes.
        """
        first = batch[0]
        if not (self._may_overlap and first.pulled) or first.alone:
            return False
        return (
            self.pace.had_to_wait(first.arrived_s)
            and max(duration_s, self.pace.batch_s) < _LONG_BATCH_S
        )

    def measure(self, batch: Sequence[Task], duration_s: float, now_s: float) -> None:
        """Learn from a batch's duration, once the requests that came meanwhile are enqueued."""
        self.pace.note_batch(duration_s, now_s)
        self._shedder.ran(duration_s)
        if self._runs_members_in_turn and self.pace.is_slow:
            self._give_back(_shares_entry)
        if duration_s >= _LONG_BATCH_S and self._depth.take_surplus():
            self._give_back(_can_go_back)
        if (deadline_s := batch[0].deadline_s) is not None and now_s > deadline_s:
            self._shedder.missed(now_s)
        batching = self._config.batching
        if (batching.adaptive or batching.pads) and isinstance(self.batcher, Batcher):
            rows = sum(task.rows for task in batch)
            length = max(task.length for task in batch)
            self.batcher.ran(rows, duration_s, now_s, length)

    def take_actions(self) -> InstanceActions | None:
        actions = self._actions
        if not (actions.outcomes or actions.moves):
            return None
        self._actions = InstanceActions()
        return actions

    def tend(self, now_s: float) -> float:
        """Returns when a deadline, an idle sequence or the prefetch depth next needs a look."""
        holds_requests = bool(self.batcher)
        wake_s = self._depth.tend(now_s, holds_requests=holds_requests)
        if self.needs_sweep and holds_requests:
            wake_s = min(wake_s, now_s + SWEEP_S)
        return min(wake_s, self.sequences.next_expiry_s()) if self.sequences else wake_s

    def reason_to_stop(self, task: Task, now_s: float) -> BatchlineError | None:
        """The error for a task that is past its deadline or cancelled. A cohort has one if any of
        its members does.
        """
        origin, tokens = task.origin, self._cancelled
        if task.deadline_s is not None and now_s >= task.deadline_s:
            return DeadlineExceeded(f"{self._config}: the deadline passed")
        if origin is None or isinstance(origin, StepOrigin):
            members = task.request.members or (task.request,)
            cancelled = bool(tokens) and any(member.key in tokens for member in members)
            cancelled |= bool(origin and origin.session.over)  # The step's link has ended.
        else:
            cancelled = bool(tokens) and any(token in tokens for token in origin.tokens)
        return Cancelled(f"{self._config}: the request was cancelled") if cancelled else None

    def _note_batch(self, tasks: Sequence[Task], request_s: float, now_s: float) -> None:
        """Update the pace, the prefetch depth and the series after a batch. `request_s` is one
        request's share of its compute time.
        """
        requests = sum([task.count for task in tasks]) if self._merges else 1
        self.pace.note_call(request_s * requests)
        if is_light := self.pace.is_light:
            had_to_wait = self.pace.had_to_wait(tasks[0].arrived_s)
            self._depth.note_light_batch(tasks, now_s, had_to_wait=had_to_wait)
        else:
            self._depth.reset()
        if is_light and self.batcher:
            self.series.extend(tasks, self._depth.batches * self.capacity.batch_rows, now_s)
        else:
            self.series.end()

    def _give_back(self, should_go: Callable[[Task], bool]) -> None:
        """Return to Redis the waiting tasks that `should_go` picks. They were taken while the model
        was quick, and other instances would now start them sooner.
        """
        for task in self.batcher.remove(should_go):
            assert isinstance(task.origin, QueueDelivery | QueueCohort)
            self._actions.moves += [(each, Move.SLOW) for each in task.origin.deliveries]

    def _as_cohorts(self, deliveries: list[QueueDelivery]) -> list[tuple[QueueOrigin, Request]]:
        # A cohort's jobs would all be marked as started with its first member. So if members run
        # one after another, only requests that came in one entry form a cohort.
        if self._runs_members_in_turn:
            return [(delivery, delivery.request) for delivery in deliveries]
        joins = self._config.takes_cohorts
        return as_cohorts(deliveries, in_order=True) if joins else one_by_one(deliveries)

    def _accept(
        self,
        origin: Origin,
        request: Request,
        arrived_s: float,
        deadline_s: float | None,
        alone: bool,
        now_s: float,
    ) -> Task | None:
        """Check a request and make a task of it. Returns None if it is answered at once instead,
        because it is invalid or has no rows.
        """
        config, count, sequences = self._config, request.count, self.sequences
        if sequences is not None and isinstance(origin, QueueDelivery):
            self._fail_stale(sequences.make_current(origin), now_s)
        try:
            fit = self._normalize(request)
            if fit.rows == 0:
                outputs = {} if config.decoupled else empty_outputs(config, fit.outputs)
                self._answer(origin, Result(outputs, version=self._version), None, now_s)
                return None
            task = Task(
                config,
                origin,
                request,
                fit.inputs,
                fit.outputs,
                rows=fit.rows * count,
                batch_key=fit.batch_key,
                length=fit.length,
                arrived_s=min(now_s, arrived_s),
                deadline_s=deadline_s,
                alone=alone,
                pulled=type(origin) is not StepOrigin,
                check_stop=self._check_stop,
                rank=rank(fit.level),
                count=count,
            )
            if sequences is not None and isinstance(origin, QueueDelivery):
                sequences.enter(origin, task)
        except BatchlineError as error:
            self._answer(origin, failure(error), None, now_s)
            return None
        if config.queueing.has_policies:
            self._apply_policy(task, fit.level)
        if deadline_s is not None or self._cancelled:
            self.needs_sweep = True
        return task

    def _fail_stale(self, stale: QueueDelivery | None, now_s: float) -> None:
        """Fail a waiting request of a sequence, which a later request has overtaken."""
        for task in self.batcher.remove(lambda task: task.origin is stale) if stale else ():
            lost = self._config.sequence_lost(task.request.sequence_id)
            self._settle(task, failure(lost), now_s)

    def _apply_policy(self, task: Task, level: int) -> None:
        """Start a task's queue timeout, or lower its rank if that timeout has delayed it before."""
        if task.alone or (isinstance(task.origin, QueueDelivery) and task.origin.postponed):
            return  # The request has started once, or may have, so its queue timeout is over.
        if isinstance(task.origin, QueueDelivery) and task.origin.is_late:
            task.rank = rank(level, late=True)
        elif timeout_s := self._config.queueing.policy(level).timeout_s(task.request.queue_timeout):
            task.start_by_s = task.arrived_s + timeout_s
            self.needs_sweep = True

    def _with_reasons(
        self, tasks: list[Task], now_s: float
    ) -> Iterator[tuple[Task, BatchlineError | None]]:
        """Each task with its `reason_to_stop`, divided wherever its members' reasons differ."""
        for task in tasks:
            reasons = [self.reason_to_stop(member, now_s) for member in task.members()]
            cuts = cohorts.cuts_between(map(type, reasons))
            parts = task.divide(cuts) if len(cuts) > 2 else [task]
            yield from zip(parts, [reasons[start] for start in cuts[:-1]], strict=True)

    def _is_hopeless(self, task: Task, now_s: float) -> bool:
        if task.deadline_s is None or task.request.timeout is None or self.sequences is not None:
            return False
        # For a step, this is when the ensemble's request was sent.
        sent_s = task.deadline_s - task.request.timeout
        return self._shedder.is_hopeless(sent_s, task.deadline_s, task.reserve_s, now_s)

    def _drop(self, task: Task, reason: BatchlineError | None, now_s: float) -> None:
        """Fail a task that has not run. With no `reason`, it could not have ended in time."""
        if task.deadline_s is not None and not isinstance(reason, Cancelled):
            self._shedder.missed(now_s)
            if not task.pulled:
                self._refill_due_s = now_s + _REFILL_S
        hopeless = f"{self._config}: it is overloaded, and could not have met the deadline"
        self._settle(task, failure(reason or DeadlineExceeded(hopeless)), now_s)

    def _delay(self, task: Task) -> None:
        """Triton's DELAY action: put a task behind the others of its priority level."""
        if isinstance(task.origin, QueueDelivery):
            self._actions.moves.append((task.origin, Move.LATE))
        else:
            task.rank = rank(level_of(task.rank), late=True)
            task.start_by_s = None
            self.batcher.add(task)

    def _settle_stopped(self, task: Task, result: Result, now_s: float) -> None:
        """Like `_settle`, but a member that is cancelled or late gets that error as its result.

        The model may have noticed, and stopped half-way. The error also keeps the result out of
        caches, and ends the member's sequence.
        """
        parts = list(self._with_reasons([task], now_s))
        results = [result]
        if len(parts) > 1:
            cuts = [0, *accumulate(part.count for part, _ in parts)]
            results = cohorts.divide_result(with_bytes(self._config, result), cuts)
        for (part, reason), own in zip(parts, results, strict=True):
            if reason is not None:
                own.outputs, own.error, own.explicit = {}, reason, False
            self._settle(part, own, now_s)

    def _settle(self, task: Task, result: Result, now_s: float) -> None:
        """Answer a task, after joining a split request's parts or keeping a sequence's state."""
        if (origin := task.origin) is None:
            return
        if task.parts is not None:
            joined = task.parts.add(result)
            self.needs_sweep |= task.parts.settled  # The rest of a failed request must not run.
            if joined is None:
                return
            result = joined
        elif self.sequences is not None:
            self.sequences.keep_state(task, result)
        self._answer(origin, result, task, now_s)

    def _answer(self, origin: Origin, result: Result, task: Task | None, now_s: float) -> None:
        """Add a result to the outcomes for `take_actions`. Every answer passes through here."""
        if self.sequences is not None and result.final:
            self.sequences.conclude(origin, result, now_s)
        result.count = (task or origin).count
        if isinstance(origin, QueueCohort):
            parts = replies(origin, result, origin.enqueued_s)
            self._actions.outcomes += [(members, part, task) for members, part in parts]
            return
        self._actions.outcomes.append((origin, result, task))


def _shares_entry(task: Task) -> bool:
    return isinstance(task.origin, QueueDelivery) and task.origin.shared is not None


def _can_go_back(task: Task) -> bool:
    """Whether a task can return to Redis without losing its place in the order of service.

    A retry, another model's call and a tenant's request cannot. Nor can one that names a version,
    since it could only go to the back of its queue.
    """
    request = task.request
    has_place = task.alone or request.callers or request.tenant or request.version is not None
    return task.pulled and not has_place


def _is_overdue(task: Task, now_s: float) -> bool:
    """Whether the task's queue timeout has passed, which is not the same as its deadline."""
    return task.start_by_s is not None and now_s >= task.start_by_s
