"""The client, for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Unpack

from ..broker.connection.address import Address
from ..broker.connection.async_client import AsyncRedisClient
from ..core.errors import InvalidRequest, Unavailable
from ..core.names import NAME_RULE, brief, is_safe_name
from .channel import Channel
from .consume import AsyncDelivery, Subscription, group_member
from .jobs import AsyncJob, JobBoard
from .readers import AsyncReader
from .requests import Inputs, Options, SharedOptions, request_options
from .response import Response
from .streams import AsyncStream
from .submit import Bulk, Item, reply_for, submit

_ITEMS_A_TURN = 64


class AsyncClient(AbstractAsyncContextManager["AsyncClient"]):
    """Sends requests to models and ensembles. Use one, from one event loop, for all of them.

    With no `url` it uses `$BATCHLINE_REDIS`, then `$BATCHLINE_URL`, and then a `batchline serve`
    in the working directory.
    """

    def __init__(self, url: str | None = None) -> None:
        self._broker = AsyncRedisClient(Address.find(url))
        self._boards: dict[str, JobBoard] = {}
        self._subscriptions: set[Subscription] = set()

    async def infer(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> Response:
        """Send a request and wait for its response."""
        fields = request_options(model, options) if options else {}
        return await self._board(model).channel.infer(inputs, fields)

    def stream(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> AsyncStream:
        """A request with any number of responses. A slow reader holds the model back."""
        return AsyncStream(self._board(model).channel, inputs, request_options(model, options))

    async def submit(
        self, model: str, inputs: Inputs, *, reply_to: str | None = None, **options: Unpack[Options]
    ) -> AsyncJob:
        """Store a request as a job. Repeating a `request_id` returns the job that exists.

        With `reply_to`, its responses go to that stream, for `consume`.
        """
        board, fields = self._board(model), request_options(model, options)
        return AsyncJob(board, await submit(board.channel, reply_for(reply_to), inputs, fields))

    async def submit_many(
        self,
        model: str,
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        reply_to: str | None = None,
        **options: Unpack[SharedOptions],
    ) -> list[AsyncJob]:
        """Store a job for each `(request_id, inputs)`, and wait whenever the queue is full.

        Items are read as they are needed. If one is bad, or the iterable raises, the items before
        it are stored before the error is raised.
        """
        bulk = await self._bulk(model, reply_to, options)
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
        board = self._board(model)
        return [AsyncJob(board, request_id) for request_id in bulk.ids]

    def job(self, model: str, request_id: str) -> AsyncJob:
        """The job that was submitted under this id, by any process. Does no IO."""
        if not request_options(model, {"request_id": request_id}).get("id"):
            raise InvalidRequest(f"model {model!r}: a job's request_id cannot be empty")
        return AsyncJob(self._board(model), request_id)

    def consume(
        self, model: str, reply_to: str, *, group: str, idle_timeout: float | None = None
    ) -> AsyncReader[AsyncDelivery]:
        """The responses sent to `reply_to`, shared with the group's other consumers, at least once.

        It ends once nothing has come for `idle_timeout` seconds, if that is given.
        """
        return AsyncReader(self._deliveries(self._subscribe(model, reply_to, group, idle_timeout)))

    async def _deliveries(self, subscription: Subscription) -> AsyncGenerator[AsyncDelivery, None]:
        try:
            while found := await subscription.next():
                yield AsyncDelivery(subscription, *found)
        finally:
            await self._unsubscribe(subscription)

    async def delete_group(self, model: str, reply_to: str, group: str) -> bool:
        """Remove a group, so that responses no longer wait for it. False if there was none."""
        return await group_member(self._board(model).channel, reply_to, group).delete_group()

    async def close(self) -> None:
        """Calls that are still waiting raise `Unavailable`, and are cancelled. Jobs carry on."""
        closed = Unavailable("the client was closed")
        self._broker.refuse_calls()
        boards, self._boards = self._boards.values(), {}
        for board in boards:
            await board.channel.close(closed)
            await board.close(closed)
        for subscription in list(self._subscriptions):
            await self._unsubscribe(subscription)
        await self._broker.close([board.channel.own_keys for board in boards])

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _bulk(self, model: str, reply_to: str | None, options: SharedOptions) -> Bulk:
        if "request_id" in options:
            raise TypeError("submit_many takes each request_id from its item")
        channel = self._board(model).channel
        bulk = Bulk(channel, reply_for(reply_to), request_options(model, options))
        await channel.config.refresh()
        await channel.producer.check_durability()
        return bulk

    def _subscribe(self, model: str, name: str, group: str, idle_s: float | None) -> Subscription:
        subscription = Subscription(self._board(model).channel, name, group, idle_s)
        self._subscriptions.add(subscription)
        return subscription

    async def _unsubscribe(self, subscription: Subscription) -> None:
        await subscription.close()
        self._subscriptions.discard(subscription)

    def _board(self, model: str) -> JobBoard:
        if (board := self._boards.get(model)) is None:
            if not is_safe_name(model):
                raise InvalidRequest(f"{brief(model)} is not a model's name; {NAME_RULE}")
            board = self._boards.setdefault(model, JobBoard(Channel(self._broker, model)))
        return board


async def _iterate(items: Iterable[Item] | AsyncIterable[Item]) -> AsyncIterator[Item]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        # What is ready must leave before the next item is asked for, if that could take long.
        run = _ITEMS_A_TURN if isinstance(items, list | tuple) else 1
        for count, item in enumerate(items, 1):
            yield item
            if not count % run:
                await asyncio.sleep(0)
