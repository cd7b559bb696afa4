"""Lets a light model's small batches share one commit, or one message to their coordinator."""

from collections.abc import Sequence

from ...core.cohorts import MAX_SERIES, SERIES_S
from ...core.config import ModelConfig
from .task import Task


class BatchSeries:
    """Owns the count of the batches that have run one after another, and whose answers wait.

    Sending answers costs more than such a batch does. They wait only for as many rows as could
    have been in their own batch, had the shapes been equal.
    """

    def __init__(self, config: ModelConfig) -> None:
        self._is_allowed = _allows_series(config)
        self._rows, self._ends_s = 0, 0.0
        #: The batch that was last due may kill the process, and must take no answers with it.
        self._is_risky = False

    @property
    def is_under_way(self) -> bool:
        """Whether the answers so far should wait for the next batch, if that is due at once."""
        return self._rows > 0

    def before(self, batch: Sequence[Task]) -> None:
        self._is_risky = batch[0].alone
        if self._is_risky:
            self.end()

    def extend(self, ended: Sequence[Task], batch_rows: int, now_s: float) -> None:
        """A light batch has ended, and other requests are waiting."""
        if not self._rows:
            self._ends_s = now_s + SERIES_S
        self._rows += sum(task.rows for task in ended)
        is_over = self._rows >= min(MAX_SERIES, batch_rows) or now_s > self._ends_s
        # The next batch may call the very model that waits for one of these answers.
        is_awaited = any(task.request.callers for task in ended)
        if is_over or is_awaited or self._is_risky or not self._is_allowed:
            self.end()

    def end(self) -> None:
        self._rows = 0


def _allows_series(config: ModelConfig) -> bool:
    return not (
        config.max_attempts == 1  # A crash must not cost earlier batches their only attempt.
        or config.stateful  # Nor must it lose the answer of a step that has been applied.
        or config.batching.preferred_rows  # Its batches are small by choice.
        # These go by what is waiting in Redis before each batch.
        or config.queueing.levels
        or config.batching.adaptive
    )
