"""The responses to one request, read as they come."""

import asyncio
import copy
from collections import deque
from collections.abc import AsyncIterator
from typing import Any, Self

from ..broker.queue.notices import READER_HEARTBEAT_S
from ..core.errors import Cancelled
from ..core.messages import Result, failure
from ..core.window import DEFAULT_WINDOW, WINDOW_BYTES
from .channel import Channel, Pending
from .requests import Inputs
from .response import Response, carries_response


class AsyncStream(AsyncIterator[Response]):
    """One request's responses, for `async with` and `async for`.

    Leaving before the end cancels the request. An error is raised after the responses before it.
    """

    def __init__(self, channel: Channel, inputs: Inputs, fields: dict[str, Any]) -> None:
        self._channel, self._inputs = channel, inputs
        self._fields: dict[str, Any] = fields | {"window": DEFAULT_WINDOW}
        self._pending: Pending | None = None
        #: The responses that have come and are not yet read. The sender's window bounds them.
        self._results: deque[Result] = deque()
        #: What ended the stream, which may be a bare mark or an error.
        self._final: Result | None = None
        self._changed = asyncio.Event()
        self._heartbeat: asyncio.TimerHandle | None = None
        self._taken = self._unacknowledged = self._unacknowledged_bytes = 0

    async def __aenter__(self) -> Self:
        if self._pending or self._final:
            return self
        channel, changed = self._channel, self._changed
        self._pending = pending = channel.start(self._inputs, self._fields, self._receive)
        self._inputs = {}
        self._heartbeat = asyncio.get_running_loop().call_later(READER_HEARTBEAT_S, self._beat)
        if not pending.is_sent:  # The request stands in line. This wakes us once it has left.
            channel.config.when_known(changed.set, lambda _: changed.set(), must_exist=False)
            try:
                await changed.wait()
            except BaseException:
                self._cancel()
                raise
        error = self._final.error if self._final and not pending.is_sent else None
        if error is not None and not isinstance(error, Cancelled):
            raise copy.copy(error)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._cancel()

    async def aclose(self) -> None:
        self._cancel()

    async def __anext__(self) -> Response:
        if not (results := await self._take_results(1)):
            raise StopAsyncIteration
        return Response(self._fields.get("id", ""), results[0])

    def _receive(self, result: Result) -> None:
        if not result.final or carries_response(result):
            self._results.append(result)
        self._changed.set()
        if result.final:
            self._final, self._pending = result, None  # It refers back to this stream.
            if self._heartbeat is not None:
                self._heartbeat.cancel()

    def _cancel(self) -> None:
        if self._final is None:
            if self._pending is not None:
                self._pending.cancel()
            self._results.clear()
            self._receive(failure(Cancelled(f"model {self._channel.model!r}: the stream was left")))

    async def _take(self, most: int) -> list[Response]:
        """At least one response, or none at the end."""
        request_id = self._fields.get("id", "")
        return [Response(request_id, result) for result in await self._take_results(most)]

    async def _take_results(self, most: int) -> list[Result]:
        """Some may be errors, if the request has `survives_errors`. A final error is raised."""
        if self._pending is None:
            await self.__aenter__()
        while not (self._results or self._final):
            self._changed.clear()
            await self._changed.wait()
        if not self._results and self._final and self._final.error is not None:
            raise copy.copy(self._final.error)  # A traceback that we kept would keep our callers.
        results: list[Result] = []
        while self._results and len(results) < most:
            results.append(result := self._results.popleft())
            self._unacknowledged_bytes += result.size
        self._taken += len(results)
        self._unacknowledged += len(results)
        # Well before the window closes, so that a sender waits only for a reader that is behind.
        due = (
            self._unacknowledged >= DEFAULT_WINDOW / 4
            or self._unacknowledged_bytes >= WINDOW_BYTES / 4
        )
        if due and self._final is None:
            self._acknowledge()
        return results

    def _acknowledge(self) -> None:
        self._unacknowledged = self._unacknowledged_bytes = 0
        if self._pending is not None:
            self._channel.acknowledge(self._pending.key, self._taken)

    def _beat(self) -> None:
        self._acknowledge()
        self._heartbeat = asyncio.get_running_loop().call_later(READER_HEARTBEAT_S, self._beat)
