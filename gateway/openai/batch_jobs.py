"""Runs the model calls of an OpenAI batch as jobs, in a job set that has the batch's id."""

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

#: The most jobs that one call may take. A transient error, such as a cut stream, costs one.
_MAX_RUNS = 8
_RETRY_PAUSE_S = 0.2
#: The batch's files have the answers, so the jobs need only outlast a change of gateway.
_KEEP_S = 300.0
#: A job that no gateway cancels ends by itself, this long after its batch has expired.
_GRACE_S = 60.0


def rows_of(call: Call) -> int:
    return max(tensor.shape[0] for tensor in call.inputs.values())


class BatchJobs:
    """Submits one batch's calls as jobs, and reads their answers.

    The jobs' ids are deterministic, so a gateway that takes the batch over finds the existing jobs
    instead of running them again.
    """

    def __init__(self, board: JobBoard, batch: StoredBatch) -> None:
        self._board = board
        self._batch = batch

    def held_open(self) -> SetHold:
        """A context in which the job set does not end, even when all its jobs so far have."""
        options = job_options(None, self._batch.id, None, keep_s=_KEEP_S)
        return SetHold(self._board.channel, options, self._batch.tenant)

    async def cancel(self) -> None:
        with contextlib.suppress(NotFound):
            await AsyncJobSet(self._board, self._batch.id).cancel()

    async def run(self, name: str, call: Call) -> JobOutcome:
        """The answers, or the job's error. Raises `Unavailable` if Redis is out of reach."""
        for job_id in _job_ids(name, call):
            try:
                await self._submit_and_wait(job_id, call)
            except (InvalidRequest, Unsupported) as error:
                return error
            outcome = await self._outcome(job_id, call)
            if not _may_run_again(outcome):
                break
            await asyncio.sleep(_RETRY_PAUSE_S)
        return outcome

    async def recover(self, name: str, call: Call) -> JobOutcome | None:
        """For a stopped batch: cancel the call's job, but return its outcome if it had finished.

        Submits nothing. Returns None if the call has no final outcome.
        """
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

    async def _submit_and_wait(self, job_id: str, call: Call) -> None:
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
                await asyncio.sleep(_RETRY_PAUSE_S)

    async def _outcome(self, job_id: str, call: Call) -> JobOutcome:
        """Read a finished job's answers, or the error that it ended with.

        A job that Redis has lost gives `Unavailable`, so that it is run again. Any other failure to
        read the job is raised, so that it is not recorded as the line's answer.
        """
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
    """The job id for each run of a call.

    An id includes a digest of the inputs: after the model's configuration changes, the same line
    may give other inputs, which Redis would refuse under the old id.
    """
    inputs_digest = digest(call.inputs)[:8]
    return (f"{name}-{inputs_digest}-{run}" for run in range(_MAX_RUNS))
