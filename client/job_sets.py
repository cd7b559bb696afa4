"""Job sets: jobs of one model that are followed, cancelled and retried together."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from typing import cast

from ..broker.queue.failed_jobs import read_failed
from ..broker.queue.job_listing import JobStatus, read_tickets
from ..broker.queue.set_records import (
    JobEnding,
    SetProgress,
    SetState,
    cancel_set,
    read_endings,
    read_set,
)
from ..core import wire
from ..core.errors import BatchlineError, InvalidRequest, NotFound, Unsupported
from ..core.names import brief
from .job_board import JobBoard, next_page_size
from .job_options import JobOptions
from .readers import AsyncReader, flatten
from .requests import checked_name
from .response import Response
from .retrying import Resubmission, resubmission
from .set_hold import SetHold
from .submit import store_in_order

log = logging.getLogger(__name__)

#: How often a waiter rereads its set. No event is sent when a `SetHold` lapses, or when a worker
#: of release 0.1.0 ends a job.
_RECHECK_S = 1.0
_RETRY_PAGE = 256
_LAST_POSITION = 2**53


class JobResult:
    """How one job of a set has ended."""

    __slots__ = ("_result", "id", "note", "position", "status")

    def __init__(self, ending: JobEnding, response: bytes) -> None:
        self.id, self.status = ending.id, cast(JobStatus, ending.state)
        #: Give this to `results` as `after`, to go on from here.
        self.position = ending.position
        self.note = ending.note
        self._result = wire.decode_response(response)[2] if response else None

    @property
    def error(self) -> BatchlineError | None:
        return None if self._result is None else self._result.error

    @property
    def response(self) -> Response:
        """Raises the job's error, if it has one."""
        if self._result is None:
            raise Unsupported(
                f"the job {brief(self.id)} has a reply_to; read it with client.consume"
            )
        if self._result.index and self._result.error is None:
            raise Unsupported(f"the job {brief(self.id)} is decoupled; use job.stream")
        return Response(self.id, self._result)

    def __repr__(self) -> str:
        return f"<JobResult id={self.id!r} status={self.status!r}>"


