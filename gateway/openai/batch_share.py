"""How much of a model's capacity OpenAI batches may use, and how they divide it. It does no IO."""

import math

from ...broker.fleet.view import FleetView
from ...broker.openai.batches import LeaseStatus
from ...core.config import ModelConfig

#: How long a batch goes on submitting while another waits for its turn.
TURN_S = 10.0
#: How many streams a decoupled model is taken to run at once, if it has no max_batch_size.
_USUAL_STREAMS = 8


def queue_share(view: FleetView, config: ModelConfig, configured: int | None) -> int:
    """How many rows all OpenAI batches together may have queued or running in this model.

    The limit keeps other callers from waiting behind them. `configured` is the model's
    `batch_concurrency`, in rows for each instance. The default is two of the model's own batches,
    one running and one queued. A streaming model's is 3/4 of its places, so that some stay free.
    """
    streaming_shares, other_shares = [], [1]
    for model, instances in view.needed_instances(config.name, None, ()):
        if model.decoupled or model.iteration:
            rows = max(1, (model.max_batch_size or _USUAL_STREAMS) * 3 // 4)
            streaming_shares.append((configured or rows) * len(instances))
        else:
            rows = 2 * (model.batching.max_rows if model.batching.merges else 1)
            other_shares.append((configured or rows) * len(instances))
    # In an ensemble, streaming steps hold their places longest, so the smallest of them sets the
    # limit. If none streams, the limit must be high enough to fill the largest step's batches.
    return min(streaming_shares, default=max(other_shares))


class BatchTurn:
    """One batch's part of its model's share.

    A batch needs room for a whole call. If the share has too little for all, they take turns.
    """

    def __init__(self) -> None:
        #: Since when this batch has had its turn while another waits. Infinite if that is not so.
        self._contested_since_s = math.inf
        #: The batch is to go behind the others, once its calls have ended.
        self.is_over = False
        #: The batch is to go behind the others without waiting for its calls, since one that the
        #: model has postponed may take hours.
        self.is_overdue = False

    def rows(self, share: int, call_rows: int, standing: LeaseStatus, now_s: float) -> int:
        """How many rows the batch may have under way now. Also updates `is_over` and `is_overdue`.

        `share` is from `queue_share`, and `call_rows` is the most rows that one call has.
        """
        batches_at_once = min(standing.sharers, max(1, share // call_rows))
        has_turn = standing.ahead < batches_at_once
        is_contested = has_turn and standing.sharers > batches_at_once
        self._contested_since_s = min(self._contested_since_s, now_s) if is_contested else math.inf
        contested_s = now_s - self._contested_since_s
        self.is_over = contested_s >= TURN_S
        self.is_overdue = contested_s >= 2 * TURN_S
        return max(1, share // batches_at_once) if has_turn and not self.is_over else 0
