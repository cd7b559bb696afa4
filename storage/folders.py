"""The files of a store in a folder, which must never be taken for empty when it has gone away."""

import contextlib
import itertools
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path


def write_file(folder: Path, name: str, pieces: Iterable[bytes | memoryview]) -> None:
    """Raises `FileNotFoundError` if the folder is not there. obstore would make it anew, on the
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
    """None if it has another size. This takes half of the CPU that obstore would."""
    with path.open("rb") as file:
        return memoryview(file.read()) if os.fstat(file.fileno()).st_size == size else None


def drafts(name: str) -> Iterator[str]:
    """Where a file may lie until it is complete. obstore lists no file with such a name."""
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
