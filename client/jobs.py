"""Jobs: requests whose responses wait in Redis for whoever asks."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import cast

from ..broker.keys import job_key
from ..broker.queue.failed_jobs import FailedJob, delete_job
from ..broker.queue.job_listing import JobInfo, JobStatus, read_info
from ..broker.queue.job_records import JobState, cancel_job
from ..core import wire
from ..core.errors import InvalidRequest, Unavailable, Unsupported
from ..core.messages import Parameters
from ..core.names import brief
from ..core.tensor import Array, to_array
from .job_board import JobBoard, next_page_size
from .payloads import StoreOutage
from .readers import AsyncReader, flatten
from .response import Response, carries_response
from .retrying import read_failed_job, resubmit

#: How long `result` gives its final read of a job, once its timeout has passed.
_LAST_LOOK_S = 2.0


@dataclass(frozen=True, slots=True)
class JobDetails:
    """A job's `info`, and what is kept of it if it has failed."""

    info: JobInfo
    inputs: dict[str, Array] | None = None
    parameters: Parameters | None = None
    #: Where the model raised its exception.
    traceback: str | None = None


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
        with contextlib.suppress(TimeoutError, StoreOutage):
            async with asyncio.timeout(_LAST_LOOK_S):
                if (job := await self._board.look(self.id, range(1))).responses:
                    return job
                state = f"still {job.state}"
        what = self._board.describe(self.id)
        raise TimeoutError(f"{what} is {state} after {timeout_s:g} s") from None

    def stream(self, start: int = 0) -> AsyncReader[Response]:
        """The responses from this `index` on, as they come. Leaving early cancels nothing."""
        return AsyncReader(flatten(self._pages(start)))

    async def cancel(self) -> bool:
        """End the job with `Cancelled`. False if it had ended already."""
        board, channel = self._board, self._board.channel
        if (await board.look(self.id)).finished:
            return False
        key = job_key(self.id)
        message = f"{board.describe(self.id)} was cancelled"
        return await cancel_job(channel.broker, channel.keys, key, message, await board.retention())

    async def info(self) -> JobInfo:
        """Its status, times, attempts and error."""
        board, channel = self._board, self._board.channel
        await board.look(self.id)  # This ends the job if it is overdue.
        if info := await read_info(channel.broker, channel.keys, job_key(self.id), self.id):
            return info
        raise board.not_found(self.id)

    async def details(self) -> JobDetails:
        """`info`, with the inputs and the traceback of a failed job, as long as they are kept."""
        info = await self.info()
        if (failed := await self._failed()) is None:
            return JobDetails(info)
        if failed.request is None:
            return JobDetails(info, traceback=failed.traceback)
        request = wire.decode_request(failed.request)
        tensors = await self._board.channel.payloads.with_bytes(request.inputs)
        inputs = {name: to_array(tensor) for name, tensor in tensors.items()}
        return JobDetails(info, inputs, request.parameters, failed.traceback)

    async def retry(self) -> None:
        """Run a failed job again, under its own id and from the inputs that were kept.

        Raises `InvalidRequest` if it has not failed, or its inputs are no longer kept.
        """
        channel = self._board.channel
        what = self._board.describe(self.id)
        await channel.config_watch.refresh()
        await channel.producer.check_durability()
        while (state := await self.status()) == "failed":
            if (failed := await self._failed()) is None:
                continue  # Someone has retried or deleted it since its status was read.
            if failed.request is None:
                raise InvalidRequest(
                    f"{what} cannot be retried, as its inputs are not kept: they were over 4 MiB, "
                    "or past failed_max_bytes, or failed on a worker of release 0.1.0; "
                    "delete it and submit it again"
                )
            if await resubmit(channel, self.id, failed):
                return
        raise InvalidRequest(f"{what} has the status {state!r}; only a failed job can be retried")

    async def delete(self) -> None:
        """Forget a failed or cancelled job, which frees its id. Else raises `InvalidRequest`."""
        board, channel = self._board, self._board.channel
        key = job_key(self.id)
        entry = (await board.look(self.id)).entry
        retention = await board.retention()
        if state := await delete_job(channel.broker, channel.keys, key, entry, retention):
            raise InvalidRequest(
                f"{board.describe(self.id)} has the status {state!r}; "
                "only a failed or cancelled job can be deleted"
            )

    async def _failed(self) -> FailedJob | None:
        return await read_failed_job(self._board.channel, job_key(self.id))

    async def _pages(self, start: int) -> AsyncGenerator[list[Response], None]:
        if not isinstance(start, int) or start < 0:
            raise InvalidRequest(f"start must be an index of 0 or more, not {brief(start)}")
        count = 1
        run_started = None
        while True:
            job = await self._board.wait(self.id, range(start, start + count))
            if run_started not in (None, job.started):  # The earlier pages were of another run.
                raise Unavailable(f"Redis has lost responses of {self._board.describe(self.id)}")
            run_started = job.started
            if not job.responses:  # The job ended before `start`, but how it ended still matters.
                job = await self._board.look(self.id, range(job.count - 1, job.count))
            results = [wire.decode_response(payload)[2] for payload in job.responses]
            # Not only the last can be an error: so is one whose outputs the payload store has lost.
            good = list(itertools.takewhile(lambda result: result.error is None, results))
            yield [Response(self.id, r) for r in good if r.index >= start and carries_response(r)]
            if error := next((result.error for result in results if result.error), None):
                raise error
            if results[-1].final:
                return
            start += len(results)
            count = next_page_size(count, job.responses)

    def __repr__(self) -> str:
        return f"<AsyncJob model={self.model!r} id={self.id!r}>"
