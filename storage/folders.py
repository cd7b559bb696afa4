"""File operations for a store that is a folder.

The folder may be a mount that comes and goes, so a missing folder must never pass for an empty one.
"""

import contextlib
import itertools
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path


def write_file(folder: Path, name: str, pieces: Iterable[bytes | memoryview]) -> None:
    """Write a file atomically: to the first unused draft name, which is then renamed.

    Raises `FileNotFoundError` if `folder` is not there. obstore would create it instead, on the
    disk that lies under a lost mount.
    """
    for parent in reversed(Path(name).parents[:-1]):
        make_folder(folder / parent)
    for draft in map(folder.joinpath, drafts(name)):
        with contextlib.suppress(FileExistsError), draft.open("xb") as file:
            try:
                _let_writers_read(file.fileno(), draft.parent)
                file.writelines(pieces)
                file.flush()
            except BaseException:  # On a full disk, each further try would leave one more draft.
                draft.unlink()
                raise
            break
    draft.replace(folder / name)


def make_folder(path: Path) -> None:
    """A new folder gets its parent's mode whatever the umask, so that the same users may write.

    It never gets the sticky bit, which would keep them from deleting each other's files.
    """
    try:
        path.mkdir()
    except FileExistsError:
        return
    mode = (stat.S_IMODE(path.parent.stat().st_mode) | stat.S_IRWXU) & ~stat.S_ISVTX
    # Another user of the parent could have put a link in the new folder's place.
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _set_mode(descriptor, mode)
    finally:
        os.close(descriptor)


def _let_writers_read(descriptor: int, folder: Path) -> None:
    """Whoever may write to the folder may read the open file, whatever the umask."""
    writers = folder.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if readers := writers << 1:  # Each read bit lies just above its write bit.
        _set_mode(descriptor, stat.S_IMODE(os.fstat(descriptor).st_mode) | readers)


def _set_mode(descriptor: int, mode: int) -> None:
    with contextlib.suppress(OSError):  # Some mounts fix every mode, and refuse a change.
        os.fchmod(descriptor, mode)


def read_file(path: Path, size: int) -> memoryview | None:
    """The file's bytes, or None unless it has this size. obstore would take twice the CPU."""
    with path.open("rb") as file:
        return memoryview(file.read()) if os.fstat(file.fileno()).st_size == size else None


def drafts(name: str) -> Iterator[str]:
    """Endless temporary names for a file that is being written. obstore's listings skip them."""
    return (f"{name}#{number}" for number in itertools.count(1))


def is_absent(folder: Path, name: str) -> bool:
    """Whether the folder is there and lacks this file, both at the same moment."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return False
    try:
        os.stat(name or ".", dir_fd=descriptor)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    finally:
        os.close(descriptor)
    return False
