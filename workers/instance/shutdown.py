"""The stages by which an instance stops. `ControlChannel` lists its supervisor's orders."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ...broker.queue.backlog import read_backlog
from ...broker.queue.session import QueueSession
from ..backends.base import Backend
from ..scheduling.scheduler import InstanceScheduler
from ..spec import ControlChannel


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
        #: When this instance heard of the unload, on Redis's clock.
        self._unloaded_s = 0.0

    @property
    def is_waiting(self) -> bool:
        return self._held_at_close is not None or self._finishing

    def obey(self, order: str, body: Any) -> None:
        if order == "finish":
            self._finishing = True
            self._ensembles = body
            self._unloaded_s = self._queue.broker.now()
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
        """Whether the unloaded model's queues have requests, or an ensemble above it may be running
        one from before the unload, which may have yet to reach this step.

        Redis shows only that the ensemble holds some request, and the age of its oldest, which may
        be another that still waits.
        """
        broker = self._queue.broker
        for ensemble in self._ensembles:
            under_way = broker.retry(
                partial(read_backlog, broker, ensemble), lambda: self._control.ended
            )
            if under_way.held and under_way.oldest_s >= broker.now() - self._unloaded_s:
                return True
        return self._queue.has_backlog()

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
