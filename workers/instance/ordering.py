"""`preserve_ordering`: holds an answer back while an earlier request is unanswered anywhere."""

import itertools
from typing import TypeAlias

from ...broker.queue.delivery import QueueOrigin, RankedQueue
from ...broker.queue.session import QueueSession
from ...core.messages import Result
from ..scheduling.batcher import LOOKAHEAD_BATCHES
from ..scheduling.task import Task

#: How soon to look again at what is held back.
RECHECK_S = 0.002

QueuedOutcome: TypeAlias = tuple[QueueOrigin, Result, Task | None]


class Orderer:
    """Owns the outcomes that are ahead of their turn, by queue and entry."""

    def __init__(self, queue: QueueSession) -> None:
        self._queue = queue
        self._held: dict[tuple[str, bytes], QueuedOutcome] = {}

    def __len__(self) -> int:
        return len(self._held)

    def has_room_for(self, queue: RankedQueue, batch_rows: int) -> bool:
        """Retries and other models' calls are always read, since all may wait for them."""
        return queue.unblocks_order or len(self) < LOOKAHEAD_BATCHES * batch_rows

    def release(self, outcomes: list[QueuedOutcome]) -> list[QueuedOutcome]:
        """Take these in, and return all that may be committed now, in order. Each is for
        one request, since a model that preserves order forms no cohorts.
        """
        released = []
        for outcome in outcomes:
            [delivery] = outcome[0].deliveries
            if delivery.request.callers:  # An earlier call may be the very one that waits for it.
                released.append(outcome)
            else:
                self._held[delivery.queue, delivery.entry] = outcome
        for queue in {queue for queue, _ in self._held}:
            # Entries are delivered in order, so all that came earlier are pending or answered.
            held = {entry for held_queue, entry in self._held if held_queue == queue}
            limit = len(held) + 1
            pending = self._queue.pending(queue, limit)
            keys = self._queue.keys
            if keys.plain(queue) != keys.retry and self._queue.has_retries():
                continue  # Retries were taken back, so they came earlier still.
            ours = list(itertools.takewhile(held.__contains__, pending))
            if len(pending) < limit:  # The rest were taken from us. Their commit clears them.
                ours += held.difference(pending)
            released += [self._held.pop((queue, entry)) for entry in ours]
        return released
