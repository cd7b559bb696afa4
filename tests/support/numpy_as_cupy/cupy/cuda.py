"""Devices, streams, events and IPC for the stand-in."""

import ctypes
import mmap
import os
import threading
import time
import weakref
from collections import deque
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from batchline.transport.arena import create_memfd

_lock, _local = threading.RLock(), threading.local()
_streams, _events, _maps, _faults, _spoiled = (
    [],
    weakref.WeakValueDictionary(),
    {},
    [],
    deque(maxlen=64),
)
#: The GPUs on which this process has a context. Selecting a GPU makes one, as does working on it.
contexts = set()


class CUDARuntimeError(RuntimeError):
    pass


class Lease:
    """Lives for as long as some memory is in use."""


class Pointer(NamedTuple):
    ptr: int


class Device(NamedTuple):
    id: int

    def use(self):
        if self.id >= runtime.getDeviceCount():
            raise CUDARuntimeError("cudaErrorInvalidDevice")
        _local.device = self.id
        contexts.add(self.id)

    def __enter__(self):
        vars(_local).setdefault("earlier_devices", []).append(runtime.getDevice())
        self.use()

    def __exit__(self, *_):
        Device(_local.earlier_devices.pop()).use()


class Event:
    def __init__(self, block=False):
        self.ptr, self.time_s, self.queries = id(self), None, 0
        _events[self.ptr] = self

    def reach(self):
        with _lock:
            while self.time_s is None:
                self.stream.queue.popleft()()

    def synchronize(self):
        self.reach()
        _check()


class Stream:
    def __init__(self, non_blocking=False):
        # Blocking streams keep in step with the default one, so here they are that one.
        self.ptr, self.queue = len(_streams), deque()
        self.device_id = runtime.getDevice() if _streams else None
        if _streams and not non_blocking:
            self.queue = _streams[0].queue
        _streams.append(self)

    def use(self):
        """As in CuPy, it does not outlast the next `with`."""
        if self.device_id not in (None, runtime.getDevice()):
            raise RuntimeError("The stream's device does not match with the current device")
        _local.current = self

    def __enter__(self):
        self.use()
        _stack().append(self)

    def __exit__(self, *_):
        _stack().pop()
        _stack()[-1].use()

    def record(self, event):
        _check()
        event.stream, now_s = self, time.perf_counter()
        self.queue.append(lambda: setattr(event, "time_s", now_s))
        return event

    def wait_event(self, event):
        self.queue.append(event.reach)

    def run(self):
        with _lock:
            while self.queue:
                self.queue.popleft()()

    def synchronize(self):
        self.run()
        _check()


def get_current_stream():
    return getattr(_local, "current", _streams[0])


def get_elapsed_time(start, end):
    return (end.time_s - start.time_s) * 1000


def alloc_pinned_memory(size):
    if hang in _streams[0].queue:  # A new allocation may wait for the kernels that are running.
        hang()
    values = np.empty(size, np.uint8)
    lent = (ctypes.c_char * size).from_address(values.ctypes.data)
    weakref.finalize(lent, spoil, values)
    return lent


def spoil(values):
    ctypes.memset(values.ctypes.data, 0x55, values.nbytes)
    _spoiled.append(values)  # So that a late copy gives a wrong answer, and not a crash.


def fault():
    _faults.append(CUDARuntimeError("cudaErrorIllegalAddress"))


def hang():
    threading.Event().wait()


def _check():
    contexts.add(runtime.getDevice())
    if _faults:
        raise _faults[0]


def _stack():
    return vars(_local).setdefault("stack", [_streams[0]])


def _copy(target, source, size, _kind, stream):
    _streams[stream].queue.append(lambda: ctypes.memmove(target, source, size))


def _query(pointer):
    contexts.add(runtime.getDevice())
    event = _events[pointer]
    event.queries += 1
    if event.queries > 3:
        event.reach()
    return 600 if event.time_s is None else 700 if _faults else 0


def _map(descriptor):
    memory = mmap.mmap(descriptor, 0)
    pointer = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    _maps[pointer] = memory, f"/proc/{os.getpid()}/fd/{descriptor}".encode()
    return pointer


def _malloc(size):
    descriptor = create_memfd("stand-in")
    os.ftruncate(descriptor, size)
    return _map(descriptor)


def _open(handle):
    if type(handle) is not bytes:
        raise TypeError("Argument 'handle' has incorrect type")
    if any(handle == own for _, own in _maps.values()) or not os.access(handle, os.R_OK):
        raise CUDARuntimeError("cudaErrorInvalidResourceHandle")
    return _map(os.open(handle, os.O_RDWR))


Stream()
runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    deviceCanAccessPeer=lambda *_: 0,
    deviceGetPCIBusId=lambda index: f"0000:0{index}:00.0",
    deviceSynchronize=lambda: [stream.synchronize() for stream in _streams],
    driverGetVersion=lambda: int(os.environ.get("STAND_IN_DRIVER", "13000")),
    eventQuery=_query,
    free=_maps.pop,
    getDevice=lambda: getattr(_local, "device", 0),
    getDeviceCount=lambda: int(os.environ.get("STAND_IN_GPUS", "1")),
    getDeviceProperties=lambda _: {"name": b"numpy standing in for a GPU"},
    ipcCloseMemHandle=_maps.pop,
    ipcGetMemHandle=lambda pointer: _maps[pointer][1],
    ipcOpenMemHandle=_open,
    malloc=_malloc,
    memcpyAsync=_copy,
    memcpyDefault=4,
)
