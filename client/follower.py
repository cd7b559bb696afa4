"""One blocking read on behalf of everyone who waits for a stream."""

import asyncio
import time
from collections.abc import Callable

from ..broker.connection import RETRY_PAUSE_S
from ..broker.producer import Producer
from ..core.errors import BatchlineError

#: How long callers are kept waiting for a Redis that may be restarting.
OUTAGE_PATIENCE_S = 10.0


class Follower:
    """Reads a stream for as long as `needed` says, and passes on each entry's values."""

    def __init__(
        self,
        producer: Producer,
        stream: str,
        *,
        trim: bool,
        needed: Callable[[], bool],
        on_values: Callable[[list[bytes]], None],
        on_outage: Callable[[BatchlineError], None],
    ) -> None:
        self._producer, self._stream, self._trim = producer, stream, trim
        self._needed, self._on_values, self._on_outage = needed, on_values, on_outage
        self._position = b"0-0"
        self._task: asyncio.Task[None] | None = None

    def ensure_running(self) -> None:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        # Repeated, because a cancellation can get lost in redis-py's own time-outs.
        while self._task is not None and not self._task.done():
            self._task.cancel()
            await asyncio.wait([self._task], timeout=0.1)

    async def _run(self) -> None:
        failing_since_s = None
        while True:
            try:
                entries = await self._producer.follow(self._stream, self._position, trim=self._trim)
                failing_since_s = None
            except BatchlineError as error:
                entries = []
                failing_since_s = failing_since_s or time.monotonic()
                if time.monotonic() - failing_since_s > OUTAGE_PATIENCE_S:
                    self._on_outage(error)
                await asyncio.sleep(RETRY_PAUSE_S)
            for entry_id, fields in entries:
                self._position = entry_id
                self._on_values(fields[1::2])
            # After any entries, read once more: that trims them, and their callers may be back.
            if not entries and not self._needed():
                return
