"""The responses to one request, read as they come."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, Self

from ..broker.queue.notices import READER_HEARTBEAT_S
from ..core.errors import Cancelled
from ..core.messages import Result
from ..core.window import DEFAULT_WINDOW, WINDOW_BYTES
from .channel import Channel
from .requests import Inputs
from .response import Response, carries_response


class _Buffer:
    """The responses that have come and are not yet read. The sender's window bounds it."""

    def __init__(self, on_end: Callable[[bool], None]) -> None:
        self.results: deque[Result] = deque()
        self.error: BaseException | None = None
        self.final: Result | None = None
        self.changed = asyncio.Event()
        self._ended = False
        self._on_end = on_end

    def done(self) -> bool:
        return self._ended

    def set_result(self, result: Result, /) -> None:
        if carries_response(result):
            self.results.append(result)
        self.changed.set()
        if result.final:
            self.final = result
            self._end(result.error, answered=True)

    def set_exception(self, error: BaseException, /) -> None:
        self.changed.set()
        self._end(error, answered=False)

    def _end(self, error: BaseException | None, answered: bool) -> None:
        self._ended, self.error = True, error
        self._on_end(answered)


class AsyncStream(AsyncIterator[Response]):
    """One request's responses, for `async with` and `async for`.

    Leaving before the end cancels the request. An error is raised after the responses before it.
    """

    def __init__(self, channel: Channel, inputs: Inputs, fields: dict[str, Any]) -> None:
        self._channel, self._inputs = channel, inputs
        self._fields = fields | {"window": DEFAULT_WINDOW}
        self._buffer = _Buffer(self._ended)
        self._finish: Callable[[bool], None] | None = None
        self._heartbeat: asyncio.TimerHandle | None = None
        self._key = self._id = ""
        self._taken = self._unacknowledged = self._unacknowledged_bytes = 0

    async def __aenter__(self) -> Self:
        if self._key or self._buffer.done():
            return self
        request, admission, due_s = await self._channel.prepare(self._inputs, self._fields)
        if not (self._key or self._buffer.done()):  # Another task may have opened or closed it.
            self._finish = self._channel.send(request, admission, due_s, self._buffer)
            self._key, self._id, self._inputs = request.key, request.id, {}
            self._heartbeat = asyncio.get_running_loop().call_later(READER_HEARTBEAT_S, self._beat)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._cancel()

    async def aclose(self) -> None:
        self._cancel()

    async def __anext__(self) -> Response:
        if not (responses := await self._take(1)):
            raise StopAsyncIteration
        return responses[0]

    def _cancel(self) -> None:
        if not self._buffer.done():
            self._buffer.results.clear()
            self._buffer.set_exception(
                Cancelled(f"model {self._channel.model!r}: the stream was left")
            )

    async def _take(self, most: int) -> list[Response]:
        """At least one response, or none at the end."""
        await self.__aenter__()
        buffer = self._buffer
        while not buffer.results and not buffer.done():
            buffer.changed.clear()
            await buffer.changed.wait()
        if not buffer.results and buffer.error is not None:
            raise buffer.error
        results = [buffer.results.popleft() for _ in range(min(most, len(buffer.results)))]
        self._taken += len(results)
        self._unacknowledged += len(results)
        self._unacknowledged_bytes += sum(result.size for result in results)
        # Well before the window closes, so that a sender waits only for a reader that is behind.
        due = (
            self._unacknowledged >= DEFAULT_WINDOW / 4
            or self._unacknowledged_bytes >= WINDOW_BYTES / 4
        )
        if due and not buffer.done():
            self._acknowledge()
        return [Response(self._id, result) for result in results]

    def _acknowledge(self) -> None:
        self._unacknowledged = self._unacknowledged_bytes = 0
        self._channel.acknowledge(self._key, self._taken)

    def _beat(self) -> None:
        self._acknowledge()
        self._heartbeat = asyncio.get_running_loop().call_later(READER_HEARTBEAT_S, self._beat)

    def _ended(self, answered: bool) -> None:
        if self._heartbeat is not None:
            self._heartbeat.cancel()
        if self._finish is not None:
            self._finish(answered)
