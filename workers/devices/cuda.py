"""Every call that Batchline makes to CUDA, all through CuPy."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from ...core.shapes import Shape
from ...core.tensor import Array

Error: type[Exception] = runtime.CUDARuntimeError

_NOT_READY = 600  # cudaErrorNotReady


class Cuda:
    """Owns three streams on one GPU. The thread that makes it is left on the compute stream."""

    xp = cupy

    def __init__(self, index: int) -> None:
        self.index = index
        cupy.cuda.Device(index).use()
        if index:
            threading.setprofile(self._start_thread_here)
        # The compute stream synchronises with CUDA's default one, which a model's own libraries
        # and threads use. The two copy streams do not, so that copies can overlap computation.
        self.compute = cupy.cuda.Stream(non_blocking=False)
        self.upload = cupy.cuda.Stream(non_blocking=True)
        self.download = cupy.cuda.Stream(non_blocking=True)
        # Entered and never left. Had `use()` made it current instead, the end of any `with` on
        # another stream would restore the default stream.
        self.compute.__enter__()
        #: Unlike the GPU's number, its bus id is the same in every process.
        self.bus_id: str = runtime.deviceGetPCIBusId(index)
        #: The newest CUDA that the driver can run, such as 13.
        self.driver_major: int = runtime.driverGetVersion() // 1000

    def reachable(self) -> list[str]:
        """The GPUs whose memory this one can read."""
        return [
            runtime.deviceGetPCIBusId(other)
            for other in range(runtime.getDeviceCount())
            if other == self.index or runtime.deviceCanAccessPeer(self.index, other)
        ]

    @contextlib.contextmanager
    def on(self, stream: Any) -> Iterator[None]:
        """Makes this GPU and a stream current, in any thread. The methods below need that."""
        with cupy.cuda.Device(self.index), stream:
            yield

    def empty(self, shape: Shape, dtype: Any = np.uint8) -> Any:
        """An array from the current stream's pool, which may reuse it as soon as it is dropped."""
        return cupy.empty(shape, dtype)

    def pinned(self, size: int) -> Array:
        """Pinned main memory, for asynchronous copies. CuPy's pool reuses it once it is dropped."""
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)

    def copy(self, target: int, source: int, size: int, stream: Any) -> None:
        """Queues a copy between any two pointers, without waiting for it."""
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.ptr)

    def record(self, stream: Any) -> Any:
        return stream.record(cupy.cuda.Event(block=True))

    def has_passed(self, event: Any) -> bool:
        """Whether the event has happened or CUDA has failed. `Event.done` misses the latter."""
        return bool(runtime.eventQuery(event.ptr) != _NOT_READY)

    def seconds(self, start: Any, end: Any) -> float:
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1000

    def adopt(self, value: Any) -> Any:
        """A CuPy array on the same memory, which is safe to use on the current stream.

        A value on another GPU is copied to main memory instead.
        """
        if not isinstance(value, cupy.ndarray):
            value = cupy.from_dlpack(value.detach() if hasattr(value, "detach") else value)
        if value.device.id == self.index:
            return value
        with value.device:  # A KIND_MODEL instance may use several.
            runtime.deviceSynchronize()
            return value.get()

    def wrap(self, pointer: int, shape: Shape, dtype: np.dtype[Any], owner: object) -> Any:
        """An array on GPU memory that belongs to `owner`, which it keeps alive."""
        size = int(np.prod(shape)) * dtype.itemsize
        memory = cupy.cuda.UnownedMemory(pointer, size, owner, self.index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    def export(self, size: int, holder: object) -> tuple[int, bytes]:
        """Allocate memory for as long as `holder` lives. Returns its pointer and its IPC handle.

        It is not from CuPy's pool, because a handle gives access to a whole allocation.
        """
        pointer = runtime.malloc(size)
        weakref.finalize(holder, self._let_go, runtime.free, pointer).atexit = False
        return pointer, runtime.ipcGetMemHandle(pointer)

    def attach(self, handle: bytes, holder: object) -> int:
        """Map another process's memory for as long as `holder` lives. Returns its pointer."""
        pointer: int = runtime.ipcOpenMemHandle(handle)
        weakref.finalize(holder, self._let_go, runtime.ipcCloseMemHandle, pointer).atexit = False
        return pointer

    def release_caches(self) -> None:
        runtime.deviceSynchronize()
        cupy.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()

    def _start_thread_here(self, *_: object) -> None:
        """Make this GPU current in each new thread. Python's only hook is a profile function.

        CUDA starts a thread on GPU 0, and CuPy goes back there after `with Device` and inside
        `from_dlpack`. That would make a context on GPU 0, which takes hundreds of megabytes.
        """
        sys.setprofile(None)
        with contextlib.suppress(Error):
            cupy.cuda.Device(self.index).use()

    def _let_go(self, release: Any, pointer: int) -> None:
        with contextlib.suppress(Error), cupy.cuda.Device(self.index):
            release(pointer)
