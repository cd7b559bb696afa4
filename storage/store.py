"""The objects under one prefix of a bucket or a folder, reached through obstore."""

import contextlib
import functools
import importlib.util
import re
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import ConfigError
from .credentials import usual_config
from .folders import drafts, is_absent, read_file, write_file
from .locations import absolute, bucket_place

#: A transfer may take long, but may not stall. An endpoint's own URL says whether it has TLS.
_CLIENT_OPTIONS = {"timeout": "6h", "read_timeout": "30s", "allow_http": True}
#: Enough for a passing fault. Whether to wait out a longer one is the caller's decision.
_RETRY_CONFIG = {"max_retries": 3, "retry_timeout": timedelta(seconds=30)}

#: Errors that are recognised by their text, since obstore does not always give them a class.
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound|specified bucket does not exist")
_REFUSAL = re.compile(r"status code: 40[13]\b|ExpiredToken")
_BAD_NAME = "object with invalid path"


class StoreError(Exception):
    """A store could not do what was asked. The message names the object."""


class StoreAway(StoreError):
    """The store does not answer, or its folder is not there. Trying again may help."""


class StoreDenied(StoreError):
    """The store refuses these credentials, or has no such bucket."""


class ObjectMissing(StoreError):
    """The store answers, and has no such object."""


class ObjectChanged(StoreError):
    """The object no longer has the etag that was asked for."""


class ObjectExists(StoreError):
    """The object that was to be created is there already."""


class ObjectInfo(NamedTuple):
    name: str
    size: int
    #: Changes whenever the object does.
    etag: str


@functools.cache
def has_obstore() -> bool:
    return importlib.util.find_spec("obstore") is not None


