"""Triton's system shared memory extension: tensors that stay in a caller's own memory.

The caller can shrink or remove that memory at any moment, and touching a mapping of it would then
end our process. So nothing is mapped or kept open: each use opens the memory, checks it, and reads
or writes it as a file.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct, json

from ..core.errors import InvalidRequest, NotFound, Unsupported
from ..core.names import brief
from .statuses import TooLarge

#: The parameter that says that a tensor is in a region.
REGION = "shared_memory_region"
#: All of the parameters that say where in shared memory a tensor is.
PLACEMENT = (REGION, "shared_memory_byte_size", "shared_memory_offset")
MAX_REGIONS = 4096
_MAX_NAME_BYTES = 255
#: Where `shm_open` keeps its objects on Linux.
_SHM_FOLDER = "/dev/shm"


class ClientRegion(Struct, frozen=True):
    """A named part of a shared memory object."""

    name: str
    key: str
    offset: int
    byte_size: int
    #: Detects that the object has been deleted and made again under the same key.
    inode: int


class Extent(Struct, frozen=True):
    """The part of a region that a request names for one tensor."""

    region: ClientRegion
    offset: int
    size: int

    def read(self) -> bytes:
        with self._opened() as (descriptor, start):
            data = os.pread(descriptor, self.size, start)
        if len(data) < self.size:
            raise self._invalid("shrank while it was read")
        return data

    def write(self, output: str, data: bytes) -> None:
        if len(data) > self.size:
            raise InvalidRequest(
                f"shared memory size specified with the request for output {brief(output)} "
                f"({self.size} bytes) should be at least {len(data)} bytes to hold the results"
            )
        with self._opened() as (descriptor, start):
            if os.pwrite(descriptor, data, start) < len(data):
                raise self._invalid(f"cannot be written whole, because {_SHM_FOLDER} is full")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[int, int]]:
        """The object's descriptor, and where this extent starts in it."""
        region = self.region
        try:
            with _open_object(region.key) as (descriptor, info):
                if info.st_ino != region.inode:
                    raise self._invalid("has been replaced by another; register it again")
                if info.st_size < region.offset + region.byte_size:
                    raise self._invalid(
                        f"has shrunk to {info.st_size} bytes since it was registered"
                    )
                yield descriptor, region.offset + self.offset
        except OSError as error:
            raise self._invalid(f"cannot be used: {error.strerror}") from None

    def _invalid(self, problem: str) -> InvalidRequest:
        region = self.region
        return InvalidRequest(
            f"shared memory region {region.name!r}: its object {region.key!r} {problem}"
        )


