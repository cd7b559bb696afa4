"""Where an output goes, and where its rows are safe until it is complete."""

import contextlib
import fcntl
import functools
import hashlib
import io
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Protocol, cast

from ...storage.store import ObjectExists, ObjectMissing, Store
from .patience import Patience
from .rows import WAY_OUT, CannotRun

#: A record is padded to this, so that one write replaces it whole.
_RECORD_BYTES = 512
#: How much of an output's end is hashed for its stamp. That is enough to tell outputs apart, since
#: a .npz or a Parquet file ends with an index of all that it holds.
_TAIL_BYTES = 2**16
#: A journal's new bytes go to the bucket once there are this many, or after `_PIECE_AGE_S`.
_PIECE_BYTES = 8 * 2**20
_PIECE_AGE_S = 2.0


class Destination(Protocol):
    """Owns an output, its hidden record of which run it belongs to, and its journal.

    The journal is the file to which rows are appended. It may be the output itself.
    """

    #: Whether the journal is the output itself.
    grows: bool

    def claim(self) -> contextlib.AbstractContextManager[object]:
        """Keeps other runs away, as far as that can be done."""

    def read_record(self) -> str | None: ...
    def write_record(self, text: str) -> None: ...

    def stamp(self) -> str | None:
        """A fingerprint of the output as it is now. None if the output does not exist."""

    def has_journal(self) -> bool: ...

    def open_journal(self) -> BinaryIO:
        """Opens the journal, with any rows of earlier runs. It closes when the claim ends."""

    def save(self, *, now: bool = False) -> None:
        """Saves the journal, now or soon, so that it outlives a kill. Call it only between rows."""

    def open_draft(self) -> contextlib.AbstractContextManager[BinaryIO]:
        """A temporary file in which to assemble the output, for `publish`."""

    def publish(self, file: BinaryIO) -> None:
        """Makes the draft or the journal the output, all at once."""

    def remove_output(self) -> None: ...
    def remove_journal(self) -> None: ...


