"""Reads a repository, and asks the models that complete their own configurations.

That runs a model's code or loads its graph, so each is asked in a process of its own: a probe.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...core.config import Document, ModelConfig
from ...core.errors import ConfigError
from ...processes.children import describe_exit
from ...repository.loading import Repository, Roots, load_repository
from ...repository.model_folder import ModelFolder
from ...transport.sockets import Poller
from ..spec import InstanceSpec
from .instance_process import ModelProcess

#: How many models are asked at once. Each may take as much memory as when it is served.
_MOST_AT_ONCE = max(2, min(os.cpu_count() or 1, 8))
_POLL_S = 0.1


def open_repository(
    roots: Roots,
    names: Sequence[str] | None = None,
    overrides: Mapping[str, str] | None = None,
    *,
    uploads: Mapping[str, Path] | None = None,
    needed: Sequence[str] | None = None,
    tolerant: bool = False,
    give_up: Callable[[], bool] = lambda: False,
) -> Repository:
    """`load_repository`, with probes to complete configurations. Any thread may call this."""
    return load_repository(
        roots,
        names,
        overrides,
        uploads=uploads,
        needed=needed,
        complete=ConfigProbes(give_up).run,
        tolerant=tolerant,
    )


class ConfigProbes:
    """Owns the probes of one reading of a repository.

    While one thread is in `run`, another may read `pending` and call `cancel`. A model whose probe
    is cancelled gets a fault, and so does each pending one once `give_up` is true.
    """

    def __init__(self, give_up: Callable[[], bool]) -> None:
        self._give_up = give_up
        self._unfinished: set[str] = set()
        #: Every name that `cancel` was given, whether or not that model has a probe.
        self.cancelled: frozenset[str] = frozenset()

    @property
    def pending(self) -> set[str]:
        """The models whose answers `run` still waits for."""
        return self._unfinished.copy() - self.cancelled

    def cancel(self, names: Iterable[str]) -> None:
        self.cancelled = self.cancelled.union(names)

    def run(self, folders: list[ModelFolder]) -> None:
        """Complete each folder's configuration, or give the folder a fault."""
        self._unfinished.update(folder.name for folder in folders)
        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            list(pool.map(self._run_one, folders))

    def _run_one(self, folder: ModelFolder) -> None:
        _complete(folder, lambda: self._give_up() or folder.name in self.cancelled)
        self._unfinished.discard(folder.name)


def _complete(folder: ModelFolder, give_up: Callable[[], bool]) -> None:
    """Probe the newest version on the CPU. Its answer, or else a fault, goes into `folder`."""
    try:
        config = ModelConfig(folder.document, folder.versions)
    except ValueError as error:  # `ModelConfig` refuses only this one field.
        folder.fault("sequence_batching.control_input", str(error))
        return
    spec = InstanceSpec(config, folder.versions[-1], folder.directory, folder.name, "KIND_CPU")
    try:
        folder.complete(_run_probe(spec, give_up))
    except (ConfigError, OSError) as error:
        folder.fault("", f"its configuration could not be completed: {error}")
        folder.lacks_files = True  # The likeliest cause is a library that is not installed here.


def _run_probe(spec: InstanceSpec, give_up: Callable[[], bool]) -> Document:
    """Run a probe, and return the configuration that it reports. Raises `ConfigError`.

    A probe dies with the thread that starts it, so that thread also waits for it.
    """
    probe = ModelProcess("batchline.workers.instance.probe", spec.config.name, spec)
    try:
        while not give_up():
            status = probe.poll()
            if "completed" in probe.reports:
                document: Document = json.loads(probe.reports["completed"])
                return document
            if "failed" in probe.reports:
                raise ConfigError(probe.reports["failed"])
            if status is not None:
                raise ConfigError(f"its process {describe_exit(status)}")
            Poller([] if probe.control.ended else [probe.control.fileno()]).wait(_POLL_S)
        raise ConfigError("it was stopped")
    finally:
        probe.end()
