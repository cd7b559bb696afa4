"""All of a coordinator's deciding: its contexts, nested or not, and where their steps go."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..core.errors import BatchlineError, DeadlineExceeded, ModelError
from ..core.messages import Cost, Request, Result, failure
from .context import Context, Dispatch
from .plan import Ensemble, PlannedStep
from .router import Routed, Router

Ticket = TypeVar("Ticket", bound=Hashable)


@dataclass(slots=True, eq=False)
class _Root(Generic[Ticket]):
    """A request as its caller sent it."""

    ticket: Ticket
    ensemble: Ensemble
    deadline_s: float | None
    waited_s: float
    over: bool = False


@dataclass(slots=True, eq=False)
class Place:
    """A step of a context, and where that context's own result goes."""

    root: _Root[Any]
    context: Context
    step: PlannedStep
    parent: "Place | None"


class Scheduler(Generic[Ticket]):
    """Feed it events, then carry out `router.assign()` and `take_finished()`.

    A ticket is whatever the caller needs in order to answer a request.
    """

    def __init__(self) -> None:
        self.router: Router[Place] = Router(lambda place: not place.root.over)
        self._timed: set[_Root[Ticket]] = set()
        self._finished: list[tuple[Ticket, Result]] = []
        self.in_flight = 0

    def admit(
        self,
        ticket: Ticket,
        ensemble: Ensemble,
        request: Request,
        *,
        now_s: float,
        enqueued_s: float,
        deadline_s: float | None,
    ) -> None:
        root = _Root(ticket, ensemble, deadline_s, max(0.0, now_s - enqueued_s))
        self.in_flight += 1
        if deadline_s is not None:
            if deadline_s <= now_s:
                self._expire(root)
                return
            self._timed.add(root)
        self._open(root, None, ensemble, request, now_s)

    def step_finished(self, peer: str, step_id: int, result: Result, now_s: float) -> None:
        if (step := self.router.finish(peer, step_id)) is not None:
            self._deliver(step.owner.root, step.owner, result, now_s)

    def set_alive(self, instances: Collection[str], now_s: float) -> None:
        """Send the steps of instances that have died elsewhere, unless they are the cause."""
        retried = []
        for step in self.router.set_alive(instances):
            config = step.owner.step.config
            # A step may have died through a neighbour's fault, so it always gets one run alone.
            if step.attempt <= max(config.max_attempts, 2 if config.batching else 1):
                retried.append(step)
            else:
                error = ModelError(
                    f"{config}: its process died on every attempt at this request "
                    f"(max_attempts is {config.max_attempts})"
                )
                self._deliver(step.owner.root, step.owner, failure(error), now_s)
        self.router.retry(retried)

    def expire(self, now_s: float) -> None:
        """End the requests that are past their deadlines, even if no worker has their steps."""
        late = [r for r in self._timed if r.deadline_s is not None and r.deadline_s <= now_s]
        for root in late:
            self._expire(root)
        if late:
            self.router.drop_unwanted()

    def backlog(self, ensemble: Ensemble) -> int:
        """How many steps are waiting for credit from the models that this ensemble uses."""
        return sum(map(self.router.waiting, ensemble.leaves))

    def take_finished(self) -> list[tuple[Ticket, Result]]:
        finished, self._finished = self._finished, []
        return finished

    def _open(
        self,
        root: _Root[Ticket],
        parent: Place | None,
        ensemble: Ensemble,
        request: Request,
        now_s: float,
    ) -> None:
        try:
            ensemble.config.resolve_version(request.version)
            fit = ensemble.normalize(request)
        except BatchlineError as error:
            self._deliver(root, parent, failure(error), now_s)
            return
        request.inputs = {}  # The context frees each tensor after its last reader.
        context = Context(ensemble, request, fit.outputs)
        self._dispatch(root, parent, context, context.start(fit.inputs), now_s)

    def _dispatch(
        self,
        root: _Root[Ticket],
        parent: Place | None,
        context: Context,
        ready: list[Dispatch],
        now_s: float,
    ) -> None:
        for step, request in ready:
            place = Place(root, context, step, parent)
            if step.nested is not None:
                self._open(root, place, step.nested, request, now_s)
            else:
                rows = _rows(step, request)
                self.router.add(
                    Routed(place, step.step.model, step.step.version, request, rows, now_s)
                )

    def _deliver(
        self, root: _Root[Ticket], place: Place | None, result: Result, now_s: float
    ) -> None:
        """Give a result to the step that it is for, or with no step, to the caller."""
        if root.over:
            return
        if place is None:
            root.over = True
            self.in_flight -= 1
            self._timed.discard(root)
            compute_s, padded_s, queue_s, input_s, output_s = result.cost
            result.cost = Cost(compute_s, padded_s, queue_s + root.waited_s, input_s, output_s)
            self._finished.append((root.ticket, result))
            return
        context = place.context
        ready = context.step_finished(place.step, result)
        if context.result is None:
            self._dispatch(root, place.parent, context, ready, now_s)
        else:
            self._deliver(root, place.parent, context.result, now_s)

    def _expire(self, root: _Root[Ticket]) -> None:
        late = DeadlineExceeded(f"{root.ensemble.config}: the deadline passed")
        self._deliver(root, None, failure(late), 0.0)


def _rows(step: PlannedStep, request: Request) -> int:
    """What a step costs in credit. The instance checks the shapes, so any will do here."""
    if step.config.batching:
        for name, tensor in request.inputs.items():
            if step.config.inputs[name].batched and tensor.shape:
                return max(1, tensor.shape[0])
    return 1
