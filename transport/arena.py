"""Memory in which a large tensor stays while only a reference to it travels.

An arena is a file with no name (a memfd), which other processes open through /proc. So it needs no
room in /dev/shm, and it goes with the last process that has it open, however that one ends.

The file holds a header, a table of generations, and then the tensors. If those are on a GPU, the
header has the handle of their slab instead. A block's generation is wiped before the block is
used again, so a reader that finds it unchanged after copying has copied the right bytes.
"""

import bisect
import contextlib
import ctypes
import itertools
import mmap
import os
import secrets
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

from ..core import wire
from ..core.tensor import Resident, TensorLost

#: Blocks start at multiples of this, which is a whole number of pages on any machine.
GRANULE = 2**16

_PREFIX = "batchline-"
_MFD_CLOEXEC = 1
_HEADER_BYTES = 512
_HEADER_LENGTH = struct.Struct("<H")


class ArenaAddress(NamedTuple):
    """Where to open an arena: through the file descriptor of a process that has it open."""

    name: str
    pid: int
    descriptor: int

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/fd/{self.descriptor}"

    def is_valid(self) -> bool:
        """Whether `path` leads to this arena. It does not once the process has gone, nor on
        another host, where no file has the arena's random name.
        """
        try:
            target = os.readlink(self.path)  # noqa: PTH115
            return self.name.startswith(_PREFIX) and target == f"/memfd:{self.name} (deleted)"
        except OSError:
            return False


class Slab(Protocol):
    """An arena's tensors on a GPU."""

    pointer: int
    handle: bytes

    def read_into(self, offset: int, target: memoryview) -> None: ...


