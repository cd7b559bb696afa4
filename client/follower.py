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

    `on_turn` is called after each read that succeeds, even with no entries. `on_outage` is called
    after each that fails, once they have been failing for `outage_timeout`. With `trim`, `on_loss`
    is called if entries were deleted before they could be read.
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
        self._entries_read = 0
        self._loss_check_due_s = time.monotonic() + AUDIT_S
        self._position = b"0-0"
        #: With `trim`, the ids of the entries that were read. The next call to Redis deletes them.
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

    async def _check_for_loss(self) -> None:
        """Call `on_loss` if more entries were ever added to the stream than were read from it."""
        added = await spend(self._broker, self._stream, self._spent)
        self._spent = []
        self._loss_check_due_s = time.monotonic() + AUDIT_S
        if added is not None:  # Redis gives the count only if no unread entries are left.
            if added > self._entries_read:
                self._on_loss()
            self._entries_read = added

    async def _run(self) -> None:
        failing_since_s = None
        while True:
            try:
                if self._trim and time.monotonic() >= self._loss_check_due_s:
                    await self._check_for_loss()
                entries = await read_after(self._broker, self._stream, self._position, self._spent)
                failing_since_s = None
                self._spent = []
            except BatchlineError as error:
                entries = []
                self._position = b"0-0"  # After a failover, new entries can have lower ids.
                failing_since_s = failing_since_s or time.monotonic()
                if time.monotonic() - failing_since_s > self._broker.address.outage_timeout_s:
                    self._on_outage(error)
                await asyncio.sleep(RETRY_PAUSE_S)
            self._entries_read += len(entries)
            for entry_id, fields in entries:
                if self._trim:
                    self._spent.append(entry_id)
                else:
                    self._position = entry_id
                self._on_values(fields[1::2])
            if failing_since_s is None:
                self._on_turn()
            if entries:
                # Yield twice: once for the callers to wake, and once for their next requests to
                # be sent ahead of the next read.
                await asyncio.sleep(0)
                await asyncio.sleep(0)
            # After any entries, read once more: that trims them, and their callers may be back.
            if not entries and not self._needed():
                return
