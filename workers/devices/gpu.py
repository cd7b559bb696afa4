"""Moves a batch's tensors to and from a GPU, without making the model wait for either.

Uploads and downloads have CUDA streams of their own, and each passes through a staging buffer on
the GPU that the model never sees. So a model may keep its inputs and reuse its outputs, while the
next batch is uploaded and the last is downloaded. The extra copy is cheap: one within the GPU
costs a hundredth of one over the bus.

A slab is GPU memory that other processes can open through CUDA IPC. With `--cuda-ipc`, a step's
large output stays in its instance's slab, and the next step copies it from there.
"""

import contextlib
import itertools
import logging
import re
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...broker.telemetry.statistics import Statistics
from ...core.convert import is_on_gpu
from ...core.datatypes import BYTES, numpy_dtype
from ...core.errors import ConfigError
from ...core.messages import Result
from ...core.shapes import Shape
from ...core.tensor import (
    LARGE_BYTES,
    Resident,
    Tensor,
    TensorLost,
    checked_datatype,
    copy_data,
    joined_shape,
    with_data,
)
from ...transport.arena import Arena, Reference
from ...transport.sharing import Memory, configured_bytes
from ..scheduling.task import Task
from .base import Device

try:
    from . import cuda
except ImportError as error:
    raise ConfigError(f"it is to run on a GPU, but CuPy cannot be imported: {error}") from None

log = logging.getLogger(__name__)

#: The environment variable that sets the size of an instance's slab.
SLAB_VARIABLE = "BATCHLINE_CUDA_IPC_MB"

#: The out-of-memory messages of CuPy, PyTorch, ONNX Runtime and NVIDIA's libraries, which share no
#: exception class.
_OUT_OF_MEMORY = re.compile(r"out of memory|failed to allocate memory|_alloc_failed", re.IGNORECASE)


class _DeviceView(Resident):
    """Some bytes of a contiguous array on this process's GPU."""

    __slots__ = ("_gpu", "array", "pointer", "size")

    def __init__(self, gpu: "Gpu", array: Any, pointer: int, size: int) -> None:
        self._gpu, self.array, self.pointer, self.size = gpu, array, pointer, size

    def part(self, offset: int, size: int) -> "_DeviceView":
        return _DeviceView(self._gpu, self.array, self.pointer + offset, size)

    def read_into(self, target: memoryview) -> None:
        self._gpu.fetch(self.pointer, target)


@dataclass(eq=False)
class _CudaSlab:
    """GPU memory that processes share through CUDA IPC. It is let go along with this object."""

    gpu: "Gpu"
    handle: bytes = b""
    pointer: int = 0

    def read_into(self, offset: int, target: memoryview) -> None:
        self.gpu.fetch(self.pointer + offset, target)


@dataclass(slots=True)
class _Download:
    """The events before and after a batch's download, and what is left to do once it ends."""

    gpu: "Gpu"
    computed: Any
    done: Any
    copy_out: Callable[[], object]

    @property
    def is_computed(self) -> bool:
        return self.gpu.cuda.has_passed(self.computed)

    @property
    def is_done(self) -> bool:
        return self.gpu.cuda.has_passed(self.done)

    def wait(self) -> None:
        self.gpu.wait_for(self.done)
        self.copy_out()


