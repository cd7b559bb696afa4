"""What an instance's loop expects of whatever runs its batches."""

import math
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from ...broker.queue.delivery import QueueDelivery
from ...core.messages import Result
from ...transport.steps import StepOrigin
from ..scheduling.places import Places
from ..scheduling.task import Task


class Progress(Struct):
    """What a runner has to report: a batch that has ended, or responses of streams."""

    tasks: Sequence[Task]
    results: Sequence[Result]
    #: For a batch that has ended: when it started, or on a GPU when the batch before it ended, if
    #: that was later. None for responses of streams.
    started_s: float | None = None
    #: The ensembles' steps that now stream, so that their coordinators may send more.
    launched: Sequence[StepOrigin] = ()
    #: The members of a series for which there was no time. They go back to the batcher.
    unstarted: Task | None = None


class Runner:
    """Owns the batches that have started. The defaults suit one that ends each within `run`."""

    #: Whether the loop stands still while the model computes.
    blocks_loop = True
    #: The batcher to use, if requests join a batch that is under way.
    places: Places | None = None

    def host(self, loop: Callable[[], None]) -> None:
        """Run the instance's loop, on whichever thread this runner leaves to it."""
        loop()

    def run(self, batch: list[Task], now_s: float) -> Sequence[Progress]:
        """Start a batch. Returns what has ended by then, which may be that batch itself."""
        raise NotImplementedError

    def collect(self, now_s: float) -> Sequence[Progress]:
        """What has ended since the last call."""
        return ()

    def make_way_for(self, batch: list[Task]) -> Sequence[Progress]:
        """End whatever must be answered before this batch starts."""
        return ()

    def can_start(self, *, is_full: bool) -> bool:
        """`is_full` is whether the next batch has nothing to gain by waiting."""
        return True

    def wants_requests(self) -> bool:
        """False while more requests would only wait here, when another instance could run them."""
        return True

    def is_busy(self) -> bool:
        return False

    def wake_s(self, now_s: float) -> float:
        """When to `collect` again, at the latest."""
        return math.inf

    # The rest concerns only streams.

    def acknowledge(self, name: str | StepOrigin, count: int) -> None:
        """A stream's reader has taken `count` responses in all. `name` is the request's token, or
        for an ensemble's step, its origin.
        """

    def note_cancellation(self) -> None:
        """Some request has been cancelled, which may be one that is running."""

    def set_contended(self, contended: bool) -> None:
        """Say whether other work is waiting for this instance."""

    def note_sent(self, over: Iterable[QueueDelivery]) -> None:
        """All that was collected has been sent. Those in `over` can take no more responses."""
