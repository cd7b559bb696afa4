"""A worker: keeps one process running for each instance, and holds the lease for them all.

It runs no model code, so it stays responsive whatever a model does.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import Self

from ..broker.connection import Broker
from ..broker.membership import Fleet, Lease, Member, new_id
from ..broker.recovery import expire_jobs, recover
from ..broker.registry import register
from ..core.config import ModelConfig
from ..core.errors import ConfigError
from ..processes.signals import Signals
from ..repository.loading import Repository
from ..transport.sockets import wait_readable
from .slot import Slot
from .spec import InstanceSpec

log = logging.getLogger(__name__)


class Supervisor:
    """Call `load`, then `tend` in a loop, then `drain`. Leaving the `with` kills what is left."""

    def __init__(
        self,
        broker: Broker,
        repository: Repository,
        models: Sequence[ModelConfig],
        lease_s: float,
        signals: Signals,
    ) -> None:
        self._broker, self._repository, self._signals = broker, repository, signals
        self._models = models
        self._slots = [Slot(spec) for c in models for spec in _instances(repository, c)]
        self._id = new_id("worker")
        self._member = self._describe()
        self._lease = Lease(broker, self._member, lease_s, self._on_change, self._on_renewal)
        self._registered = False
        self._draining = False
        #: Replaced whole by the lease's thread.
        self.fleet = Fleet()
        self._told: dict[str, object] = {}

    def __enter__(self) -> Self:
        self._lease.start()
        return self

    def __exit__(self, *_: object) -> None:
        for slot in self._slots:
            slot.clear()
        self._lease.end()

    def load(self) -> None:
        """Start every instance and register the repository. Returns early if told to stop."""
        while not all(slot.ready for slot in self._slots):
            if failures := self._step(timeout_s=1.0):
                raise ConfigError("\n".join(dict.fromkeys(failures)))
            if self._signals.stopping:
                return
        # Only now, so that a worker that cannot load never replaces a configuration that works.
        self._broker.insist(lambda: self._register(replace=True), lambda: self._signals.stopping)
        self._registered = True

    def tend(self, timeout_s: float = 5.0) -> None:
        """Wait for news, for this long at most, and restart what has died."""
        for failure in self._step(timeout_s):
            log.error("%s", failure)

    def close_intake(self) -> None:
        """Take no more requests from Redis, but go on serving steps."""
        for slot in self._slots:
            if not slot.spec.config.stateful:  # Those get their steps from Redis too.
                slot.send("close")

    def drain(self, timeout_s: float) -> None:
        """Let the instances answer what they hold and unload, for this long at most."""
        self._draining = True
        for slot in self._slots:
            if slot.ready:
                slot.send("drain")
            else:
                slot.clear()
        log.info("draining, for %.0f s at most; press Ctrl-C again to stop now", timeout_s)
        due_s = time.monotonic() + timeout_s
        while running := [slot for slot in self._slots if slot.process is not None]:
            if self._signals.impatient or time.monotonic() >= due_s:
                for slot in running:
                    log.warning("%s has not drained; its requests will run again", slot.spec)
                return
            self._step(due_s - time.monotonic())

    def _step(self, timeout_s: float) -> list[str]:
        """Returns the failures to load."""
        for slot in self._slots:
            if slot.process is None and not self._draining:
                if slot.backoff.remaining_s:
                    timeout_s = min(timeout_s, slot.backoff.remaining_s)
                else:
                    slot.start(self._broker.address.url)
        controls = [s.control.fileno() for s in self._slots if s.control and not s.control.ended]
        wait_readable([self._signals.fileno(), *controls], max(timeout_s, 0.001))
        self._signals.clear()

        failures = []
        for slot in self._slots:
            if (ending := slot.check()) and not self._draining:
                if ending.had_loaded:
                    log.error("%s; restarting it", ending.report)
                else:
                    failures.append(ending.report)
        # A dead instance's id goes with this update, and so every role learns to recover its work.
        if (member := self._describe()) != self._member:
            self._member = member
            self._lease.update(member)
        self._tell_coordinators()
        return failures

    def _tell_coordinators(self) -> None:
        endpoints = self.fleet.endpoints()
        ready = [slot for slot in self._slots if slot.ready]
        for slot in ready:
            if self._told.get(slot.id) != endpoints:
                slot.send("coordinators", endpoints)
        self._told = dict.fromkeys((slot.id for slot in ready), endpoints)

    def _describe(self) -> Member:
        return Member(
            self._id,
            {
                slot.id: {
                    "model": slot.spec.config.name,
                    "version": slot.spec.version,
                    "ready": slot.ready,
                }
                for slot in self._slots
            },
        )

    def _register(self, *, replace: bool) -> None:
        register(self._broker, self._repository.models.values(), replace=replace)

    def _on_change(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self._signals.wake()
        if self._registered:
            self._register(replace=False)  # Redis may have lost them.

    def _on_renewal(self) -> None:
        recover(self._broker, [config.name for config in self._models])
        expire_jobs(self._broker, self._models)


def _instances(repository: Repository, config: ModelConfig) -> Iterator[InstanceSpec]:
    for version in config.versions:
        for group in config.document["instance_group"]:
            for index in range(group["count"]):
                name = f"{group['name']}_{index}"
                yield InstanceSpec(
                    config, version, repository.root / config.name, name, group["kind"]
                )