class Gpu(Device):
    """Owns an instance's slab, and the buffers of copies under way. Threads may share it."""

    index: int

    def __init__(self, index: int, uses_ipc: bool) -> None:
        super().__init__()
        try:
            self.cuda = cuda.Cuda(index)
        except cuda.Error as error:
            raise ConfigError(f"GPU {index} cannot be used: {error}") from None
        self.name, self.xp, self.index = f"cuda:{index}", self.cuda.xp, index
        self.has_views, self._uses_ipc = True, uses_ipc
        #: The slab is allocated when it is first needed, and that is tried only once.
        self._slab: Arena | None = None
        self._slab_bytes = configured_bytes(SLAB_VARIABLE, 512) if uses_ipc else 0
        #: Pairs of an event and the buffers that must stay alive until it has passed.
        self._buffers_in_use: deque[tuple[Any, object]] = deque()
        #: The bytes copied to and from the GPU since the last `report`, by statistic.
        self._moved: Counter[str] = Counter()
        self._lock = threading.RLock()

    def open_memory(self, *, takes_gpu_inputs: bool) -> Memory:
        self._moved.clear()  # The warm-up's bytes do not count.
        reaches = self.cuda.reachable() if self._uses_ipc and takes_gpu_inputs else ()
        self._memory = Memory(self.cuda.bus_id if self._slab_bytes else "", reaches, self._attach)
        return self._memory

    def join(self, tensors: list[Tensor], *, flatten: bool = False) -> Any:
        if tensors[0].datatype == BYTES:
            return super().join(tensors, flatten=flatten)
        return self._assemble(tensors, joined_shape(tensors, flatten=flatten))

    def array(self, tensor: Tensor) -> Any:
        if tensor.datatype == BYTES:
            return super().array(tensor)
        return self._assemble([tensor], tensor.shape)

    def is_on_gpu(self, tensor: Tensor) -> bool:
        return isinstance(tensor.data, _DeviceView) or _is_in_slab(tensor.data)

    def adopt(self, value: Any, datatype: str | None) -> Any:
        if isinstance(value, np.ndarray) or not is_on_gpu(value):
            return super().adopt(value, datatype)
        try:
            with self.cuda.on(self.cuda.compute):
                return self.cuda.adopt(value)
        except (BufferError, TypeError, NotImplementedError) as error:
            raise ValueError(f"cannot be read through DLPack: {error}") from None

    def tensor(self, array: Any) -> Tensor:
        if isinstance(array, np.ndarray):
            return super().tensor(array)
        tensor = Tensor(checked_datatype(array), array.shape, b"")
        if not array.size:
            return tensor
        with self.cuda.on(self.cuda.compute):
            array = self.xp.ascontiguousarray(array)
        return with_data(tensor, _DeviceView(self, array, array.data.ptr, array.nbytes))

    def deliver(self, tasks: Sequence[Task], results: Sequence[Result]) -> _Download:
        deliver_host_views = super().deliver
        # Outputs in main memory are copied now, before the model can overwrite them.
        deliver_host_views(tasks, results)
        # The outputs to download, by name, and the arrays to keep alive while they are copied.
        leaving: dict[str, list[tuple[Result, _DeviceView]]] = {}
        sources: list[Any] = []
        with self.cuda.on(self.cuda.compute):
            for task, result in zip(tasks, results, strict=True):
                for name, tensor in result.outputs.items():
                    if isinstance(view := tensor.data, _DeviceView):
                        sources.append(view.array)
                        if (kept := self._keep(task, name, view)) is not None:
                            result.outputs[name] = with_data(tensor, kept)
                        else:
                            leaving.setdefault(name, []).append((result, view))
            computed, done = self._download(leaving, sources)
        # The GPU's outputs are now views of a pinned buffer, to be copied out once it is filled.
        return _Download(self, computed, done, lambda: deliver_host_views(tasks, results))

    def deliver_now(self, task: Task, result: Result) -> Result:
        try:
            return super().deliver_now(task, result)
        except cuda.Error:
            self.check()  # The error is raised into the model, which may well swallow it.
            raise

    def mark(self) -> Any:
        with self.cuda.on(self.cuda.compute):
            return self.cuda.record(self.cuda.compute)

    def seconds(self, start: Any, end: Any) -> float:
        return self.cuda.seconds(start, end)

    def is_out_of_memory(self, raised: Exception) -> bool:
        return bool(_OUT_OF_MEMORY.search(str(raised)))

    def release_caches(self) -> None:
        with self.cuda.on(self.cuda.compute):
            self.wait_for(self.mark())
            self.cuda.release_caches()

    def check(self) -> None:
        """Synchronise to find a fatal CUDA error, which every later call reports again."""
        with contextlib.suppress(cuda.Error):
            self.wait_for(self.cuda.compute)

    def report(self, statistics: Statistics) -> None:
        with self._lock:
            while self._moved:
                statistics.add(*self._moved.popitem())

    def wait_for(self, event_or_stream: Any) -> None:
        """Synchronise, then drop the buffers of ended copies. A CUDA error goes to `on_fault`."""
        try:
            event_or_stream.synchronize()
        except cuda.Error as error:
            self.on_fault(error)
            raise
        with self._lock:
            while self._buffers_in_use and self.cuda.has_passed(self._buffers_in_use[0][0]):
                self._buffers_in_use.popleft()

    def fetch(self, pointer: int, target: memoryview) -> None:
        """Copies to main memory and waits, for the odd tensor that is needed there at once."""
        if size := len(target):
            with self.cuda.on(self.cuda.compute):
                address = np.frombuffer(target, np.uint8).ctypes.data
                self.cuda.copy(address, pointer, size, self.cuda.compute)
                self.wait_for(self.cuda.compute)
            self._count("device_to_host_bytes", size)

    def _assemble(self, tensors: list[Tensor], shape: Shape) -> Any:
        """Join the tensors in a fresh GPU array. Neighbours in main memory share one upload."""
        cuda_, compute = self.cuda, self.cuda.compute
        pieces = [tensor.data for tensor in tensors if len(tensor.data)]
        with cuda_.on(compute):
            array = cuda_.empty(shape, numpy_dtype(tensors[0].datatype))
            target = array.data.ptr
            for upload, run in itertools.groupby(pieces, self._uploader_for):
                for view in upload(list(run)):
                    cuda_.copy(target, view.pointer, view.size, compute)
                    self._hold(cuda_.record(compute), view)
                    target += view.size
        return array

    def _uploader_for(self, data: object) -> Callable[[list[Any]], list[_DeviceView]]:
        """The function that brings a run of data like this onto the GPU."""
        if isinstance(data, _DeviceView):
            return list  # Such pieces are on the GPU already.
        return self._from_slabs if _is_in_slab(data) else self._from_host

    def _from_host(self, pieces: list[Any]) -> list[_DeviceView]:
        """Upload the pieces into one staging buffer. The compute stream waits, but not the CPU."""
        cuda_, size = self.cuda, sum(map(len, pieces))
        with cuda_.on(cuda_.upload):
            pinned, staged = cuda_.pinned(size), cuda_.empty((size,))
            copy_data(pieces, pinned.data)
            cuda_.copy(staged.data.ptr, pinned.ctypes.data, size, cuda_.upload)
            uploaded = cuda_.record(cuda_.upload)
        self._hold(uploaded, (pinned, staged))
        cuda_.compute.wait_event(uploaded)
        self._count("host_to_device_bytes", size)
        return [_DeviceView(self, staged, staged.data.ptr, size)]

    def _from_slabs(self, references: list[Reference]) -> list[_DeviceView]:
        """Copy blocks of slabs into one staging buffer.

        An owner may take a block back at any time. So this waits for the copies, and then checks
        that each reference is still valid.
        """
        cuda_, size = self.cuda, sum(map(len, references))
        with cuda_.on(cuda_.upload):
            sources = [r.check().slab().pointer + r.offset for r in references]
            staged = cuda_.empty((size,))
            target = staged.data.ptr
            for source, reference in zip(sources, references, strict=True):
                cuda_.copy(target, source, reference.size, cuda_.upload)
                target += reference.size
            self.wait_for(cuda_.upload)
        for reference in references:
            reference.check()
        return [_DeviceView(self, staged, staged.data.ptr, size)]

    def _keep(self, task: Task, name: str, view: _DeviceView) -> Reference | None:
        """Copy an output into the slab, if it is wanted there and fits."""
        if name not in task.kept_on_gpu or task.parts or view.size < LARGE_BYTES:
            return None
        if (slab := self._own_slab()) is None or (block := slab.reserve(view.size)) is None:
            return None
        target = slab.slab().pointer + block.offset
        self.cuda.copy(target, view.pointer, view.size, self.cuda.compute)
        return block

    def _download(
        self, leaving: dict[str, list[tuple[Result, _DeviceView]]], sources: list[Any]
    ) -> tuple[Any, Any]:
        """Start one download of all the `leaving` outputs, and point their results at its target.

        Returns the events before and after it. `sources` are kept alive until the second.
        """
        cuda_ = self.cuda
        views = [view for parts in leaving.values() for _, view in parts]
        if not (size := sum(view.size for view in views)):
            computed = cuda_.record(cuda_.compute)
            self._hold(computed, sources)
            return computed, computed
        pinned, staged = cuda_.pinned(size), cuda_.empty((size,))
        target = staged.data.ptr
        for pointer, length in _runs(views):
            cuda_.copy(target, pointer, length, cuda_.compute)
            target += length
        computed = cuda_.record(cuda_.compute)
        cuda_.download.wait_event(computed)
        cuda_.copy(pinned.ctypes.data, staged.data.ptr, size, cuda_.download)
        done = cuda_.record(cuda_.download)
        self._hold(done, (pinned, staged, sources))
        self._count("device_to_host_bytes", size)
        rest = pinned.data
        for name, parts in leaving.items():
            for result, view in parts:
                result.outputs[name] = with_data(result.outputs[name], rest[: view.size])
                rest = rest[view.size :]
        return computed, done

    def _own_slab(self) -> Arena | None:
        with self._lock:
            size, self._slab_bytes = self._slab_bytes, 0
            if size and self._memory is not None:
                slab = _CudaSlab(self)
                try:
                    slab.pointer, slab.handle = self.cuda.export(size, slab)
                    self._slab = self._memory.add_arena(size, slab)
                except cuda.Error as error:
                    log.warning("tensors will pass through main memory: no slab: %s", error)
            return self._slab

    def _attach(self, handle: bytes) -> _CudaSlab:
        slab = _CudaSlab(self, handle)
        try:
            with self.cuda.on(self.cuda.compute):
                slab.pointer = self.cuda.attach(handle, slab)
        except cuda.Error as error:
            log.warning("cannot open another instance's GPU memory: %s", error)
            raise TensorLost(f"a tensor on a GPU cannot be reached: {error}") from None
        return slab

    def _hold(self, event: Any, buffers: object) -> None:
        """Keep the buffers alive until the event has passed, so that no pool reuses them early."""
        with self._lock:
            self._buffers_in_use.append((event, buffers))

    def _count(self, name: str, size: int) -> None:
        with self._lock:
            self._moved[name] += size


def _is_in_slab(data: object) -> bool:
    return isinstance(data, Reference) and data.is_on_gpu


def _runs(views: list[_DeviceView]) -> Iterator[tuple[int, int]]:
    """Each pointer and size, with neighbours in one array merged."""
    array, pointer, size = views[0].array, views[0].pointer, 0
    for view in views:
        if view.array is not array or view.pointer != pointer + size:
            yield pointer, size
            array, pointer, size = view.array, view.pointer, 0
        size += view.size
    yield pointer, size
