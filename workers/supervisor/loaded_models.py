"""The models that a worker has loaded, and the change from one set of them to the next."""

import functools
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from pathlib import Path

from ...broker.connection.client import RedisClient
from ...broker.fleet.registry import register, unregister
from ...broker.telemetry.statistics import reset_statistics_of_new
from ...core.config import ModelConfig
from ...core.errors import ConfigError
from ...core.graph import with_steps
from ...repository.derived import stamp_files
from ...repository.loading import Repository
from ..spec import InstanceSpec
from .instance_process import InstanceProcess
from .pinned_folders import PinnedFolders
from .placement import place_instances
from .pool import InstancePool
from .settings import WorkerSettings

log = logging.getLogger(__name__)


@dataclass
class _Model:
    config: ModelConfig
    #: What `stamp_files` gave for the model's folder when the model was staged.
    stamp: int
    #: Empty for an ensemble, or for a model that only other workers run.
    instances: list[InstanceProcess]


class LoadedModels:
    """Owns which instances belong to which model, and the models' records in the registry.

    A change is `stage`, a wait for the new instances, and then `commit`. The old instances leave
    only after that, so a reload fails no request. A model that cannot load is dropped by `reject`
    or `abandon`, and so never replaces one that works. A staged instance takes requests as soon as
    it is ready, beside the old ones.
    """

    def __init__(
        self,
        broker: RedisClient,
        pool: InstancePool,
        settings: WorkerSettings,
        give_up: Callable[[], bool],
    ) -> None:
        self._broker = broker
        self._pool = pool
        #: The models that `--model` names, or empty to run all.
        self._selection = settings.names
        self._drain_timeout_s = settings.drain_timeout_s
        self._give_up = give_up
        self._place = functools.partial(
            place_instances, cpu_fallback=settings.cpu_fallback, cuda_ipc=settings.cuda_ipc
        )
        #: The committed models. Replaced whole, since another thread reads it.
        self.models: dict[str, _Model] = {}
        #: The new or changed models that await `commit`.
        self.staged: dict[str, _Model] = {}
        #: By model, why it was rejected. Replaced whole, never changed in place.
        self.faults: dict[str, str] = {}
        #: By model, the ensembles that have had it as a step. One that has since been changed or
        #: unloaded stays here, since its requests may still be under way.
        self._used_by: defaultdict[str, set[str]] = defaultdict(set)
        #: Without this lock, `restore` could bring back a model that has just been unloaded.
        #: It guards `_used_by` too.
        self._registering = threading.Lock()
        self._pins = PinnedFolders()

    @property
    def staged_instances(self) -> list[InstanceProcess]:
        return [instance for model in self.staged.values() for instance in model.instances]

    @property
    def still_loading(self) -> set[str]:
        """The staged models that have an instance which is not ready."""
        return {i.spec.config.name for i in self.staged_instances if not i.ready}

    @property
    def folders_in_use(self) -> set[Path]:
        """The model folders of all instances, even retiring ones. Any thread may read this."""
        return {instance.spec.model_directory for instance in list(self._pool.instances)}

    def stage(
        self, repository: Repository, skip: Container[str] = (), *, tolerant: bool = False
    ) -> None:
        """Start instances of the models that are new or changed.

        A faulty model raises `ConfigError`, and nothing is staged. With `tolerant`, that model is
        rejected instead.
        """
        for warning in repository.warnings:
            log.warning("%s", warning)
        self._pins.remove_all_but(self.folders_in_use)
        known = self._configs() | repository.models
        selected = with_steps(self._selection or known, known)
        configs = [config for name, config in repository.models.items() if name not in skip]
        to_run = [c for c in configs if c.name in selected and not c.is_ensemble]
        if not tolerant:
            repository.check_files(to_run)  # Names every missing file, and not just the first.
        changed = []
        faults = dict(repository.faults)
        for config in configs:
            stamp = stamp_files(repository.directories[config.name], trusts_dates=False)
            runs_here = config in to_run
            if self._is_up_to_date(config, stamp, runs_here=runs_here):
                continue
            try:
                specs = self._instance_specs(repository, config) if runs_here else []
                changed.append((config, stamp, specs))
            except ConfigError as error:
                if not tolerant:
                    raise
                faults[config.name] = str(error)
        self._retry(lambda: reset_statistics_of_new(self._broker, [c.name for c in configs]))
        for config, stamp, specs in changed:
            self.staged[config.name] = _Model(config, stamp, self._pool.add(specs))
        self.forget_faults(repository.models)
        self.reject(faults)

    def reject(self, faults: Mapping[str, str]) -> None:
        """Record these faults, and drop those models and their dependents from `staged`.

        Whatever is loaded under the same names goes on serving.
        """
        waiting = dict(faults)
        while waiting:
            name, fault = waiting.popitem()
            log.error("%s", fault)
            self.faults = self.faults | {name: fault}
            if rejected := self.staged.pop(name, None):
                self._drain(rejected.instances)
            staged = {other: model.config for other, model in self.staged.items()}
            for other, reason in _rejected_with(name, self._configs(), staged):
                waiting.setdefault(other, reason)

    def reject_failed(self, failures: Mapping[InstanceProcess, str]) -> None:
        """Reject the staged models of which an instance did not load."""
        staged = self.staged_instances
        self.reject({i.spec.config.name: report for i, report in failures.items() if i in staged})

    def forget_faults(self, names: Container[str]) -> None:
        self.faults = {name: fault for name, fault in self.faults.items() if name not in names}

    def with_ensembles(self, names: Set[str]) -> set[str]:
        """These models, and the loaded ensembles above them at any depth."""
        loaded = self._configs()
        above = (name for name in loaded if not names.isdisjoint(with_steps([name], loaded)))
        return {*names, *above}

    def commit(self) -> None:
        """Register the staged models, whose instances are ready, and retire what they replace."""
        staged, self.staged = self.staged, {}
        replaced = [self.models[name] for name in staged.keys() & self.models.keys()]
        with self._registering:
            self.models = self.models | staged
            # This worker's copy of a model that only other workers run may be older than theirs.
            ours = [m.config for m in staged.values() if m.instances or m.config.is_ensemble]
            others = [m.config for m in staged.values() if m.config not in ours]
            self._retry(lambda: register(self._broker, ours, replace=True))
            self._retry(lambda: register(self._broker, others, replace=False))
        for model in replaced:
            self._drain(model.instances)
        # Instances that are finishing after an unload must not answer beside the new ones.
        leaving = [each for each in self._pool.instances if each.leave_by_s is not None]
        self._drain(each for each in leaving if each.spec.config.name in staged)

    def abandon(self) -> None:
        """Drop every staged model, and record no fault."""
        self._drain(self.staged_instances)
        self.staged = {}

    def unload(self, name: str) -> None:
        """Unregister a model. Its instances finish the work that needs them, and then exit."""
        self.forget_faults([name])
        with self._registering:
            gone = self.models.get(name)
            self.models = {n: model for n, model in self.models.items() if n != name}
            self._retry(lambda: unregister(self._broker, [name]))
            ensembles = sorted(self._used_by.get(name, ()))
        if gone:
            self._pool.retire(gone.instances, "finish", self._drain_timeout_s, ensembles)

    def restore(self, skip: Container[str]) -> None:
        """Register again the models that Redis has lost. Any thread may call this."""
        with self._registering:
            if configs := [m.config for name, m in self.models.items() if name not in skip]:
                register(self._broker, configs, replace=False)

    def note_ensembles(self, registered: Mapping[str, ModelConfig]) -> None:
        """Remember what each model is a step of, in the whole fleet. Any thread may call this."""
        with self._registering:
            for name in registered:
                for step in with_steps([name], registered) - {name}:
                    self._used_by[step].add(name)

    def close(self) -> None:
        self._pins.remove_all_but(())

    def _is_up_to_date(self, config: ModelConfig, stamp: int, *, runs_here: bool) -> bool:
        old = self.models.get(config.name)
        if old is None or (old.config, old.stamp) != (config, stamp):
            return False
        # An unchanged model needs instances once it has become a step of a selected ensemble.
        return bool(old.instances) or not runs_here

    def _instance_specs(self, repository: Repository, config: ModelConfig) -> list[InstanceSpec]:
        """Raises `ConfigError` if this machine lacks the model's files or its GPUs."""
        repository.check_files([config])
        folder = self._pins.pin(repository.directories[config.name], config)
        return list(self._place(folder, config))

    def _drain(self, instances: Iterable[InstanceProcess]) -> None:
        self._pool.retire(instances, "drain", self._drain_timeout_s)

    def _configs(self) -> dict[str, ModelConfig]:
        return {name: model.config for name, model in self.models.items()}

    def _retry(self, action: Callable[[], None]) -> None:
        """Retry a call to Redis until it succeeds, or until the worker is told to stop."""
        self._broker.retry(action, self._give_up)


def _rejected_with(
    name: str, loaded: dict[str, ModelConfig], staged: dict[str, ModelConfig]
) -> Iterator[tuple[str, str]]:
    """The staged models that must be rejected once `name` is, each with the reason.

    A new ensemble may not work with its old steps, nor an old ensemble with new steps. So these
    are the ensembles above `name`, and its steps if it is an ensemble that serves in its old form.
    """
    old_parts = with_steps([name], loaded)
    still_serves = loaded.keys() >= old_parts
    for other, config in staged.items():
        if name in with_steps([other], loaded | staged):
            yield other, f"{config}: it needs {name!r}, which did not load"
        elif still_serves and other in old_parts:
            yield other, f"{config}: it waits for its ensemble {name!r}"
