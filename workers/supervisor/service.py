"""A worker: keeps one process running for each instance, and holds the lease for them all.

It runs no model code, so it stays responsive whatever a model does.

Every load takes the same way. `load_repository` reads the folders, `LoadedModels.stage` adds
instances to the `InstancePool`, which starts their processes, and once those are ready,
`LoadedModels.commit` registers the models. Three callers drive that:

- At the start, `Supervisor.load` does, with what `open_initial` has read.
- In poll mode, a `RepositoryWatcher` does.
- In explicit mode, a `ModelController` does.
"""

import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Callable, Container
from typing import Self

from ...broker.connection.client import RedisClient
from ...broker.fleet.abilities import AbilityBoard
from ...broker.fleet.membership import DRAINING, SERVING, STARTING, Fleet, Lease, Member, new_id
from ...broker.fleet.registry import Catalog
from ...broker.queue.payload_keeper import PayloadKeeper
from ...broker.queue.recovery import expire_jobs, recover
from ...core.errors import ConfigError
from ...processes.open_files import raise_file_limit
from ...processes.signals import Signals
from ...repository.loading import Repository
from ...storage.store import has_obstore
from ...transport.sharing import memory_domain
from .instance_process import InstanceProcess
from .loaded_models import LoadedModels
from .model_controller import ModelController
from .pool import InstancePool
from .repository_watcher import RepositoryWatcher
from .settings import WorkerSettings

log = logging.getLogger(__name__)

#: How often the list of models on disk is read again, in poll mode and explicit mode.
_INDEX_REFRESH_S = 2.0
#: The longest that `tend` waits for news.
_LONGEST_WAIT_S = 2.0


