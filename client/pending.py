"""The requests whose callers wait, and the ways in which one can end with no response."""

import asyncio
import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, cast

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

#: A timer may fire this much early, so a request this close to its deadline counts as late.
TIMER_SLACK_S = 0.001
#: Stands in for `Pending.request` when the request is not needed, so that its inputs can be freed.
NOT_KEPT = Request("", "", {})
#: How soon to look again at a request whose queue timeout passed before Redis had admitted it.
_ADMISSION_POLL_S = 0.005

#: Is given each of a request's responses, on the loop. Any error comes as the final one.
Receiver: TypeAlias = Callable[[Result], None]


class _Withdrawal(NamedTuple):
    admission: Admission
    #: The kind of failure that the model's statistics count it as.
    reason: str
    #: Leave the request alone if it has started, as a queue timeout must.
    only_if_waiting: bool


class Pending(Struct, eq=False):
    """A request whose caller awaits its responses."""

    owner: "PendingRequests"
    key: str
    receiver: Receiver
    #: Kept while it waits to be encoded, and afterwards if it shares an entry or is lent, since it
    #: may then have to be sent again. Otherwise, and once it has ended, this is `NOT_KEPT`.
    request: Request
    #: The deadline, on the loop's clock.
    due_s: float = math.inf
    timers: Sequence[asyncio.TimerHandle] = ()
    #: The request has been checked, and is on its way to Redis or beyond.
    is_accepted: bool = False
    #: Set if its entry refers to blocks of the channel's arena.
    lent: LentRequest | None = None
    #: The request's stream entry, which it may share with others. None until it is encoded.
    admission: Admission | None = None
    #: What checking its inputs gave. Only requests with the same layout can share an entry.
    layout: Layout | None = None
    #: The bytes of its inputs.
    size: int = 0
    #: Its caller may count on its running after the requests that were started before it.
    keeps_order: bool = True

    def cancel(self) -> None:
        """Withdraw the request, unless it has ended. Its receiver hears nothing more."""
        self.owner.abandon(self)

    def deliver(self, result: Result) -> None:
        """Call the receiver. If it raises, tell the loop's exception handler and carry on."""
        try:
            self.receiver(result)
        except Exception as error:
            context = {"message": "a response's receiver has raised", "exception": error}
            asyncio.get_running_loop().call_exception_handler(context)


class PendingRequests:
    """Owns one channel's pending requests and their timers, and withdraws those that end early.

    `count_unqueued` counts a request that passed its check but ended before it was encoded, which
    nothing in Redis can count. It is given the reason.
    """

    def __init__(self, producer: QueueProducer, count_unqueued: Callable[[str], None]) -> None:
        self._producer = producer
        self._count_unqueued = count_unqueued
        self._model = producer.keys.model
        self.by_key: dict[str, Pending] = {}
        self.withdrawals: Coalescer[_Withdrawal] = Coalescer(self._send_withdrawals)

    def add(self, key: str, receiver: Receiver, timeout_s: float | None) -> Pending:
        pending = self.by_key[key] = Pending(self, key, receiver, NOT_KEPT)
        if timeout_s:
            loop = asyncio.get_running_loop()
            pending.due_s = loop.time() + timeout_s
            pending.timers = (loop.call_later(timeout_s, self._on_deadline, pending, timeout_s),)
        return pending

    def rename(self, pending: Pending, key: str) -> None:
        """Give the request a new key and no entry, so that it can be sent again as a new one."""
        del self.by_key[pending.key]
        self.by_key[key] = pending
        pending.key = key
        pending.admission = None

    def start_queue_timer(self, pending: Pending, admission: Admission) -> None:
        """Withdraw the request if it has not started within its queue timeout."""
        if wait_s := admission.queue_timeout_s:
            timer = asyncio.get_running_loop().call_later(wait_s, self._on_queue_timeout, admission)
            pending.timers = (*pending.timers, timer)

    def has_accepted_any(self) -> bool:
        return any(pending.is_accepted for pending in self.by_key.values())

    def forget(self, pending: Pending) -> None:
        """Stop tracking a request, and let go of its inputs and timers. Redis is not told."""
        del self.by_key[pending.key]
        pending.request, pending.lent = NOT_KEPT, None
        if pending.timers:
            for timer in pending.timers:
                timer.cancel()
            pending.timers = ()

    def fail(self, key: str, error: Exception) -> None:
        """Abandon the request and give its caller the error, unless it has already ended."""
        if (pending := self.by_key.get(key)) is not None:
            self.abandon(pending)
            # A copy, because callers must not share a traceback.
            pending.deliver(failure(cast(BatchlineError, copy.copy(error))))

    def fail_accepted(self, error: BatchlineError) -> None:
        for key in [key for key, pending in self.by_key.items() if pending.is_accepted]:
            self.fail(key, error)

    def fail_admitted_after(self, last_call: int) -> None:
        """Fail as lost the requests of each admit call after this one. See `AdmitLog`."""
        for key, pending in list(self.by_key.items()):
            if pending.admission and pending.admission.call > last_call:
                self.fail(key, lost(self._model))

    def abandon(self, pending: Pending) -> None:
        """Forget a request that has not ended, and see that it is taken out of Redis."""
        if pending.key not in self.by_key:
            return
        self.forget(pending)
        is_late = asyncio.get_running_loop().time() >= pending.due_s - TIMER_SLACK_S
        reason = statistics.REJECTED if is_late else statistics.CANCELED
        if (admission := pending.admission) is None:
            if pending.is_accepted:
                self._count_unqueued(reason)
        elif admission.entry is None:  # `Channel._admit` withdraws it once the entry has an id.
            admission.abandoned += ((pending.key, reason),)
        else:
            self.withdraw(admission, pending.key, reason)

    def withdraw(self, admission: Admission, key: str, reason: str) -> None:
        # A shared entry must stay for its other members. With no queue named, the script deletes
        # nothing, and only tells the consumer that this key is cancelled.
        own = replace(admission, key=key, queue="") if admission.members else admission
        self.withdrawals.add(_Withdrawal(own, reason, only_if_waiting=False))

    def _on_deadline(self, pending: Pending, timeout_s: float) -> None:
        late = DeadlineExceeded(f"model {self._model!r}: no answer within {timeout_s:g} s")
        self.fail(pending.key, late)

    def _on_queue_timeout(self, admission: Admission) -> None:
        if admission.entry is not None:
            self.withdrawals.add(_Withdrawal(admission, statistics.REJECTED, only_if_waiting=True))
        elif admission.key in self.by_key:  # The request is still on its way to Redis.
            asyncio.get_running_loop().call_later(
                _ADMISSION_POLL_S, self._on_queue_timeout, admission
            )

    async def _send_withdrawals(self, items: list[_Withdrawal]) -> None:
        """Queue timeouts get a call of their own, so that the others' call can be repeated."""
        for only_if_waiting in (True, False):
            alike = (item for item in items if item.only_if_waiting == only_if_waiting)
            if queued := [item for item in alike if item.admission.entry is not None]:
                await self._call_withdraw(queued)

    async def _call_withdraw(self, items: list[_Withdrawal]) -> None:
        timed_out = queue_timeout(f"model {self._model!r}")
        try:
            verdicts = await self._producer.withdraw(items)
        except BatchlineError as error:
            for item in items:
                self.fail(item.admission.key, error)
            return
        for item, withdrawn in zip(items, verdicts, strict=True):
            if withdrawn:
                item.admission.entry = None
                # Only after a queue timeout is the caller still waiting. Otherwise this is a no-op.
                self.fail(item.admission.key, timed_out)
