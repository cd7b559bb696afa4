"""Decides which of an ensemble's requests begin, so that one slow model holds up no others.

Requests stay in Redis while many steps wait here, which bounds a coordinator's memory. But the
next request may want only outputs that the slow model has no part in. So in an ensemble that has
such outputs, the coordinator reads on, and sets aside the requests that must wait.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

from ...broker.queue.delivery import QueueDelivery
from ...core.scheduling import rank
from ...core.tenants import Turns
from .plan import Ensemble
from .router import Router

#: How many steps may wait for the models that a request needs, before it has to wait itself.
MAX_BACKLOG = 64
#: What counts as a full backlog for a model behind a `when`. It is larger because nobody knows
#: whether a request needs that model until it has begun, so a full backlog holds up all that might.
_MAX_CONDITIONAL_STEPS, _MAX_CONDITIONAL_BYTES = 2048, 256 * 2**20
MAX_SET_ASIDE = 100_000
#: A tenant with no work waiting may begin one request whatever the backlog, as long as fewer than
#: this many tenants have work waiting.
_MAX_TENANTS = 2 * MAX_BACKLOG
_ANY_RANK = 2**31

#: The rank of a line's requests, and the models that they need.
_LineKey: TypeAlias = tuple[int, frozenset[str]]


class _Line:
    """Requests that are set aside and need the same models, in the order of their turns."""

    def __init__(self) -> None:
        #: By token, each with the number of its arrival.
        self.requests: dict[str, tuple[int, QueueDelivery]] = {}
        self.tenants: Counter[str] = Counter()
        #: A heap of (turn, arrival, token). `remove` leaves its item here, for `first` to skip.
        self._order: list[tuple[float, int, str]] = []
        self._turns = Turns()

    def add(self, arrival: int, delivery: QueueDelivery, weight: float) -> None:
        tenant = delivery.request.tenant
        self.requests[delivery.token] = arrival, delivery
        self.tenants[tenant] += 1
        turn = self._turns.take(tenant, delivery.count / weight)
        heapq.heappush(self._order, (turn, arrival, delivery.token))

    def first(self) -> tuple[int, QueueDelivery]:
        while True:
            _, arrival, token = self._order[0]
            if (found := self.requests.get(token)) and found[0] == arrival:
                return found
            heapq.heappop(self._order)

    def pop(self) -> QueueDelivery:
        _, delivery = self.first()
        self._turns.start(heapq.heappop(self._order)[0])
        del self.requests[delivery.token]
        self._decrement_tenant(delivery.request.tenant)
        return delivery

    def remove(self, token: str) -> tuple[int, QueueDelivery]:
        arrival, delivery = self.requests.pop(token)
        tenant = delivery.request.tenant
        if self._decrement_tenant(tenant):
            self._turns.forget(tenant)
        return arrival, delivery

    def _decrement_tenant(self, tenant: str) -> bool:
        """True if that was the tenant's last request here."""
        self.tenants[tenant] -= 1
        if is_last := not self.tenants[tenant]:
            del self.tenants[tenant]
        return is_last


