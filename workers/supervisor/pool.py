"""A worker's instance processes: starts them, restarts those that die, and sees others out."""

import logging
import math
import signal
import time
from collections.abc import Iterable, Mapping
from typing import Any

from ...processes.children import suspend_with
from ...processes.signals import Signals
from ...transport.sockets import wait_readable
from ..spec import InstanceSpec
from .instance_process import InstanceProcess

log = logging.getLogger(__name__)


class InstancePool:
    def __init__(self, url: str, signals: Signals, lease_s: float) -> None:
        self._url, self._signals, self._lease_s = url, signals, lease_s
        self.slots: list[InstanceProcess] = []
        self._told: dict[str, object] = {}
        signal.signal(signal.SIGTSTP, self._suspend)

    def add(self, specs: Iterable[InstanceSpec]) -> list[InstanceProcess]:
        slots = list(map(InstanceProcess, specs))
        self.slots += slots
        return slots

    def retire(self, slots: Iterable[InstanceProcess], order: str, timeout_s: float) -> None:
        """Tell these to `drain` or `finish`. Any that is not serving just ends."""
        for slot in list(slots):
            if slot.ready:
                slot.leave_by_s = min(slot.leave_by_s or math.inf, time.monotonic() + timeout_s)
                slot.send(order)
            else:
                self._remove(slot)

    def clear(self) -> None:
        for slot in list(self.slots):
            self._remove(slot)

    def step(self, timeout_s: float) -> dict[InstanceProcess, str]:
        """Wait for news, for this long at most. Returns the failures to load."""
        for slot in self.slots:
            if slot.process is None and not slot.backoff.remaining_s:
                slot.start(self._url)
            timeout_s = min(timeout_s, self._patience_s(slot))
        controls = [s.control.fileno() for s in self.slots if s.control and not s.control.ended]
        wait_readable([self._signals.fileno(), *controls], max(timeout_s, 0.001))
        self._signals.clear()

        failures = {}
        for slot in list(self.slots):
            if ending := slot.check():
                if slot.leave_by_s is not None:
                    self._remove(slot)
                elif ending.had_loaded:
                    log.error("%s; restarting it", ending.report)
                else:
                    failures[slot] = ending.report
            elif slot.process is not None and self._patience_s(slot) <= 0:
                self._give_up_on(slot)
        return failures

    def introduce(self, coordinators: Mapping[str, object]) -> None:
        """Have each instance connected to exactly these."""
        ready = [slot for slot in self.slots if slot.ready]
        for slot in ready:
            if self._told.get(slot.id) != coordinators:
                slot.send("coordinators", coordinators)
        self._told = dict.fromkeys((slot.id for slot in ready), coordinators)

    def describe(self) -> dict[str, dict[str, Any]]:
        """A dead instance's id goes from this, and so every role learns to recover its work."""
        return {
            slot.id: {
                "model": slot.spec.config.name,
                "version": slot.spec.version,
                "ready": slot.ready and slot.leave_by_s is None,
            }
            for slot in self.slots
        }

    def _suspend(self, *_: object) -> None:
        """Ctrl-Z does not reach the instances, and they must not take work without our lease."""
        suspend_with([slot.process for slot in self.slots if slot.process])

    def _patience_s(self, slot: InstanceProcess) -> float:
        if slot.process is None:
            return slot.backoff.remaining_s
        stalled_s = (slot.stopped_since_s or math.inf) + self._lease_s
        return min(slot.leave_by_s or math.inf, stalled_s) - time.monotonic()

    def _give_up_on(self, slot: InstanceProcess) -> None:
        if slot.leave_by_s is not None:
            log.warning("%s has not drained; its requests will run again", slot.spec)
            self._remove(slot)
        else:  # Our lease covers it, so nobody else would ever take its work back.
            log.error("%s has been stopped for a whole lease; restarting it", slot.spec)
            slot.clear()

    def _remove(self, slot: InstanceProcess) -> None:
        slot.clear()
        if slot in self.slots:
            self.slots.remove(slot)
