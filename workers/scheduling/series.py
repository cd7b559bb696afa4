"""Lets a light model's batches share one read and one commit, or one message each way."""

from collections.abc import Sequence

from ...core.cohorts import MAX_SERIES, SERIES_S
from ...core.config import ModelConfig
from .batcher import LOOKAHEAD_BATCHES
from .task import Task

#: A batch that has room for more requests than this shares its costs well enough by itself.
_FEW_REQUESTS = MAX_SERIES // 2


class BatchSeries:
    """Owns the count of the batches that have run one after another, and whose answers wait.

    Getting a few requests, and sending their answers, costs more than a light model's call does.

    The scheduler calls `note_start` as it hands out a batch. As one finishes, which on a GPU may be
    the batch before, it calls `plan`, and `extend` or `end`. The loop calls `end` before it sleeps.
    """

    def __init__(self, config: ModelConfig) -> None:
        self._batching, self._is_allowed = config.batching, _allows_series(config)
        self._may_hold_more = self._is_allowed and not (
            config.batching.pads  # It holds as many already, to sort them by length.
            or config.queueing.has_policies  # These take an instance to hold one batch.
        )
        #: How many batches the instance should take at once, while its model is light.
        self.batches = 1
        self._requests = self._rows = 0
        #: A batch that ends later than this is the last of its series.
        self._ends_s = 0.0

    @property
    def is_under_way(self) -> bool:
        """Whether the answers so far should wait for the next batch, if that is due at once."""
        return self._requests > 0

    def note_start(self, batch: Sequence[Task], now_s: float) -> None:
        if batch[0].alone:  # It may kill the process, and must take no other answers with it.
            self._requests, self._rows, self._ends_s = 0, 0, 0.0
        elif not self.is_under_way:
            self._ends_s = now_s + SERIES_S

    def plan(self, ended: Sequence[Task]) -> None:
        """Set `batches`, taking the requests to come to be like those of this batch."""
        requests, rows = _size(ended)
        if self._batching.merges:
            requests = requests * self._batching.max_rows // rows  # That many fill a batch.
        pays = self._may_hold_more and requests <= _FEW_REQUESTS and all(map(_can_wait, ended))
        self.batches = LOOKAHEAD_BATCHES if pays else 1

    def extend(self, ended: Sequence[Task], most_rows: int, now_s: float) -> None:
        """A light batch has ended, and other requests are waiting."""
        requests, rows = _size(ended)
        self._requests += requests
        self._rows += rows if self._batching.merges else requests
        has_room = self._requests < MAX_SERIES and self._rows < most_rows and now_s < self._ends_s
        if not (self._is_allowed and has_room and all(map(_can_wait, ended))):
            self.end()

    def end(self) -> None:
        self._requests = self._rows = 0


def _size(batch: Sequence[Task]) -> tuple[int, int]:
    """Its requests and its rows."""
    requests = rows = 0
    for task in batch:
        requests, rows = requests + task.count, rows + task.rows
    return requests, rows


def _can_wait(task: Task) -> bool:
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


def _allows_series(config: ModelConfig) -> bool:
    return not (
        must_await_commits(config)
        or config.stateful  # A crash must not lose the answer of a step that has been applied.
        or config.batching.preferred_rows  # Its batches are small by choice.
        # These go by what Redis has before each batch.
        or config.queueing.levels
        or config.batching.adaptive
    )
