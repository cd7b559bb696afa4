"""Copies of one bucket's models on this machine, which any number of workers may share.

NAME/lock                   held while anything below NAME is made or removed
NAME/objects/DIGEST         one version of one object
NAME/DIGEST-KIND/NAME/...   a snapshot: one listing's files, as hard links to those objects
NAME/DIGEST-KIND/hold       locked, shared, by each process that uses the snapshot

KIND is `whole`, or `outline` for only the small files from which a configuration is read.
"""

import contextlib
import fcntl
import functools
import logging
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from ..processes.locks import try_lock
from ..storage.store import ObjectInfo, Store
from .listings import ModelListing, digest_of

log = logging.getLogger(__name__)

_MOST_AT_ONCE = 8
_LOCK_POLL_S = 0.1
#: A file in each snapshot with its listing's digest, so that even an outline's files change
#: whenever the weights do.
_LISTING_FILE = ".batchline-listing"


class ModelCache:
    """Owns this process's holds on snapshots. One that is held is never changed or removed."""

    def __init__(self, store: Store, directory: Path) -> None:
        self._store = store
        self.directory = directory.resolve() / digest_of(store.url)
        #: By model folder, the open `hold` file of its snapshot.
        self._holds: dict[Path, IO[str]] = {}

    def hold(
        self, name: str, listing: ModelListing, give_up: Callable[[], bool], *, whole: bool
    ) -> Path:
        """Download a snapshot of the listed files, or of their outline, unless it is cached.
        Returns the model's folder in it, which stays until `release_all_but` lets it go.

        Raises `StoreError`, `OSError` or `ValueError`.
        """
        home = self.directory / name
        folder = home / f"{listing.digest}-{'whole' if whole else 'outline'}" / name
        if folder in self._holds:
            return folder
        files = listing.files(whole=whole)
        (home / "objects").mkdir(parents=True, exist_ok=True)
        with (home / "lock").open("a") as lock:
            while not try_lock(lock):
                _stop_if(give_up)
                time.sleep(_LOCK_POLL_S)
            # A killed process may have left the snapshot half made, so every file is looked for.
            lacking = [found for found in files if not (folder / found.name).exists()]
            if whole and (size := sum(f.size for f in lacking if not _copy_of(home, f).exists())):
                log.info("fetching %s: %.1f MB", self._store.url_of(name), size / 1e6)
            with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
                copies = list(pool.map(functools.partial(self._download, name, give_up), lacking))
            _fill_snapshot(folder, listing, zip(lacking, copies, strict=True))
            self._holds[folder] = hold = (folder.parent / "hold").open("a+")
            fcntl.flock(hold, fcntl.LOCK_SH)
        return folder

    def release_all_but(self, folders: Collection[Path]) -> bool:
        """Let go of every other snapshot. Returns whether there was any."""
        released = self._holds.keys() - set(folders)
        for folder in released:
            self._holds.pop(folder).close()
        return bool(released)

    def prune(self, listings: Mapping[str, ModelListing]) -> None:
        """Removes what the bucket no longer has, unless some process holds it."""
        for lock_path in self.directory.glob("*/lock"):
            home = lock_path.parent
            listing = listings.get(home.name, ModelListing(()))
            with contextlib.suppress(OSError), lock_path.open("a") as lock:
                if try_lock(lock):
                    for snapshot in _stale_snapshots(home, listing.digest):
                        shutil.rmtree(snapshot)
                    current = {_copy_of(home, found) for found in listing.objects}
                    for copy in set((home / "objects").iterdir()) - current:
                        if copy.stat().st_nlink == 1:  # No snapshot links to it.
                            copy.unlink()

    def _download(self, name: str, give_up: Callable[[], bool], found: ObjectInfo) -> Path | None:
        """Returns the object's copy, or None if the object marks an empty folder."""
        if (copy := _copy_of(self.directory / name, found)).exists():
            return copy
        _stop_if(give_up)
        if not found.size and self._store.is_folder_mark(f"{name}/{found.name}"):
            return None
        (unfinished := copy.with_suffix(".part")).unlink(missing_ok=True)
        with unfinished.open("wb") as file:
            for chunk in self._store.chunks(f"{name}/{found.name}", etag=found.etag):
                _stop_if(give_up)
                file.write(chunk)
            if file.tell() != found.size:
                raise OSError(f"{found.name} has {file.tell():,} of its {found.size:,} bytes")
            file.flush()
            os.fsync(file.fileno())
        # Read-only, since snapshots share it. Executable, since a bucket keeps no file modes.
        unfinished.chmod(0o555)
        return unfinished.rename(copy)


def _fill_snapshot(
    folder: Path, listing: ModelListing, copies: Iterable[tuple[ObjectInfo, Path | None]]
) -> None:
    """Link each object's copy into a model's folder. An object with no copy becomes a folder."""
    for path in ("", *listing.folders):
        (folder / path).mkdir(parents=True, exist_ok=True)
    for found, copy in copies:
        if copy:
            (folder / found.name).hardlink_to(copy)
        else:
            (folder / found.name).mkdir()
    if not (folder / _LISTING_FILE).exists():
        (folder.parent / _LISTING_FILE).write_text(listing.digest)
        (folder.parent / _LISTING_FILE).rename(folder / _LISTING_FILE)


def _copy_of(home: Path, found: ObjectInfo) -> Path:
    """Where this version of an object is cached. `home` is its model's folder in the cache."""
    return home / "objects" / digest_of(tuple(found))


def _stale_snapshots(home: Path, current_digest: str) -> Iterator[Path]:
    """A model's snapshots that no process holds, other than those of its current listing."""
    for snapshot in home.glob("*-*"):
        with (snapshot / "hold").open("a") as hold:
            is_free = try_lock(hold)
        if is_free and not snapshot.name.startswith(current_digest):
            yield snapshot


def _stop_if(give_up: Callable[[], bool]) -> None:
    if give_up():
        raise InterruptedError("it was stopped")
