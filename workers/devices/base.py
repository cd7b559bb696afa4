"""Makes arrays of a batch's tensors, and tensors of a model's arrays, in main memory."""

import os
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol, cast

import numpy as np

from ...broker.telemetry.statistics import Statistics
from ...core.convert import as_array
from ...core.messages import Result
from ...core.tensor import (
    LARGE_BYTES,
    Array,
    Tensor,
    checked_datatype,
    from_array,
    join,
    to_array,
    view_of,
    with_data,
)
from ...transport.arena import Reference
from ...transport.sharing import Memory
from ..scheduling.task import Task


class Transfer(Protocol):
    """A batch's outputs on their way from a GPU."""

    @property
    def is_computed(self) -> bool: ...

    @property
    def is_done(self) -> bool: ...

    def wait(self) -> None:
        """Blocks until the outputs are in main memory. The results may be used only then."""


class ArenaArray(np.ndarray[Any, Any]):
    """An array that lies in a block of the arena. Nobody may write to it, or keep a view of it."""

    #: The block that holds the array. None in a copy of the array, which is not in the arena.
    block: Reference | None = None
    #: Whether an output refers to the block. Only one may, since the block is freed the first time
    #: that it is given back.
    is_lent = False


class Device:
    """Where an instance's arrays live. This one is the CPU, and `Gpu` overrides what differs."""

    name = "cpu"
    #: The array module: numpy, or CuPy on a GPU.
    xp: ModuleType = np
    #: The GPU's number.
    index: int | None = None

    def __init__(self) -> None:
        #: Called with a fault after which nothing can run on this device.
        self.on_fault: Callable[[Exception], None] = lambda error: None
        #: Whether `tensor` has ever made a view. Until then, `deliver` need not be called.
        self.has_views = False
        self._memory: Memory | None = None

    def open_memory(self, *, takes_gpu_inputs: bool) -> Memory:
        """Open the shared memory in which large outputs may stay from now on."""
        self._memory = Memory()
        return self._memory

    def join(self, tensors: list[Tensor], *, flatten: bool = False) -> Array:
        """The tensors' rows in one fresh array on this device. BYTES are always in main memory."""
        return join(tensors, flatten=flatten)

    def array(self, tensor: Tensor) -> Array:
        return to_array(tensor)

    def is_on_gpu(self, tensor: Tensor) -> bool:
        return False

    def array_in_place(self, tensor: Tensor) -> Array:
        """A fresh array: on the GPU if the tensor is there already, and else in main memory."""
        return self.array(tensor) if self.is_on_gpu(tensor) else to_array(tensor)

    def adopt(self, value: Any, datatype: str | None) -> Array:
        """What a model returned, as an array. Raises `ValueError`."""
        return as_array(value, datatype)

    def tensor(self, array: Array) -> Tensor:
        """The tensor may be a view of the array until `deliver`. Raises `ValueError`."""
        if array.nbytes < LARGE_BYTES:
            return from_array(array)
        self.has_views = True
        if type(array) is ArenaArray and array.block and not array.is_lent:
            array.is_lent = True
            return with_data(Tensor(checked_datatype(array), array.shape, b""), array.block)
        return view_of(array)

    def copy_to_arena(self, array: Array) -> Array:
        """Copy a large array, into the arena if possible, where it can be an output as it is."""
        arena = self._memory and self._memory.arena
        # A child that the model has forked would take blocks that its parent takes too.
        is_ours = arena and arena.address.pid == os.getpid()
        is_plain = array.dtype.kind in "biuf" and array.dtype.isnative
        if arena and is_ours and is_plain and (block := arena.reserve(array.nbytes)):
            copy = ArenaArray(array.shape, array.dtype, arena.view(block))
            copy[...], copy.block = array, block
            return copy
        return array.copy()

    def deliver(self, tasks: Sequence[Task], results: Sequence[Result]) -> Transfer | None:
        """Replace the views in these results with copies, before the model can overwrite them.

        A GPU returns the `Transfer` to wait for. The CPU has finished when this returns.
        """
        for task, result in zip(tasks, results, strict=True):
            for name, tensor in result.outputs.items():
                if isinstance(tensor.data, memoryview | Reference):
                    result.outputs[name] = self._kept(task, tensor)
        return None

    def deliver_now(self, task: Task, result: Result) -> Result:
        """As `deliver`, for one result, and waits until it is ready to send."""
        if self.has_views and (transfer := self.deliver([task], [result])):
            transfer.wait()
        return result

    def mark(self) -> Any:
        """Record a point in a GPU's work. `seconds` gives the time between two such points."""

    def seconds(self, start: Any, end: Any) -> float:
        raise NotImplementedError

    def is_out_of_memory(self, raised: Exception) -> bool:
        return False

    def release_caches(self) -> None:
        """Give back the memory that libraries keep for reuse."""

    def check(self) -> None:
        """Call after an exception. It calls `on_fault` if the device is beyond use."""

    def report(self, statistics: Statistics) -> None:
        """Count the bytes that have gone to and from a GPU since the last call."""

    def _kept(self, task: Task, tensor: Tensor) -> Tensor:
        """The tensor in shared memory if its readers can reach that, and else as bytes."""
        if task.may_share_outputs and self._memory:
            tensor = self._memory.share(tensor)
            if isinstance(cast(object, tensor.data), Reference):
                return tensor
        return with_data(tensor, bytes(tensor.data))
