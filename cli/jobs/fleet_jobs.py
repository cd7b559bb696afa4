"""Finds and changes the jobs and the callbacks that a command names."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from ...broker.callbacks.claims import known_models
from ...broker.callbacks.undelivered import UndeliveredCallback, list_undelivered, resend_callbacks
from ...broker.connection.async_client import AsyncRedisClient
from ...broker.connection.client import RedisClient
from ...broker.queue.job_listing import JobInfo
from ...client import internals
from ...client.aio import AsyncClient
from ...client.job_sets import AsyncJobSet
from ...client.jobs import AsyncJob, JobDetails
from ...client.listing import JobFilter, list_page
from ...core.errors import InvalidRequest, NotFound, Overloaded
from ...core.names import brief, suggest

T = TypeVar("T")

_FULL_QUEUE_PAUSE_S = 0.2

#: How many were changed, and why each of the others was not.
Changes = tuple[int, list[str]]


class FleetJobs:
    """Owns the connections through which a command reads and changes a fleet's jobs.

    A model that has been removed may still have jobs. So a model's name is checked only when
    nothing is found, and then a misspelling is the likely cause.
    """

    def __init__(self, broker: RedisClient) -> None:
        self.broker = broker
        self._client = AsyncClient(broker.address.url)
        self._redis = AsyncRedisClient(broker.address)

    async def aclose(self) -> None:
        await self._client.close()
        await self._redis.close()

    async def merged_job_pages(
        self, model: str | None, *, newest_first: bool, **wanted: Any
    ) -> AsyncIterator[list[tuple[str, JobInfo]]]:
        """The jobs of this model or of all, each with its model's name, in order of submission."""
        names = await self._models(model)
        has_any = False
        pages = {name: self._job_pages(name, JobFilter(**wanted), newest_first) for name in names}
        unread = {name: deque[JobInfo]() for name in names}
        first = max if newest_first else min
        while unread:
            for name, jobs in list(unread.items()):
                while not jobs and (page := await anext(pages[name], None)) is not None:
                    jobs.extend(page)
                if not jobs:
                    del unread[name]
            merged = []
            # Once a model's page is used up, its next page may have the job that comes next.
            while unread and all(unread.values()):
                name = first(unread, key=lambda each: _submitted_s(unread[each][0]))
                merged.append((name, unread[name].popleft()))
            has_any |= bool(merged)
            yield merged
        if model is not None and not has_any:
            await self._check_known(model)
            if wanted.get("job_set"):
                await self.job_set(model, wanted["job_set"])  # Raises if there is no such set.

    async def callback_pages(
        self, model: str | None, **wanted: Any
    ) -> AsyncIterator[tuple[str, list[UndeliveredCallback]]]:
        has_any = False
        for name in await self._models(model):
            async for page in _pages(partial(list_undelivered, self._redis, name, **wanted)):
                has_any |= bool(page)
                yield name, page
        if model is not None and not has_any:
            await self._check_known(model)

    async def details(self, model: str, job_id: str) -> JobDetails:
        try:
            return await self._client.job(model, job_id).details()
        except NotFound:
            await self._check_known(model)
            raise

    async def job_set(self, model: str, name: str) -> AsyncJobSet:
        """Raises `NotFound`."""
        try:
            await (job_set := self._client.job_set(model, name)).progress()
        except NotFound:
            await self._check_known(model)
            raise
        return job_set

    async def retry(self, model: str, ids: Sequence[str], job_set: str | None) -> Changes:
        """Retries these jobs, or the set's failed ones, or with neither, all that have failed."""
        if job_set is None:
            return await self._change(model, ids, None, ["failed"], _retry_when_there_is_room)
        chosen = await self.job_set(model, job_set)
        failed = (await chosen.progress()).failed
        retried = await chosen.retry_failed()
        lacking = failed - retried
        problem = f"{lacking:,} failed jobs were not retried, as their inputs are no longer usable"
        return retried, [problem] if lacking > 0 else []

    async def delete(self, model: str, ids: Sequence[str], job_set: str | None) -> Changes:
        if job_set is not None:
            await self.job_set(model, job_set)  # Raises if there is no such set.
        return await self._change(model, ids, job_set, ["failed", "cancelled"], AsyncJob.delete)

    async def resend(self, model: str, ids: Sequence[str]) -> Changes:
        """Resends these callbacks, or with no ids, all of the model's undelivered ones."""
        if not ids:
            count = 0
            async for _, page in self.callback_pages(model):
                count += len(await resend_callbacks(self._redis, model, [c.id for c in page]))
            return count, []
        if not (found := set(await resend_callbacks(self._redis, model, ids))):
            await self._check_known(model)
        absent = [name for name in ids if name not in found]
        return len(found), [f"there is no undelivered callback {brief(name)}" for name in absent]

    async def _change(
        self,
        model: str,
        ids: Sequence[str],
        job_set: str | None,
        statuses: Iterable[str],
        change: Callable[[AsyncJob], Awaitable[None]],
    ) -> Changes:
        """Applies `change` to the jobs with these ids, or with none, to those in `statuses`."""
        count, problems = 0, []

        async def attempt(job_id: str) -> None:
            nonlocal count
            try:
                await change(self._client.job(model, job_id))
                count += 1
            except (InvalidRequest, NotFound) as error:
                problems.append(str(error))

        for job_id in dict.fromkeys(ids):
            await attempt(job_id)
        for status in () if ids else statuses:
            async for page in self._job_pages(model, JobFilter(status, job_set)):
                await asyncio.gather(*(attempt(job.id) for job in page))
        if not count:
            await self._check_known(model)
        return count, problems

    def _job_pages(
        self, model: str, wanted: JobFilter, newest_first: bool = False
    ) -> AsyncIterator[list[JobInfo]]:
        board = internals.job_board(self._client, model)
        return _pages(partial(list_page, board, wanted, newest_first=newest_first))

    async def _models(self, model: str | None) -> list[str]:
        return sorted(await known_models(self._redis)) if model is None else [model]

    async def _check_known(self, model: str) -> None:
        if model not in (known := await known_models(self._redis)):
            raise NotFound(f"there is no model {brief(model)}; {suggest(model, known)}")


async def _pages(
    read: Callable[..., Awaitable[tuple[list[T], str | None]]],
) -> AsyncIterator[list[T]]:
    """`read` takes a `cursor`, and gives a page and the next cursor."""
    cursor = None
    while True:
        page, cursor = await read(cursor=cursor)
        yield page
        if cursor is None:
            return


def _submitted_s(job: JobInfo) -> float:
    return job.submitted.timestamp() if job.submitted else 0.0


async def _retry_when_there_is_room(job: AsyncJob) -> None:
    while True:
        try:
            return await job.retry()
        except Overloaded:
            await asyncio.sleep(_FULL_QUEUE_PAUSE_S)
