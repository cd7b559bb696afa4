"""Reads one model's jobs, and waits for news of them."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ..broker.keys import job_key
from ..broker.queue.job_records import JobState, read_jobs
from ..core.errors import BatchlineError, NotFound, Unsupported
from ..core.messages import REPLY_JOB
from ..core.names import brief
from .channel import Channel
from .coalescer import Coalescer, settle
from .follower import Follower

#: The stream of job events is capped, so one can be missed. A waiter rereads its job this often.
_RECHECK_S = 5.0
_PAGE_RESPONSES, _PAGE_BYTES = 256, 4 * 2**20


class _JobRead(NamedTuple):
    key: str
    #: The indexes of the responses to read with the job's state.
    responses: range
    future: "asyncio.Future[JobState | None]"


class JobBoard:
    """One model's jobs. However many are awaited, they share their reads and one connection."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._reads: Coalescer[_JobRead] = Coalescer(self._read_all)
        #: Who waits for each event, by the event's name: see `watching`.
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
        """The job's state, with any of these `responses` that it has. Raises `NotFound`."""
        job = await self._read_job(request_id, responses)
        job.responses[:] = await self.channel.payloads.with_outputs(job.responses)
        return job

    async def _read_job(self, request_id: str, responses: range) -> JobState:
        """As `look`, but outputs that are in a payload store stay references.

        A job that is past its deadline is ended first, since there may be no worker to do that.
        """
        while True:
            future = asyncio.get_running_loop().create_future()
            self._reads.add(_JobRead(job_key(request_id), responses, future))
            job: JobState | None = await future
            if job is None:
                raise self.not_found(request_id)
            if job.finished or job.remaining_s is None or job.remaining_s > 0:
                if responses and job.reply != REPLY_JOB:
                    raise job.error or Unsupported(
                        f"{self.describe(request_id)} has a reply_to; read it with client.consume"
                    )
                return job
            await self.channel.expire_jobs()

    async def wait(self, request_id: str, responses: range) -> JobState:
        """As `look`, but waits until one of these responses is there or the job has finished."""
        job = await self._read_job(request_id, responses)
        while not (job.finished or job.responses):
            with self.watching(job_key(request_id)) as news:
                # Read again now that we watch, or an event since the last read would be missed.
                job = await self._read_job(request_id, responses)
                if not (job.finished or job.responses):
                    await asyncio.wait([news], timeout=min(job.remaining_s or 1e9, _RECHECK_S))
                    if news.done():
                        news.result()  # Raises if Redis is away, or the client was closed.
                    job = await self._read_job(request_id, responses)
        job.responses[:] = await self.channel.payloads.with_outputs(job.responses, waits=True)
        return job

    async def retention(self) -> str:
        """`Channel.retention`, from a configuration that is up to date."""
        watch = self.channel.config_watch
        await (watch.refresh_if_due() if watch.normalizer else watch.refresh())
        return self.channel.retention

    def describe(self, request_id: str) -> str:
        return f"the job {brief(request_id)} of model {self.channel.model!r}"

    def not_found(self, request_id: str) -> NotFound:
        return NotFound(f"{self.describe(request_id)} was never submitted, or has expired")

    async def close(self, error: BatchlineError) -> None:
        self._fail_all(error)
        await self._reads.flush()
        await self._events.close()

    @contextlib.contextmanager
    def watching(self, key: str) -> Iterator["asyncio.Future[None]"]:
        """Gives a future that is set at the next event of this name.

        The name is a job's key, "results:<job set>" or "ended:<job set>": see scripts/lib/jobs.lua.
        """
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

    async def _read_all(self, reads: list[_JobRead]) -> None:
        wanted = [(read.key, read.responses) for read in reads]
        try:
            jobs = await read_jobs(self.channel.broker, self.channel.keys, wanted)
        except Exception as error:
            for read in reads:
                settle(read.future, error)
        else:
            for read, job in zip(reads, jobs, strict=True):
                settle(read.future, job)

    def _wake(self, values: list[bytes]) -> None:
        for key in values[0].decode().split():
            for news in self._watchers.get(key, ()):
                settle(news, None)

    def _fail_all(self, error: BatchlineError) -> None:
        for watchers in self._watchers.values():
            for news in watchers:
                settle(news, error)


def next_page_size(count: int, responses: list[bytes]) -> int:
    """How many responses to read next, after a page of `count` that had these."""
    fitting = _PAGE_BYTES // (1 + max(map(len, responses)))
    return max(1, min(4 * count, _PAGE_RESPONSES, fitting))