class Backpressure:
    """Owns one ensemble's requests that are set aside, in a line for each rank and set of models.

    Where the ensemble has priorities, steps of a worse rank are no part of a request's backlog.
    """

    def __init__(self, ensemble: Ensemble, router: Router) -> None:
        self._ensemble, self._router = ensemble, router
        self._queueing = ensemble.config.queueing
        #: The different sets of models that single outputs need.
        self._branches = {ensemble.needs([name]) for name in ensemble.config.outputs}
        self._branches.discard(frozenset())  # An output that is only an input needs none.
        #: Whether to read on past a request that must wait. If not, all that are read begin.
        self._sets_aside = len(self._branches) > 1 and not ensemble.config.stateful
        self._lines: dict[_LineKey, _Line] = {}
        self._has_tenants = False
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return sum(len(line.requests) for line in self._lines.values())

    def room(self, queue_rank: int) -> int:
        """How many more requests to read from a queue of this rank."""
        queue_rank = queue_rank if self._queueing.levels else _ANY_RANK
        if self._sets_aside and len(self) < MAX_SET_ASIDE:
            return max(self._room_for(models, queue_rank) for models in self._branches)
        return self._room_for(self._ensemble.leaves, queue_rank)

    def room_for_others(self) -> tuple[set[str], int]:
        """The tenants that have work waiting here, and how many others may add a request each."""
        tenants = self._router.tenants(self._ensemble.leaves)
        for line in self._lines.values():
            tenants.update(itertools.islice(line.tenants, _MAX_TENANTS))
        return tenants, _MAX_TENANTS - len(tenants)

    def let_begin(self, arrived: list[QueueDelivery]) -> list[QueueDelivery]:
        """Of these and of those that were set aside, the requests that may begin now."""
        if not self._sets_aside:
            return arrived
        begun = [delivery for delivery in arrived if not self._line_up(delivery)]
        # For each model, the steps that this call's requests will add. The router has none yet.
        added: Counter[str] = Counter()
        tenants = self._router.tenants(self._ensemble.leaves) if self._has_tenants else set()
        while ready := self._ready_line(added) or self._line_of_other_tenant(tenants):
            delivery = self._lines[ready].pop()
            if not self._lines[ready].requests:
                del self._lines[ready]
            begun.append(delivery)
            tenants.add(delivery.request.tenant)
            _, models = ready
            added.update(dict.fromkeys(models, delivery.count))
        return begun

    def withdraw(self, tokens: Iterable[str] | None = None) -> list[QueueDelivery]:
        """Take these requests out of their lines, or else all, in the order in which they came."""
        gone: list[tuple[int, QueueDelivery]] = []
        for line in self._lines.values():
            chosen = list(line.requests) if tokens is None else line.requests.keys() & set(tokens)
            gone += map(line.remove, chosen)
        self._lines = {key: line for key, line in self._lines.items() if line.requests}
        return [delivery for _, delivery in sorted(gone)]

    def _line_up(self, delivery: QueueDelivery) -> bool:
        """Put a request in its line. Returns False if it must begin at once instead: a running
        model is waiting for it, or the line already has a request with its token.
        """
        request = delivery.request
        level = self._queueing.level(request.priority)
        key = (rank(level) if level else _ANY_RANK, self._ensemble.needs(request.outputs))
        line = self._lines.get(key) or _Line()
        if request.callers or delivery.token in line.requests:
            return False
        weight = self._ensemble.config.tenants.share(request.tenant).weight
        line.add(next(self._arrivals), delivery, weight)
        self._lines[key] = line
        self._has_tenants |= bool(request.tenant)
        return True

    def _ready_line(self, added: Counter[str]) -> _LineKey | None:
        """The line with the oldest request of the best rank, among those whose models have room.

        The first line in that order has twice the limit, so that requests which need fewer models
        cannot starve it.
        """
        in_order = sorted(self._lines, key=lambda k: (k[0], self._lines[k].first()[0]))
        for place, (line_rank, models) in enumerate(in_order):
            limit = MAX_BACKLOG if place else 2 * MAX_BACKLOG
            if all(self._backlog(model, line_rank) + added[model] < limit for model in models):
                return line_rank, models
        return None

    def _line_of_other_tenant(self, tenants: set[str]) -> _LineKey | None:
        """A line whose next request's tenant is not among `tenants`, who have steps waiting."""
        if self._has_tenants and len(tenants) < _MAX_TENANTS:
            for key, line in self._lines.items():
                if line.first()[1].request.tenant not in tenants:
                    return key
        return None

    def _room_for(self, models: Iterable[str], worst_rank: int) -> int:
        if not self._router.has_waiting:
            return MAX_BACKLOG
        return MAX_BACKLOG - sum([self._backlog(model, worst_rank) for model in models])

    def _backlog(self, model: str, worst_rank: int) -> int:
        """How many steps wait for a model. The count of one behind a `when` is scaled down, so
        that it reaches `MAX_BACKLOG` only at the limits for such models.
        """
        waiting = self._router.waiting(model, worst_rank)
        if waiting < 2 or model in self._ensemble.unconditional:
            return waiting
        size = waiting * self._router.step_bytes(model)
        share = max(waiting / _MAX_CONDITIONAL_STEPS, size / _MAX_CONDITIONAL_BYTES)
        return min(waiting, int(MAX_BACKLOG * share))
