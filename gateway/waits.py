"""Waits that could last for ever, and so must not hold up a gateway that is stopping."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Waits:
    """Owns the timeouts of the open waits, so that `end_all` can cut them short."""

    def __init__(self) -> None:
        self._open: set[asyncio.Timeout] = set()
        self._ended = False

    @contextlib.asynccontextmanager
    async def until(self, seconds: float | None) -> AsyncIterator[None]:
        """The block is left quietly when the time is up, or at `end_all`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if self._ended else seconds) as wait:
                self._open.add(wait)
                try:
                    yield
                finally:
                    self._open.discard(wait)

    def end_all(self) -> None:
        self._ended = True
        for wait in self._open:
            if not wait.expired():
                wait.reschedule(0)
