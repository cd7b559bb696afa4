"""The client, for asyncio."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from typing import Self, Unpack

from ..broker.address import Address
from ..broker.producer import Producer
from ..core.errors import InvalidRequest, Unavailable
from ..core.names import NAME_RULE, brief, is_safe_name
from .channel import Channel
from .jobs import AsyncJob, JobBoard
from .requests import Inputs, Options, SharedOptions, request_options
from .response import Response
from .submit import Bulk, Item, submit


class AsyncClient:
    """Sends requests to models and ensembles. Use one, from one event loop, for all of them.

    With no `url` it uses `$BATCHLINE_URL`, or else a `batchline serve` in the working directory.
    """

    def __init__(self, url: str | None = None) -> None:
        self._producer = Producer(Address.find(url))
        self._boards: dict[str, JobBoard] = {}

    async def infer(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> Response:
        """Send a request and wait for its response."""
        fields = request_options(model, options) if options else {}
        return await self._board(model).channel.infer(inputs, fields)

    async def submit(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> AsyncJob:
        """Store a request as a job. Repeating a `request_id` returns the job that exists."""
        board = self._board(model)
        return AsyncJob(board, await submit(board.channel, inputs, request_options(model, options)))

    async def submit_many(
        self,
        model: str,
        items: Iterable[Item] | AsyncIterable[Item],
        **options: Unpack[SharedOptions],
    ) -> list[AsyncJob]:
        """Store a job for each `(request_id, inputs)`, and wait whenever the queue is full.

        Items are read as they are needed. If one is bad, or the iterable raises, the items before
        it are stored before the error is raised.
        """
        bulk = await self._bulk(model, options)
        try:
            async for item in _iterate(items):
                bulk.put(bulk.prepare(item))
                if bulk.needs_flush():
                    await bulk.flush()
            await bulk.flush()
        except Exception:
            await bulk.flush()
            raise
        finally:
            bulk.abandon()
        return [self.job(model, request_id) for request_id in bulk.ids]

    def job(self, model: str, request_id: str) -> AsyncJob:
        """The job that was submitted under this id, by any process. Does no IO."""
        if not request_options(model, {"request_id": request_id}).get("id"):
            raise InvalidRequest(f"model {model!r}: a job's request_id cannot be empty")
        return AsyncJob(self._board(model), request_id)

    async def close(self) -> None:
        """Calls that are still waiting raise `Unavailable`. Jobs carry on."""
        closed = Unavailable("the client was closed")
        self._producer.refuse_calls()
        boards, self._boards = self._boards.values(), {}
        for board in boards:
            await board.channel.close(closed)
            await board.close(closed)
        await self._producer.close(*(board.channel.inbox_key for board in boards))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _bulk(self, model: str, options: SharedOptions) -> Bulk:
        if "request_id" in options:
            raise TypeError("submit_many takes each request_id from its item")
        channel = self._board(model).channel
        bulk = Bulk(channel, request_options(model, options))
        await channel.refresh()
        return bulk

    def _board(self, model: str) -> JobBoard:
        if (board := self._boards.get(model)) is None:
            if not is_safe_name(model):
                raise InvalidRequest(f"{brief(model)} is not a model's name; {NAME_RULE}")
            board = self._boards.setdefault(model, JobBoard(Channel(self._producer, model)))
        return board


async def _iterate(items: Iterable[Item] | AsyncIterable[Item]) -> AsyncIterator[Item]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
            await asyncio.sleep(0)  # Let what is ready leave.
