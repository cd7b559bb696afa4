"""Poll mode: keeps a worker's loaded models in step with its repositories."""

import dataclasses
import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ...core.errors import ConfigError
from ...processes.signals import Signals
from ...repository.loading import Repository, stamp_models
from ...repository.mirror import still_changing
from .autoconfig import open_repository
from .fetching import with_fetch_faults
from .instance_process import InstanceProcess
from .loaded_models import LoadedModels
from .settings import WorkerSettings

log = logging.getLogger(__name__)

#: A model is read only if its files have not changed for this long. Less would not do: Python
#: takes its cached bytecode for any source of the same size that was saved in the same second.
_SETTLE_S = 1.0


class _Look(NamedTuple):
    stamps: dict[str, int]
    #: None if no settled file has changed, or if models of the last look are still loading.
    changed: Repository | None = None


class RepositoryWatcher:
    """Owns the stamps of the files as they were last read, and the look that is under way.

    Changes are taken in rounds: read what has changed, load it, then unload what has gone.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        loaded: LoadedModels,
        signals: Signals,
        stamps: dict[str, int],
    ) -> None:
        self._settings, self._loaded, self._signals = settings, loaded, signals
        self._stamps, self._poll_s = stamps, settings.poll_s or 0.0
        # A network file system can hang, and reading can run a model's code.
        self._reader = ThreadPoolExecutor(1, "repository")
        self._look: Future[_Look] | None = None
        self._due_s = time.monotonic() + self._poll_s
        self._complaint = ""
        #: Why each of these models could not be fetched from its bucket at the last look.
        self._unfetched: dict[str, str] = {}

    @property
    def patience_s(self) -> float:
        """How long `advance` can be left alone. The end of a look wakes the supervisor."""
        return self._poll_s if self._look else self._due_s - time.monotonic()

    def advance(self, failures: Mapping[InstanceProcess, str]) -> None:
        """Do what can be done without waiting. `failures` are the instances that did not load."""
        loaded = self._loaded
        loaded.reject_failed(failures)
        if self._look is not None and self._look.done():
            look, self._look, self._due_s = self._look, None, time.monotonic() + self._poll_s
            self._take_in(look)
        if all(instance.ready for instance in loaded.staged_instances):
            self._end_round()
        if self._look is None and self.patience_s <= 0:
            self._look = self._reader.submit(self._read_changes, is_loading=bool(loaded.staged))
            self._look.add_done_callback(lambda _: self._signals.wake())

    def _take_in(self, look: Future[_Look]) -> None:
        loaded = self._loaded
        try:
            stamps, changed = look.result()
            if changed is not None:
                loaded.stage(changed, tolerant=True)
                self._stamps = stamps
                loaded.forget_faults(loaded.faults.keys() - stamps.keys())
            else:  # A load that hangs must not keep out the edit that mends it.
                stale = [n for n in loaded.staged if stamps.get(n) != self._stamps.get(n)]
                loaded.reject({name: still_changing(name) for name in stale})
            self._complaint = ""
        except (ConfigError, OSError) as error:
            if str(error) != self._complaint:
                log.warning("%s; the loaded models go on serving", error)
            self._complaint = str(error)

    def _end_round(self) -> None:
        loaded = self._loaded
        if names := list(loaded.staged):
            loaded.commit()
            log.info("loaded %s", ", ".join(map(repr, names)))
        for name in loaded.models.keys() - self._stamps.keys():
            log.info("unloading %r", name)
            loaded.unload(name)

    def _fetch(self) -> None:
        """On the reader's thread. What cannot be fetched now is tried again at the next look."""
        faults = self._settings.mirror.fetch(
            None,
            self._settings.names or None,
            in_use=self._loaded.folders_in_use,
            give_up=lambda: self._signals.stopping,
        )
        for _, fault in sorted(faults.items() - self._unfetched.items()):
            log.warning("%s; the loaded models go on serving", fault)
        self._unfetched = faults

    def _read_changes(self, *, is_loading: bool) -> _Look:
        """On the reader's thread."""
        settings, loaded = self._settings, self._loaded
        self._fetch()
        first = stamp_models(settings.roots)
        if is_loading or first == self._stamps:
            return _Look(first)
        time.sleep(_SETTLE_S)
        second = stamp_models(settings.roots)
        moving = {name for name in second if second[name] != first.get(name)}
        names = first.keys() | second.keys() | self._stamps.keys()
        changed = {name for name in names if second.get(name) != self._stamps.get(name)} - moving
        if not changed:
            return _Look(second)
        changed |= loaded.faults.keys()  # What they lacked may have come.
        changed |= {name for name in loaded.models if changed & loaded.parts_of(name)}
        repository = open_repository(
            settings.roots,
            sorted(changed & second.keys()),
            needed=settings.names or None,
            tolerant=True,
            give_up=lambda: self._signals.stopping,
        )
        repository = with_fetch_faults(repository, settings, self._unfetched)
        faults = repository.faults | {name: still_changing(name) for name in moving}
        stamps = second | dict.fromkeys(moving, 0)  # So that the next look reads them.
        return _Look(stamps, dataclasses.replace(repository, faults=faults))
