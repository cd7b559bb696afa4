"""Jobs: requests whose responses wait in Redis for whoever asks."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Literal, TypeAlias, cast

from ..broker.keys import job_key
from ..broker.queue.job_records import JobState, cancel_job, read_jobs
from ..core import wire
from ..core.errors import BatchlineError, InvalidRequest, NotFound, Unavailable, Unsupported
from ..core.messages import REPLY_JOB
from ..core.names import brief
from .channel import Channel
from .coalescer import Coalescer, settle
from .follower import Follower
from .readers import AsyncReader
from .response import Response, carries_response

JobStatus: TypeAlias = Literal["queued", "running", "succeeded", "failed", "cancelled"]

#: The events are capped, so one can be missed. A waiter looks for itself this often.
_RECHECK_S = 5.0
_LAST_LOOK_S = 2.0
_PAGE_RESPONSES, _PAGE_BYTES = 256, 4 * 2**20

_Read: TypeAlias = tuple[str, range, "asyncio.Future[JobState | None]"]


class JobBoard:
    """One model's jobs. However many are awaited, they share their reads and one connection."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._reads: Coalescer[_Read] = Coalescer(self._read_all)
        self._watchers: dict[str, set[asyncio.Future[None]]] = {}
        self._events = Follower(
            channel.broker,
            channel.keys.job_events,
            trim=False,
            needed=lambda: bool(self._watchers),
            on_values=self._wake,
            on_outage=self._fail_all,
        )

    async def look(self, request_id: str, responses: range = range(0)) -> JobState:
        """The job's state. One that is overdue is ended first, worker or no worker."""
        while True:
            future = asyncio.get_running_loop().create_future()
            self._reads.add((job_key(request_id), responses, future))
            job: JobState | None = await future
            if job is None:
                raise NotFound(f"{self.describe(request_id)} was never submitted, or has expired")
            if job.finished or job.remaining_s is None or job.remaining_s > 0:
                if responses and job.reply != REPLY_JOB:
                    raise job.error or Unsupported(
                        f"{self.describe(request_id)} has a reply_to; read it with client.consume"
                    )
                return job
            await self.know_config()
            await self.channel.expire_jobs()

    async def wait(self, request_id: str, responses: range) -> JobState:
        """Until one of these responses is there, or the job has finished."""
        job = await self.look(request_id, responses)
        while not (job.finished or job.responses):
            with self._watching(job_key(request_id)) as news:
                job = await self.look(request_id, responses)
                if not (job.finished or job.responses):
                    await asyncio.wait([news], timeout=min(job.remaining_s or 1e9, _RECHECK_S))
                    if news.done():
                        news.result()
                    job = await self.look(request_id, responses)
        return job

    async def know_config(self) -> None:
        if self.channel.normalizer is None:
            await self.channel.config.refresh()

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
            jobs = await read_jobs(self.channel.broker, self.channel.keys, [r[:2] for r in reads])
        except Exception as error:
            for *_, future in reads:
                settle(future, error)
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
                settle(news, error)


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
                job = await self._board.wait(self.id, range(1))
        except TimeoutError:
            # One last look, so that even a timeout of 0 gets a response that is there.
            job = await self._look_once_more(timeout or 0)
        result = wire.decode_response(job.responses[0])[2]
        if not result.final:
            raise Unsupported(f"{self._board.describe(self.id)} is decoupled; use job.stream")
        return Response(self.id, result)

    async def _look_once_more(self, timeout_s: float) -> JobState:
        state = "out of reach"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_LOOK_S):
                if (job := await self._board.look(self.id, range(1))).responses:
                    return job
                state = f"still {job.state}"
        what = self._board.describe(self.id)
        raise TimeoutError(f"{what} is {state} after {timeout_s:g} s") from None

    def stream(self, start: int = 0) -> AsyncReader[Response]:
        """The responses from this `index` on, as they come. Leaving early cancels nothing."""
        return AsyncReader(self._responses(start))

    async def _responses(self, start: int) -> AsyncGenerator[Response, None]:
        async for responses in self._pages(start):
            for response in responses:
                yield response

    async def cancel(self) -> bool:
        """End the job with `Cancelled`. False if it had ended already."""
        board, channel = self._board, self._board.channel
        if (await board.look(self.id)).finished:
            return False
        await board.know_config()
        key, message = job_key(self.id), f"{board.describe(self.id)} was cancelled"
        return await cancel_job(channel.broker, channel.keys, key, message, channel.result_ttl_ms)

    async def _pages(self, start: int) -> AsyncIterator[list[Response]]:
        if not isinstance(start, int) or start < 0:
            raise InvalidRequest(f"start must be an index of 0 or more, not {brief(start)}")
        count, run = 1, None
        while True:
            job = await self._board.wait(self.id, range(start, start + count))
            if run not in (None, job.started):  # What was read before is of another run.
                raise Unavailable(f"Redis has lost responses of {self._board.describe(self.id)}")
            run = job.started
            if not job.responses:  # The job ended before `start`, but how it ended still matters.
                job = await self._board.look(self.id, range(job.count - 1, job.count))
            results = [wire.decode_response(payload)[2] for payload in job.responses]
            yield [
                Response(self.id, r) for r in results if r.index >= start and carries_response(r)
            ]
            if results[-1].error is not None:
                raise results[-1].error
            if results[-1].final:
                return
            start += len(results)
            fitting = _PAGE_BYTES // max(map(len, job.responses))
            count = max(1, min(4 * count, _PAGE_RESPONSES, fitting))

    def __repr__(self) -> str:
        return f"<AsyncJob model={self.model!r} id={self.id!r}>"
