"""`preserve_ordering`: holds an answer back while an earlier request is unanswered anywhere."""

import itertools
from typing import TypeAlias

from ...broker.queue.delivery import QueueOrigin, RankedQueue
from ...broker.queue.session import QueueSession
from ...core.messages import Result
from ..scheduling.batcher import LOOKAHEAD_BATCHES
from ..scheduling.task import Task

#: How often to ask Redis whether the answers that are held back may go.
RECHECK_S = 0.002

QueuedOutcome: TypeAlias = tuple[QueueOrigin, Result, Task | None]


class Orderer:
    """Owns the outcomes that wait for earlier requests' answers, by queue and entry id."""

    def __init__(self, queue: QueueSession) -> None:
        self._queue = queue
        self._held: dict[tuple[str, bytes], QueuedOutcome] = {}

    def __len__(self) -> int:
        return len(self._held)

    def has_room_for(self, queue: RankedQueue, batch_rows: int) -> bool:
        """Whether to read more from this queue. Retries and other models' calls are always read,
        since every answer that is held may be waiting for one of them.
        """
        return queue.unblocks_order or len(self) < LOOKAHEAD_BATCHES * batch_rows

    def release(self, outcomes: list[QueuedOutcome]) -> list[QueuedOutcome]:
        """Take these in, and return all that may be committed now, in order. Each is for
        one request, since a model that preserves order forms no cohorts.
        """
        released = []
        for outcome in outcomes:
            [delivery] = outcome[0].deliveries
            # Another model's call is never held, since an earlier request may be waiting for it.
            if delivery.request.callers:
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
                continue  # A retry was delivered once before, so it counts as earlier than these.
            due = list(itertools.takewhile(held.__contains__, pending))
            if len(pending) < limit:
                # This is the whole pending list, so an entry that it lacks was taken back from
                # this instance. Its commit will publish nothing, and only clears it away.
                due += held.difference(pending)
            released += [self._held.pop((queue, entry)) for entry in due]
        return released
