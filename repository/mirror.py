"""Shows repositories that are in buckets as local folders, so that all are read alike.

A bucket's folder has a link for each model, to a snapshot in the cache. A link moves only to a
snapshot that is complete, and whose objects were still the same when they were listed again.
"""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ..core.errors import ConfigError
from ..storage.store import ObjectChanged, ObjectMissing, Store, StoreError
from . import files
from .cache import ModelCache
from .findings import Findings
from .listings import ModelListing, model_listings
from .loading import index
from .model_folder import step_names

#: A model's objects must be the same in two listings that are at least this far apart.
_SETTLE_S = 1.0
#: How long `index` reuses a bucket's listing. Each is a request that a cloud charges for.
_INDEX_MAX_AGE_S = 15.0
_MOST_AT_ONCE = 8
#: What `add_placeholders` writes. It is valid as labels, as JSON, as a template and as Python.
_PLACEHOLDER = "{}"


class _Listed(NamedTuple):
    #: When the bucket was last listed, or `index` last tried to list it.
    at_s: float
    models: dict[str, ModelListing]


class _Bucket:
    """Owns the folder of links that stands for one bucket, and its latest listing."""

    def __init__(self, url: str, cache: Path) -> None:
        self.store = Store(url)
        self.cache = ModelCache(self.store, cache)
        self._scratch = Path(tempfile.mkdtemp(prefix="batchline-bucket-")).resolve()
        self.root = self._scratch / "models"
        #: A model that has not been fetched is linked to this empty folder.
        self._empty = self._scratch / "empty"
        self.root.mkdir()
        self._empty.mkdir()
        #: By model, where its link in `root` leads.
        self.links: dict[str, Path] = {}
        #: Replaced whole, since the thread that follows the index reads it.
        self.listed = _Listed(-_INDEX_MAX_AGE_S, {})
        #: The listings against which the cache was last pruned.
        self._pruned_for: dict[str, ModelListing] | None = None

    def list_models(self) -> dict[str, ModelListing]:
        """List the bucket, and keep the result in `listed`. Raises `ConfigError`."""
        try:
            listings = model_listings(self.store.url, self.store.list())
        except StoreError as error:
            raise ConfigError(f"the model repository cannot be read: {error}") from None
        self.listed = _Listed(time.monotonic(), listings)
        return listings

    def relink(
        self, listings: dict[str, ModelListing], folders: Mapping[str, Path], in_use: set[Path]
    ) -> None:
        """Give `root` one link for each listed model, to its new snapshot if `folders` has one.

        Then release the snapshots that are neither linked nor `in_use`, and prune the cache.
        """
        for name in self.links.keys() - listings.keys():
            (self.root / name).unlink()
            del self.links[name]
        for name in listings:
            target = folders.get(name) or self.links.get(name, self._empty)
            if self.links.get(name) != target:
                (link := self._scratch / "link").symlink_to(target)
                link.replace(self.root / name)
                self.links[name] = target
        released = self.cache.release_all_but(in_use.union(self.links.values()))
        if released or listings != self._pruned_for:
            self.cache.prune(listings)
            self._pruned_for = listings

    def close(self) -> None:
        self.cache.release_all_but(())
        shutil.rmtree(self._scratch, ignore_errors=True)


class RepositoryMirror:
    """A command's repositories. Those that are folders already are left as they are."""

    def __init__(self, places: Sequence[Path | str], cache: Path) -> None:
        """Each place is a folder, or else a bucket's URL."""
        buckets = {url: _Bucket(url, cache) for url in dict.fromkeys(places) if type(url) is str}
        self._buckets = list(buckets.values())
        self.roots = [p if isinstance(p, Path) else buckets[p].root for p in places]

    def fetch(
        self,
        names: Sequence[str] | None,
        to_run: Sequence[str] | None,
        *,
        overrides: Mapping[str, str] | None = None,
        in_use: Collection[Path] = (),
        give_up: Callable[[], bool] = lambda: False,
    ) -> dict[str, str]:
        """Update the named models and their steps from the buckets, or all if `names` is None.

        The models in `to_run` and their steps are downloaded whole, or all are if it is None. Of
        the others, only the outline is: the small files from which a configuration is read. The
        folders `in_use` stay in the cache. Only one thread at a time may call this.

        Returns why each model that could not be updated was left as it was. Raises `ConfigError`.
        """
        if not self._buckets:
            return {}
        first = {bucket: bucket.list_models() for bucket in self._buckets}
        due_s = time.monotonic() + _SETTLE_S
        fetching = _Fetching(first, self.roots, overrides or {}, give_up)
        folders = fetching.fetch(names, to_run)
        bucket_of, faults = fetching.bucket_of, fetching.faults
        changed = [
            name for name, folder in folders.items() if bucket_of[name].links.get(name) != folder
        ]
        if changed:  # List again, to see that no upload was under way.
            time.sleep(max(0, due_s - time.monotonic()))
            buckets = {bucket_of[name] for name in changed}
            second = {bucket: bucket.list_models() for bucket in buckets}
            for name in changed:
                if second[bucket_of[name]].get(name) != first[bucket_of[name]][name]:
                    faults[name] = still_changing(name)
        for name, cause in fetching.held_back(folders, changed).items():
            faults[name] = f"model {name!r}: it changes together with {cause!r}, which did not come"
        resolved = {folder.resolve() for folder in in_use}
        for bucket, listings in first.items():
            ready = {n: f for n, f in folders.items() if bucket_of[n] is bucket and n not in faults}
            bucket.relink(listings, ready, resolved)
        return faults

    def index(self) -> dict[str, list[int]]:
        """As `loading.index`, with the models that have not been fetched. Any thread may ask."""
        found = index(self.roots)
        for bucket in self._buckets:
            listed_s, listings = bucket.listed
            if time.monotonic() - listed_s >= _INDEX_MAX_AGE_S:
                # Note the try first, so that a bucket that fails is not asked again at every call.
                bucket.listed = _Listed(time.monotonic(), listings)
                listings = bucket.list_models()
            found |= {name: listing.versions for name, listing in listings.items()}
        return found

    def add_placeholders(self) -> None:
        """Write a stand-in for each file that an outline lacks, so that checks find it there.

        This spoils the snapshots, so it is only for a cache that will be thrown away.
        """
        for bucket in self._buckets:
            for name, listing in bucket.listed.models.items():
                with contextlib.suppress(OSError, ValueError):
                    for found in listing.files(whole=True):
                        if not (path := bucket.root / name / found.name).exists():
                            path.write_text(_PLACEHOLDER if found.size else "")

    def with_urls(self, message: str) -> str:
        """The message, with each path below a bucket's folder of links as its URL."""
        for bucket in self._buckets:
            message = message.replace(str(bucket.root), bucket.store.url)
        return message

    def close(self) -> None:
        for bucket in self._buckets:
            bucket.close()


