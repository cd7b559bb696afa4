"""Keeps the garbage collector and the allocator off the hot path."""

import contextlib
import ctypes
import gc
import os

#: By the variable that would set it: glibc's number for a setting, and our value.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20), "MALLOC_TRIM_THRESHOLD_": (-1, 256 << 20)}


def settle_heap() -> None:
    """Call once a process has loaded all that it needs.

    What exists by then lives for good, and need not be visited again. Requests make many small
    objects but no cycles, so collecting after every 700 of them finds nothing.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)
    # Or glibc would give each large tensor's pages back to the kernel, and fault them in again.
    with contextlib.suppress(AttributeError):  # Another C library.
        for variable, setting in _MALLOC.items():
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(*setting)
