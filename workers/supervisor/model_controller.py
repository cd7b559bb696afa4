"""Explicit mode: carries out the fleet's orders to load and unload models, oldest first.

A load reads the model and its steps in a thread, stages them, and commits them once all of their
instances are ready. If anything fails, all that was staged is dropped, and the error becomes the
order's outcome. `ModelLoader`, which gave the order, waits for every worker's outcome.
"""

import logging
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from ...broker.connection.client import RedisClient
from ...broker.fleet.control import Order, give_orders, read_orders
from ...broker.fleet.membership import OrderOutcome
from ...core.errors import ConfigError
from ...processes.signals import Signals
from ...repository.loading import Repository, index
from .autoconfig import open_repository
from .fetching import fetch_settled
from .instance_process import InstanceProcess
from .loaded_models import LoadedModels
from .settings import WorkerSettings
from .uploaded_folders import UploadedFolders

log = logging.getLogger(__name__)


@dataclass
class _Loading:
    """The load under way. A worker carries out one at a time."""

    name: str
    order: Order
    #: None once the repository has been read, and the model's instances are loading.
    reading: Future[Repository | None] | None
    #: Set to end the reading, which would otherwise block the thread that later loads need.
    cancelled: threading.Event


class ModelController:
    """Owns a worker's copy of the standing orders, the load under way, and each one's outcome."""

    def __init__(
        self, broker: RedisClient, settings: WorkerSettings, loaded: LoadedModels, signals: Signals
    ) -> None:
        self._broker = broker
        self._settings = settings
        self._loaded = loaded
        self._signals = signals
        self._uploads = UploadedFolders(broker, settings.allows_load_files)
        #: By model, its latest order. Replaced whole by the thread that follows the registry.
        self.standing: dict[str, Order] = {}
        #: By model, how the last order that was carried out ended. The lease publishes these.
        self.outcomes: dict[str, OrderOutcome] = {}
        #: By model, the last order that succeeded. When a load fails, `ModelLoader` restores the
        #: previous order, and this shows that the restored order has been carried out already.
        self._in_force: dict[str, Order] = {}
        self._loading: _Loading | None = None
        self._reader = ThreadPoolExecutor(1, "repository")

    @property
    def is_idle(self) -> bool:
        return self._loading is None and not self._due()

    def unloaded(self, since_s: float = 0.0) -> set[str]:
        """The models whose standing order is an unload that was given after this time."""
        return {n for n, o in self.standing.items() if not o.load and o.given_s > since_s}

    def overridden(self) -> set[str]:
        """The models whose standing load order brings its own configuration or uploaded files."""
        orders = read_orders(self._broker).items()
        return {name for name, order in orders if order.load and order.config}

    def announce(self, asked: Iterable[str], loaded: Iterable[str]) -> None:
        """Order the fleet to load the models that this worker has loaded at its start.

        Those that were not `asked` for by name came as steps, so their orders are implied.
        """
        standing = read_orders(self._broker)
        asked = set(asked)
        new = [name for name in loaded if not (name in standing and standing[name].load)]
        give_orders(self._broker, {name: Order(True, implied=name not in asked) for name in new})
        self.refresh()

    def refresh(self) -> None:
        """Read the standing orders from Redis. Any thread may call this."""
        standing = read_orders(self._broker)
        if not standing and self.standing:  # Redis has lost them, and later workers need them.
            kept = {n: o for n, o in self.standing.items() if n in self._loaded.models}
            give_orders(self._broker, kept, replace=False)
            standing = read_orders(self._broker)
        self.standing = standing

    def advance(self, failures: Mapping[InstanceProcess, str]) -> None:
        """Do what can be done without waiting. `failures` are the instances that did not load."""
        while True:
            self._unload_during_load()
            if self._loading is not None and not self._advance_load(self._loading, failures):
                return
            self._loading = None
            if not (due := self._due()):
                return
            oldest = next(iter(due))
            self._begin(oldest, due[oldest])

    def close(self) -> None:
        self._uploads.remove_all_but(names=(), folders=())

    def _unload_during_load(self) -> None:
        """Carry out the unloads that were ordered after the load under way, which may hang.

        An unload of that very model ends the load. One of a staged step has to wait its turn.
        """
        for name, order in self._due().items():
            if self._loading is None or order.load or order.given_s < self._loading.order.given_s:
                continue
            if name == self._loading.name:
                self._loading.cancelled.set()
                self._loaded.abandon()
                self._loading = None
            elif name not in self._loaded.staged:
                self._unload(name, order)

    def _due(self) -> dict[str, Order]:
        """The orders that have not been carried out, oldest first."""
        orders = sorted(self.standing.items(), key=lambda item: item[1].given_s)
        return {
            name: order
            for name, order in orders
            if self.outcomes.get(name, OrderOutcome()).revision != order.revision
        }

    def _begin(self, name: str, order: Order) -> None:
        if not order.load:
            self._unload(name, order)
        elif self._is_loaded_as(name, order):
            self._in_force[name] = order
            self._report(name, order)
        else:
            cancelled = threading.Event()
            reading = self._reader.submit(self._read, name, self.standing, cancelled)
            reading.add_done_callback(lambda _: self._signals.wake())
            self._loading = _Loading(name, order, reading, cancelled)

    def _is_loaded_as(self, name: str, order: Order) -> bool:
        """Whether the model is already loaded as this order asks, so that nothing needs doing.

        An implied order, for an ensemble's step, is met by any load of the model's own files.
        """
        if name not in self._loaded.models:
            return False
        last = self._in_force.get(name)
        return order == last or (order.implied and not (last and last.config))

    def _advance_load(self, loading: _Loading, failures: Mapping[InstanceProcess, str]) -> bool:
        """Returns whether the load is over, in which case its outcome has been reported."""
        fault = None
        try:
            if not self._stage_and_commit(loading, failures):
                return False
        except (ConfigError, OSError) as error:  # The repository may go at any moment.
            fault = self._settings.mirror.with_urls(str(error))
            log.error("%s", fault)
            self._loaded.abandon()
        self._report(loading.name, loading.order, fault)
        return True

    def _stage_and_commit(self, loading: _Loading, failures: Mapping[InstanceProcess, str]) -> bool:
        """Returns False while the reading or an instance is not ready. Raises `ConfigError`."""
        if loading.reading is not None:
            if not loading.reading.done():
                return False
            repository = loading.reading.result()
            loading.reading = None
            if repository is None:  # Only other workers have this model.
                return True
            self._loaded.stage(repository, skip=self.unloaded(since_s=loading.order.given_s))
        if reports := [failures[i] for i in self._loaded.staged_instances if i in failures]:
            raise ConfigError(reports[0])
        if self._loaded.still_loading:
            return False
        self._loaded.commit()
        self._in_force[loading.name] = loading.order
        log.info("loaded %r", loading.name)
        return True

    def _unload(self, name: str, order: Order) -> None:
        log.info("unloading %r", name)
        self._loaded.unload(name)
        # An unload order comes again when it is restored after a failed load. Its outcome then
        # keeps that load's error, for the repository index to show.
        is_restored = self._in_force.get(name) == order
        self._in_force[name] = order
        self._report(name, order, self.outcomes[name].error if is_restored else None)

    def _read(
        self, name: str, standing: Mapping[str, Order], cancelled: threading.Event
    ) -> Repository | None:
        """Fetch and read a model and its steps, with the orders' configurations and uploads.

        Runs in the reader's thread. Returns None for a model that only other workers have.
        """
        upload_names = {n: order.upload for n, order in standing.items() if order.upload}
        self._uploads.remove_all_but(upload_names.values(), self._loaded.folders_in_use)
        overrides = {n: o.config for n, o in standing.items() if o.load and o.config}
        uploads = {}
        for model, upload in upload_names.items():
            try:  # Every upload is fetched, since any of them may be a step of this model.
                uploads[model], overrides[model] = self._uploads.fetch(model, upload)
            except (ConfigError, OSError):
                if model == name:
                    raise

        def give_up() -> bool:
            return self._signals.stopping or cancelled.is_set()

        in_use = self._loaded.folders_in_use
        if faults := fetch_settled(
            self._settings, [name], overrides=overrides, in_use=in_use, give_up=give_up
        ):
            raise ConfigError("\n".join(faults.values()))
        roots = self._settings.roots
        if not (name in upload_names or name in self._loaded.models or name in index(roots)):
            return None
        return open_repository(roots, [name], overrides, uploads=uploads, give_up=give_up)

    def _report(self, name: str, order: Order, error: str | None = None) -> None:
        self.outcomes = self.outcomes | {name: OrderOutcome(order.revision, error)}
