"""Decides which instance runs which step, within the credit that each has granted."""

import bisect
import itertools
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from operator import attrgetter

from msgspec import Struct, field
from msgspec.structs import replace

from ...core.cohorts import divide_request
from ...core.messages import Request
from ...core.scheduling import level_of
from ...core.tenants import Turns
from .context import Run

#: This prefix and a model's name make the name of the peer that stands for its queue in Redis.
QUEUE_PEER = "queue:"

#: The credit of a queue in Redis, which takes any number of steps.
_UNLIMITED_ROWS = 2**62
_turn = attrgetter("turn")


class RoutedStep(Struct, eq=False):
    """A step of one cohort, which waits for an instance, or which one has."""

    run: Run
    model: str
    version: int | None
    request: Request
    rows: int
    ready_s: float
    rank: int = 0
    #: The instances whose models called this ensemble. They wait for it, so cannot run the step.
    callers: tuple[str, ...] = ()
    #: The cohort's size. `rows` is that of all its members, which have the ids from `id` on.
    count: int = 1
    id: int = 0
    peer: str = ""
    #: The step's id when an instance first died with it. Instances count its attempts by that.
    suspect_id: int = 0
    #: The step counts against its instance's credit.
    charged: bool = False
    #: The step has sent a response, so it cannot be run again.
    has_sent: bool = False
    #: The request's tenant, its weight, and the step's place as tenants take turns.
    tenant: str = ""
    weight: float = 1
    turn: float = 0.0


class _StepQueue(deque[RoutedStep]):
    """The steps that wait for one model at one rank, in the order of their turns."""

    def __init__(self) -> None:
        super().__init__()
        self.turns = Turns()

    def place(self, step: RoutedStep) -> None:
        if self and step.turn < self[-1].turn:
            bisect.insort(self, step, key=_turn)
        else:
            self.append(step)


class _Peer(Struct, eq=False):
    name: str
    model: str
    #: None for a queue peer, which takes any version.
    version: int | None
    is_default: bool
    batch_rows: int
    takes_cohorts: bool = False
    credit_rows: int = 0
    outstanding: dict[int, RoutedStep] = field(default_factory=dict)
    charged_rows: int = 0
    #: The suspect step that the peer has, if any. It gets one at a time, since each runs alone.
    suspect: RoutedStep | None = None
    last_step_id: int = 0


