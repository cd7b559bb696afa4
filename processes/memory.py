"""Keeps the garbage collector and the allocator off the hot path."""

import contextlib
import ctypes
import gc
import os

#: Parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
#: The arguments of each `mallopt` call, by the environment variable with which a user overrides it.
_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": (_M_MMAP_THRESHOLD, 32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": (_M_TRIM_THRESHOLD, 256 * 2**20),
}


def settle_heap() -> None:
    """Tune the garbage collector and malloc for serving. Call it once a process has loaded.

    The objects that exist by then live for good, so the collector can skip them. Requests make many
    small objects but no cycles, so Python's default of collecting after every 700 finds nothing.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)
    # By default glibc gives each large tensor's pages back to the kernel, and faults them in again.
    with contextlib.suppress(AttributeError):  # This C library has no `mallopt`.
        for variable, setting in _MALLOC.items():
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(*setting)
