"""Ends the calls that nobody wants any more, and those that are part of a deadlock."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass

from ...broker.connection.client import RedisClient, RedisError
from ...broker.fleet.view import FleetView
from ...broker.fleet.waits import CallWait, call_holders, end_wait, exchange_waits
from ...core.errors import BatchlineError, Cancelled, Unavailable
from ..streams import max_streams
from .caller import ModelCall
from .deadlocks import blockers, deadlock_to_break

#: How often each open call is checked for a reason to cancel it.
_CANCEL_CHECK_S = 0.02
#: How often an instance looks for a deadlock, among calls that are at least this old.
_DEADLOCK_CHECK_S = 0.2


@dataclass(eq=False)
class OpenCall:
    """A call that has yet to be answered."""

    call: ModelCall
    #: The instances in the chain of calls that led to this one, including this instance.
    callers: tuple[str, ...]
    #: When the call was made, on Redis's clock.
    since_s: float
    #: Why the call is to end unanswered. Any thread may set it.
    error: BatchlineError | None = None


def error_if_abandoned(call: ModelCall) -> Cancelled | None:
    """The error with which to end a call, if all the requests that it is for are cancelled."""
    if call.tasks and all(task.cancelled for task in call.tasks):
        return Cancelled(f"model {call.model!r}: its caller's request was cancelled")
    return None


class OpenCalls:
    """Owns an instance's open calls, and the thread that looks for deadlocks among instances."""

    def __init__(self, broker: RedisClient, instance: str, view: Callable[[], FleetView]) -> None:
        self._broker = broker
        self._instance = instance
        self._view = view
        self._calls: set[OpenCall] = set()
        #: The deadlock that was last seen: each of its instances, with when it made its call.
        self._suspected: dict[str, float] = {}
        #: When that deadlock was first seen.
        self._suspected_s = 0.0
        #: Whether Redis may have a record of this instance's wait, to delete when that ends.
        self._published = False
        self._closed = threading.Event()
        threading.Thread(target=self._keep_looking, name="deadlocks", daemon=True).start()

    def watch(self, call: OpenCall, done: Callable[[], bool], cancel: Callable[[], object]) -> None:
        """Poll a call until it is `done` or has an error, and then call `cancel` either way.

        Runs on the client's event loop, where it schedules itself again.
        """
        self._calls.add(call)
        call.error = call.error or error_if_abandoned(call.call)
        if done() or call.error:
            self._calls.discard(call)
            cancel()
        else:
            asyncio.get_running_loop().call_later(_CANCEL_CHECK_S, self.watch, call, done, cancel)

    def close(self) -> None:
        self._closed.set()

    def _keep_looking(self) -> None:
        while not self._closed.wait(_DEADLOCK_CHECK_S):
            with contextlib.suppress(RedisError, Unavailable):  # The call itself reports outages.
                self._check_for_deadlock()

    def _check_for_deadlock(self) -> None:
        """Publish this instance's wait, and give up its calls if it must break a deadlock."""
        broker = self._broker
        now_s = broker.now()
        old = [call for call in self._calls.copy() if call.since_s < now_s - _DEADLOCK_CHECK_S]
        calls = _blocking_calls(old)
        if not calls:
            if self._published:
                end_wait(broker, self._instance)
                self._published = False
            return
        oldest = min(calls, key=lambda call: call.since_s)
        model = oldest.call.model
        age_s = now_s - oldest.since_s
        # The call's entry is not known, so ask who holds any entry up to halfway through its wait.
        # That allows it time to have reached Redis, and leaves out calls that are much newer.
        holders = call_holders(broker, model, now_s - age_s / 2)
        blocker_sets = blockers(self._view(), oldest.call, oldest.callers, holders, age_s)
        self._published = True
        waits = exchange_waits(
            broker, self._instance, CallWait(oldest.since_s, now_s, blocker_sets)
        )
        if self._is_confirmed(deadlock_to_break(self._instance, waits), now_s):
            for call in calls:
                if call.call.model == model:
                    call.error = Unavailable(
                        f"the call to model {model!r} was given up to end a deadlock: the "
                        "instances that could run it were waiting for each other's calls; try "
                        "again, raise the instance_group counts, or break the cycle"
                    )

    def _is_confirmed(self, deadlock: dict[str, CallWait], now_s: float) -> bool:
        """Whether every instance in the deadlock has renewed its wait since that was first seen.

        Instances publish at different times, so one look can show waits that never coincided.
        """
        if (calls := {name: wait.since_s for name, wait in deadlock.items()}) != self._suspected:
            self._suspected, self._suspected_s = calls, now_s
        return bool(calls) and all(
            w.seen_s > self._suspected_s + _DEADLOCK_CHECK_S for w in deadlock.values()
        )


def _blocking_calls(calls: list[OpenCall]) -> list[OpenCall]:
    """The calls that keep the instance from starting other work."""
    if _hold_every_stream(calls):
        return calls
    return [each for each in calls if each.call.blocks()]


def _hold_every_stream(calls: list[OpenCall]) -> bool:
    """Whether a decoupled model has all the requests that it may have, and all wait for calls."""
    tasks = {task for each in calls for task in each.call.tasks}
    if not tasks or not (config := next(iter(tasks)).config).decoupled:
        return False
    # A thread's call may name every open request, but it can be for only one batch of them.
    waiting = min(len(tasks), len(calls) * config.batching.max_rows)
    # Only Triton's kind of model makes calls, and it has no generators.
    return waiting >= max_streams(config, has_generators=False)