class Regions:
    """The registered regions, as links in a folder that all processes of one gateway share.

    A link's target is its region in JSON, so one system call adds, reads or removes it whole.
    With no folder the extension is off, and every method raises `Unsupported`.
    """

    def __init__(self, folder: Path | None = None, max_request_bytes: int = 0) -> None:
        self._folder = folder
        #: The most that one request's inputs may take from regions.
        self.max_request_bytes = max_request_bytes

    @property
    def is_allowed(self) -> bool:
        return self._folder is not None

    def check_allowed(self) -> Path:
        """Raises `Unsupported` if the extension is off. Otherwise returns the regions' folder."""
        if self._folder is None:
            raise Unsupported(
                "Client shared memory is disabled; to use shared-memory regions, "
                "start the gateway with --allow-client-shm true"
            )
        return self._folder

    def register(self, name: str, key: object, offset: object, byte_size: object) -> None:
        folder = self.check_allowed()
        failed = f"failed to register shared memory region {brief(name)}"
        if not _is_name(name):
            raise InvalidRequest(f"{failed}: a name has 1 to {_MAX_NAME_BYTES} printable bytes")
        if not (isinstance(key, str) and _is_name(key)) or "/" in key.lstrip("/"):
            raise InvalidRequest(f"{failed}: its key must be like '/name', not {brief(key)}")
        if type(offset) is not int or type(byte_size) is not int or min(offset, byte_size) < 0:
            raise InvalidRequest(f"{failed}: its offset and byte_size must be numbers of bytes")
        try:
            with _open_object(key) as (_, info):
                region = ClientRegion(name, key, offset, byte_size, info.st_ino)
        except OSError as error:
            raise InvalidRequest(
                f"{failed}: Unable to open shared memory region {key!r} on the gateway's host: "
                f"{error.strerror}"
            ) from None
        if offset + byte_size > info.st_size:
            raise InvalidRequest(
                f"{failed}: invalid args: {brief(byte_size)} bytes at offset {brief(offset)} "
                f"do not fit in {key!r}, which has {info.st_size}"
            )
        if len(os.listdir(folder)) >= MAX_REGIONS:  # noqa: PTH208
            raise TooLarge(f"{failed}: there are {MAX_REGIONS:,} regions; unregister some")
        try:
            self._link(name).symlink_to(json.encode(region).hex())
        except FileExistsError:
            raise InvalidRequest(
                f"shared memory region {name!r} already in manager; unregister it first"
            ) from None

    def unregister(self, name: str) -> None:
        """Remove a region, or every region if `name` is empty. An unknown name is no error."""
        for link in [self._link(name)] if name else list(self.check_allowed().iterdir()):
            link.unlink(missing_ok=True)

    def status(self, name: str) -> list[dict[str, Any]]:
        """Describe a region, or every region if `name` is empty."""
        regions = [self._find(name)] if name else map(_read_region, self.check_allowed().iterdir())
        reports = (
            {"name": r.name, "key": r.key, "offset": r.offset, "byte_size": r.byte_size}
            for r in regions
            if r
        )
        return sorted(reports, key=lambda report: str(report["name"]))

    def extent(self, parameters: Mapping[str, Any]) -> Extent:
        """The extent that a tensor's parameters name. Raises `ValueError` if they name none."""
        self.check_allowed()
        name, size = parameters[REGION], parameters.get("shared_memory_byte_size")
        offset = parameters.get("shared_memory_offset", 0)
        if not isinstance(name, str) or type(size) is not int or type(offset) is not int:
            raise ValueError(
                f"needs a name as its {REGION}, and numbers as its shared_memory_byte_size "
                "and shared_memory_offset"
            )
        region = self._find(name)
        if min(offset, size) < 0 or offset + size > region.byte_size:
            raise ValueError(
                f"has an Invalid offset for shared memory region {name!r}: {brief(size)} bytes "
                f"at offset {brief(offset)} do not fit in its {region.byte_size}"
            )
        return Extent(region, offset, size)

    def _find(self, name: str) -> ClientRegion:
        if (region := _read_region(self._link(name))) is None:
            raise NotFound(f"Unable to find shared memory region {brief(name)}; register it first")
        return region

    def _link(self, name: str) -> Path:
        digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
        return self.check_allowed() / digest


def _read_region(link: Path) -> ClientRegion | None:
    try:
        return json.decode(bytes.fromhex(os.readlink(link)), type=ClientRegion)  # noqa: PTH115
    except FileNotFoundError:
        return None


def _is_name(text: str) -> bool:
    return text.isprintable() and 0 < len(text.encode()) <= _MAX_NAME_BYTES


@contextlib.contextmanager
def _open_object(key: str) -> Iterator[tuple[int, os.stat_result]]:
    """Open a shared memory object, and yield its descriptor and its `stat`.

    Anyone may put a symlink or a FIFO in /dev/shm, so this neither follows links nor blocks.
    """
    descriptor = os.open(f"{_SHM_FOLDER}/{key}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if not stat.S_ISREG((info := os.fstat(descriptor)).st_mode):
            raise OSError(0, "it is not a shared memory object")
        yield descriptor, info
    finally:
        os.close(descriptor)
