"""Decides how much work an instance takes: from its queues, and from coordinators."""

from ...broker.queue.delivery import QueueKind, RankedQueue
from ...core.config import ModelConfig
from .batcher import Batcher
from .pace import Pace
from .places import Places
from .prefetch import PrefetchDepth
from .sequences import Sequences
from .slot_batcher import SlotBatcher
from .task import Task

#: How many steps a quick model with no batching may hold, so that it never waits for its next.
#: Steps cannot be given back, so a series of them has no more than half of these.
_HELD_STEPS = 8


class Capacity:
    """Says how many requests to read from each queue, and how much credit to grant coordinators.

    It goes by what the instance's batcher and sequences hold, and by its model's pace.
    """

    def __init__(
        self,
        config: ModelConfig,
        batcher: Batcher[Task] | SlotBatcher[Task] | Places,
        sequences: Sequences | None,
        pace: Pace,
    ) -> None:
        self._config = config
        self._batcher = batcher
        self._sequences = sequences
        self._pace = pace
        self._merges = config.batching.merges or isinstance(batcher, Places)
        self.depth = PrefetchDepth(config)
        #: Nothing more is taken, apart from the requests of the sequences that are held.
        self.draining = False
        #: With priority levels, the rows of other models' calls that came since the batcher last
        #: began a batch, or chose to wait for more.
        self.new_call_rows = 0
        #: Whether a sequence's start has come since then.
        self.has_new_start = False
        #: Other instances run this version of the model, or may.
        self.is_one_of_several = True

    @property
    def batch_rows(self) -> int:
        """How many rows a coordinator should send at a time: a batch, a series, or one row."""
        if self._merges:
            return self._config.batching.max_rows
        return _HELD_STEPS // 2 if self._config.takes_cohorts and self._pace.is_light else 1

    def wanted(self, queue: RankedQueue) -> int:
        """How many more requests to read from this queue."""
        if self.draining and queue.kind is not QueueKind.OWN:
            return 0
        if (sequences := self._sequences) is None:
            # With priority levels, only new calls count against the retry queue, whose rank is 0:
            # a low priority that is kept waiting must not stop retries and calls from being read.
            has_enough_calls = self.new_call_rows >= self._config.batching.max_rows
            if has_enough_calls and not queue.rank and self._batcher:
                return 0
            assert not isinstance(self._batcher, SlotBatcher)
            return self._batcher.wanted(queue.rank)
        # Only a sequence's first request needs a free slot. Other queues are always read, since
        # they may have the request that ends a sequence and frees its slot.
        free = sequences.free_slots
        if queue.kind is not QueueKind.STARTS:
            return free + len(sequences) + 1
        if not self.is_one_of_several:
            return free
        # A sequence stays where it starts, so each instance must get its turn at a burst of them.
        return 0 if self.has_new_start and self._batcher.is_full() else min(free, 1)

    def credit_rows(self) -> int:
        """How many rows of steps each coordinator may have here."""
        config = self._config
        if self.draining or config.stateful:  # Stateful steps come through Redis, in order.
            return 0
        if isinstance(self._batcher, Places):
            # At least one row, or requests from Redis would take every place that becomes free.
            return max(1, self._batcher.free_rows)
        if config.decoupled:
            return self.batch_rows
        if config.batching.merges:  # Twice what runs, so that the next arrives meanwhile.
            return 2 * self.depth.batches * self.batch_rows
        # With no batching, steps wait here to hide the round trip. A quicker model holds more.
        if config.max_attempts == 1 or not self._pace.is_brief:
            return 1
        return 2 if self._pace.is_slow else _HELD_STEPS
