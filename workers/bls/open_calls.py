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

#: How often a call looks whether it should end.
_WATCH_S = 0.02
#: How often an instance looks for a deadlock, among calls that are at least this old.
_LOOK_S = 0.2


@dataclass(eq=False)
class OpenCall:
    """A call that has yet to be answered."""

    call: ModelCall
    callers: tuple[str, ...]
    since_s: float
    #: Why the call is to end unanswered. Any thread may set it.
    error: BatchlineError | None = None


def abandonment(call: ModelCall) -> Cancelled | None:
    if call.tasks and all(task.cancelled for task in call.tasks):
        return Cancelled(f"model {call.model!r}: its caller's request was cancelled")
    return None


class OpenCalls:
    """Owns an instance's open calls, and the thread that looks for deadlocks among instances."""

    def __init__(self, broker: RedisClient, instance: str, view: Callable[[], FleetView]) -> None:
        self._broker, self._instance, self._view = broker, instance, view
        self._calls: set[OpenCall] = set()
        #: The deadlock that the last looks have shown, by when each member made its call.
        self._suspected: dict[str, float] = {}
        self._suspected_s = 0.0
        self._published = False
        self._closed = threading.Event()
        threading.Thread(target=self._keep_looking, name="deadlocks", daemon=True).start()

    def watch(self, call: OpenCall, done: Callable[[], bool], cancel: Callable[[], object]) -> None:
        """On the client's loop. Calls `cancel` if the call gets an error before it is `done`."""
        self._calls.add(call)
        call.error = call.error or abandonment(call.call)
        if done() or call.error:
            self._calls.discard(call)
            cancel()
        else:
            asyncio.get_running_loop().call_later(_WATCH_S, self.watch, call, done, cancel)

    def close(self) -> None:
        self._closed.set()

    def _keep_looking(self) -> None:
        while not self._closed.wait(_LOOK_S):
            with contextlib.suppress(RedisError, Unavailable):  # The call itself reports outages.
                self._look()

    def _look(self) -> None:
        broker, now_s = self._broker, self._broker.now()
        calls = _blocking([call for call in self._calls.copy() if call.since_s < now_s - _LOOK_S])
        if not calls:
            if self._published:
                end_wait(broker, self._instance)
                self._published = False
            return
        oldest = min(calls, key=lambda call: call.since_s)
        model, age_s = oldest.call.model, now_s - oldest.since_s
        # The call has had half its life to reach Redis, and newer calls are no concern of it.
        holders = call_holders(broker, model, now_s - age_s / 2)
        sets = blockers(self._view(), oldest.call, oldest.callers, holders, age_s)
        self._published = True
        waits = exchange_waits(broker, self._instance, CallWait(oldest.since_s, now_s, sets))
        if self._is_confirmed(deadlock_to_break(self._instance, waits), now_s):
            for call in calls:
                if call.call.model == model:
                    call.error = Unavailable(
                        f"the call to model {model!r} was given up to end a deadlock: the "
                        "instances that could run it were waiting for each other's calls; try "
                        "again, raise the instance_group counts, or break the cycle"
                    )

    def _is_confirmed(self, deadlock: dict[str, CallWait], now_s: float) -> bool:
        """Waits are published at different times, so each member must show its call again."""
        if (calls := {name: wait.since_s for name, wait in deadlock.items()}) != self._suspected:
            self._suspected, self._suspected_s = calls, now_s
        return bool(calls) and all(
            w.seen_s > self._suspected_s + _LOOK_S for w in deadlock.values()
        )


def _blocking(calls: list[OpenCall]) -> list[OpenCall]:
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
