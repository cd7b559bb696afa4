"""Where FILE is: on this machine, in a bucket or on the web, as one file or as many."""

import contextlib
import fnmatch
import functools
import glob
import hashlib
import http.client
import io
import os
import re
import shutil
import tempfile
import urllib.parse
import urllib.request
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal, cast

from ...repository.text_files import Readable
from ...storage.locations import absolute, bucket_place, is_url
from ...storage.store import ObjectInfo, ObjectMissing, Store
from .patience import Patience
from .rows import CannotRun

#: Files and folders that operating systems leave behind. They are skipped, as hidden ones are.
_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "lost+found")
_WILDCARD = re.compile(r"[*?\[]")
_READ_AHEAD_BYTES = 4 * 2**20
_WEB_TIMEOUT_S = 60


class Origin(ABC):
    """A file, a folder or the matches of a glob."""

    #: What messages call it, and what its format is told from.
    name: str
    #: None unless it is one file.
    file: Readable | None = None
    #: A glob's parts below its last fixed folder. Empty for a file or a folder.
    pattern: Sequence[str] = ()

    def __str__(self) -> str:
        return self.name

    def files(self) -> Iterator[tuple[str, Readable]]:
        """Those of a folder or a glob that are not hidden, with their paths below it, in order."""
        return iter(())

    @abstractmethod
    def digest(self) -> str:
        """Changes if the data does."""

    def would_read(self, out: Path | str) -> bool:
        """Whether an output, which is a path or else a URL, is or would be a part of the input."""
        return False

    def _covers(self, parts: Sequence[str]) -> bool:
        return not self.pattern or _matches(parts, self.pattern)


def path_or_url(word: str) -> Path | str:
    if not is_url(word):
        return Path(word)
    url = absolute(word)
    return Path(url.removeprefix("file://")) if url.startswith("file://") else url


def find_origin(word: str, patience: Patience) -> Origin:
    if word.lower().startswith(("http://", "https://")):
        return _WebOrigin(word)
    place = path_or_url(word)
    return LocalOrigin(place) if isinstance(place, Path) else _BucketOrigin(place, patience)


class LocalOrigin(Origin):
    def __init__(self, path: Path) -> None:
        self.name, self._root = str(path), path
        if not path.exists():
            fixed, self.pattern = _split_glob(path.parts)
            self._root = Path(*fixed)
            if not self.pattern:
                raise CannotRun(f"{path} does not exist")
        elif not path.is_dir():
            if not path.is_file():
                raise CannotRun(
                    f"{path}: it is read more than once, so it cannot be a pipe or a device"
                )
            self.file = path

    def files(self) -> Iterator[tuple[str, Path]]:
        names = _glob(self._root, self.pattern) if self.pattern else _walk(self._root)
        return ((name, self._root / name) for name in names)

    def digest(self) -> str:
        """Of a file's content, or of the names, sizes and times of several."""
        if self.file:
            return _digest_of(self.file)
        summary = hashlib.sha256()
        for name, path in self.files():
            status = path.stat() if path.exists() else None
            summary.update(ascii((name, status and (status.st_size, status.st_mtime_ns))).encode())
        return summary.hexdigest()

    def would_read(self, out: Path | str) -> bool:
        if not isinstance(out, Path):
            return False
        if (real := out.resolve()).is_relative_to(root := self._root.resolve()):
            return self._covers(real.relative_to(root).parts)
        return out.exists() and root.exists() and out.samefile(root)


class _BucketOrigin(Origin):
    """Objects are read in ranges, and only in the version that was listed."""

    def __init__(self, url: str, patience: Patience) -> None:
        self.name, self._patience = url, patience
        self._objects: list[ObjectInfo] = []
        if not re.search("[*?]", url):  # As on a disk, "copy [1].csv" is first tried as a name.
            self._store = Store(url)
            self._objects = patience.retry(self._list_objects)
        if not self._objects and _WILDCARD.search(url):
            fixed, self.pattern = _split_glob(url.split("/"))
            self._store = Store("/".join(fixed))
            self._objects = patience.retry(self._list_objects)
        if not self._objects:
            raise CannotRun(f"{url}: there is no such object, and none below it")
        if not self._objects[0].name:
            self.file = self._readable(self._objects[0])

    def files(self) -> Iterator[tuple[str, Readable]]:
        return ((found.name, self._readable(found)) for found in self._objects)

    def digest(self) -> str:
        listing = [
            (found.name, found.size, found.etag)
            for found in self._patience.retry(self._list_objects)
        ]
        return hashlib.sha256(ascii(listing).encode()).hexdigest()

    def would_read(self, out: Path | str) -> bool:
        below = f"{self._store.url}/"
        url = Store(out).url if isinstance(out, str) else ""
        return f"{url}/".startswith(below) and self._covers(url[len(below) :].split("/"))

    def _list_objects(self) -> list[ObjectInfo]:
        """The input's objects in order. If the URL names one object, only that, with no name."""
        if not self.pattern and bucket_place(self._store.url).prefix:
            with contextlib.suppress(ObjectMissing):
                if (found := self._store.info("")).size:  # An empty one may mark a folder.
                    return [found]
        listed = list(self._store.list())
        folders = {found.name.rpartition("/")[0] for found in listed}
        wanted = (
            found
            for found in listed
            if _is_visible(found.name)
            # An empty object marks a folder. Hadoop's marks have a suffix.
            and (found.size or not (found.name in folders or found.name.endswith("_$folder$")))
            and self._covers(found.name.split("/"))
        )
        return sorted(wanted, key=lambda found: _path_sort_key(found.name))

    def _readable(self, found: ObjectInfo) -> Readable:
        def read(start: int, end: int) -> memoryview:
            call = functools.partial(self._store.read, found.name, start, end, etag=found.etag)
            return self._patience.retry(call)

        return _RangedFile(self._store.url_of(found.name), found.size, read)


