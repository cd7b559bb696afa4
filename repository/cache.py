"""Copies of one bucket's models on this machine, which any number of workers may share.

NAME/lock                   held while anything below NAME is made or removed
NAME/objects/DIGEST         one version of one object
NAME/DIGEST-KIND/NAME/...   a snapshot: one listing's files, as hard links to those objects
NAME/DIGEST-KIND/hold       locked, shared, by each process that uses the snapshot
"""

import contextlib
import fcntl
import functools
import logging
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from ..processes.locks import try_lock
from ..storage.store import ObjectInfo, Store
from .listings import ModelListing, digest_of

log = logging.getLogger(__name__)

_MOST_AT_ONCE = 8
_LOCK_POLL_S = 0.1
#: It has the listing's digest, so that an outline too changes whenever the weights do.
_LISTING_FILE = ".batchline-listing"


class ModelCache:
    """Owns this process's holds on snapshots. One that is held is never changed or removed."""

    def __init__(self, store: Store, directory: Path) -> None:
        self._store, self.directory = store, directory.resolve() / digest_of(store.url)
        self._holds: dict[Path, IO[str]] = {}

    def hold(
        self, name: str, listing: ModelListing, give_up: Callable[[], bool], *, whole: bool
    ) -> Path:
        """The model's folder with every file, or with its outline, exactly as they were listed.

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
            # A process may have been killed at any point of this, so every file is looked for.
            lacking = [found for found in files if not (folder / found.name).exists()]
            if whole and (size := sum(f.size for f in lacking if not _copy_of(home, f).exists())):
                log.info("fetching %s: %.1f MB", self._store.url_of(name), size / 1e6)
            with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
                copies = list(pool.map(functools.partial(self._download, name, give_up), lacking))
            for path in ("", *listing.folders):
                (folder / path).mkdir(parents=True, exist_ok=True)
            for found, copy in zip(lacking, copies, strict=True):
                if copy:
                    (folder / found.name).hardlink_to(copy)
                else:
                    (folder / found.name).mkdir()
            if not (folder / _LISTING_FILE).exists():
                (folder.parent / _LISTING_FILE).write_text(listing.digest)
                (folder.parent / _LISTING_FILE).rename(folder / _LISTING_FILE)
            self._holds[folder] = hold = (folder.parent / "hold").open("a+")
            fcntl.flock(hold, fcntl.LOCK_SH)
        return folder

    def release_all_but(self, folders: Collection[Path]) -> bool:
        """Returns whether any was released."""
        released = self._holds.keys() - set(folders)
        for folder in released:
            self._holds.pop(folder).close()
        return bool(released)

    def prune(self, listings: Mapping[str, ModelListing]) -> None:
        """Removes what the bucket no longer has, unless some process holds it."""
        for lock_path in self.directory.glob("*/lock"):
            home, listing = lock_path.parent, listings.get(lock_path.parent.name, ModelListing(()))
            with contextlib.suppress(OSError), lock_path.open("a") as lock:
                if try_lock(lock):
                    for snapshot in _unheld(home, but=listing.digest):
                        shutil.rmtree(snapshot)
                    current = {_copy_of(home, found) for found in listing.objects}
                    for copy in set((home / "objects").iterdir()) - current:
                        if copy.stat().st_nlink == 1:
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
        # Snapshots share it, so no model may write to it. A bucket does not say what is a program.
        unfinished.chmod(0o555)
        return unfinished.rename(copy)


def _copy_of(home: Path, found: ObjectInfo) -> Path:
    return home / "objects" / digest_of(tuple(found))


def _unheld(home: Path, but: str) -> Iterator[Path]:
    for snapshot in home.glob("*-*"):
        with (snapshot / "hold").open("a") as hold:
            is_free = try_lock(hold)
        if is_free and not snapshot.name.startswith(but):
            yield snapshot


def _stop_if(give_up: Callable[[], bool]) -> None:
    if give_up():
        raise InterruptedError("it was stopped")
