"""Decides which instance runs which step, within the credit that each has granted."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ..core.messages import Request

Owner = TypeVar("Owner")


@dataclass(slots=True, eq=False)
class Routed(Generic[Owner]):
    """A step that waits for an instance, or that one has."""

    owner: Owner
    model: str
    version: int | None
    request: Request
    rows: int
    ready_s: float
    id: int = 0
    attempt: int = 1


@dataclass(slots=True, eq=False)
class _Peer(Generic[Owner]):
    name: str
    model: str
    version: int
    is_default: bool
    batch_rows: int
    credit_rows: int = 0
    outstanding: dict[int, Routed[Owner]] = field(default_factory=dict)
    outstanding_rows: int = 0
    #: The retried step that it has. One at a time, so that a death shows which is to blame.
    suspect: Routed[Owner] | None = None
    last_turn: int = 0


class Router(Generic[Owner]):
    """`is_wanted` says whether a step's owner still has a use for it."""

    def __init__(self, is_wanted: Callable[[Owner], bool]) -> None:
        self._is_wanted = is_wanted
        self._waiting: dict[str, dict[int | None, deque[Routed[Owner]]]] = {}
        self._peers: dict[str, _Peer[Owner]] = {}
        self._peers_by_model: dict[str, list[_Peer[Owner]]] = {}
        self._alive: Collection[str] = ()
        self._ids = itertools.count(1)

    def add(self, step: Routed[Owner]) -> None:
        self._queue(step).append(step)

    def waiting(self, model: str) -> int:
        return sum(map(len, self._waiting.get(model, {}).values()))

    def drop_unwanted(self) -> None:
        for queues in self._waiting.values():
            for version, queue in queues.items():
                queues[version] = deque(step for step in queue if self._is_wanted(step.owner))

    def offer(
        self, name: str, model: str, version: int, is_default: bool, batch_rows: int, credit: int
    ) -> bool:
        """Whether it is new. One with no lease is ignored: nothing would report its death."""
        is_new = name in self._alive and name not in self._peers
        if is_new:
            self._peers[name] = _Peer(name, model, version, is_default, batch_rows)
            self._peers_by_model.setdefault(model, []).append(self._peers[name])
        if name in self._peers:
            self._peers[name].credit_rows = credit
        return is_new

    def set_alive(self, names: Collection[str]) -> list[Routed[Owner]]:
        """Forget the instances that have no lease. Returns their steps, to `retry` or not."""
        self._alive = names
        lost = []
        for peer in [peer for peer in self._peers.values() if peer.name not in names]:
            for step in self._forget(peer):
                step.attempt += 1
                lost.append(step)
        return lost

    def retry(self, steps: list[Routed[Owner]]) -> None:
        for step in reversed(steps):
            self._queue(step).appendleft(step)

    def remove(self, name: str) -> None:
        """The instance left or reconnected. Its steps go out again, through no fault of theirs."""
        if (peer := self._peers.get(name)) is not None:
            self.retry(self._forget(peer))

    def finish(self, name: str, step_id: int) -> Routed[Owner] | None:
        """The step that a result is for, or None if that step has been taken back."""
        peer = self._peers.get(name)
        if peer is None or (step := peer.outstanding.pop(step_id, None)) is None:
            return None
        peer.outstanding_rows -= step.rows
        if step is peer.suspect:
            peer.suspect = None
        return step

    def assign(self) -> dict[str, list[Routed[Owner]]]:
        """Hand out all that there is credit for: a batch at a time, to the least loaded."""
        assigned: dict[str, list[Routed[Owner]]] = {}
        for model, queues in self._waiting.items():
            for version, queue in queues.items():
                while queue and (peer := self._choose(model, version, queue[0])):
                    if steps := list(self._fill(peer, queue)):
                        assigned.setdefault(peer.name, []).extend(steps)
        return assigned

    def _choose(self, model: str, version: int | None, head: Routed[Owner]) -> _Peer[Owner] | None:
        able = (
            peer
            for peer in self._peers_by_model.get(model, ())
            if peer.outstanding_rows < peer.credit_rows
            and (peer.is_default if version is None else peer.version == version)
            and (head.attempt == 1 or peer.suspect is None)
        )
        return min(able, key=lambda peer: (peer.outstanding_rows, peer.last_turn), default=None)

    def _fill(self, peer: _Peer[Owner], queue: deque[Routed[Owner]]) -> Iterator[Routed[Owner]]:
        limit = min(peer.credit_rows, peer.outstanding_rows + peer.batch_rows)
        while queue and peer.outstanding_rows < limit:
            if queue[0].attempt > 1 and peer.suspect is not None:
                return
            step = queue.popleft()
            if self._is_wanted(step.owner):
                # A new id each time, so that a late result of an earlier sending matches nothing.
                step.id = peer.last_turn = next(self._ids)
                peer.outstanding[step.id] = step
                peer.outstanding_rows += step.rows
                if step.attempt > 1:
                    peer.suspect = step
                yield step

    def _forget(self, peer: _Peer[Owner]) -> list[Routed[Owner]]:
        del self._peers[peer.name]
        self._peers_by_model[peer.model].remove(peer)
        return list(peer.outstanding.values())

    def _queue(self, step: Routed[Owner]) -> deque[Routed[Owner]]:
        try:
            return self._waiting[step.model][step.version]
        except KeyError:
            return self._waiting.setdefault(step.model, {}).setdefault(step.version, deque())