class LocalDestination:
    """An output on disk. Its journal is `OUT.partial`, unless the output itself grows."""

    def __init__(self, path: Path, *, grows: bool) -> None:
        if not path.parent.is_dir():
            raise CannotRun(f"-o {path}: there is no folder {path.parent}")
        if path.is_dir():
            raise CannotRun(f"-o {path}: it is a folder")
        self.path = path
        self.grows = grows
        self._stack = contextlib.ExitStack()
        self._journal_path = path if grows else path.with_name(f"{path.name}.partial")
        self._record_path = path.with_name(f".{path.name}.run")
        self._draft_path = path.with_name(f".{path.name}.draft")

    def __str__(self) -> str:
        return str(self.path)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Locks the record's file, and creates it if need be."""
        with self._stack:
            self._record_fd = os.open(self._record_path, os.O_RDWR | os.O_CREAT, 0o666)
            self._stack.callback(os.close, self._record_fd)
            try:
                fcntl.flock(self._record_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CannotRun(f"another run is writing {self}") from None
            yield

    def read_record(self) -> str | None:
        return self._record_path.read_text(errors="replace") if self._record_path.exists() else None

    def write_record(self, text: str) -> None:
        written = os.pwrite(self._record_fd, text.ljust(_RECORD_BYTES).encode(), 0)
        os.truncate(self._record_fd, written)
        os.fsync(self._record_fd)

    def stamp(self) -> str | None:
        if not self.path.exists():
            return None
        with self.path.open("rb") as file:
            size = file.seek(0, io.SEEK_END)
            file.seek(max(size - _TAIL_BYTES, 0))
            return f"{size}:{hashlib.sha256(file.read()).hexdigest()[:32]}"

    def has_journal(self) -> bool:
        return self._journal_path.exists()

    def open_journal(self) -> BinaryIO:
        self._journal = self._stack.enter_context(self._journal_path.open("a+b"))
        return self._journal

    def save(self, *, now: bool = False) -> None:
        self._journal.flush()
        if now and self.grows:
            os.fsync(self._journal.fileno())

    @contextlib.contextmanager
    def open_draft(self) -> Iterator[BinaryIO]:
        try:
            with self._draft_path.open("wb") as file:
                yield file
        finally:
            self._draft_path.unlink(missing_ok=True)

    def publish(self, file: BinaryIO) -> None:
        file.flush()
        os.fsync(file.fileno())
        self._draft_path.replace(self.path)

    def remove_output(self) -> None:
        self.path.unlink(missing_ok=True)

    def remove_journal(self) -> None:
        self._journal_path.unlink(missing_ok=True)


class BucketDestination:
    """The journal is a temporary file, of which pieces go to the bucket as it grows.

    So any machine can carry on. A bucket has no lock: a piece is named after its offset and can be
    created only once, and a run that finds another's piece or record stops.
    """

    grows = False

    def __init__(self, url: str, patience: Patience) -> None:
        folder, _, self._name = url.rpartition("/")
        self._store = Store(folder)
        self._retry = patience.retry
        self._record_name = f".{self._name}.run"
        self._pieces_folder = f".{self._name}.partial"
        #: The record as this run last read or wrote it. Any other text is another run's doing.
        self._record: str | None = None
        self._stack = contextlib.ExitStack()
        self._saved_bytes, self._saved_s = 0, time.monotonic()

    def __str__(self) -> str:
        return self._store.url_of(self._name)

    def claim(self) -> contextlib.ExitStack:
        return self._stack

    def read_record(self) -> str | None:
        self._record = self._fetch_record()
        return self._record

    def write_record(self, text: str) -> None:
        self._check_record()
        self._retry(lambda: self._store.write(self._record_name, text.encode()))
        self._record = text

    def stamp(self) -> str | None:
        try:
            found = self._retry(lambda: self._store.info(self._name))
        except ObjectMissing:
            return None
        return f"{found.size}:{found.etag}"

    def has_journal(self) -> bool:
        return bool(self._piece_names())

    def open_journal(self) -> BinaryIO:
        self._journal = self._stack.enter_context(self.open_draft())
        for name in self._piece_names():
            if name != self._piece_at(self._journal.tell()):
                raise CannotRun(f"a piece before {self._store.url_of(name)} is missing; {WAY_OUT}")
            self._journal.write(self._retry(functools.partial(self._store.read, name)))
        self._saved_bytes = self._journal.tell()
        return self._journal

    def save(self, *, now: bool = False) -> None:
        if (size := self._journal.tell() - self._saved_bytes) < 0:
            raise CannotRun(f"{self._store.url_of(self._pieces_folder)} is damaged; {WAY_OUT}")
        is_due = size >= _PIECE_BYTES or time.monotonic() - self._saved_s >= _PIECE_AGE_S
        if not (size and (now or is_due)):
            return
        self._journal.flush()
        name = self._piece_at(self._saved_bytes)
        piece = os.pread(self._journal.fileno(), size, self._saved_bytes)
        self._check_record()
        try:
            self._retry(lambda: self._store.create(name, piece))
        except ObjectExists:  # Perhaps this run's own piece, if a try's reply was lost.
            if self._retry(lambda: self._store.read(name)) != piece:
                raise CannotRun(f"another run is writing {self}") from None
        self._saved_bytes, self._saved_s = self._saved_bytes + size, time.monotonic()

    def open_draft(self) -> BinaryIO:
        return cast(BinaryIO, tempfile.TemporaryFile())

    def publish(self, file: BinaryIO) -> None:
        def upload() -> None:
            file.seek(0)
            self._store.write(self._name, iter(lambda: file.read(_PIECE_BYTES), b""))

        self._retry(upload)

    def remove_output(self) -> None:
        self._retry(lambda: self._store.delete(self._name))

    def remove_journal(self) -> None:
        # The last piece first, so that a kill leaves a shorter journal and not one with a gap.
        for name in reversed(self._piece_names()):
            self._retry(functools.partial(self._store.delete, name))

    def _piece_at(self, offset: int) -> str:
        return f"{self._pieces_folder}/{offset:016}"

    def _piece_names(self) -> list[str]:
        return self._retry(
            lambda: sorted(found.name for found in self._store.list(self._pieces_folder))
        )

    def _fetch_record(self) -> str | None:
        try:
            return str(self._retry(lambda: self._store.read(self._record_name)), errors="replace")
        except ObjectMissing:
            return None

    def _check_record(self) -> None:
        if self._fetch_record() != self._record:
            raise CannotRun(f"another run is writing {self}")
