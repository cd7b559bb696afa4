"""Decides which instance runs which step, within the credit that each has granted."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Generic, TypeVar

from msgspec import Struct, field

from ...core.messages import Request

Owner = TypeVar("Owner")

#: Followed by a model's name: the peer that stands for its queue in Redis.
QUEUE_PEER = "queue:"


class Routed(Struct, Generic[Owner], eq=False):
    """A step that waits for an instance, or that one has."""

    owner: Owner
    model: str
    version: int | None
    request: Request
    rows: int
    ready_s: float
    rank: int = 0
    #: The instances that are waiting for the step, and so could never run it.
    callers: tuple[str, ...] = ()
    id: int = 0
    peer: str = ""
    #: The step's id when an instance first died with it. Instances count its attempts by that.
    suspect_id: int = 0
    #: The step counts against its instance's credit.
    charged: bool = False
    #: The step has sent a response, so it cannot be run again.
    has_sent: bool = False


class _Peer(Struct, Generic[Owner], eq=False):
    name: str
    model: str
    #: None for a queue peer, which takes any version.
    version: int | None
    is_default: bool
    batch_rows: int
    credit_rows: int = 0
    outstanding: dict[int, Routed[Owner]] = field(default_factory=dict)
    charged_rows: int = 0
    #: The retried step that the peer has. One at a time, since each runs alone.
    suspect: Routed[Owner] | None = None
    last_turn: int = 0


class Router(Generic[Owner]):
    """Owns the steps that wait for credit, and the record of which peer has each of the rest."""

    def __init__(self) -> None:
        #: By model, then in order of rank, by rank and version.
        self._waiting: dict[str, dict[tuple[int, int | None], deque[Routed[Owner]]]] = {}
        self._peers: dict[str, _Peer[Owner]] = {}
        self._peers_by_model: dict[str, list[_Peer[Owner]]] = {}
        self._alive: Collection[str] = ()
        self._ids = itertools.count(1)

    def add(self, step: Routed[Owner]) -> None:
        self._queue(step).append(step)

    def retry(self, steps: list[Routed[Owner]]) -> None:
        for step in reversed(steps):
            self._queue(step).appendleft(step)

    def waiting(self, model: str, rank: int) -> int:
        """How many steps of this rank or better wait for credit."""
        return sum([len(q) for (r, _), q in self._waiting.get(model, {}).items() if r <= rank])

    def step_bytes(self, model: str) -> int:
        """The size of the latest step that waits for this model, as an estimate for the others."""
        latest = [queue[-1].request for queue in self._waiting.get(model, {}).values() if queue]
        return max((sum(len(t[2]) for t in r.inputs.values()) for r in latest), default=0)

    def unserved(self, models: Iterable[str] | None = None) -> set[str]:
        """Those with no instance linked, of these or else of all that have steps waiting."""
        if models is None:
            models = (model for model, queues in self._waiting.items() if any(queues.values()))
        return {model for model in models if not self._peers_by_model.get(model)}

    def demand(self, model: str) -> Counter[str]:
        """The steps that have not started, by level, and their rows. Each instance is taken to be
        running one batch of what it has.
        """
        steps = [step for queue in self._waiting.get(model, {}).values() for step in queue]
        for peer in self._peers_by_model.get(model, ()):
            charged = [step for step in peer.outstanding.values() if step.charged]
            ends = itertools.accumulate(step.rows for step in charged)
            steps += (
                s for s, end in zip(charged, ends, strict=True) if end - s.rows >= peer.batch_rows
            )
        demand = Counter(str(step.rank // 2) for step in steps)
        demand["rows"] = sum(step.rows for step in steps)
        return demand

    def extract(self, should_go: Callable[[Routed[Owner]], bool]) -> list[Routed[Owner]]:
        """Take some of the waiting steps out."""
        gone: list[Routed[Owner]] = []
        for queues in self._waiting.values():
            for queue in queues.values():
                for _ in range(len(queue)):
                    step = queue.popleft()
                    (gone if should_go(step) else queue).append(step)
        return gone

    def peers(self, model: str) -> list[str]:
        return [peer.name for peer in self._peers_by_model.get(model, ())]

    def outstanding(self) -> Iterator[Routed[Owner]]:
        return (step for peer in self._peers.values() for step in peer.outstanding.values())

    def offer(
        self, name: str, model: str, version: int, is_default: bool, batch_rows: int, credit: int
    ) -> bool:
        """True for a new peer. One with no lease is ignored: nothing would report its death."""
        is_new = name in self._alive and name not in self._peers
        if is_new:
            self._add_peer(_Peer(name, model, version, is_default, batch_rows))
        if name in self._peers:
            self._peers[name].credit_rows = credit
        return is_new

    def add_queue_peer(self, model: str) -> None:
        if QUEUE_PEER + model not in self._peers:
            self._add_peer(_Peer(QUEUE_PEER + model, model, None, True, 2**62, 2**62))

    def set_alive(self, names: Collection[str]) -> list[Routed[Owner]]:
        """Forget the instances that have no lease. Returns their steps, to `retry` or not."""
        self._alive = names
        dead = [
            p.name for p in self._peers.values() if p.name not in names and p.version is not None
        ]
        return [step for name in dead for step in self.remove(name)]

    def remove(self, name: str) -> list[Routed[Owner]]:
        """The instance has left or reconnected. Returns its steps."""
        if (peer := self._peers.pop(name, None)) is None:
            return []
        self._peers_by_model[peer.model].remove(peer)
        return list(peer.outstanding.values())

    def free(self, name: str, step_id: int, *, finished: bool) -> Routed[Owner] | None:
        """Give a step's credit back. Returns the step, or None if it has been taken back."""
        peer = self._peers.get(name)
        if peer is None or (step := peer.outstanding.get(step_id)) is None:
            return None
        if finished:
            del peer.outstanding[step_id]
        if step.charged:
            step.charged = False
            peer.charged_rows -= step.rows
            if step is peer.suspect:
                peer.suspect = None
        return step

    def find(self, name: str, step_id: int) -> Routed[Owner] | None:
        return peer.outstanding.get(step_id) if (peer := self._peers.get(name)) else None

    def assign(self) -> dict[str, list[Routed[Owner]]]:
        """Hand out all that there is credit for: a batch at a time, to the least loaded."""
        assigned: dict[str, list[Routed[Owner]]] = {}
        for queues in self._waiting.values():
            for queue in queues.values():
                while queue and (peer := self._choose(queue[0])):
                    assigned.setdefault(peer.name, []).extend(self._fill(peer, queue))
        return assigned

    def _choose(self, step: Routed[Owner]) -> _Peer[Owner] | None:
        able = (
            peer
            for peer in self._peers_by_model.get(step.model, ())
            if peer.charged_rows < peer.credit_rows
            and (peer.is_default if step.version is None else peer.version in (step.version, None))
            and not (step.suspect_id and peer.suspect)
            and peer.name not in step.callers
        )
        return min(
            able, key=lambda p: (p.charged_rows, len(p.outstanding), p.last_turn), default=None
        )

    def _fill(self, peer: _Peer[Owner], queue: deque[Routed[Owner]]) -> Iterator[Routed[Owner]]:
        limit = min(peer.credit_rows, peer.charged_rows + peer.batch_rows)
        while queue and peer.charged_rows < limit and not (queue[0].suspect_id and peer.suspect):
            if peer.name in queue[0].callers:
                return
            step = queue.popleft()
            # A new id each time, so that a late result of an earlier sending matches nothing.
            step.id = peer.last_turn = next(self._ids)
            step.peer, step.charged = peer.name, True
            peer.outstanding[step.id] = step
            peer.charged_rows += step.rows
            if step.suspect_id:
                peer.suspect = step
            yield step

    def _add_peer(self, peer: _Peer[Owner]) -> None:
        self._peers[peer.name] = peer
        self._peers_by_model.setdefault(peer.model, []).append(peer)

    def _queue(self, step: Routed[Owner]) -> deque[Routed[Owner]]:
        key = (step.rank, step.version)
        try:
            return self._waiting[step.model][key]
        except KeyError:
            queues = self._waiting.get(step.model, {})
            queues[key] = deque()
            self._waiting[step.model] = dict(sorted(queues.items(), key=lambda item: item[0][0]))
            return queues[key]