class Supervisor:
    """Owns a worker's lease, its instances and its loaded models.

    Call `load`, `tend` in a loop, `close_intake`, then `drain`. Leaving the `with` kills the rest.
    """

    def __init__(self, broker: RedisClient, settings: WorkerSettings, signals: Signals) -> None:
        self._broker = broker
        self._settings = settings
        self._signals = signals
        self._pool = InstancePool(broker.address.url, signals, settings.lease_s)
        self._loaded = LoadedModels(broker, self._pool, settings, lambda: signals.stopping)
        self._controller = None
        if settings.initial is not None:
            self._controller = ModelController(broker, settings, self._loaded, signals)
        self._watcher: RepositoryWatcher | None = None

        self._id = new_id("worker")
        self._state = STARTING
        #: Each model in the repositories with its versions, whether or not it is loaded.
        self._index = settings.mirror.index()
        self._memory_domain = memory_domain()
        self._catalog = Catalog(broker)
        self._abilities = AbilityBoard(broker)
        self._payloads = PayloadKeeper(broker, settings.payload_store)
        #: The description of this worker that was last given to its lease.
        self._member = self._describe()
        self._lease = Lease(
            broker, self._member, settings.lease_s, self._on_change, self._on_renewal
        )
        #: Replaced whole by the thread that follows the registry.
        self._fleet = Fleet()
        #: Called whenever the supervisor has woken, which it does when any child ends.
        self.on_wake: Callable[[], None] = lambda: None

    def __enter__(self) -> Self:
        raise_file_limit()  # Each instance takes three descriptors.
        self._payloads.open()
        self._lease.start()
        if self._controller is not None or self._settings.poll_s:
            threading.Thread(target=self._follow_index, name="index", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.clear()
        self._lease.end()
        self._loaded.close()
        if self._controller is not None:
            self._controller.close()

    @property
    def is_serving(self) -> bool:
        return self._state == SERVING

    @property
    def left_out(self) -> set[str]:
        """The models that have failed to load, and that serve in no earlier form."""
        return self._loaded.faults.keys() - self._loaded.models.keys()

    def load(self, repository: Repository) -> None:
        """Start every instance and register the models. Returns early if told to stop."""
        settings, controller = self._settings, self._controller
        # A model whose standing order has its own configuration or files is left to that order.
        overridden: set[str] = set()
        if controller is not None:
            overridden = self._broker.retry(controller.overridden, lambda: self._signals.stopping)
        if not self._load_and_catch_up(repository, skip=overridden):
            return
        missing = overridden.intersection(repository.models).difference(self._loaded.models)
        if missing and not self._signals.stopping:
            # Their orders have failed or were withdrawn, so load them from their own files.
            own = {name: repository.models[name] for name in missing}
            rest = dataclasses.replace(repository, models=own, faults={}, warnings=[])
            if not self._load_and_catch_up(rest):
                return
        if settings.poll_s:
            self._watcher = RepositoryWatcher(
                settings, self._loaded, self._signals, repository.stamps
            )
        self._warn_of_unused_flags()
        self._state = SERVING
        self._publish()

    def _load_and_catch_up(self, repository: Repository, skip: Container[str] = ()) -> bool:
        """Start the models' instances, register the models, and carry out any standing orders.

        Returns False if told to stop before the models were registered.
        """
        settings = self._settings
        self._loaded.stage(repository, skip, tolerant=not settings.exit_on_error)
        self._publish()  # List the instances first, or other roles would take their work back.
        while self._loaded.still_loading:
            if (failures := self._step(timeout_s=1.0)) and settings.exit_on_error:
                raise ConfigError("\n".join(dict.fromkeys(failures.values())))
            self._loaded.reject_failed(failures)
            if self._signals.stopping:
                return False
        if (controller := self._controller) is not None:
            initial = settings.initial or ()
            loaded = list(self._loaded.staged)
            asked = loaded if "*" in initial else initial
            self._broker.retry(
                lambda: controller.announce(asked, loaded),
                lambda: self._signals.stopping,
            )
        self._loaded.commit()
        # Catch up with the fleet's standing orders before serving.
        while controller and not controller.is_idle and not self._signals.stopping:
            self.tend(0.05)
        return True

    def tend(self, timeout_s: float = _LONGEST_WAIT_S) -> None:
        """Wait for news, for this long at most, restart what has died, and follow changes."""
        if self._watcher is not None and self._state != DRAINING:
            timeout_s = min(timeout_s, self._watcher.patience_s)
        failures = self._step(min(timeout_s, _LONGEST_WAIT_S))
        staged = self._loaded.staged_instances
        for instance, report in failures.items():
            if instance not in staged:  # `advance` logs the staged ones.
                log.error("%s", report)
        if (manager := self._controller or self._watcher) and self._state != DRAINING:
            manager.advance(failures)
            self._publish()

    def wait(self, is_over: Callable[[], bool], due_s: float) -> None:
        """Keep the instances running until `is_over`, or `due_s`. A second Ctrl-C ends the wait."""
        while not (is_over() or self._signals.impatient or time.monotonic() >= due_s):
            self.tend(min(0.1, due_s - time.monotonic()))

    def close_intake(self, due_s: float) -> None:
        """Take no new requests, and finish those in hand. Steps and calls are still served."""
        log.info(
            "draining, for %.0f s at most; press Ctrl-C again to stop now", due_s - time.monotonic()
        )
        self._state = DRAINING
        self._loaded.abandon()
        self._pool.close_intake()
        self._publish()
        self.wait(lambda: all(i.closed for i in self._pool.instances if i.ready), due_s)

    def drain(self, due_s: float) -> None:
        """Let the instances answer what they hold, and exit.

        Those that call other models go first, while the models that they call still serve.
        """
        pool = self._pool
        callers = [instance for instance in pool.instances if instance.calls_models]
        for group in (callers, pool.instances):
            leaving = set(group)
            pool.retire(leaving, "drain", due_s - time.monotonic())
            self.wait(functools.partial(leaving.isdisjoint, pool.instances), due_s)
        for instance in pool.instances:
            log.warning("%s has not drained; its requests will run again", instance.spec)

    def _warn_of_unused_flags(self) -> None:
        """Warn of `--model` and `--cuda-ipc`, whose effect is known only once models are loaded."""
        for name in sorted(set(self._settings.names) - self._index.keys()):
            log.warning("--model %r has no effect until the repository has such a model", name)
        if self._settings.cuda_ipc and all(i.spec.gpu is None for i in self._pool.instances):
            log.warning("--cuda-ipc has no effect while no instance runs on a GPU")

    def _step(self, timeout_s: float) -> dict[InstanceProcess, str]:
        """Wait for the pool's news, and publish it. Returns the instances that failed to load."""
        failures = self._pool.step(timeout_s)
        if self._state == DRAINING:  # A restarted instance has yet to close its intake.
            self._pool.close_intake()
        self.on_wake()
        self._publish()
        self._pool.introduce(self._fleet)
        return failures

    def _publish(self) -> None:
        if (member := self._describe()) != self._member:
            self._member = member
            self._lease.update(member)

    def _describe(self) -> Member:
        return Member(
            self._id,
            self._pool.describe(),
            state=self._state,
            index=self._index,
            outcomes=self._controller.outcomes if self._controller else None,
            memory=self._memory_domain,
            reads_cohorts=True,
            payload_store=self._payloads.own,
            reads_stored=has_obstore(),
            faults=self._loaded.faults | (self._watcher.waiting if self._watcher else {}),
            takes_uploads=self._settings.allows_load_files,
        )

    def _follow_index(self) -> None:
        """Keep the list of models on disk fresh. Runs in a thread, since a file system can hang."""
        was_unreadable = False
        while True:
            time.sleep(_INDEX_REFRESH_S)
            try:
                self._index = self._settings.mirror.index()
                was_unreadable = False
            except (ConfigError, OSError) as error:
                if not was_unreadable and self._watcher is None:  # A watcher logs this itself.
                    log.warning("%s; the loaded models go on serving", error)
                was_unreadable = True
            self._signals.wake()

    def _on_change(self, fleet: Fleet) -> None:
        """Runs on one of the lease's threads, after the registry has changed."""
        self._fleet = fleet
        if self._controller is not None or self._settings.poll_s:  # No other mode unloads.
            self._loaded.note_ensembles(self._catalog.read())
        # Only now read the orders: an unload must know which ensembles need its model.
        if self._controller is not None:
            self._controller.refresh()
        self._signals.wake()
        self._loaded.restore(skip=self._controller.unloaded() if self._controller else ())

    def _on_renewal(self) -> None:
        """Periodic upkeep in Redis for this worker's models. Runs on a thread of the lease."""
        configs = {i.spec.config.name: i.spec.config for i in list(self._pool.instances)}
        recover(self._broker, configs)
        expire_jobs(self._broker, configs.values())
        self._abilities.publish(self._fleet, configs.values())
        self._payloads.tend(self._fleet, configs.values(), configs, swept=configs)
