"""Sends an instance's outcomes together: to Redis in one commit, or to their coordinators."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sized
from typing import TypeAlias

from msgspec.structs import replace

from ...broker.queue.cache import ResponseCache
from ...broker.queue.committer import Commit
from ...broker.queue.delivery import QueueDelivery, Reply
from ...broker.queue.result_writer import ResultWriter
from ...broker.queue.session import QueueSession
from ...broker.telemetry.statistics import Statistics
from ...core.errors import NotFound, Postponed
from ...core.messages import NO_COST, Result, failure
from ...core.tensor import TensorLost
from ...transport.arena import Reference
from ...transport.links import Links
from ...transport.loans import OutputLoans
from ...transport.messages import Launched, Results
from ...transport.steps import LinkSession, StepOrigin
from ..scheduling.scheduler import InstanceActions, Move, Outcome
from ..scheduling.task import Task
from ..spec import InstanceSpec
from .ordering import Orderer, QueuedOutcome

_StepOutcome: TypeAlias = tuple[StepOrigin, Result, Task | None]


class Outbox:
    """Owns the outcomes that have yet to be sent, and counts and caches them as they go."""

    def __init__(
        self,
        spec: InstanceSpec,
        queue: QueueSession,
        links: Links,
        loans: OutputLoans,
        statistics: Statistics,
        wake: Callable[[], None],
    ) -> None:
        self._spec = spec
        self._queue = queue
        self._links = links
        self._loans = loans
        self._statistics = statistics
        self._cache = ResponseCache.of(queue.broker, spec.config, spec.version)
        self.orderer = Orderer(queue) if spec.config.queueing.preserves_order else None
        #: Holds a job's answer back while its large outputs are written to a payload store.
        self.writer: ResultWriter[Task | None] = ResultWriter(queue, wake)
        self.outcomes: list[Outcome] = []
        #: The commit whose reply is still to be read, and the outcomes that are counted then.
        self._commit: Commit | None = None
        self._uncounted: list[QueuedOutcome] = []
        statistics.before_flush = self.end_commit

    @property
    def is_empty(self) -> bool:
        return not (self.outcomes or self._uncounted or len(self.writer) or self.is_keeping_order)

    @property
    def is_keeping_order(self) -> bool:
        """Whether any answer waits for an earlier request's."""
        return self.orderer is not None and len(self.orderer) > 0

    def answer_from_cache(self, tasks: list[Task]) -> list[Task]:
        """Returns the tasks that the response cache has no answer for."""
        if self._cache is None or not tasks:
            return tasks
        for task in tasks:
            with contextlib.suppress(TensorLost):  # The loss is reported when the task runs.
                task.cache_key = self._cache.digest(replace(task.request, outputs=task.outputs))
        misses = []
        hits = self._cache.look_up([task.cache_key or b"" for task in tasks])
        for task, hit in zip(tasks, hits, strict=True):
            self._statistics.add("cache_hits" if hit else "cache_misses")
            if hit and task.origin:
                self.outcomes.append((task.origin, hit, None))
            else:
                misses.append(task)
        return misses

    def add(self, actions: InstanceActions) -> None:
        """Outcomes wait for `send`. Requests that belong in other queues go there at once."""
        self.outcomes += actions.outcomes
        for delivery, move in actions.moves:
            self._move(delivery, move)

    def announce(self, launched: Iterable[StepOrigin]) -> None:
        """Tell coordinators that these steps now stream, which gives the steps' credit back."""
        by_link: defaultdict[LinkSession, list[int]] = defaultdict(list)
        for origin in launched:
            by_link[origin.session].append(origin.step_id)
        for link, steps in by_link.items():
            self._links.send(link, Launched(steps))

    def send(self, *, waits: bool = True) -> set[QueueDelivery]:
        """Send the outcomes: steps' to their coordinators, and the others to Redis in one commit.

        Returns the deliveries that, by Redis's reply, can take no more responses. Without `waits`
        it does not wait for that reply, so it returns none, and `end_commit` must follow.
        """
        self.end_commit()
        outcomes, self.outcomes = self.outcomes, []
        if Postponed in [type(result.error) for _, result, _ in outcomes]:
            outcomes = self._postpone(outcomes)
        if self._cache is not None:  # First, so that a caller's next request finds the entry.
            self._cache.store(
                (task.cache_key, result)
                for _, result, task in outcomes
                # A step may lack an output, for which a direct request would fail.
                if task and task.cache_key and result.outputs.keys() >= set(task.outputs)
            )
        steps: list[_StepOutcome] = []
        queued: list[QueuedOutcome] = []
        for origin, result, task in outcomes:
            if isinstance(origin, StepOrigin):
                steps.append((origin, result, task))
                continue
            if type(origin) is QueueDelivery and origin.request.receipt:
                self._loans.lend(origin.request, result)
            queued.append((origin, result, task))
        if steps:
            self._answer_steps(steps)
        if self.orderer is not None:
            queued = self.orderer.release(queued)
        due = self.writer.pass_on(queued)
        if not due:
            return set()
        self._commit = self._queue.begin_commit([(origin, result) for origin, result, _ in due])
        self._uncounted = due
        # A commit has no connection if it had to be repeated. Its reply has then been read already.
        return self.end_commit() if waits or self._commit.connection is None else set()

    def commit_socket(self) -> int | None:
        """While a commit is under way, what to wait on before `end_commit`."""
        connection = self._commit.connection if self._commit else None
        return connection.fileno() if connection else None

    def end_commit(self) -> set[QueueDelivery]:
        """Wait for any commit that is under way. Returns as `send` does."""
        commit, self._commit = self._commit, None
        sent, self._uncounted = self._uncounted, []
        if commit is None:
            return set()
        over = self._queue.end_commit(commit)
        for result in self._queue.take_overruled():
            self._statistics.add_result(result)
        self._count(sent)  # After the commit, which can lower a result's `count`.
        return over

    def _answer_steps(self, steps: list[_StepOutcome]) -> None:
        by_link: defaultdict[LinkSession, list[tuple[int, Result]]] = defaultdict(list)
        for origin, result, _ in steps:
            by_link[origin.session].append((origin.step_id, result))
            if origin.suspect and result.final:
                self._queue.forget_attempts(origin.suspect)
        for link, results in by_link.items():
            self._links.send(link, Results(results))
            self._count_bytes(link, results)
        self._count(steps)

    def _postpone(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Have Redis keep the requests whose model raised `Retry`, and return the outcomes that are
        left to send. What becomes of a step is for its coordinator to say.
        """
        left: list[Outcome] = []
        to_postpone: list[Reply] = []
        for origin, result, task in outcomes:
            if isinstance(origin, StepOrigin) or not isinstance(result.error, Postponed):
                left.append((origin, result, task))
                continue
            if task and task.request.tenant:
                self._count_compute(task, result)
            if task and task.count == 1 and (error := task.check_stop(task)):
                left.append((origin, replace(result, error=error, cost=NO_COST), task))
            else:
                to_postpone.append((origin, result))
        not_postponed = self._queue.postpone(to_postpone)
        return left + [(delivery, result, None) for delivery, result in not_postponed]

    def _move(self, delivery: QueueDelivery, move: Move) -> None:
        """Put a request back in Redis, in the queue that suits the reason for its move."""
        spec, queue, version = self._spec, self._queue, delivery.request.version
        if move is Move.NO_SLOT:
            queue.forward(delivery, queue.keys.starts(None if spec.is_default else spec.version))
            return
        if move is Move.SLOW:
            # The retry queue is read first, but only by instances of the default version.
            queue.forward(delivery, queue.keys.retry if version is None else delivery.source)
            return
        try:
            # Another worker may have a version that this one's repository lacks. If none has
            # registered it, `resolve_version` is called for the error that it raises.
            if version not in (None, *spec.config.versions) and not queue.is_registered(version):
                spec.config.resolve_version(version)
        except NotFound as error:
            self.outcomes.append((delivery, failure(error), None))
        else:
            queue.forward_home(delivery, late=move is Move.LATE)

    def _count(self, sent: Iterable[Outcome]) -> None:
        statistics = self._statistics
        for _, result, task in sent:
            if task is None:
                statistics.add_result(result)
                continue
            # The rows of one request. A split request's task has only those of its latest part.
            rows = task.parts.cut_rows if task.parts else task.rows // task.count
            statistics.add_result(result, rows)
            if task.request.tenant:
                self._count_compute(task, result)
            if task.config.decoupled:
                statistics.add_response(result)
                # A stream's costs leave out its waits for the model's thread and for its reader,
                # so its whole duration is counted separately.
                if result.final and result.error is None:
                    statistics.add_duration(task.arrived_s, result.count)

    def _count_compute(self, task: Task, result: Result) -> None:
        tenant = task.request.tenant
        seconds = result.cost.compute_seconds * result.count
        self._statistics.add_compute(
            tenant, seconds, is_listed=tenant in task.config.tenants.listed
        )

    def _count_bytes(self, link: LinkSession, results: list[tuple[int, Result]]) -> None:
        """Count steps' output bytes by how they travel: inline, in the arena or on a GPU."""
        lends = self._links.lends_to(link)
        for _, result in results:
            for tensor in result.outputs.values():
                data: Sized = tensor.data
                counter = "step_bytes:inline"
                if lends and isinstance(data, Reference):
                    counter = "step_bytes:device" if data.is_on_gpu else "step_bytes:shared"
                self._statistics.add(counter, len(data))
