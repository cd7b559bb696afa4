"""Poll mode: keeps a worker's loaded models in step with its repositories."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Set
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ...core.errors import ConfigError
from ...processes.signals import Signals
from ...repository.loading import Repository, stamp_models, stamp_sources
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
    #: What `stamp_sources` gave.
    sources: dict[str, int]
    #: The models to read. Empty if no settled file has changed, or if a round is under way.
    changed: Set[str] = frozenset()
    #: The models whose files have not settled.
    moving: Set[str] = frozenset()


class _Reading(NamedTuple):
    look: _Look
    repository: Future[Repository]
    #: The models that are still completing their configurations. To take one out stops it.
    unanswered: set[str]
    #: The models whose sources have changed since the look, and so are left for the next round.
    edited: set[str]


class RepositoryWatcher:
    """Owns the stamps of the files as they were last read, and the work that is under way.

    Changes are taken in rounds: read what has changed, load it, then unload what has gone.
    Looks go on during a round, so that a model that hangs cannot keep out the edit that mends it.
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
        self._reader = ThreadPoolExecutor(2, "repository")
        self._look: Future[_Look] | None = None
        self._reading: _Reading | None = None
        #: Why each of these models has changes that must wait for the next round.
        self.held_up: dict[str, str] = {}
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
            with self._complaining():
                self._take_in(look.result())
        # Not during a look, whose fetch may delete a snapshot that no instance used when it began.
        if self._look is None and self._reading is not None and self._reading.repository.done():
            reading, self._reading = self._reading, None
            self._due_s = time.monotonic() + self._poll_s
            with self._complaining():
                self._stage(reading)
        if self._reading is None and all(instance.ready for instance in loaded.staged_instances):
            self._end_round()
        if self._look is None and self.patience_s <= 0:
            is_loading = bool(self._reading or loaded.staged)
            self._look = self._reader.submit(self._find_changes, is_loading=is_loading)
            self._look.add_done_callback(lambda _: self._signals.wake())

    @contextlib.contextmanager
    def _complaining(self) -> Iterator[None]:
        try:
            yield
        except (ConfigError, OSError) as error:
            if str(error) != self._complaint:
                log.warning("%s; the loaded models go on serving", error)
            self._complaint = str(error)

    def _take_in(self, look: _Look) -> None:
        if look.changed:
            unanswered: set[str] = set()
            repository = self._reader.submit(self._read, look, unanswered)
            repository.add_done_callback(lambda _: self._signals.wake())
            self._reading = _Reading(look, repository, unanswered, edited=set())
            return
        loaded, newer = self._loaded, _differing(look.stamps, self._stamps)
        if (reading := self._reading) is not None:
            reading.edited.update(_differing(look.sources, reading.look.sources))
            reading.unanswered.difference_update(reading.edited)
            loading = reading.unanswered.copy()
        else:
            self._complaint = ""
            loaded.reject({name: still_changing(name) for name in newer & loaded.staged.keys()})
            loading = {i.spec.config.name for i in loaded.staged_instances if not i.ready}
        self.held_up = {
            name: f"model {name!r}: it waits for {_listed(loading)} to load"
            for name in newer.union(loaded.staged).difference(loading)
            if loading
        }

    def _stage(self, reading: _Reading) -> None:
        loaded, look = self._loaded, reading.look
        repository = with_fetch_faults(reading.repository.result(), self._settings, self._unfetched)
        moving = reading.edited.intersection(repository.models | repository.faults) | look.moving
        faults = repository.faults | {name: still_changing(name) for name in moving}
        loaded.stage(dataclasses.replace(repository, faults=faults), tolerant=True)
        self._stamps = look.stamps | dict.fromkeys(moving, 0)  # The next round reads those.
        loaded.forget_faults(loaded.faults.keys() - self._stamps.keys())
        self._complaint = ""

    def _end_round(self) -> None:
        loaded, self.held_up = self._loaded, {}
        if names := list(loaded.staged):
            loaded.commit()
            log.info("loaded %s", _listed(names))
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

    def _find_changes(self, *, is_loading: bool) -> _Look:
        """On the reader's thread."""
        roots, loaded = self._settings.roots, self._loaded
        self._fetch()
        first = stamp_models(roots)
        if is_loading or first == self._stamps:
            return _Look(first, stamp_sources(roots))
        time.sleep(_SETTLE_S)
        second = stamp_models(roots)
        moving = _differing(first, second) & second.keys()
        changed = _differing(second, self._stamps) - moving
        if changed:
            changed |= loaded.faults.keys()  # What they lacked may have come.
            changed |= {name for name in loaded.models if changed & loaded.parts_of(name)}
        return _Look(second, stamp_sources(roots), changed, moving)

    def _read(self, look: _Look, unanswered: set[str]) -> Repository:
        """On the reader's thread."""
        return open_repository(
            self._settings.roots,
            sorted(look.stamps.keys() & look.changed),
            needed=self._settings.names or None,
            tolerant=True,
            give_up=lambda: self._signals.stopping,
            unanswered=unanswered,
        )


def _differing(ones: Mapping[str, int], others: Mapping[str, int]) -> set[str]:
    return {name for name, _ in ones.items() ^ others.items()}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(names)))
