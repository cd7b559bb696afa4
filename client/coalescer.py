"""Gathers many callers' items into one round trip to Redis."""

import asyncio
import copy
import math
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")

_MAX_ITEMS = 500


class Coalescer(Generic[Item]):
    """Passes items to `send` in order, as many at once as are ready.

    One call is under way at a time, so the busier the callers are, the fuller the next one is.
    Items that are added while `before_call` runs join that call, if it has room. `send` tells the
    callers of its outcome, and neither function may raise.
    """

    def __init__(
        self,
        send: Callable[[list[Item]], Awaitable[None]],
        full_bytes: float = math.inf,
        before_call: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._send = send
        self._full_bytes = full_bytes
        self._before_call = before_call
        #: The items of each call to come. Only the last call still grows; `_bytes` is its size.
        self._ready: deque[list[Item]] = deque()
        self._bytes = 0
        self._task: asyncio.Task[None] | None = None

    @property
    def has_more(self) -> bool:
        """Whether any item waits for a later call."""
        return bool(self._ready)

    def add(self, item: Item, size: int = 0) -> None:
        ready = self._ready
        if ready and len(ready[-1]) < _MAX_ITEMS and self._bytes < self._full_bytes:
            ready[-1].append(item)
            self._bytes += size
            return
        ready.append([item])
        self._bytes = size
        if self._task is None:
            self._task = asyncio.create_task(self._drain())

    def poke(self) -> None:
        """Call `send` with nothing, unless a call is under way."""
        if self._task is None:
            self._task = asyncio.create_task(self._drain(at_least_once=True))

    async def flush(self) -> None:
        """Wait until no item is left to send."""
        if self._task is not None:
            await asyncio.wait([self._task])

    async def _drain(self, *, at_least_once: bool = False) -> None:
        try:
            while self._ready or at_least_once:
                at_least_once = False
                if self._before_call:
                    await self._before_call()
                await self._send(self._ready.popleft() if self._ready else [])
        finally:
            self._task = None


def settle(future: "asyncio.Future[Any]", outcome: object) -> None:
    """Set the future's result, or its exception if `outcome` is one, unless the future is done."""
    if future.done():
        return
    if isinstance(outcome, BaseException):
        future.set_exception(copy.copy(outcome))  # Callers must not share a traceback.
    else:
        future.set_result(outcome)
