"""How much of a model its batches may take, and how they divide that. It does no IO."""

import math

from ...broker.fleet.view import FleetView
from ...broker.openai.batches import Standing
from ...core.config import ModelConfig

#: How long a batch goes on submitting while another waits for its turn.
TURN_S = 10.0
#: How many streams a decoupled model is taken to run at once, if it has no max_batch_size.
_USUAL_STREAMS = 8


def queue_share(view: FleetView, config: ModelConfig, configured: int | None) -> int:
    """How many rows of batches may be queued or running for this model.

    Whatever a caller sends waits behind no more than that: one batch besides the one that runs,
    and for streams nothing, since a quarter of their places stay free.
    """
    streaming, others = [], [1]
    for model, instances in view.needed_instances(config.name, None, ()):
        if model.decoupled or model.iteration:
            rows = max(1, (model.max_batch_size or _USUAL_STREAMS) * 3 // 4)
            streaming.append((configured or rows) * len(instances))
        else:
            rows = 2 * (model.batching.max_rows if model.batching.merges else 1)
            others.append((configured or rows) * len(instances))
    # An ensemble's streams hold their places longest. Without any, its widest step must fill.
    return min(streaming, default=max(others))


class BatchTurn:
    """One batch's part of its model's share.

    A batch needs room for a whole call. If the share has too little for all, they take turns.
    """

    def __init__(self) -> None:
        self._began_s = math.inf
        #: The batch is to go behind the others, once its calls have ended.
        self.is_over = False
        #: The batch is to go behind them now: a call that its model has postponed may take hours.
        self.is_overdue = False

    def rows(self, share: int, call_rows: int, standing: Standing, now_s: float) -> int:
        """How many the batch may have under way. `call_rows` is the most that one call has."""
        at_once = min(standing.sharers, max(1, share // call_rows))
        has_turn = standing.ahead < at_once
        is_awaited = has_turn and standing.sharers > at_once
        self._began_s = min(self._began_s, now_s) if is_awaited else math.inf
        self.is_over = now_s - self._began_s >= TURN_S
        self.is_overdue = now_s - self._began_s >= 2 * TURN_S
        return max(1, share // at_once) if has_turn and not self.is_over else 0
