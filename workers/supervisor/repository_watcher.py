"""Poll mode: keeps a worker's loaded models in step with its repositories.

Changes are taken in rounds, one round at a time:

1. A scan finds the models whose files have changed and then settled.
2. Their configurations are read, which may mean probing the models.
3. Their new instances are staged. A model that fails is rejected, and its old instances serve on.
4. Once every staged instance is ready they are committed, and removed models are unloaded.

Scans go on during a round, so that an edit can end a load that hangs.
"""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from ...core.errors import ConfigError
from ...processes.signals import Signals
from ...repository.loading import Repository, load_repository, stamp_models, stamp_sources
from ...repository.mirror import still_changing
from .autoconfig import ConfigProbes
from .fetching import with_faults_reworded
from .instance_process import InstanceProcess
from .loaded_models import LoadedModels
from .settings import WorkerSettings

log = logging.getLogger(__name__)

T = TypeVar("T")

#: A model is read only if its files have not changed for this long, so that a copy in progress
#: is not loaded.
_SETTLE_S = 1.0
#: A stamp that no files have, so the next scan finds the model changed.
_STALE = 0


class _Scan(NamedTuple):
    #: By model, a stamp of all its files.
    stamps: dict[str, int]
    #: By model, a stamp of only the files that people edit.
    source_stamps: dict[str, int]
    #: The models that were added, changed or removed, and then stayed so for `_SETTLE_S`.
    #: Always empty during a round.
    settled: Set[str] = frozenset()
    #: The models whose files changed within that time.
    unsettled: Set[str] = frozenset()


class _Reading(NamedTuple):
    """A round whose configurations are being read, with the scan that began it."""

    scan: _Scan
    probes: ConfigProbes
    repository: Future[Repository]


