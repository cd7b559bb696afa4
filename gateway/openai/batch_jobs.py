"""The calls of a batch's lines as the jobs of one set."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import TypeAlias

from ...broker.openai.batches import StoredBatch
from ...client.job_board import JobBoard
from ...client.job_options import job_options
from ...client.job_sets import AsyncJobSet
from ...client.jobs import AsyncJob
from ...client.requests import digest
from ...client.set_hold import SetHold
from ...client.submit import submit
from ...core import wire
from ...core.errors import (
    ATTEMPTS_SPENT,
    BatchlineError,
    Cancelled,
    DeadlineExceeded,
    InvalidRequest,
    NotFound,
    Overloaded,
    Unavailable,
    Unsupported,
)
from ..calls import Answer, Call

#: A job's answers, or its error.
JobOutcome: TypeAlias = list[Answer] | BatchlineError

#: A job is run again after an error that may pass, such as a cut stream, up to this often in all.
_MAX_RUNS = 8
_PAUSE_S = 0.2
#: The batch's files have the answers, so the jobs need only outlast a change of gateway.
_KEEP_S = 300.0
#: A job that no gateway cancels ends by itself, this long after its batch has expired.
_GRACE_S = 60.0


def rows_of(call: Call) -> int:
    return max(tensor.shape[0] for tensor in call.inputs.values())


class BatchJobs:
    """Runs calls as jobs whose ids any gateway would choose, so that it finds those that exist."""

    def __init__(self, board: JobBoard, batch: StoredBatch) -> None:
        self._board, self._batch = board, batch

    def held_open(self) -> SetHold:
        options = job_options(None, self._batch.id, None, keep_s=_KEEP_S)
        return SetHold(self._board.channel, options, self._batch.tenant)

    async def cancel(self) -> None:
        with contextlib.suppress(NotFound):
            await AsyncJobSet(self._board, self._batch.id).cancel()

    async def run(self, name: str, call: Call) -> JobOutcome:
        """The answers, or the job's error. Raises `Unavailable` if Redis is out of reach."""
        for job_id in _job_ids(name, call):
            try:
                await self._finish(job_id, call)
            except (InvalidRequest, Unsupported) as error:
                return error
            outcome = await self._outcome(job_id, call)
            if not _may_run_again(outcome):
                break
            await asyncio.sleep(_PAUSE_S)
        return outcome

    async def recover(self, name: str, call: Call) -> JobOutcome | None:
        """Like `run`, for a batch that has been stopped. None unless a job has ended by itself."""
        for job_id in _job_ids(name, call):
            try:
                await AsyncJob(self._board, job_id).cancel()
            except NotFound:
                break
            if isinstance(outcome := await self._outcome(job_id, call), Cancelled):
                break
            if not _may_run_again(outcome):
                return outcome
        return None

    async def _finish(self, job_id: str, call: Call) -> None:
        timeout_s = max(0, self._batch.expires_at - time.time()) + _GRACE_S
        lowest_priority = call.config.queueing.levels
        fields = call.fields() | {"id": job_id, "timeout": timeout_s, "priority": lowest_priority}
        channel = self._board.channel
        while True:
            try:
                await submit(channel, job_options(job_set=self._batch.id), call.inputs, fields)
                await self._board.wait(job_id, range(0))
                return
            except (Overloaded, NotFound):  # The queue is full, or Redis has lost the job.
                await asyncio.sleep(_PAUSE_S)

    async def _outcome(self, job_id: str, call: Call) -> JobOutcome:
        """Only an error among the job's responses is its own. A fault in reading them is raised."""
        with contextlib.suppress(NotFound):
            job = await self._board.wait(job_id, range(1))
            if job.count > 1:
                job = await self._board.wait(job_id, range(job.count))
            results = [wire.decode_response(response)[2] for response in job.responses]
            if error := next((result.error for result in results if result.error), None):
                return error
            if results and results[-1].final:
                return [call.answer(result) for result in results]
        return Unavailable(f"Redis has lost {self._board.describe(job_id)}")


def _may_run_again(outcome: JobOutcome) -> bool:
    if isinstance(outcome, Unavailable):
        return ATTEMPTS_SPENT not in str(outcome)
    return isinstance(outcome, DeadlineExceeded | Overloaded)


def _job_ids(name: str, call: Call) -> Iterator[str]:
    """One for each run. The inputs count, since a new configuration may make others of a line."""
    inputs = digest(call.inputs)[:8]
    return (f"{name}-{inputs}-{run}" for run in range(_MAX_RUNS))
