"""All of a coordinator's deciding: its contexts, nested or not, and where their steps go."""

from collections.abc import Collection, Container, Mapping, Sequence, Set
from typing import Any, Generic, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from ...core.cohorts import cuts_between, divide_result
from ...core.config import ModelConfig
from ...core.errors import (
    BatchlineError,
    DeadlineExceeded,
    NotFound,
    Overloaded,
    Postponed,
    Stranded,
    Unavailable,
    queue_timeout,
)
from ...core.messages import Request, Result, as_cost, failure
from ...core.outputs import empty_outputs, with_bytes
from ...core.scheduling import is_late, level_of, rank
from .context import Context, Run, UnaryContext
from .plan import Ensemble, PlannedStep
from .root import Root
from .router import RoutedStep, Router
from .streaming import StreamingContext

T = TypeVar("T")


class NestedResponse(Struct):
    """What a nested ensemble's statistics need to know of one of its responses."""

    model: str
    #: The response, without its outputs.
    result: Result
    rows: int
    opened_s: float


class EnsembleActions(Struct, Generic[T]):
    responses: list[tuple[Root[T], Result]] = field(default_factory=list)
    #: By instance: the steps to send, and how many responses of each step have been taken.
    steps: dict[str, list[RoutedStep]] = field(default_factory=dict)
    acks: dict[str, dict[int, int]] = field(default_factory=dict)
    #: Steps that instances have, and that nobody wants any more.
    cancels: list[RoutedStep] = field(default_factory=list)
    nested: list[NestedResponse] = field(default_factory=list)


