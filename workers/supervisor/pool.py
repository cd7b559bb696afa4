"""A worker's instance processes: starts them, restarts those that die, and retires others."""

import logging
import math
import signal
import time
from collections.abc import Iterable, Sequence
from typing import Literal

from ...broker.fleet.membership import Fleet, InstanceRecord
from ...core.errors import ConfigError
from ...processes.children import suspend_with
from ...processes.signals import Signals
from ...transport.sockets import Poller
from ..spec import InstanceSpec
from .instance_process import InstanceProcess

log = logging.getLogger(__name__)


class InstancePool:
    """Owns every instance of a worker, whether it is loading, serving or retiring."""

    def __init__(self, url: str, signals: Signals, lease_s: float) -> None:
        self._url = url
        self._signals = signals
        self._lease_s = lease_s
        self.instances: list[InstanceProcess] = []
        #: By instance id, the body of the last `fleet` message that it was sent.
        self._told: dict[str, object] = {}
        signal.signal(signal.SIGTSTP, self._suspend)

    def add(self, specs: Iterable[InstanceSpec]) -> list[InstanceProcess]:
        instances = list(map(InstanceProcess, specs))
        self.instances += instances
        return instances

    def retire(
        self,
        instances: Iterable[InstanceProcess],
        order: Literal["drain", "finish"],
        timeout_s: float,
        ensembles: Sequence[str] = (),
    ) -> None:
        """Have these instances exit. With `drain` they answer only what they hold, and with
        `finish` they first empty their queues, and serve the steps of the requests that the
        `ensembles` have now. One that is not ready, or is late, is killed.
        """
        due_s = time.monotonic() + timeout_s
        for instance in list(instances):
            if instance.ready:
                instance.leave_by_s = min(instance.leave_by_s or math.inf, due_s)
                instance.send(order, (ensembles, timeout_s))
            else:
                self._remove(instance)

    def close_intake(self) -> None:
        for instance in self.instances:
            instance.close_intake()

    def clear(self) -> None:
        for instance in list(self.instances):
            self._remove(instance)

    def step(self, timeout_s: float) -> dict[InstanceProcess, str]:
        """Start the processes that are due, wait this long at most for news, and take it in.

        Returns a report for each instance that failed to load. Unless such an instance is retired,
        it is started again after a pause, as is one that dies.
        """
        failures = {}
        for instance in self.instances:
            if instance.process is None and not instance.backoff.remaining_s:
                try:
                    instance.start(self._url)
                except (ConfigError, OSError) as error:  # Such as a lack of files or memory.
                    failures[instance] = f"{instance.spec} could not be started: {error}"
                    instance.backoff.died()
            timeout_s = min(timeout_s, self._time_left_s(instance))
        self._wait_for_news(timeout_s)

        for instance in list(self.instances):
            if ending := instance.check():
                if instance.leave_by_s is not None:
                    self._remove(instance)
                elif ending.had_loaded:
                    log.error("%s; restarting it", ending.report)
                else:
                    failures[instance] = ending.report
            elif instance.process is not None and self._time_left_s(instance) <= 0:
                self._kill_overdue(instance)
        return failures

    def introduce(self, fleet: Fleet) -> None:
        """Tell each instance the coordinators to connect to, and whether others share its work."""
        coordinators = fleet.endpoints()
        counts = fleet.instance_counts()
        told_before = self._told
        self._told = {}  # Built anew, so that the ids of dead processes drop out.
        for instance in self.instances:
            if instance.ready:
                is_one_of_several = counts[instance.spec.config.name, instance.spec.version] > 1
                self._told[instance.id] = news = coordinators, is_one_of_several
                if told_before.get(instance.id) != news:
                    instance.send("fleet", news)

    def describe(self) -> dict[str, InstanceRecord]:
        """The instances by id, for the worker's lease to publish.

        An instance gets a new id when its process dies, which tells other roles to recover the
        requests that the old id held.
        """
        return {
            instance.id: {
                "model": instance.spec.config.name,
                "version": instance.spec.version,
                "ready": instance.ready and instance.leave_by_s is None,
            }
            for instance in self.instances
        }

    def _wait_for_news(self, timeout_s: float) -> None:
        """Return at an instance's report, a signal, another thread's `wake`, or the timeout."""
        controls = [i.process.control for i in self.instances if i.process]
        sources = [control.fileno() for control in controls if not control.ended]
        Poller([self._signals.fileno(), *sources]).wait(max(timeout_s, 0.001))
        self._signals.clear()

    def _suspend(self, *_: object) -> None:
        """Handle Ctrl-Z by suspending the instances too. The terminal does not signal their
        process groups, and they must not take work while the worker's lease lapses.
        """
        suspend_with([instance.process.child for instance in self.instances if instance.process])

    def _time_left_s(self, instance: InstanceProcess) -> float:
        """The time until the pool must start this instance, or kill it for having missed its
        drain's deadline or been suspended for a whole lease. Infinite if none of those is ahead.
        """
        if instance.process is None:
            return instance.backoff.remaining_s
        stalled_s = (instance.stopped_since_s or math.inf) + self._lease_s
        return min(instance.leave_by_s or math.inf, stalled_s) - time.monotonic()

    def _kill_overdue(self, instance: InstanceProcess) -> None:
        if instance.leave_by_s is not None:
            log.warning("%s has not drained; its requests will run again", instance.spec)
            self._remove(instance)
        else:  # Our lease covers the instance, so nobody else would ever take its work back.
            log.error("%s has been stopped for a whole lease; restarting it", instance.spec)
            instance.clear()

    def _remove(self, instance: InstanceProcess) -> None:
        instance.clear()
        if instance in self.instances:
            self.instances.remove(instance)
