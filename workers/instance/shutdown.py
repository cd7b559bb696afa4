"""The stages by which an instance stops. `ControlChannel` lists its supervisor's orders."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ...broker.queue.backlog import read_backlog
from ...broker.queue.session import QueueSession
from ..backends.base import Backend
from ..scheduling.scheduler import InstanceScheduler
from ..spec import ControlChannel

#: How much of its time to leave an unloaded step gives to its ensembles' requests. They may not
#: need it any more, and an instance that is killed cannot call its model's `finalize`.
_SHARE_FOR_ENSEMBLES = 0.8
#: If no coordinator has held any of an ensemble's requests for this long, they are jobs that wait
#: for a later load.
_UNSERVED_S = 2.0


class Shutdown:
    """Owns what the instance still has to wait for, after an order to close, finish or drain."""

    def __init__(
        self,
        backend: Backend[Any, Any],
        control: ControlChannel,
        queue: QueueSession,
        scheduler: InstanceScheduler,
    ) -> None:
        self._backend, self._control = backend, control
        self._queue, self._scheduler = queue, scheduler
        #: Entries held when intake closed; None before that, and once all of them are answered.
        self._held_at_close: set[tuple[str, bytes]] | None = None
        #: The model is being unloaded, so the instance drains once no more work can come.
        self._finishing = False
        #: The ensembles of which that model is a step, or has been.
        self._ensembles: Sequence[str] = ()
        #: On Redis's clock: when this instance heard of the unload, and stops waiting for them.
        self._unloaded_s = self._waits_until_s = 0.0
        #: When a coordinator was last seen to hold a request of such an ensemble.
        self._last_held_s = 0.0

    @property
    def is_waiting(self) -> bool:
        return self._held_at_close is not None or self._finishing

    def obey(self, order: str, body: Any) -> None:
        if order == "finish":
            self._finishing = True
            self._ensembles, timeout_s = body
            self._unloaded_s = self._last_held_s = self._queue.broker.now()
            self._waits_until_s = self._unloaded_s + _SHARE_FOR_ENSEMBLES * timeout_s
        elif order == "drain":
            self._drain()
        else:  # "close"
            self._close_intake()

    def advance(self, *, is_idle: bool) -> None:
        """Go on to the next stage if this one is over."""
        if self._held_at_close is not None and self._held_at_close.isdisjoint(self._queue.held):
            self._held_at_close = None
            self._scheduler.skips_queue_delay = False
            self._control.send("closed", self._backend.calls_models)
        if self._finishing and is_idle and not self._may_get_more_work():
            self._drain()

    def _may_get_more_work(self) -> bool:
        """Whether the unloaded model's queues have requests, or an ensemble above it has one from
        before the unload, which may have yet to reach this step.
        """
        return self._is_needed_by_an_ensemble() or self._queue.has_backlog()

    def _is_needed_by_an_ensemble(self) -> bool:
        broker = self._queue.broker
        if (now_s := broker.now()) >= self._waits_until_s:
            return False
        backlogs = [
            broker.retry(partial(read_backlog, broker, ensemble), lambda: self._control.ended)
            for ensemble in self._ensembles
        ]
        older = [each for each in backlogs if each.oldest_s > broker.now() - self._unloaded_s]
        if any(each.held for each in older):
            self._last_held_s = now_s
        return bool(older) and now_s < self._last_held_s + _UNSERVED_S

    def _close_intake(self) -> None:
        """Leave new requests to others, but go on serving steps and other models' calls."""
        if self._backend.spec.is_default and not self._backend.config.stateful:
            self._queue.read_only_retries()
        self._held_at_close = set(self._queue.held)
        self._scheduler.skips_queue_delay = True

    def _drain(self) -> None:
        self._scheduler.capacity.draining = True
        self._finishing = False
        self._queue.prefetcher.withdraw()