class Router:
    """Owns the steps that wait for credit, and the record of which peer has each of the rest."""

    def __init__(self) -> None:
        #: For each model, its queues by rank and version, with the best rank first.
        self._waiting: dict[str, dict[tuple[int, int | None], _StepQueue]] = {}
        #: The models for which any step may be waiting.
        self._models_with_waiting: dict[str, None] = {}
        self._peers: dict[str, _Peer] = {}
        #: Instances only, and no queue peers.
        self._peers_by_model: dict[str, list[_Peer]] = {}
        #: The models whose steps go through their queues in Redis, and not over links.
        self.queue_models: set[str] = set()
        self._alive: Collection[str] = ()
        self._next_id = 1
        #: The waiting steps that have several members, as an ordered set.
        self._waiting_cohorts: dict[RoutedStep, None] = {}

    @property
    def has_waiting(self) -> bool:
        """False if no step waits for credit."""
        return bool(self._models_with_waiting)

    def add(self, step: RoutedStep) -> None:
        queue = self._open_queue(step)
        step.turn = queue.turns.take(step.tenant, step.count / step.weight)
        queue.place(step)
        if step.count > 1:
            self._waiting_cohorts[step] = None

    def retry(self, steps: list[RoutedStep]) -> None:
        """Put steps back at the front of their queues, in this order."""
        for step in reversed(steps):
            self._open_queue(step).appendleft(step)
            if step.count > 1:
                self._waiting_cohorts[step] = None

    def divide(self, step: RoutedStep, cuts: Sequence[int]) -> list[RoutedStep]:
        """Put the parts of a step's cohort in its place, whether it waits or a peer has it."""
        parts = []
        for request, start in zip(divide_request(step.request, cuts), cuts, strict=False):
            part = replace(step, request=request, count=request.count, id=step.id + start)
            part.rows = step.rows // step.count * part.count
            part.suspect_id = step.suspect_id and step.suspect_id + start
            part.turn += start / step.weight
            parts.append(part)
        if step in self._waiting_cohorts:
            del self._waiting_cohorts[step]
            self._waiting_cohorts |= dict.fromkeys(part for part in parts if part.count > 1)
            queue = self._open_queue(step)
            queue[queue.index(step)] = parts[0]
            for part in parts[1:]:
                queue.place(part)
        else:
            self._peers[step.peer].outstanding |= {part.id: part for part in parts}
        return parts

    def oversized(self) -> tuple[RoutedStep, int] | None:
        """A waiting cohort's step that must be divided before every instance could take it, and
        the most members that each part may have.
        """
        for step in self._waiting_cohorts:
            if step.suspect_id:  # A suspect runs alone.
                return step, 1
            # A limit of 0 means that a peer takes no cohorts. A queue in Redis never does.
            max_rows = 0 if step.model in self.queue_models else step.rows
            for peer in self._peers_by_model.get(step.model, ()):
                max_rows = min(max_rows, peer.batch_rows if peer.takes_cohorts else 0)
            if max_rows < step.rows:
                return step, max(1, max_rows * step.count // step.rows)
        return None

    def waiting(self, model: str, rank: int) -> int:
        """How many requests' steps of this rank or better wait for credit."""
        if model not in self._models_with_waiting:
            return 0
        steps = 0
        for (its_rank, _), queue in self._waiting.get(model, {}).items():
            if its_rank <= rank:
                steps += len(queue)
        for step in self._waiting_cohorts:
            if step.model == model and step.rank <= rank:
                steps += step.count - 1  # Its queue's length has counted one member.
        return steps

    def tenants(self, models: Iterable[str]) -> set[str]:
        """The tenants that have steps waiting for any of these models."""
        queues = [queue for model in models for queue in self._waiting.get(model, {}).values()]
        return {step.tenant for queue in queues for step in queue}

    def step_bytes(self, model: str) -> int:
        """The size of the latest step that waits for this model, as an estimate for the others."""
        latest = [queue[-1].request for queue in self._waiting.get(model, {}).values() if queue]
        sizes = (sum(len(t.data) for t in r.inputs.values()) // r.count for r in latest)
        return max(sizes, default=0)

    def unserved(self, models: Iterable[str] | None = None) -> set[str]:
        """Which of `models` have no linked instance. By default, of those with steps waiting."""
        if models is None:
            models = (model for model, queues in self._waiting.items() if any(queues.values()))
        return {model for model in models if not self._peers_by_model.get(model)}

    def in_redis(self) -> dict[str, list[RoutedStep]]:
        """By model, the steps that have gone to its queue in Redis, and have not ended."""
        queues = (peer for name, peer in self._peers.items() if name.startswith(QUEUE_PEER))
        return {peer.model: list(peer.outstanding.values()) for peer in queues if peer.outstanding}

    def unserved_versions(self) -> set[tuple[str, int]]:
        """Each model and version that waiting steps name, and that no linked instance runs."""
        return {
            (model, version)
            for model in self._models_with_waiting
            for (_, version), queue in self._waiting[model].items()
            if queue and version is not None
            if all(peer.version != version for peer in self._peers_by_model.get(model, ()))
        }

    def demand(self, model: str) -> Counter[str]:
        """How many requests' steps have not started, keyed by priority level, and under "rows" all
        their rows. Each instance is assumed to have started the first batch of what it holds.
        """
        steps = [step for queue in self._waiting.get(model, {}).values() for step in queue]
        for peer in self._peers_by_model.get(model, ()):
            charged = [step for step in peer.outstanding.values() if step.charged]
            ends = itertools.accumulate(step.rows for step in charged)
            steps += (
                s for s, end in zip(charged, ends, strict=True) if end - s.rows >= peer.batch_rows
            )
        demand = Counter(str(level_of(step.rank)) for step in steps for _ in range(step.count))
        demand["rows"] = sum(step.rows for step in steps)
        return demand

    def extract(self, should_go: Callable[[RoutedStep], bool]) -> list[RoutedStep]:
        """Remove and return the waiting steps for which `should_go` is true."""
        gone: list[RoutedStep] = []
        for queues in self._waiting.values():
            for queue in queues.values():
                for _ in range(len(queue)):
                    step = queue.popleft()
                    (gone if should_go(step) else queue).append(step)
        for step in gone:
            self._waiting_cohorts.pop(step, None)
        return gone

    def peers(self, model: str) -> list[str]:
        return [peer.name for peer in self._peers_by_model.get(model, ())]

    def outstanding(self) -> Iterator[RoutedStep]:
        return (step for peer in self._peers.values() for step in peer.outstanding.values())

    def offer(
        self,
        name: str,
        model: str,
        version: int,
        is_default: bool,
        batch_rows: int,
        credit: int,
        takes_cohorts: bool = False,
    ) -> bool:
        """Add an instance as a peer, or update its credit. Returns True if it is new. An instance
        with no lease is ignored, since nothing would report its death.
        """
        is_new = name in self._alive and name not in self._peers
        if is_new:
            self._peers[name] = _Peer(name, model, version, is_default, batch_rows, takes_cohorts)
            self._peers_by_model.setdefault(model, []).append(self._peers[name])
        if name in self._peers:
            self._peers[name].credit_rows, self._peers[name].batch_rows = credit, batch_rows
        return is_new

    def set_alive(self, names: Collection[str]) -> list[RoutedStep]:
        """Forget the instances that have no lease. Returns their steps, to `retry` or not."""
        self._alive = names
        dead = [n for n in self._peers if n not in names and not n.startswith(QUEUE_PEER)]
        return [step for name in dead for step in self.remove(name)]

    def remove(self, name: str) -> list[RoutedStep]:
        """Forget an instance that has died, left or reconnected. Returns the steps that it held."""
        if (peer := self._peers.pop(name, None)) is None:
            return []
        self._peers_by_model[peer.model].remove(peer)
        return list(peer.outstanding.values())

    def free(self, name: str, step_id: int, *, finished: bool) -> None:
        """Give a step's credit back, unless the step has been taken from this peer. A step that is
        not `finished` has begun to stream, and stays outstanding.
        """
        peer = self._peers.get(name)
        if peer is None or (step := peer.outstanding.get(step_id)) is None:
            return
        if finished:
            del peer.outstanding[step_id]
        if step.charged:
            step.charged = False
            peer.charged_rows -= step.rows
            if step is peer.suspect:
                peer.suspect = None

    def find(self, name: str, step_id: int) -> RoutedStep | None:
        return peer.outstanding.get(step_id) if (peer := self._peers.get(name)) else None

    def overlapping(self, name: str, first_id: int, count: int) -> list[RoutedStep]:
        """The peer's steps that have any member among these ids, in order."""
        steps = self._peers[name].outstanding.values() if name in self._peers else ()
        found = [step for step in steps if first_id - step.count < step.id < first_id + count]
        return sorted(found, key=lambda step: step.id)

    def assign(self) -> dict[str, list[RoutedStep]]:
        """Hand out all that there is credit for: a batch at a time, to the least loaded."""
        assigned: dict[str, list[RoutedStep]] = {}
        for model in list(self._models_with_waiting):
            queues = self._waiting[model].values()
            for queue in queues:
                while queue and (peer := self._choose(queue[0])):
                    assigned.setdefault(peer.name, []).extend(self._fill(peer, queue))
            if not any(queues):
                del self._models_with_waiting[model]
        return assigned

    def _choose(self, step: RoutedStep) -> _Peer | None:
        if step.model in self.queue_models:
            return self._queue_peer(step.model)
        able = [
            peer
            for peer in self._peers_by_model.get(step.model, ())
            if peer.charged_rows < peer.credit_rows
            and (peer.is_default if step.version is None else peer.version == step.version)
            and not (step.suspect_id and peer.suspect)
            and peer.name not in step.callers
        ]
        if len(able) < 2:
            return able[0] if able else None
        return min(able, key=lambda p: (p.charged_rows, len(p.outstanding), p.last_step_id))

    def _fill(self, peer: _Peer, queue: _StepQueue) -> list[RoutedStep]:
        """Move up to a batch of steps from the queue to the peer. A cohort that would overfill the
        batch stays, to begin the next one with whichever peer is least loaded by then.
        """
        limit = min(peer.credit_rows, peer.charged_rows + peer.batch_rows)
        steps: list[RoutedStep] = []
        while queue and peer.charged_rows < limit:
            step = queue[0]
            if (step.suspect_id and peer.suspect) or peer.name in step.callers:
                break
            if step.count > 1:
                if steps and peer.charged_rows + step.rows > limit:
                    break
                del self._waiting_cohorts[step]
            steps.append(queue.popleft())
            # New ids each time, so that a late result of an earlier sending matches nothing.
            step.id = peer.last_step_id = self._next_id
            self._next_id += step.count
            step.peer, step.charged = peer.name, True
            peer.outstanding[step.id] = step
            peer.charged_rows += step.rows
            if step.suspect_id:
                peer.suspect = step
        queue.turns.start(steps[-1].turn)
        return steps

    def _queue_peer(self, model: str) -> _Peer:
        if (name := QUEUE_PEER + model) not in self._peers:
            self._peers[name] = _Peer(
                name,
                model,
                version=None,
                is_default=True,
                batch_rows=_UNLIMITED_ROWS,
                credit_rows=_UNLIMITED_ROWS,
            )
        return self._peers[name]

    def _open_queue(self, step: RoutedStep) -> _StepQueue:
        """Where this step is to wait. Its model now counts as having steps that wait."""
        self._models_with_waiting[step.model] = None
        key = step.rank, step.version
        try:
            return self._waiting[step.model][key]
        except KeyError:
            queues = self._waiting.get(step.model, {})
            queues[key] = _StepQueue()
            self._waiting[step.model] = dict(sorted(queues.items(), key=lambda item: item[0][0]))
            return queues[key]