class Region:
    """An arena as a reader sees it. `attach` opens a slab by its handle."""

    def __init__(
        self,
        name: str,
        descriptor: int,
        access: int = mmap.ACCESS_READ,
        attach: Callable[[bytes], Slab] | None = None,
    ) -> None:
        """Owns `descriptor` from now on, and closes it when this object is freed."""
        weakref.finalize(self, os.close, descriptor).atexit = False
        #: Where others can open the arena while this object lives, even if its owner has died.
        self.address = ArenaAddress(name, os.getpid(), descriptor)
        self._map = mmap.mmap(descriptor, 0, access=access)
        view = memoryview(self._map)
        header = view[_HEADER_LENGTH.size :][: _HEADER_LENGTH.unpack_from(view)[0]]
        owner, size, self._handle = wire.unpack(bytes(header))
        self.owner = ArenaAddress(*owner)
        self._data_start = _data_start(size)
        self._generations = view[_HEADER_BYTES : self._data_start].cast("Q")
        self._data = view[self._data_start :]
        self._attach = attach
        self._slab: Slab | None = None
        self._lock = threading.Lock()

    @classmethod
    def open(
        cls, address: ArenaAddress, attach: Callable[[bytes], Slab] | None = None
    ) -> Self | None:
        """The arena, read-only, or None if this process cannot reach it."""
        with contextlib.suppress(OSError):
            if address.is_valid():
                descriptor = os.open(address.path, os.O_RDONLY | os.O_NONBLOCK)
                # Check what was opened, in case the other process has just reused its descriptor.
                if ArenaAddress(address.name, os.getpid(), descriptor).is_valid():
                    return cls(address.name, descriptor, attach=attach)
                os.close(descriptor)
        return None

    @property
    def is_on_gpu(self) -> bool:
        return self._handle is not None

    def slab(self) -> Slab:
        with self._lock:
            if self._slab is None:
                if self._attach is None:
                    raise TensorLost("a tensor is on a GPU that its reader does not use")
                self._slab = self._attach(self._handle)
            return self._slab

    def contains(self, start: int, offset: int, size: int) -> bool:
        """Whether `size` bytes at `offset`, in the block at `start`, lie in main memory."""
        return 0 <= start <= offset < offset + size <= len(self._data)

    def holds(self, start: int, generation: int) -> bool:
        """Whether the block at `start` is still that of this generation. A block on a GPU also
        needs its owner to be alive, while main memory outlives its owner.
        """
        if self._generations[start // GRANULE] != generation:
            return False
        return not self.is_on_gpu or self.owner.is_valid()

    def copy(self, offset: int, size: int) -> bytes:
        """Only for an arena in main memory. `read_into` also works for one on a GPU."""
        return self._data[offset : offset + size].tobytes()

    def read_into(self, offset: int, target: memoryview) -> None:
        if self.is_on_gpu:
            self.slab().read_into(offset, target)
        else:
            target[:] = self._data[offset : offset + len(target)]


class Claim:
    """Keeps a block in use. Python frees a claim with the last `Reference` that has it, on any
    thread. The claim then appends `token` to `queue`, whose owner frees or returns the block.
    """

    __slots__ = ("_queue", "_token")

    def __init__(self, queue: deque[Any], token: object) -> None:
        self._queue, self._token = queue, token

    def __del__(self) -> None:
        self._queue.append(self._token)


class Reference(Resident):
    """Some bytes of a block. The block is kept while any reference has its claim."""

    __slots__ = ("_claim", "_region", "generation", "offset", "size", "start")

    def __init__(
        self,
        region: Region | None,
        start: int,
        generation: int,
        offset: int,
        size: int,
        claim: Claim | None = None,
    ) -> None:
        """`start` and `generation` identify the block, and `offset` and `size` the bytes in it.
        Both positions count from the start of the arena's data. With no `region` the bytes are
        lost already, and reading them raises `TensorLost`.
        """
        self._region, self._claim = region, claim
        self.start, self.generation, self.offset, self.size = start, generation, offset, size

    @property
    def is_on_gpu(self) -> bool:
        return self._region is not None and self._region.is_on_gpu

    def fields(self) -> tuple[ArenaAddress | None, int, int, int, int]:
        """The reference as it is sent to another process."""
        address = self._region.address if self._region else None
        return address, self.start, self.generation, self.offset, self.size

    def part(self, offset: int, size: int) -> "Reference":
        offset += self.offset
        return Reference(self._region, self.start, self.generation, offset, size, self._claim)

    def check(self) -> Region:
        """Raises `TensorLost` if the block is gone. Call it again after copying the bytes, since
        the block's owner may have reused it meanwhile.
        """
        if self._region is None or not self._region.holds(self.start, self.generation):
            raise TensorLost("a tensor was lost with the process that made it")
        return self._region

    def read_into(self, target: memoryview) -> None:
        self.check().read_into(self.offset, target)
        self.check()

    def __bytes__(self) -> bytes:
        if self.is_on_gpu:
            return super().__bytes__()
        data = self.check().copy(self.offset, self.size)
        self.check()
        return data


class Arena(Region):
    """An arena as its owner sees it. Safe to share between threads."""

    def __init__(self, size: int, slab: Slab | None = None) -> None:
        """Raises `OSError`. Main memory is taken only as it is needed."""
        name = _PREFIX + secrets.token_hex(8)
        size = size // GRANULE * GRANULE
        descriptor = create_memfd(name)
        try:
            os.ftruncate(descriptor, _data_start(size) + (0 if slab else size))
            os.posix_fallocate(descriptor, 0, _data_start(size))
            header = wire.pack(((name, os.getpid(), descriptor), size, slab and slab.handle))
            os.write(descriptor, _HEADER_LENGTH.pack(len(header)) + header)
        except OSError:
            os.close(descriptor)
            raise
        super().__init__(name, descriptor, mmap.ACCESS_WRITE)
        self._slab, self._size = slab, size
        self._generation_numbers = itertools.count(1)  # Generation 0 marks a free block.
        #: The start and end of each free range, in order.
        self._gaps = [(0, size)]
        #: The start and end of each block that nothing refers to, until `collect` frees it.
        self._dropped: deque[tuple[int, int]] = deque()
        #: Memory has been allocated up to this offset. A slab is allocated whole.
        self._allocated_end = size if slab else 0
        #: The highest offset that has been in use since the last `shrink`.
        self._peak_end = 0

    def reserve(self, size: int) -> Reference | None:
        """A new block, or None if there is no room. It takes the lowest gap that fits, whose
        memory is the likeliest to be in the CPU's cache.
        """
        self.collect()
        length = -(-size // GRANULE) * GRANULE
        with self._lock:
            fitting = (at for at, (start, end) in enumerate(self._gaps) if end - start >= length)
            if (at := next(fitting, None)) is None:
                return None
            start, gap_end = self._gaps[at]
            end = start + length
            if not self._allocate_up_to(end):
                return None
            self._gaps[at : at + 1] = [(end, gap_end)] if end < gap_end else []
            self._peak_end = max(self._peak_end, end)
            generation = self._generations[start // GRANULE] = next(self._generation_numbers)
        return Reference(self, start, generation, start, size, Claim(self._dropped, (start, end)))

    def put(self, data: bytes | memoryview) -> Reference | None:
        if (reference := self.reserve(len(data))) is not None:
            self.view(reference)[:] = data
        return reference

    def view(self, block: Reference) -> memoryview:
        """A block in main memory. The view is good only for as long as the reference is kept."""
        return self._data[block.offset : block.offset + block.size]

    def collect(self) -> None:
        """Free the blocks that nothing refers to."""
        if not self._dropped:
            return
        with self._lock:
            gaps = self._gaps
            while self._dropped:
                start, end = self._dropped.popleft()
                self._generations[start // GRANULE] = 0
                at = bisect.bisect(gaps, (start, end))
                if at < len(gaps) and gaps[at][0] == end:
                    end = gaps.pop(at)[1]
                if at and gaps[at - 1][1] == start:
                    at -= 1
                    start = gaps.pop(at)[0]
                gaps.insert(at, (start, end))

    def shrink(self) -> None:
        """Give back the memory that has not been needed since the last call."""
        with self._lock:
            tail = self._gaps[-1:]
            in_use = tail[0][0] if tail and tail[0][1] == self._size else self._size
            kept, self._peak_end = max(in_use, self._peak_end), in_use
            if kept < self._allocated_end and not self.is_on_gpu:
                with contextlib.suppress(OSError):  # Some sandboxes cannot.
                    start = self._data_start + kept
                    self._map.madvise(mmap.MADV_REMOVE, start, self._allocated_end - kept)
                    self._allocated_end = kept

    def _allocate_up_to(self, end: int) -> bool:
        """Allocate the file's pages before they are written. A lack of memory then returns False
        here, where a write to the mapping would kill the process with SIGBUS.
        """
        if end > self._allocated_end:
            try:
                start = self._data_start + self._allocated_end
                os.posix_fallocate(self.address.descriptor, start, end - self._allocated_end)
            except OSError:
                return False
            self._allocated_end = end
        return True


def create_memfd(name: str) -> int:
    """Raises `OSError`. It asks the C library, since conda's Pythons have no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


def _data_start(size: int) -> int:
    """Where the tensors begin: after the header and an 8-byte generation for each granule."""
    return -(-(_HEADER_BYTES + 8 * size // GRANULE) // GRANULE) * GRANULE