class AsyncJobSet:
    """The jobs that were submitted with one `job_set`. The methods raise `NotFound` if there are
    none, or if a `tenant` was given and the set is not that tenant's.
    """

    def __init__(self, board: JobBoard, name: str, tenant: str | None = None) -> None:
        self._board, self._channel = board, board.channel
        self._tenant = None if tenant is None else checked_name("tenant", tenant)
        self.name = checked_name("job set", name)

    @property
    def model(self) -> str:
        return self._channel.model

    async def progress(self) -> SetProgress:
        return (await self._read()).progress

    async def wait(self, timeout: float | None = None) -> SetProgress:
        """Until the set has ended, whether or not its jobs succeeded.

        `timeout` bounds only the wait: it raises `TimeoutError` and the jobs carry on.
        """
        loop = asyncio.get_running_loop()
        due_s = loop.time() + (float("inf") if timeout is None else timeout)
        while True:
            with self._board.watching(f"ended:{self.name}") as news:
                if (progress := await self.progress()).ended:
                    return progress
                if (left_s := due_s - loop.time()) <= 0:
                    unfinished = f"{progress.queued + progress.running} unfinished jobs"
                    raise TimeoutError(f"{self._describe()} has {unfinished} after {timeout:g} s")
                await self._await_news([news], min(left_s, _RECHECK_S))

    def results(self, after: int = 0) -> AsyncReader[JobResult]:
        """Each job as it finishes, failures too, until the set has ended.

        It starts with the first that finished, or else `after` the `position` of an earlier result.
        """
        return AsyncReader(flatten(self.pages(after)))

    async def pages(self, after: int = 0) -> AsyncGenerator[list[JobResult], None]:
        """`results`, as many at a time as are there."""
        if not isinstance(after, int) or not 0 <= after < _LAST_POSITION:
            raise InvalidRequest(f"after must be the position of a result, not {brief(after)}")
        watching = self._board.watching
        count = 1
        while True:
            with watching(f"results:{self.name}") as news, watching(f"ended:{self.name}") as end:
                state = await self._read(after, count)
                if not state.finished:
                    if state.progress.ended:
                        return
                    await self._await_news([news, end], _RECHECK_S)
                    continue
            endings = await read_endings(self._channel.broker, self._channel.keys, state.finished)
            _, after = state.finished[-1]  # The position of the last job that was read.
            if endings:
                responses = [ending.response or b"" for ending in endings]
                responses = await self._channel.payloads.with_outputs(responses, waits=True)
                count = next_page_size(count, responses)
                yield list(map(JobResult, endings, responses))

    async def cancel(self) -> int:
        """End every unfinished job with `Cancelled`. Returns how many there were."""
        await self._read()  # Raises `NotFound` if there is no such set for this tenant.
        channel = self._channel
        message = f"{self._describe()} was cancelled"
        return await cancel_set(channel.broker, channel.keys, self.name, channel.retention, message)

    async def retry_failed(self) -> int:
        """Run each failed job again, waiting whenever the queue is full. Returns how many.

        A job whose inputs are gone, or no longer fit, stays failed. A warning counts them.
        """
        failed = (await self.progress()).failed
        channel = self._channel
        retried = skipped = 0
        await channel.config_watch.refresh()
        await channel.producer.check_durability()
        hold = SetHold(channel, JobOptions(job_set=self.name))
        try:
            async for job_keys in self._failed_keys():
                async for jobs in read_failed(channel.broker, channel.keys, job_keys):
                    made = [await resubmission(channel, job) for job in jobs if job.request]
                    if again := [each for each in made if isinstance(each, Resubmission)]:
                        # Hold the set only once there is a job to retry. A hold reopens it, so it
                        # would otherwise end a second time with nothing changed.
                        await hold.take()
                        if error := await store_in_order(again):
                            raise error
                    retried += sum(each.is_stored for each in again)
                    skipped += len(jobs) - len(again)
        finally:
            await hold.release()
        if skipped:
            problem = "%s: %d of its %d failed jobs cannot be retried, for want of usable inputs"
            log.warning(problem, self._describe(), skipped, failed)
        return retried

    async def _failed_keys(self) -> AsyncGenerator[list[str], None]:
        """The keys of the set's failed jobs, in pages. A job that fails again is not repeated."""
        channel = self._channel
        after_us = 0
        while tickets := await read_tickets(
            channel.broker,
            channel.keys,
            channel.retention,
            status="failed",
            tenant=None,
            job_set=self.name,
            after_us=after_us,
            limit=_RETRY_PAGE,
        ):
            yield [ticket.key for ticket in tickets]
            after_us = tickets[-1].submitted_us

    async def _read(self, after: int = 0, limit: int = 0) -> SetState:
        channel = self._channel
        retention = await self._board.retention()
        state = await read_set(channel.broker, channel.keys, self.name, retention, after, limit)
        if state is None or self._tenant not in (None, state.tenant):
            raise NotFound(f"{self._describe()} was never submitted, or has expired")
        return state

    async def _await_news(self, news: "list[asyncio.Future[None]]", timeout_s: float) -> None:
        """Wait for any of these events. If none comes in time, end the jobs that are overdue."""
        heard, _ = await asyncio.wait(news, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        for each in heard:
            each.result()  # Raises if Redis is away, or the client was closed.
        loop = asyncio.get_running_loop()
        due_s = loop.time() + timeout_s
        # No worker or coordinator may be alive to do this.
        while not heard and await self._channel.expire_jobs() and loop.time() < due_s:
            pass

    def _describe(self) -> str:
        return f"the job set {self.name!r} of model {self.model!r}"

    def __repr__(self) -> str:
        return f"<AsyncJobSet model={self.model!r} name={self.name!r}>"