class _WebOrigin(Origin):
    """Downloaded once, since a web server need not serve ranges, or the same bytes twice."""

    def __init__(self, url: str) -> None:
        # Messages show `name`, so it leaves out the query, which in a signed URL is a secret.
        scheme, host, path, _, _ = urllib.parse.urlsplit(url)
        self.name = f"{scheme}://{host.rpartition('@')[2]}{path}"
        if "@" in host:
            raise CannotRun(f"{self.name}: a URL cannot hold a password; give a signed URL")
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, copy.close)
        try:
            # Escapes spaces and non-ASCII text, but keeps the URL's punctuation and its escapes.
            quoted = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
            with urllib.request.urlopen(quoted, timeout=_WEB_TIMEOUT_S) as response:
                shutil.copyfileobj(response, copy)
                if response.length:
                    raise OSError(f"its last {response.length:,} bytes did not come")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise CannotRun(f"{self.name} cannot be downloaded: {error}") from None
        copy.flush()
        self.file = by_descriptor(self.name, copy.fileno())
        self._digest = _digest_of(self.file)

    def digest(self) -> str:
        return self._digest


def by_descriptor(name: str, descriptor: int) -> Readable:
    """For a temporary file that has no path, so that not even a kill leaves it behind."""
    size = os.fstat(descriptor).st_size
    return _RangedFile(name, size, lambda start, end: os.pread(descriptor, end - start, start))


class _RangedFile:
    """A file of which any range of bytes can be had."""

    def __init__(self, name: str, size: int, read: Callable[[int, int], Any]) -> None:
        self._name, self._size, self._read = name, size, read

    def __str__(self) -> str:
        return self._name

    def open(self, mode: Literal["rb"], buffering: int = -1) -> BinaryIO:
        raw = _RangeReader(self._size, self._read)
        return cast(BinaryIO, io.BufferedReader(raw, _READ_AHEAD_BYTES) if buffering else raw)


class _RangeReader(io.RawIOBase):
    def __init__(self, size: int, read: Callable[[int, int], Any]) -> None:
        self._size = size
        self._read = read
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        base = (0, self._position, self._size)[whence]  # SEEK_SET, SEEK_CUR or SEEK_END.
        if (position := offset + base) < 0:
            raise OSError("the position is before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        data = self._read(self._position, end) if end > self._position else b""
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        return len(data)


def _digest_of(path: Readable) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()


def _split_glob(parts: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """The parts before the first that has a wildcard, and the others."""
    first = next((at for at, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
    return parts[:first], parts[first:]


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a path's parts match a glob's, in which ** stands for any number of folders."""
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        below = (parts[skipped:] for skipped in range(len(parts)))
        return len(pattern) == 1 or any(_matches(rest, pattern[1:]) for rest in below)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _path_sort_key(name: str) -> list[str]:
    return name.split("/")


def _is_visible(name: str) -> bool:
    return all(part and part[0] != "." and part.lower() not in _LITTER for part in name.split("/"))


def _glob(root: Path, pattern: Sequence[str]) -> list[str]:
    """The paths of the files that match, in order of name.

    A link such as latest -> 2024 gives a file a second path. The one with no link is preferred.
    """
    names = glob.glob("/".join(pattern), root_dir=root, recursive=True)  # noqa: PTH207
    resolved = functools.cache(Path.resolve)
    chosen: dict[Path, str] = {}
    for name in sorted(filter(_is_visible, names), key=_path_sort_key):
        path = root / name
        real = resolved(path.parent) / path.name
        if not path.is_dir() and (real not in chosen or real == resolved(root) / name):
            chosen[real] = name
    return sorted(chosen.values(), key=_path_sort_key)


def _walk(root: Path, prefix: str = "") -> Iterator[str]:
    """The paths of a folder's files, in order of name. Links to folders are not followed."""
    for name in sorted(entry.name for entry in (root / prefix).iterdir()):
        if _is_visible(name):
            path = root / prefix / name
            if path.is_dir() and not path.is_symlink():
                yield from _walk(root, f"{prefix}{name}/")
            else:
                yield prefix + name