class RepositoryWatcher:
    """Owns the stamps of the files as they were last read, and the scan and reading under way."""

    def __init__(
        self,
        settings: WorkerSettings,
        loaded: LoadedModels,
        signals: Signals,
        stamps: dict[str, int],
    ) -> None:
        self._settings = settings
        self._loaded = loaded
        self._signals = signals
        #: By model, the stamp of its files when they were last read.
        self._stamps = stamps
        self._poll_s = settings.poll_s or 0.0
        # One thread scans and one reads: a file system can hang, and so can a model's probe.
        self._threads = ThreadPoolExecutor(2, "repository")
        self._scan: Future[_Scan] | None = None
        self._reading: _Reading | None = None
        self._next_scan_s = time.monotonic() + self._poll_s
        #: For `batchline status`: by model, which other models' loads its change waits for.
        self.waiting: dict[str, str] = {}
        self._last_warning = ""
        #: By model, why the last scan could not fetch it from its bucket.
        self._fetch_faults: dict[str, str] = {}

    @property
    def patience_s(self) -> float:
        """The time until `advance` is next due. A scan under way wakes the supervisor itself."""
        return self._poll_s if self._scan else self._next_scan_s - time.monotonic()

    def advance(self, failures: Mapping[InstanceProcess, str]) -> None:
        """Do what can be done without waiting. `failures` are the instances that did not load."""
        loaded = self._loaded
        loaded.reject_failed(failures)
        if self._scan and self._scan.done():
            scan, self._scan = self._scan, None
            self._next_scan_s = time.monotonic() + self._poll_s
            with self._warning_on_failure():
                self._handle_scan(scan.result())
        # Never stage during a scan: its fetch may delete any snapshot that was unused at its start.
        if self._reading and self._reading.repository.done() and not self._scan:
            reading, self._reading = self._reading, None
            self._next_scan_s = time.monotonic() + self._poll_s
            with self._warning_on_failure():
                self._stage(reading)
        if not self._reading and not loaded.still_loading:
            self._end_round()
        if not self._scan and self.patience_s <= 0:
            in_round = bool(self._reading or loaded.staged)
            self._scan = self._in_thread(lambda: self._scan_files(in_round=in_round))

    def _handle_scan(self, scan: _Scan) -> None:
        """Begin a round, or else drop from the current round the models that were edited again."""
        if scan.settled:
            self._begin_round(scan)
            return
        loaded = self._loaded
        changed = _differing(scan.stamps, self._stamps)
        if reading := self._reading:
            reading.probes.cancel(_differing(scan.source_stamps, reading.scan.source_stamps))
            self.waiting = _reasons_to_wait(changed, reading.probes.pending)
        else:
            self._last_warning = ""
            loaded.reject({name: still_changing(name) for name in changed & loaded.staged.keys()})
            self.waiting = _reasons_to_wait(changed | loaded.staged.keys(), loaded.still_loading)

    def _begin_round(self, scan: _Scan) -> None:
        settings, loaded = self._settings, self._loaded
        # A faulty model is tried again at every change, which may have brought what it lacked.
        affected = loaded.with_ensembles(scan.settled | loaded.faults.keys())
        names = sorted(affected & scan.stamps.keys())
        probes = ConfigProbes(give_up=lambda: self._signals.stopping)
        repository = self._in_thread(
            lambda: load_repository(
                settings.roots,
                names,
                needed=settings.names or None,
                complete=probes.run,
                tolerant=True,
            )
        )
        self._reading = _Reading(scan, probes, repository)

    def _stage(self, reading: _Reading) -> None:
        """Stage what was read. Models whose files are still changing wait for the next round."""
        loaded = self._loaded
        read = reading.repository.result()
        edited = reading.probes.cancelled & (read.models.keys() | read.faults.keys())
        postponed = edited | reading.scan.unsettled
        faults = with_faults_reworded(read, self._settings, self._fetch_faults).faults
        faults |= {name: still_changing(name) for name in postponed}
        loaded.stage(dataclasses.replace(read, faults=faults), tolerant=True)
        self._stamps = reading.scan.stamps | dict.fromkeys(postponed, _STALE)
        loaded.forget_faults(loaded.faults.keys() - self._stamps.keys())
        self._last_warning = ""

    def _end_round(self) -> None:
        """Commit whatever is staged, and unload the models whose folders have gone."""
        loaded = self._loaded
        self.waiting = {}
        if names := list(loaded.staged):
            loaded.commit()
            log.info("loaded %s", _listed(names))
        for name in loaded.models.keys() - self._stamps.keys():
            log.info("unloading %r", name)
            loaded.unload(name)

    def _scan_files(self, *, in_round: bool) -> _Scan:
        """Runs in a thread. Unless a round is under way, it waits to see if changes settle."""
        roots = self._settings.roots
        self._fetch()
        before = stamp_models(roots)
        if in_round or before == self._stamps:
            return _Scan(before, stamp_sources(roots))
        time.sleep(_SETTLE_S)
        after = stamp_models(roots)
        unsettled = _differing(before, after) & after.keys()
        settled = _differing(after, self._stamps) - unsettled
        return _Scan(after, stamp_sources(roots), settled, unsettled)

    def _fetch(self) -> None:
        """Update the buckets' local folders. A model that fails is tried again at the next scan."""
        faults = self._settings.mirror.fetch(
            names=None,
            to_run=self._settings.names or None,
            in_use=self._loaded.folders_in_use,
            give_up=lambda: self._signals.stopping,
        )
        for _, fault in sorted(faults.items() - self._fetch_faults.items()):
            log.warning("%s; the loaded models go on serving", fault)
        self._fetch_faults = faults

    def _in_thread(self, work: Callable[[], T]) -> Future[T]:
        future = self._threads.submit(work)
        future.add_done_callback(lambda _: self._signals.wake())
        return future

    @contextlib.contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        """Log that the repository cannot be read, unless the last warning said the same."""
        try:
            yield
        except (ConfigError, OSError) as error:
            if str(error) != self._last_warning:
                log.warning("%s; the loaded models go on serving", error)
            self._last_warning = str(error)


def _differing(ones: Mapping[str, int], others: Mapping[str, int]) -> set[str]:
    """The models whose stamps differ, or that only one side has."""
    return {name for name, _ in ones.items() ^ others.items()}


def _reasons_to_wait(changed: Set[str], loading: Set[str]) -> dict[str, str]:
    """For each changed model that is not itself loading, a line that names those that are."""
    if not loading:
        return {}
    slow = _listed(loading)
    return {name: f"model {name!r}: it waits for {slow} to load" for name in changed - loading}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(names)))
