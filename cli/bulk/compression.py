"""Reads gzipped files, and says how far anything compressed may expand."""

import gzip
import io
import zlib
from typing import IO, BinaryIO, Literal, cast

from ...repository.text_files import Readable

#: Data is refused as a decompression bomb only if it expands by more than this ratio, and also to
#: more than `_FREE_BYTES`. Real tables expand by 3 to 30 times.
MAX_RATIO = 200
_FREE_BYTES = 64 * 2**20
_CHUNK_BYTES = 2**20


def size_of_file(path: Readable) -> int:
    with path.open("rb") as file:
        return file.seek(0, io.SEEK_END)


def check_expansion(stream: IO[bytes], stored_bytes: int, so_far: int = 0) -> int:
    """Reads the stream out, and returns `so_far` plus its size. Raises `ValueError`."""
    while chunk := stream.read(_CHUNK_BYTES):
        if (so_far := so_far + len(chunk)) > max(_FREE_BYTES, MAX_RATIO * stored_bytes):
            raise ValueError(
                f"it expands to more than {_FREE_BYTES >> 20} MiB and {MAX_RATIO} times its size; "
                "if that is right, give it uncompressed"
            )
    return so_far


def expanded(path: Readable) -> Readable:
    """The file, decompressed as it is read if it starts as gzip does. Raises `ValueError`."""
    with path.open("rb") as file:
        if file.read(2) != b"\x1f\x8b":
            return path
    gzipped = _Gzipped(path)
    try:
        with gzipped.open("rb") as file:  # So that damage shows before any row is sent.
            if not check_expansion(file, size_of_file(path)):
                raise ValueError("it is empty")
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"it is gzipped, and damaged or cut short: {error}") from None
    return gzipped


class _Gzipped:
    def __init__(self, path: Readable) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    def open(self, mode: Literal["rb"], buffering: int = -1) -> BinaryIO:
        return cast(BinaryIO, _GzipReader(self._path.open(mode)))


class _GzipReader(gzip.GzipFile):
    """Also closes the file that it reads."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(fileobj=file, mode="rb")
        self._compressed = file

    def close(self) -> None:
        with self._compressed:
            super().close()
