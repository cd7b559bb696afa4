"""Spaces a busy channel's calls to Redis, so that requests which trickle in still go together."""

import asyncio
import time
from collections.abc import Sized

from .coalescer import settle

#: With fewer requests pending, too few would gather to repay a pause.
_BUSY_REQUESTS = 8
#: A pause ends once this share of the pending requests is waiting for the next call.
_ENOUGH_SHARE = 0.4
LONGEST_PAUSE_S = 0.004


class Pacer:
    """Owns the two waits around an admit call. `pending` has the channel's requests, sent or not.

    `pause`, after a call, lasts only while most of those have been sent, so the model has work
    meanwhile. `gather`, before a call, lasts only while each turn of the loop adds a request.
    """

    def __init__(self, pending: Sized) -> None:
        self._pending = pending
        self._waiting_requests = self._waiting_rows = 0
        self._batch_rows = 0
        #: The next call must not be delayed.
        self._is_urgent = False
        #: More than one request was pending when the last call began.
        self._has_several_callers = False
        self._pause: asyncio.Future[None] | None = None

    def begin_call(self, *, leaves_some: bool) -> None:
        """`leaves_some` is whether more was waiting than this call could take."""
        self._waiting_requests = self._waiting_rows = 0
        self._is_urgent = leaves_some
        self._has_several_callers = len(self._pending) > 1

    def note_request(self, rows: int) -> None:
        """Count a request that waits for the next call, and may be delayed to go with others."""
        self._waiting_requests += 1
        self._waiting_rows += rows
        if self._pause is not None:
            self.reconsider()

    def hurry(self) -> None:
        """Do not delay the next call: something in it, such as a job, gains nothing by waiting."""
        self._is_urgent = True
        self.reconsider()

    def reconsider(self) -> None:
        """End the pause if it is no longer worthwhile, as when requests have been answered."""
        if self._pause is not None and self._has_enough():
            settle(self._pause, None)
            self._pause = None

    async def gather(self, batch_rows: int) -> None:
        """Let the event loop turn for as long as each turn brings another request.

        Callers that were answered together ask again together, but each turn reads only some of
        their sockets. A lone caller is spared the turn that would find nothing.
        """
        if not self._has_several_callers:
            return
        seen, until_s = 0, time.monotonic() + LONGEST_PAUSE_S
        while (
            seen < self._waiting_requests
            and self._waiting_rows < batch_rows
            and not self._is_urgent
        ):
            seen = self._waiting_requests
            await asyncio.sleep(0)
            if time.monotonic() >= until_s:
                return

    async def pause(self, batch_rows: int) -> None:
        """Wait until enough requests are ready for the next call, or `LONGEST_PAUSE_S` at most."""
        self._batch_rows = batch_rows
        if self._has_enough():
            return
        loop = asyncio.get_running_loop()
        self._pause = pause = loop.create_future()
        timer = loop.call_later(LONGEST_PAUSE_S, settle, pause, None)
        try:
            await pause
        finally:
            self._pause = None
            timer.cancel()

    def _has_enough(self) -> bool:
        if (pending := len(self._pending)) < _BUSY_REQUESTS or self._is_urgent:
            return True
        return (
            self._waiting_rows >= self._batch_rows
            or self._waiting_requests >= _ENOUGH_SHARE * pending
        )
