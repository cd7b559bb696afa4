"""The requests whose callers wait, and the ways in which one can end with no response."""

import asyncio
import copy
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

from msgspec import Struct
from msgspec.structs import replace

from ..broker.queue.admit_log import lost
from ..broker.queue.producer import QueueProducer
from ..broker.queue.routing import Admission
from ..broker.telemetry import statistics
from ..core.errors import BatchlineError, DeadlineExceeded, queue_timeout
from ..core.messages import Request, Result, failure
from ..core.normalize import Layout
from .coalescer import Coalescer
from .lending import LentRequest

TIMER_SLACK_S = 0.001
NOT_KEPT = Request("", "", {})

#: Is given each of a request's responses, on the loop. Any error comes as the final one.
Receiver: TypeAlias = Callable[[Result], None]
#: A request, why it goes, and whether only if it is still waiting, as at a queue timeout.
_Withdrawal: TypeAlias = tuple[Admission, str, bool]


class Pending(Struct, eq=False):
    """A request whose caller awaits its responses."""

    owner: "PendingRequests"
    key: str
    receiver: Receiver
    #: Kept if it may share an entry or is lent, since it may then have to be sent again plainly.
    #: Any other is `NOT_KEPT`.
    request: Request
    #: The deadline, on the loop's clock.
    due_s: float = math.inf
    timers: Sequence[asyncio.TimerHandle] = ()
    #: The request has been checked, and is on its way to Redis or beyond.
    is_accepted: bool = False
    #: Set if its entry refers to blocks of the channel's arena.
    lent: LentRequest | None = None
    #: Its entry, which it may share.
    admission: Admission | None = None
    #: Only requests with the same one can share an entry.
    layout: Layout | None = None
    #: The bytes of its inputs.
    size: int = 0
    #: Its caller may count on its running after the requests that were started before it.
    keeps_order: bool = True

    def cancel(self) -> None:
        """Withdraw the request, unless it has ended. Its receiver hears nothing more."""
        self.owner.abandon(self)

    def deliver(self, result: Result) -> None:
        """A receiver's fault is reported as that of any callback is, and stops no other's."""
        try:
            self.receiver(result)
        except Exception as error:
            context = {"message": "a response's receiver has raised", "exception": error}
            asyncio.get_running_loop().call_exception_handler(context)


class PendingRequests:
    """Owns one channel's pending requests and their timers, and withdraws those that end early.

    `count_unqueued` is given the reason for each that is abandoned before it has an entry.
    """

    def __init__(self, producer: QueueProducer, count_unqueued: Callable[[str], None]) -> None:
        self._producer, self._count_unqueued = producer, count_unqueued
        self._model = producer.keys.model
        self.by_key: dict[str, Pending] = {}
        self.withdrawals: Coalescer[_Withdrawal] = Coalescer(self._withdraw)

    def add(self, key: str, receiver: Receiver, timeout_s: float | None) -> Pending:
        pending = self.by_key[key] = Pending(self, key, receiver, NOT_KEPT)
        if timeout_s:
            loop = asyncio.get_running_loop()
            pending.due_s = loop.time() + timeout_s
            pending.timers = (loop.call_later(timeout_s, self._expire, pending, timeout_s),)
        return pending

    def rename(self, pending: Pending, key: str) -> None:
        """From now on, the request is another to Redis, with no entry yet."""
        del self.by_key[pending.key]
        self.by_key[key], pending.key, pending.admission = pending, key, None

    def limit_wait(self, pending: Pending, admission: Admission) -> None:
        """Withdraw the request if it has not started within its queue timeout."""
        if wait_s := admission.queue_timeout_s:
            timer = asyncio.get_running_loop().call_later(wait_s, self._time_out, admission)
            pending.timers = (*pending.timers, timer)

    def has_accepted_any(self) -> bool:
        return any(pending.is_accepted for pending in self.by_key.values())

    def forget(self, pending: Pending) -> None:
        del self.by_key[pending.key]
        pending.request, pending.lent = NOT_KEPT, None
        if pending.timers:
            for timer in pending.timers:
                timer.cancel()
            pending.timers = ()

    def fail(self, key: str, error: Exception) -> None:
        if (pending := self.by_key.get(key)) is not None:
            self.abandon(pending)
            # A copy, because callers must not share a traceback.
            pending.deliver(failure(cast(BatchlineError, copy.copy(error))))

    def fail_accepted(self, error: BatchlineError) -> None:
        for key in [key for key, pending in self.by_key.items() if pending.is_accepted]:
            self.fail(key, error)

    def lose_calls_after(self, last_call: int) -> None:
        for key, pending in list(self.by_key.items()):
            if pending.admission and pending.admission.call > last_call:
                self.fail(key, lost(self._model))

    def abandon(self, pending: Pending) -> None:
        if pending.key not in self.by_key:
            return
        self.forget(pending)
        is_late = asyncio.get_running_loop().time() >= pending.due_s - TIMER_SLACK_S
        reason = statistics.REJECTED if is_late else statistics.CANCELED
        if (admission := pending.admission) is None:
            if pending.is_accepted:
                self._count_unqueued(reason)
        elif admission.entry is None:
            admission.abandoned += ((pending.key, reason),)
        else:
            self.take_back(admission, pending.key, reason)

    def take_back(self, admission: Admission, key: str, reason: str) -> None:
        # A shared entry stays for its other members, and its consumer is told.
        own = replace(admission, key=key, queue="") if admission.members else admission
        self.withdrawals.add((own, reason, False))

    def _expire(self, pending: Pending, timeout_s: float) -> None:
        late = DeadlineExceeded(f"model {self._model!r}: no answer within {timeout_s:g} s")
        self.fail(pending.key, late)

    def _time_out(self, admission: Admission) -> None:
        if admission.entry is not None:
            self.withdrawals.add((admission, statistics.REJECTED, True))
        elif admission.key in self.by_key:  # The request is still on its way to Redis.
            asyncio.get_running_loop().call_later(0.005, self._time_out, admission)

    async def _withdraw(self, items: list[_Withdrawal]) -> None:
        items = [item for item in items if item[0].entry is not None]
        timed_out = queue_timeout(f"model {self._model!r}")
        try:
            verdicts = await self._producer.withdraw(items)
        except BatchlineError as error:
            # A second call could not tell a request that has started from one that this call has
            # withdrawn, for which no answer would ever come.
            for admission, _, _ in items:
                self.fail(admission.key, error)
            return
        for (admission, _, _), withdrawn in zip(items, verdicts, strict=True):
            if withdrawn:
                admission.entry = None
                self.fail(admission.key, timed_out)