class _Fetching:
    """One round of downloads, which finds ensembles' steps from their outlines as it goes."""

    def __init__(
        self,
        listings: Mapping[_Bucket, Mapping[str, ModelListing]],
        roots: Sequence[Path],
        overrides: Mapping[str, str],
        give_up: Callable[[], bool],
    ) -> None:
        self._listings = listings
        self._overrides = overrides
        self._give_up = give_up
        self.bucket_of = {name: bucket for bucket, names in listings.items() for name in names}
        local = [root for root in roots if all(root != bucket.root for bucket in listings)]
        #: The folders of the models that are in no bucket. Their steps may be in one.
        self._local = {name: root / name for root in local for name in index(root)}
        self._steps: dict[str, list[str]] = {}
        self.faults: dict[str, str] = {}

    def fetch(self, names: Sequence[str] | None, to_run: Sequence[str] | None) -> dict[str, Path]:
        """Download as `RepositoryMirror.fetch` describes. Returns each model's snapshot."""
        read = self.bucket_of.keys() if names is None else self._outline_with_steps(names)
        whole = read if to_run is None else self._outline_with_steps(to_run)
        folders = self._download([name for name in read if name in whole], whole=True)
        return folders | self._download([name for name in read if name not in whole], whole=False)

    def held_back(self, fetched: Iterable[str], changed: Sequence[str]) -> dict[str, str]:
        """Maps each changed model that has to wait to the faulty model that it waits for.

        A new ensemble may not work with its old steps, nor an old one with new steps, so a fault
        in any of them holds back the rest.
        """
        waiting: dict[str, str] = {}
        if self.faults:
            for name in [*fetched, *self._local]:
                parts = self._outline_with_steps([name])
                if causes := sorted(parts & self.faults.keys()):
                    # What has never been fetched replaces nothing, and may serve by itself.
                    known = (n for n in changed if n in parts and n in self.bucket_of[n].links)
                    waiting |= dict.fromkeys(known, causes[0])
        return {name: cause for name, cause in waiting.items() if name not in self.faults}

    def _outline_with_steps(self, names: Iterable[str]) -> set[str]:
        """These models and their steps at any depth, whose outlines are downloaded on the way."""
        found: set[str] = set()
        level = set(names)
        while level:
            unread = level - self._steps.keys()
            outlines = self._download(unread, whole=False)
            for name in unread:
                folder = outlines.get(name) or self._local.get(name)
                override = self._overrides.get(name)
                self._steps[name] = _steps_of(folder, override)
            found |= level
            level = {step for name in level for step in self._steps[name]} - found
        return found

    def _download(self, names: Iterable[str], *, whole: bool) -> dict[str, Path]:
        """The snapshot of each model that came. One that did not come is added to `faults`."""

        def download(name: str) -> Path | None:
            bucket = self.bucket_of[name]
            try:
                listing = self._listings[bucket][name]
                return bucket.cache.hold(name, listing, self._give_up, whole=whole)
            except (ObjectChanged, ObjectMissing):
                self.faults[name] = still_changing(name)
            except (StoreError, OSError, ValueError) as error:
                self.faults[name] = f"{bucket.store.url_of(name)} cannot be fetched: {error}"
            return None

        wanted = [name for name in names if name in self.bucket_of and name not in self.faults]
        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            folders = zip(wanted, pool.map(download, wanted), strict=True)
            return {name: folder for name, folder in folders if folder}


def _steps_of(folder: Path | None, override: str | None) -> list[str]:
    """Empty for a configuration that cannot be read, which loading will report."""
    try:
        if override is not None:
            document = files.parse_override(override)
        else:
            document = files.parse_texts(files.read_texts(folder, Findings()) if folder else {})
    except (ValueError, OSError):
        return []
    return step_names(document)


def still_changing(name: str) -> str:
    return f"model {name!r}: its files are still changing"
