"""The responses to one request, read as they come."""

import asyncio
import contextlib
import copy
from collections import deque
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

from ..broker.queue.notices import READER_HEARTBEAT_S
from ..core.errors import Cancelled
from ..core.messages import Result, failure
from ..core.window import DEFAULT_WINDOW, WINDOW_BYTES
from .channel import Channel
from .pending import Pending
from .requests import Inputs
from .response import Response, carries_response


class AsyncStream(AsyncIterator[Response]):
    """One request's responses, for `async with` and `async for`.

    Leaving before the end cancels the request. An error is raised after the responses before it.
    """

    def __init__(self, channel: Channel, inputs: Inputs, fields: dict[str, Any]) -> None:
        self._reader = StreamReader(channel, inputs, fields)

    async def __aenter__(self) -> Self:
        await self._reader.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._reader.cancel()

    async def aclose(self) -> None:
        self._reader.cancel()

    async def __anext__(self) -> Response:
        if not (results := await self._reader.take(1)):
            raise StopAsyncIteration
        return Response(self._reader.request_id, results[0])

    def __del__(self) -> None:
        """The channel keeps the reader alive, so this is what notices a `break` with no `with`."""
        if hasattr(self, "_reader"):  # It is missing if `__init__` was interrupted.
            self._reader.cancel_from_any_thread()


class StreamReader:
    """Owns a streaming request, and tells its sender how far its responses have been read."""

    def __init__(self, channel: Channel, inputs: Inputs, fields: dict[str, Any]) -> None:
        self._channel = channel
        self._inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
        self._fields: dict[str, Any] = fields | {"window": DEFAULT_WINDOW}
        self.request_id: str = fields.get("id", "")
        self._pending: Pending | None = None
        #: The responses that have come and are not yet read. The sender's window bounds them.
        self._results: deque[Result] = deque()
        #: The result that ended the stream: a last response, an empty end marker or an error.
        self.final: Result | None = None
        self._changed = asyncio.Event()
        self._heartbeat: asyncio.TimerHandle | None = None
        self._taken = self._unacknowledged = self._unacknowledged_bytes = 0

    async def open(self) -> None:
        """Send the request, unless that has been done."""
        if self._pending or self.final:
            return
        self._loop = asyncio.get_running_loop()
        channel, changed = self._channel, self._changed
        self._pending = pending = channel.start(self._inputs, self._fields, self._receive)
        self._inputs = {}
        self._heartbeat = self._loop.call_later(READER_HEARTBEAT_S, self._beat)
        if not pending.is_accepted:
            # The request waits for the model's configuration. `when_known` keeps its callers'
            # order, so this call wakes us once the request has been accepted or refused.
            channel.config_watch.when_known(changed.set, lambda _: changed.set(), must_exist=False)
            try:
                await changed.wait()
            except BaseException:
                self.cancel()
                raise
        # A request that was refused raises here. Any later error is raised by `take`.
        error = self.final.error if self.final and not pending.is_accepted else None
        if error is not None and not isinstance(error, Cancelled):
            raise copy.copy(error)

    def has_ended(self) -> bool:
        return self.final is not None

    def end_if_next(self) -> Result | None:
        """What ended the stream, if it has come and every response before it has been taken."""
        return None if self._results else self.final

    def cancel(self) -> None:
        if self.final is None:
            if self._pending is not None:
                self._pending.cancel()
            self._results.clear()
            self._receive(failure(Cancelled(f"model {self._channel.model!r}: the stream was left")))

    def cancel_from_any_thread(self) -> None:
        if self._pending is not None:
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                self._loop.call_soon_threadsafe(self.cancel)

    async def take(self, most: int) -> list[Result]:
        """At least one result, or none at the end. A final error is raised. Others are among the
        results, if the request has `survives_errors`.
        """
        if self._pending is None:
            await self.open()
        while not (self._results or self.final):
            self._changed.clear()
            await self._changed.wait()
        if not self._results and self.final and self.final.error is not None:
            # A copy, or the stored error's traceback would keep our callers' frames alive.
            raise copy.copy(self.final.error)
        results: list[Result] = []
        while self._results and len(results) < most:
            results.append(result := self._results.popleft())
            self._unacknowledged_bytes += result.size
        self._taken += len(results)
        self._unacknowledged += len(results)
        # Acknowledge well before the window is full, so that only a slow reader stops its sender.
        due = (
            self._unacknowledged >= DEFAULT_WINDOW / 4
            or self._unacknowledged_bytes >= WINDOW_BYTES / 4
        )
        if due and self.final is None:
            self._acknowledge()
        return results

    def _receive(self, result: Result) -> None:
        if not result.final or carries_response(result):
            self._results.append(result)
        self._changed.set()
        if result.final:
            # `_pending` has this method as its receiver, so keeping it would make a cycle.
            self.final, self._pending = result, None
            if self._heartbeat is not None:
                self._heartbeat.cancel()

    def _acknowledge(self) -> None:
        self._unacknowledged = self._unacknowledged_bytes = 0
        if self._pending is not None:
            self._channel.acknowledge(self._pending.key, self._taken)

    def _beat(self) -> None:
        """Repeat the acknowledgement, which shows the sender that its reader is still there."""
        self._acknowledge()
        self._heartbeat = self._loop.call_later(READER_HEARTBEAT_S, self._beat)
