"""One blocking read on behalf of everyone who waits for a stream."""

import asyncio
import time
from collections.abc import Callable

from ..broker.connection.async_client import AsyncRedisClient
from ..broker.connection.client import RETRY_PAUSE_S
from ..broker.queue.admit_log import AUDIT_S
from ..broker.queue.reply_streams import read_after, spend
from ..core.errors import BatchlineError


class Follower:
    """Reads a stream for as long as `needed` says, and passes on each entry's values.

    With `trim` it deletes what it has read, and keeps no position: after a failover, new entries
    can have lower ids than old ones.
    """

    def __init__(
        self,
        broker: AsyncRedisClient,
        stream: str,
        *,
        trim: bool,
        needed: Callable[[], bool],
        on_values: Callable[[list[bytes]], None],
        on_outage: Callable[[BatchlineError], None],
        on_turn: Callable[[], None] = lambda: None,
        on_loss: Callable[[], None] = lambda: None,
    ) -> None:
        self._broker, self._stream, self._trim = broker, stream, trim
        self._needed, self._on_values, self._on_outage = needed, on_values, on_outage
        self._on_turn, self._on_loss = on_turn, on_loss
        self._read, self._count_due_s = 0, time.monotonic() + AUDIT_S
        self._position = b"0-0"
        self._spent: list[bytes] = []
        self._task: asyncio.Task[None] | None = None

    def ensure_running(self) -> None:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        # Repeated, because a cancellation can get lost in redis-py's own time-outs.
        while self._task is not None and not self._task.done():
            self._task.cancel()
            await asyncio.wait([self._task], timeout=0.1)

    async def _count(self) -> None:
        """Finds out whether someone else has deleted entries before they were read."""
        added = await spend(self._broker, self._stream, self._spent)
        self._spent, self._count_due_s = [], time.monotonic() + AUDIT_S
        if added is not None:
            if added > self._read:
                self._on_loss()
            self._read = added

    async def _run(self) -> None:
        failing_since_s = None
        while True:
            try:
                if self._trim and time.monotonic() >= self._count_due_s:
                    await self._count()
                entries = await read_after(self._broker, self._stream, self._position, self._spent)
                failing_since_s, self._spent = None, []
            except BatchlineError as error:
                entries, self._position = [], b"0-0"
                failing_since_s = failing_since_s or time.monotonic()
                if time.monotonic() - failing_since_s > self._broker.address.outage_timeout_s:
                    self._on_outage(error)
                await asyncio.sleep(RETRY_PAUSE_S)
            self._read += len(entries)
            for entry_id, fields in entries:
                if self._trim:
                    self._spent.append(entry_id)
                else:
                    self._position = entry_id
                self._on_values(fields[1::2])
            if failing_since_s is None:
                self._on_turn()
            if entries:
                # A turn for the callers, and one for their next requests, which go before a read.
                await asyncio.sleep(0)
                await asyncio.sleep(0)
            # After any entries, read once more: that trims them, and their callers may be back.
            if not entries and not self._needed():
                return
