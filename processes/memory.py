"""Keeps the garbage collector off the hot path."""

import gc


def settle_heap() -> None:
    """Call once a process has loaded all that it needs.

    What exists by then lives for good, and need not be visited again. Requests make many small
    objects but no cycles, so collecting after every 700 of them finds nothing.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)
