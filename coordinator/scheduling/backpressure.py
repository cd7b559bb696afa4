"""Decides how many of an ensemble's requests to take, so that one slow model holds up no others.

Requests stay in Redis while many steps wait here, which bounds a coordinator's memory. But the
next request may want only outputs that the slow model has no part in. So if the queue is stuck,
the coordinator reads on, and moves the requests that must wait into their branch's own queue.
"""

import hashlib
import math
from collections.abc import Iterable

from ...core.messages import Request
from .context import Run
from .plan import Ensemble
from .router import Router

#: How many steps may wait for the models that a request needs, before it is left in Redis.
MAX_BACKLOG = 64
#: The same for a model behind a `when`. Which requests need it is known only once they have begun.
_MAX_CONDITIONAL_STEPS, _MAX_CONDITIONAL_BYTES = 2048, 256 * 2**20
#: A queue whose first request may have waited this long is stuck.
_STUCK_S = 0.1
#: A branch may always have this many requests in flight, so that no other branch can starve it.
_LEAST_SHARE = 8


def branches(ensemble: Ensemble) -> dict[str, frozenset[str]]:
    """The sets of models that a request may need, smallest first, each under a name for its queue.

    There are none if all requests need the same models, or must keep their sequences' order.
    """
    sets = {ensemble.needs(()), *(ensemble.needs([name]) for name in ensemble.config.outputs)}
    if len(sets) == 1 or ensemble.config.stateful:
        return {}
    named = {hashlib.sha256(" ".join(sorted(s)).encode()).hexdigest()[:16]: s for s in sets}
    return dict(sorted(named.items(), key=lambda item: (len(item[1]), item[0])))


class Backpressure:
    """For one ensemble. Steps of a worse `rank` than the one that is asked about do not count."""

    def __init__(self, ensemble: Ensemble, router: Router[Run]) -> None:
        self._ensemble, self._router = ensemble, router
        self.branches = branches(ensemble)
        #: When the latest request that was read, not counting branches' queues, was enqueued.
        self.read_up_to_s = -math.inf

    def room(self, rank: int, now_s: float) -> int:
        """How many requests to read from the ensemble's ordinary queues."""
        if self.branches and now_s - self.read_up_to_s > _STUCK_S:
            return MAX_BACKLOG - min(self._backlog(needs, rank) for needs in self.branches.values())
        return MAX_BACKLOG - self._backlog(self._ensemble.leaves, rank)

    def room_in(self, branch: str, rank: int, in_flight: int) -> int:
        """How many to read from a branch's queue. Its limit is higher than that for new requests,
        which therefore line up behind it.
        """
        room = 2 * MAX_BACKLOG - self._backlog(self.branches[branch], rank)
        return max(room, _LEAST_SHARE - in_flight)

    def branch_to_wait_in(self, request: Request, rank: int) -> str | None:
        """None if a new request may begin. A model's call always may: its caller has begun."""
        needs = self._ensemble.needs(request.outputs)
        if request.callers or self._backlog(needs, rank) < MAX_BACKLOG:
            return None
        return next((name for name, models in self.branches.items() if needs <= models), None)

    def _backlog(self, models: Iterable[str], rank: int) -> int:
        total = 0
        for model in models:
            waiting = self._router.waiting(model, rank)
            if waiting > 1 and model not in self._ensemble.unconditional:
                size = waiting * self._router.step_bytes(model)
                share = max(waiting / _MAX_CONDITIONAL_STEPS, size / _MAX_CONDITIONAL_BYTES)
                waiting = min(waiting, int(MAX_BACKLOG * share))
            total += waiting
        return total
