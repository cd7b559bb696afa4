"""Lets a light model's batches share one commit, or one message to their coordinator."""

from collections.abc import Sequence

from ...core.cohorts import MAX_SERIES, SERIES_S
from ...core.config import ModelConfig
from .task import Task


class BatchSeries:
    """Owns the count of the batches that have run one after another, and whose answers wait.

    Sending the answers of a few requests costs more than a light model's call does.

    The scheduler calls `note_start` as it hands out a batch, and `extend` or `end` as one finishes,
    which on a GPU may be the batch before. The loop calls `end` before it sleeps.
    """

    def __init__(self, config: ModelConfig) -> None:
        self._is_allowed = allows_series(config)
        self._merges = config.batching.merges
        self._requests = self._rows = 0
        #: A batch that ends later than this is the last of its series.
        self._ends_s = 0.0

    @property
    def is_under_way(self) -> bool:
        """Whether the answers so far should wait for the next batch, if that is due at once."""
        return self._requests > 0

    def note_start(self, batch: Sequence[Task], now_s: float) -> None:
        if batch[0].alone:  # It may kill the process, and must take no other answers with it.
            self.end()
            self._ends_s = 0.0
        elif not self.is_under_way:
            self._ends_s = now_s + SERIES_S

    def extend(self, ended: Sequence[Task], most_rows: int, now_s: float) -> None:
        """A light batch has ended, and other requests are waiting.

        As in an instance's credit, a request counts as one row if the model has no batching.
        """
        for task in ended:
            self._requests += task.count
            self._rows += task.rows if self._merges else task.count
        has_room = self._requests < MAX_SERIES and self._rows < most_rows and now_s < self._ends_s
        if not (self._is_allowed and has_room and all(map(can_wait, ended))):
            self.end()

    def end(self) -> None:
        self._requests = self._rows = 0


def can_wait(task: Task) -> bool:
    """Whether a finished request comes to no harm if the next batch turns out slow."""
    return not (
        task.deadline_s
        or task.request.tenant
        or task.request.callers  # The next batch may call the model that waits for this answer.
    )


def must_await_commits(config: ModelConfig) -> bool:
    """Whether a batch may not start until the one before it has been committed."""
    return (
        config.queueing.preserves_order  # An answer's turn depends on what Redis has pending.
        or config.max_attempts == 1  # A crash must not cost the batch before its only attempt.
    )


def allows_series(config: ModelConfig) -> bool:
    return not (
        must_await_commits(config)
        or config.stateful  # A crash must not lose the answer of a step that has been applied.
        or config.batching.preferred_rows  # Its batches are small by choice.
        # Priorities and adaptive batching need a read before each batch, which a series skips.
        or config.queueing.levels
        or config.batching.adaptive
    )
