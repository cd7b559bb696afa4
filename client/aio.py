"""The client, for asyncio."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Unpack

from ..broker.connection.address import Address
from ..broker.connection.async_client import AsyncRedisClient
from ..broker.queue.job_listing import JobInfo, JobStatus
from ..core.errors import InvalidRequest, Unavailable
from ..core.names import NAME_RULE, brief, is_safe_name
from .channel import Channel
from .consume import AsyncDelivery, Subscription, group_member
from .job_board import JobBoard
from .job_options import JobOptions, job_options
from .job_sets import AsyncJobSet
from .jobs import AsyncJob
from .listing import JobFilter, job_pages
from .readers import AsyncReader, flatten
from .requests import Inputs, Options, SharedOptions, request_options
from .response import Response
from .streams import AsyncStream
from .submit import Bulk, Item, submit, submit_all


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
        self,
        model: str,
        inputs: Inputs,
        *,
        reply_to: str | None = None,
        job_set: str | None = None,
        callback: str | None = None,
        **options: Unpack[Options],
    ) -> AsyncJob:
        """Store a request as a job. Repeating a `request_id` returns the job that exists.

        With `reply_to`, its responses go to that stream, for `consume`. The URL `callback` gets a
        POST when the `job_set` ends, or with no set, when the job does.
        """
        board, fields = self._board(model), request_options(model, options)
        job_settings = job_options(reply_to, job_set, callback)
        return AsyncJob(board, await submit(board.channel, job_settings, inputs, fields))

    async def submit_many(
        self,
        model: str,
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        reply_to: str | None = None,
        job_set: str | None = None,
        callback: str | None = None,
        **options: Unpack[SharedOptions],
    ) -> list[AsyncJob]:
        """Store a job for each `(request_id, inputs)`, and wait whenever the queue is full.

        Items are read as they are needed. If one is bad, or the iterable raises, the items before
        it are stored before the error is raised. The `job_set` does not end before this does.
        """
        board, fields = self._board(model), _shared_fields(model, options)
        job_settings = job_options(reply_to, job_set, callback)
        ids = await submit_all(board.channel, job_settings, fields, items)
        return [AsyncJob(board, request_id) for request_id in ids]

    def job(self, model: str, request_id: str) -> AsyncJob:
        """The job that was submitted under this id, by any process. Does no IO."""
        if not request_options(model, {"request_id": request_id}).get("id"):
            raise InvalidRequest(f"model {model!r}: a job's request_id cannot be empty")
        return AsyncJob(self._board(model), request_id)

    def job_set(self, model: str, name: str, *, tenant: str | None = None) -> AsyncJobSet:
        """The jobs that were submitted with this `job_set`, by any process. Does no IO."""
        return AsyncJobSet(self._board(model), name, tenant)

    def jobs(
        self,
        model: str,
        status: JobStatus | None = None,
        job_set: str | None = None,
        *,
        tenant: str | None = None,
    ) -> AsyncReader[JobInfo]:
        """The model's jobs in the order of their submission, read a page at a time."""
        wanted = JobFilter(status, job_set, tenant)
        return AsyncReader(flatten(job_pages(self._board(model), wanted)))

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
            await subscription.close()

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
            await subscription.close()
        await self._broker.close([board.channel.own_keys for board in boards])

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _bulk(self, model: str, job_settings: JobOptions, options: SharedOptions) -> Bulk:
        return Bulk(self._board(model).channel, job_settings, _shared_fields(model, options))

    def _subscribe(self, model: str, name: str, group: str, idle_s: float | None) -> Subscription:
        return Subscription(self._board(model).channel, name, group, idle_s, self._subscriptions)

    def _board(self, model: str) -> JobBoard:
        """The model's `JobBoard`, made on first use. Its `channel` carries all requests."""
        if (board := self._boards.get(model)) is None:
            if not is_safe_name(model):
                raise InvalidRequest(f"{brief(model)} is not a model's name; {NAME_RULE}")
            # `setdefault`, since the threads of a blocking `Client` may get here together.
            board = self._boards.setdefault(model, JobBoard(Channel(self._broker, model)))
        return board


def _shared_fields(model: str, options: SharedOptions) -> dict[str, Any]:
    if "request_id" in options:
        raise TypeError("submit_many takes each request_id from its item")
    return request_options(model, options)