class Store:
    """Names are relative to the location, and cannot lead out of it. Threads may share a store.

    As with the clouds' own tools, a location is taken literally: `%20` in it is three characters.
    """

    def __init__(self, location: str) -> None:
        self.url = absolute(location)
        scheme, _, rest = self.url.partition("://")
        #: None for a bucket.
        self.folder = Path(rest) if scheme == "file" else None
        try:
            import obstore.exceptions
            import obstore.store
        except ImportError:
            raise ConfigError(
                f"{self.url} needs the package obstore: pip install 'batchline[storage]'"
            ) from None
        self._errors = obstore.exceptions
        if self.folder:
            # Rooted above the folder, because obstore will not open one that is away just now.
            self._objects = obstore.store.LocalStore()
            self._prefix = rest.strip("/")
            return
        bucket, self._prefix, config = bucket_place(self.url)
        options: dict[str, Any] = {"client_options": _CLIENT_OPTIONS, "retry_config": _RETRY_CONFIG}
        try:
            self._objects = obstore.store.from_url(
                bucket, config=usual_config(bucket) | config, **options
            )
        except (self._errors.BaseError, ValueError) as error:
            raise ConfigError(f"{self.url} cannot be opened: {_short_message(error)}") from None

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}" if name else self.url

    def read(
        self, name: str, start: int = 0, end: int | None = None, *, etag: str = ""
    ) -> memoryview:
        """The whole object, or a range of its bytes."""
        options: dict[str, object] = {"if_match": etag} if etag else {}
        if start or end is not None:
            options["range"] = {"offset": start} if end is None else (start, end)
        with self._accessing(name) as path:
            return memoryview(self._objects.get(path, options=options).bytes())

    def read_sized(self, name: str, size: int) -> memoryview | None:
        """The object, or None without reading it if it has another size."""
        with self._accessing(name) as path:
            if self.folder:
                return read_file(self.folder / name, size)
            found = self._objects.get(path)
            return memoryview(found.bytes()) if found.meta["size"] == size else None

    def chunks(self, name: str, *, etag: str = "") -> Iterator[memoryview]:
        """The object in pieces of about 10 MB."""
        with self._accessing(name) as path:
            found = self._objects.get(path, options={"if_match": etag} if etag else {})
            for chunk in found.stream():
                yield memoryview(chunk)

    def write(self, name: str, data: bytes | memoryview | Iterable[bytes | memoryview]) -> None:
        """No reader sees a part of the object."""
        with self._accessing(name, may_be_missing=False) as path:
            if self.folder is None:
                self._objects.put(path, data)
            else:
                write_file(
                    self.folder, name, [data] if isinstance(data, bytes | memoryview) else data
                )

    def create(self, name: str, data: bytes) -> None:
        """Raises `ObjectExists` rather than replace an object."""
        with self._accessing(name, may_be_missing=False) as path:
            self._check_folder()
            self._objects.put(path, data, mode="create")

    def delete(self, name: str) -> None:
        """An object that is not there counts as deleted."""
        if self.folder is None:
            with contextlib.suppress(ObjectMissing), self._accessing(name) as path:
                self._objects.delete(path)
            return
        with contextlib.suppress(ObjectMissing), self._accessing(name):
            (self.folder / name).unlink()
        # A writer that was killed leaves its draft. The first missing draft ends this loop.
        with contextlib.suppress(ObjectMissing):
            for draft in drafts(name):
                with self._accessing(draft):
                    (self.folder / draft).unlink()

    def info(self, name: str) -> ObjectInfo:
        with self._accessing(name) as path:
            found = self._objects.head(path)
        return ObjectInfo(name, found["size"], found["e_tag"] or "")

    def list(self, under: str = "") -> Iterator[ObjectInfo]:
        """Every object in the folder `under`, at any depth and in no order."""
        skipped = len(self._prefix) + 1 if self._prefix else 0
        with self._accessing(under) as path:
            self._check_folder()
            for page in self._objects.list(path or None, chunk_size=1000):
                for found in page:
                    yield ObjectInfo(found["path"][skipped:], found["size"], found["e_tag"] or "")

    def is_folder_mark(self, name: str) -> bool:
        """Whether a listed object's key ends in a slash, as consoles mark a folder.

        obstore lists it without the slash. Only such an object is listed under its own name.
        """
        return any(found.name == name for found in self.list(name))

    def _check_folder(self) -> None:
        """Raise if the store's folder is gone. obstore would list it as empty, or create it."""
        if self.folder and not self.folder.is_dir():
            raise FileNotFoundError

    @contextlib.contextmanager
    def _accessing(self, name: str, *, may_be_missing: bool = True) -> Iterator[str]:
        """Yields obstore's path for a name, and turns errors in the block into `StoreError`s.

        A write passes `may_be_missing=False`: to it, "not found" means that the folder is away.
        """
        url = self.url_of(name)
        if name and {"", ".", ".."} & set(name.split("/")):
            raise StoreError(f"{name!r} is not the name of an object in {self.url}")
        try:
            yield "/".join(filter(None, (self._prefix, name)))
        except (OSError, self._errors.BaseError) as error:
            if not isinstance(error, FileNotFoundError) or _NO_BUCKET.search(str(error)):
                raise self._translate(error, url) from None
            if self.folder and not (may_be_missing and is_absent(self.folder, name)):
                raise StoreAway(
                    f"{url} cannot be reached: there is no folder {self.folder}"
                ) from None
            raise ObjectMissing(f"{url} does not exist") from None
        except ValueError as error:
            raise StoreError(f"{url!r}: {_short_message(error)}") from None

    def _translate(self, error: Exception, url: str) -> StoreError:
        refusals = (
            PermissionError,
            self._errors.PermissionDeniedError,
            self._errors.UnauthenticatedError,
        )
        if isinstance(error, self._errors.PreconditionError):
            return ObjectChanged(f"{url} has changed since it was first read")
        if isinstance(error, self._errors.AlreadyExistsError):
            return ObjectExists(f"{url} exists already")
        if _NO_BUCKET.search(str(error)):
            return StoreDenied(f"{url}: there is no such bucket")
        if _BAD_NAME in str(error):
            return StoreError(
                f"{url} cannot be listed until this object is deleted: {_short_message(error)}"
            )
        if isinstance(error, refusals) or _REFUSAL.search(str(error)):
            return StoreDenied(
                f"{url}: access is denied; check the credentials or permissions "
                f"({_short_message(error)})"
            )
        return StoreAway(f"{url} cannot be reached: {_short_message(error)}")


def _short_message(error: Exception) -> str:
    """An error's message as one short line, without the dump of Rust's error that obstore adds."""
    return " ".join(str(error).partition("\n\nDebug source")[0].split())[:400]
