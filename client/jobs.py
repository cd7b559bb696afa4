"""Jobs: requests whose responses wait in Redis for whoever asks."""

import asyncio
import contextlib
import copy
from collections.abc import Iterator
from typing import Literal, TypeAlias, cast

from ..broker.keys import job_key
from ..broker.producer import JobState
from ..core import wire
from ..core.config import DEFAULT_RESULT_TTL_S
from ..core.errors import BatchlineError, Cancelled, DeadlineExceeded, NotFound
from ..core.messages import REPLY_JOB, Request, failure
from ..core.names import brief
from .channel import Channel
from .coalescer import Coalescer, settle
from .follower import Follower
from .response import Response

JobStatus: TypeAlias = Literal["queued", "running", "succeeded", "failed", "cancelled"]

#: The events are capped, so one can be missed. A waiter looks for itself this often.
_RECHECK_S = 5.0

_Read: TypeAlias = tuple[str, bool, "asyncio.Future[JobState | None]"]


class JobBoard:
    """One model's jobs. However many are awaited, they share their reads and one connection."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._reads: Coalescer[_Read] = Coalescer(self._read_all)
        self._watchers: dict[str, set[asyncio.Future[None]]] = {}
        self._events = Follower(
            channel.producer,
            channel.keys.job_events,
            trim=False,
            needed=lambda: bool(self._watchers),
            on_values=self._wake,
            on_outage=self._fail_all,
        )

    async def look(self, request_id: str, *, with_response: bool = False) -> JobState:
        """The job's state. One that is past its deadline is ended first, worker or no worker."""
        while True:
            future = asyncio.get_running_loop().create_future()
            self._reads.add((job_key(request_id), with_response, future))
            job: JobState | None = await future
            if job is None:
                raise NotFound(f"{self.describe(request_id)} was never submitted, or has expired")
            if job.finished or job.remaining_s is None or job.remaining_s > 0:
                return job
            late = DeadlineExceeded(f"{self.describe(request_id)} passed its deadline")
            await self.abort(request_id, job, late)

    async def wait(self, request_id: str) -> JobState:
        job = await self.look(request_id, with_response=True)
        while not job.finished:
            with self._watching(job_key(request_id)) as news:
                job = await self.look(request_id, with_response=True)
                if not job.finished:
                    await asyncio.wait([news], timeout=min(job.remaining_s or 1e9, _RECHECK_S))
                    if news.done():
                        news.result()
                    job = await self.look(request_id, with_response=True)
        return job

    async def abort(self, request_id: str, job: JobState, error: BatchlineError) -> bool:
        channel, key = self.channel, job_key(request_id)
        if channel.normalizer is None:
            await channel.refresh()
        return await channel.producer.abort(
            channel.keys,
            key,
            job.queue or channel.keys.intake,
            "cancelled" if isinstance(error, Cancelled) else "failed",
            wire.encode_response(Request(key, REPLY_JOB, {}, request_id), failure(error)),
            channel.normalizer.config.result_ttl_s if channel.normalizer else DEFAULT_RESULT_TTL_S,
        )

    def describe(self, request_id: str) -> str:
        return f"the job {brief(request_id)} of model {self.channel.model!r}"

    async def close(self, error: BatchlineError) -> None:
        self._fail_all(error)
        await self._reads.flush()
        await self._events.close()

    @contextlib.contextmanager
    def _watching(self, key: str) -> Iterator["asyncio.Future[None]"]:
        news = asyncio.get_running_loop().create_future()
        watchers = self._watchers.setdefault(key, set())
        watchers.add(news)
        self._events.ensure_running()
        try:
            yield news
        finally:
            news.cancel()
            watchers.discard(news)
            if not watchers:
                del self._watchers[key]

    async def _read_all(self, reads: list[_Read]) -> None:
        try:
            jobs = await self.channel.producer.read_jobs(self.channel.keys, [r[:2] for r in reads])
        except Exception as error:
            for *_, future in reads:
                settle(future, copy.copy(error))
        else:
            for (*_, future), job in zip(reads, jobs, strict=True):
                settle(future, job)

    def _wake(self, values: list[bytes]) -> None:
        for key in values[0].decode().split():
            for news in self._watchers.get(key, ()):
                settle(news, None)

    def _fail_all(self, error: BatchlineError) -> None:
        for watchers in self._watchers.values():
            for news in watchers:
                settle(news, copy.copy(error))


class AsyncJob:
    """A submitted request. The methods raise `NotFound` if it does not exist, or has expired."""

    __slots__ = ("_board", "id")

    def __init__(self, board: JobBoard, request_id: str) -> None:
        self._board = board
        #: The `request_id`, which finds this job again from any process.
        self.id = request_id

    @property
    def model(self) -> str:
        return self._board.channel.model

    async def status(self) -> JobStatus:
        return cast(JobStatus, (await self._board.look(self.id)).state)

    async def result(self, timeout: float | None = None) -> Response:
        """Wait for the response, and raise its error if it has one.

        `timeout` bounds only the wait: it raises `TimeoutError` and the job carries on.
        """
        try:
            async with asyncio.timeout(timeout):
                job = await self._board.wait(self.id)
        except TimeoutError:
            # One last look, so that even a timeout of 0 gets a response that is there.
            job = await self._board.look(self.id, with_response=True)
            if not job.finished:
                raise TimeoutError(
                    f"{self._board.describe(self.id)} is still {job.state} after {timeout:g} s"
                ) from None
        assert job.response is not None
        return Response(self.id, wire.decode_response(job.response)[2])

    async def cancel(self) -> bool:
        """End the job with `Cancelled`, so that it does not start. False if it had ended."""
        job = await self._board.look(self.id)
        error = Cancelled(f"{self._board.describe(self.id)} was cancelled")
        return not job.finished and await self._board.abort(self.id, job, error)

    def __repr__(self) -> str:
        return f"<AsyncJob model={self.model!r} id={self.id!r}>"