class EnsembleScheduler(Generic[T]):
    """Owns the requests in flight. Tell it of events, then carry out what `decide` returns."""

    def __init__(self) -> None:
        self.router = Router()
        self.in_flight = 0
        #: For models with queue limits, what waits for them outside this coordinator.
        self.waiting_elsewhere: dict[str, Mapping[str, int]] = {}
        self._with_deadlines: set[Root[T]] = set()
        #: The contexts that something has happened to since they were last advanced.
        self._dirty: dict[Context, None] = {}
        #: The contexts that cannot go on until their cohort has divided.
        self._undecided: list[Context] = []
        self._failed_roots: set[Root[T]] = set()
        self._actions: EnsembleActions[T] = EnsembleActions()
        #: For each step, a moving average of the time from its end to the end of its request.
        self._remaining_s: dict[tuple[str, int], float] = {}
        self._now_s = 0.0

    def admit(self, root: Root[T], ensemble: Ensemble, request: Request, now_s: float) -> None:
        self._now_s = now_s
        root.members = request.members
        self.in_flight += root.count
        root.context = self._open_context(root, None, ensemble, request)
        if root.deadline_s is not None and not root.is_retired:
            self._with_deadlines.add(root)
            if root.deadline_s <= now_s:
                self._end_late(root, now_s)

    def step_result(self, peer: str, step_id: int, result: Result, now_s: float) -> None:
        """Take a result for the `result.count` members whose ids begin at `step_id`."""
        self._now_s = now_s
        step = self.router.find(peer, step_id)
        if step is not None and step.count == result.count:
            self._take_result(step, result, now_s)
            return
        # The cohort has divided, here or in the instance.
        self._divide_steps_at(peer, step_id, result.count)
        if steps := self.router.overlapping(peer, step_id, result.count):
            cuts = [*(step.id - step_id for step in steps), result.count]
            for step, part in zip(steps, divide_result(result, cuts), strict=True):
                self._take_result(step, part, now_s)

    def acknowledge(self, root: Root[T], count: int) -> None:
        if root.context is not None:
            root.context.acknowledge(count)
            self._dirty[root.context] = None

    def abort(self, root: Root[T], error: BatchlineError, only: Set[int] | None = None) -> None:
        """End all of the root's requests, or `only` those at these positions among its ticket's.

        Adjacent members that end are split off as one part. Under overload most requests end here,
        and dividing the cohort once for each would leave no time to run the others.
        """
        if only is not None:
            self._advance_all()
            for part in root.unfinished():
                positions = range(part.first, part.first + part.count)
                cuts = cuts_between(at in only for at in positions)
                if len(cuts) > 2:  # Some of its members end, and others go on.
                    self._divide(part, cuts)
        for part in root.unfinished():
            if only is None or part.first in only:
                self._respond(part, failure(error))

    def set_alive(self, instances: Collection[str]) -> None:
        """Only these instances have a lease. The steps that any others held are sent again."""
        self._retry(_mark_as_suspects(self.router.set_alive(instances)))

    def peer_lost(self, peer: str) -> None:
        """An instance cannot be reached. It may have died, or be behind a partition."""
        self._retry(_mark_as_suspects(self.router.remove(peer)))

    def peer_left(self, peer: str) -> None:
        """An instance has left or reconnected, through no fault of its steps."""
        self._retry(self.router.remove(peer))

    def expire(self, now_s: float) -> None:
        """Apply deadlines and queue timeouts, which must hold even if no worker is there."""
        timed = self._with_deadlines
        for root in [r for r in timed if r.deadline_s is not None and r.deadline_s <= now_s]:
            self._end_late(root, now_s)
        for step in self.router.extract(lambda step: _has_timed_out(step, now_s)):
            config = step.run.planned.config
            if config.queueing.policy(level := level_of(step.rank)).delays:
                step.rank = rank(level, late=True)
                self.router.add(step)
            else:
                self._deliver(step.run, failure(queue_timeout(str(config))))

    def give_up_on(
        self, unloaded: Collection[str], out_of_reach: Collection[str], registered: Container[str]
    ) -> None:
        """Fail the steps that wait for `unloaded` models. A request that waits for a model which is
        `out_of_reach` ends as `Stranded`, to be run by another coordinator, unless it has had a
        response or is part of a sequence. So does one whose own ensemble is no longer `registered`:
        it goes back to its queue, where a job waits for the next load.
        """
        in_redis = self.router.in_redis()
        sent = [step for model in unloaded for step in in_redis.get(model, ())]
        for step in sent:
            self.router.free(step.peer, step.id, finished=True)
        for step in sent + self.router.extract(lambda step: step.model in unloaded):
            requeues = step.run.context.root.config.name not in registered
            self._end_unserved(step, f"model {step.model!r} was unloaded", requeues=requeues)

        def can_move(step: RoutedStep) -> bool:
            return step.model in out_of_reach and _may_run_again(step.run.context.root)

        for step in self.router.extract(can_move):
            self.abort(step.run.context.root, Stranded(f"model {step.model!r} is out of reach"))

    def give_up_on_version(self, model: str, version: int) -> None:
        """End the requests whose steps wait for a version that a reload has dropped. Those that can
        end as `Stranded`, to be run again with the ensemble as it is now.
        """
        gone = f"version {version} of model {model!r} was unloaded"
        for step in self.router.extract(lambda s: s.model == model and s.version == version):
            self._end_unserved(step, gone, requeues=True)

    def _end_unserved(self, step: RoutedStep, why: str, *, requeues: bool) -> None:
        """Fail a step that nobody will run. With `requeues`, its request runs again if it may."""
        root = step.run.context.root
        if requeues and _may_run_again(root):
            self.abort(root, Stranded(why))
        else:
            self._deliver(step.run, failure(NotFound(why)))

    def reserve_s(self, run: Run) -> float:
        """How long a request usually goes on after this step."""
        root = run.context.root
        return self._remaining_s.get(_step_key(root, run.planned), 0.0) if root.deadline_s else 0.0

    def decide(self, now_s: float) -> EnsembleActions[T]:
        self._now_s = now_s
        self._advance_all()
        actions, self._actions = self._actions, EnsembleActions()
        if self._failed_roots:
            actions.cancels = self._discard_failed()
        while oversized := self.router.oversized():
            step, max_members = oversized
            self._divide_step(step, [*range(0, step.count, max_members), step.count])
        actions.steps = self.router.assign()
        return actions

    def _discard_failed(self) -> list[RoutedStep]:
        """Drop what is left of the roots that have failed. Returns the steps to cancel."""
        failed, self._failed_roots = self._failed_roots, set()
        # Break the reference cycles, such as that between a step and its run. They would keep the
        # tensors' arena blocks in use until the garbage collector ran.
        for step in self.router.extract(lambda step: step.run.context.root.is_retired):
            step.run.carrier = None
        for root in failed:
            root.steps.clear()
            while root.nested_or_streaming:
                root.nested_or_streaming.pop().discard()
        return [step for step in self.router.outstanding() if step.run.context.root in failed]

    def _advance_all(self) -> None:
        """Advance contexts until none has ready steps or responses left to collect. A cohort may be
        divided only in that state.
        """
        # A work list and not recursion, since nested contexts change each other.
        while self._dirty or self._undecided:
            dirty, self._dirty = self._dirty, {}
            for context in dirty:
                if context.root.is_retired:
                    context.discard()  # Its ready steps refer to it, a cycle that holds tensors.
                else:
                    self._advance(context)
            if not dirty:
                context = self._undecided.pop()
                if not context.root.is_retired:
                    self._divide(context.root, context.disagreement())

    def _divide(self, root: Root[T], cuts: Sequence[int]) -> None:
        for context in root.divide(cuts, self.router):
            if context.undecided:
                self._dirty[context] = None
        self._with_deadlines.discard(root)
        self._with_deadlines.update(part for part in root.parts if part.deadline_s is not None)

    def _divide_steps_at(self, peer: str, first_id: int, count: int) -> None:
        """Divide the peer's steps so that each is wholly inside this range of ids or outside it."""
        self._advance_all()
        for step in self.router.overlapping(peer, first_id, count):
            edges = (first_id - step.id, first_id + count - step.id)
            if inside := [edge for edge in edges if 0 < edge < step.count]:
                self._divide_step(step, (0, *inside, step.count))

    def _divide_step(self, step: RoutedStep, cuts: Sequence[int]) -> None:
        if (root := step.run.context.root).is_retired:  # Only the step's credit is left to settle.
            self.router.divide(step, cuts)
        else:
            self._divide(root, cuts)

    def _end_late(self, root: Root[T], now_s: float) -> None:
        late = DeadlineExceeded(f"{root.config}: the deadline passed")
        members = enumerate(root.members, root.first)
        only = {at for at, member in members if member.deadline_s and member.deadline_s <= now_s}
        self.abort(root, late, only if root.members else None)

    def _take_result(self, step: RoutedStep, result: Result, now_s: float) -> None:
        step.has_sent = True
        run = step.run
        if result.final:
            self.router.free(step.peer, step.id, finished=True)
            if (root := run.context.root).deadline_s is not None:
                root.step_ends.append((run.planned, now_s))
        self._deliver(run, result)

    def _open_context(
        self, root: Root[T], parent: Run | None, ensemble: Ensemble, request: Request
    ) -> Context | None:
        """Start a context for a root, or for the `parent` run of a step that is an ensemble.
        Returns None if the request has been answered instead, because it is invalid or has no rows.
        """
        config = ensemble.config
        try:
            version = config.resolve_version(request.version)
            fit = ensemble.normalize(request)
            inputs = fit.inputs
            if ensemble.echoes:
                inputs = ensemble.with_echoes_copied(inputs, fit.outputs)
        except BatchlineError as error:
            self._pass_up(root, parent, failure(error))
            return None
        if parent is None:
            root.rows = fit.rows
        else:
            parent.rows, parent.opened_s = fit.rows, self._now_s
        if fit.rows == 0:
            outputs = {} if config.decoupled else empty_outputs(config, fit.outputs)
            self._pass_up(root, parent, Result(outputs, version=version))
            return None
        request.inputs = {}  # The context frees each tensor after its last reader.
        context_class = StreamingContext if config.decoupled else UnaryContext
        context = context_class(ensemble, request, fit.outputs)
        context.root, context.parent = root, parent
        if parent is not None or config.decoupled:
            root.nested_or_streaming = root.nested_or_streaming or set()
            root.nested_or_streaming.add(context)
        context.start(inputs)
        self._dirty[context] = None
        return context

    def _advance(self, context: Context) -> None:
        """Let a context go on, and pass on its ready steps, acknowledgements and responses."""
        context.advance()
        for run, request in context.ready:
            if run.planned.nested is not None:
                run.carrier = self._open_context(context.root, run, run.planned.nested, request)
            else:
                self._route(run, request)
        context.ready = []
        if context.undecided:
            self._undecided.append(context)
        if context.acks:
            self._pass_acks(context.acks)
            context.acks = []
        if context.responses:
            for result in context.responses:
                self._pass_up(context.root, context.parent, result)
            context.responses = []
            if context.over and context.root.nested_or_streaming:
                context.root.nested_or_streaming.discard(context)

    def _route(self, run: Run, request: Request) -> None:
        """Queue a ready step in the router, or fail it if its model's queue is full."""
        step, config = run.planned.declared, run.planned.config
        level = config.queueing.levels and config.queueing.level(request.priority)
        count = request.count
        # The instance checks the shapes, so any will do here. With no rows to count, it is one.
        counted = request.inputs.get(run.planned.counted_input or "")
        rows = ((counted and counted.shape and counted.shape[0]) or 1) * count
        if config.queueing.has_policies and self._is_full(config, level, rows):
            full = Overloaded(
                f"{config}: the queue is full (max_queue_size or max_enqueued_batches)"
            )
            self._deliver(run, failure(full))
            return
        routed = RoutedStep(
            run, step.model, step.version, request, rows, self._now_s, level and rank(level)
        )
        routed.callers, routed.count = request.callers, count
        if request.tenant:
            routed.tenant = request.tenant
            routed.weight = run.context.root.config.tenants.share(request.tenant).weight
        if count > 1:
            run.context.root.steps[run] = routed
        if config.decoupled:
            run.carrier = routed
        self.router.add(routed)

    def _is_full(self, config: ModelConfig, level: int, rows: int) -> bool:
        waiting = self.router.demand(config.name)
        waiting.update(self.waiting_elsewhere.get(config.name, {}))
        queueing = config.queueing
        too_many = 0 < queueing.policy(level).max_size <= waiting[str(level)]
        return too_many or 0 < queueing.max_rows < waiting["rows"] + rows

    def _pass_acks(self, runs: list[Run]) -> None:
        for run in runs:
            if isinstance(carrier := run.carrier, Context):
                carrier.acknowledge(run.taken)
                self._dirty[carrier] = None
            elif carrier is not None:
                self._actions.acks.setdefault(carrier.peer, {})[carrier.id] = run.taken

    def _retry(self, steps: list[RoutedStep]) -> None:
        """Queue the steps of a departed instance again, but fail those that have responded."""
        retried = []
        for step in steps:
            config = step.run.planned.config
            if step.has_sent:
                gone = Unavailable(
                    f"{config}: its process went away in the middle of its responses"
                )
                self._deliver(step.run, failure(gone))
            elif not step.run.context.root.is_retired:
                retried.append(step)
            else:
                step.run.carrier = None
        self.router.retry(retried)

    def _deliver(self, run: Run, result: Result) -> None:
        """Give a step's result to its context, unless the request has ended."""
        root = run.context.root
        if result.final:
            run.carrier = None
            root.steps.pop(run, None)
        if not root.is_retired:
            run.context.step_result(run, result)
            self._dirty[run.context] = None

    def _pass_up(self, root: Root[T], parent: Run | None, result: Result) -> None:
        """Send a context's response to the caller, or if it is nested, to the context above."""
        if parent is None:
            self._respond(root, result)
            return
        outline = replace(result, outputs={}, count=root.count)
        self._actions.nested.append(
            NestedResponse(parent.planned.config.name, outline, parent.rows, parent.opened_s)
        )
        self._deliver(parent, result)

    def _respond(self, root: Root[T], result: Result) -> None:
        if root.is_retired:
            return
        if not root.may_lend:
            result = with_bytes(root.config, result)
        if root.sent and isinstance(result.error, Postponed):
            result.error = result.error.after_responses()
        compute_s, padded_s, queue_s, input_s, output_s = result.cost
        result.cost = as_cost((compute_s, padded_s, queue_s + root.waited_s, input_s, output_s))
        result.index, result.count = root.sent, root.count
        root.sent += 1
        root.waited_s = 0.0
        self._actions.responses.append((root, result))
        if not result.final:
            return
        root.is_retired, root.context = True, None
        self.in_flight -= root.count
        self._with_deadlines.discard(root)
        if result.error is not None:
            self._failed_roots.add(root)
        elif root.step_ends and not root.config.decoupled:
            self._update_remaining_times(root)

    def _update_remaining_times(self, root: Root[T]) -> None:
        """Add a request that has just succeeded to the averages that `reserve_s` reads."""
        for step, ended_s in root.step_ends:
            key = _step_key(root, step)
            left_s = max(0.0, self._now_s - ended_s)
            self._remaining_s[key] = 0.9 * self._remaining_s.get(key, left_s) + 0.1 * left_s


def _may_run_again(root: Root[Any]) -> bool:
    """Not once its caller has had a response, or if it is part of a sequence."""
    return not (root.sent or root.config.stateful)


def _mark_as_suspects(steps: list[RoutedStep]) -> list[RoutedStep]:
    for step in steps:
        step.suspect_id = step.suspect_id or step.id
    return steps


def _step_key(root: Root[Any], step: PlannedStep) -> tuple[str, int]:
    return f"{root.config.name} {step.declared.model}", step.declared.number


def _has_timed_out(step: RoutedStep, now_s: float) -> bool:
    queueing = step.run.planned.config.queueing
    # A suspect may have started already, and then its wait is over.
    if not queueing.has_policies or is_late(step.rank) or step.suspect_id:
        return False
    timeout_s = queueing.policy(level_of(step.rank)).timeout_s(step.request.queue_timeout)
    return timeout_s is not None and now_s >= step.ready_s + timeout_s
