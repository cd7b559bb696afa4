"""Takes a batch's lines to its model, and their answers to its files, in bounded memory.

Lines are answered side by side, but recorded in order. So the batch's counts are all that another
gateway needs in order to go on.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from ...broker.openai.batches import BatchRecords, StoredBatch
from ...broker.openai.files import CHUNK_BYTES
from ...core.errors import BatchlineError, InvalidRequest, ModelError
from ..calls import Call
from ..http.json_values import load_object
from .batch_jobs import BatchJobs, JobOutcome, rows_of
from .batch_lines import InputLine, OutputLine, answered, unanswered
from .errors import describe_error
from .fields import Json
from .translation import Translation

#: After this long, a call goes even if it fits only in part: a postponed line may be in its way.
_PATIENCE_S = 10.0
#: Answers gather for this long, so that a file is not made of single lines.
_RECORD_PAUSE_S = 0.05
#: No line is begun while those that are begun but not recorded take this much, counting their own
#: bytes and an allowance for the answer to each of their rows.
_AHEAD_BYTES, _ROW_BYTES = 8 * 2**20, 8 * 2**10
_MOST_LINES_AHEAD = _AHEAD_BYTES // _ROW_BYTES


class Allowance:
    """Counts what is in use, for one taker. With a limit of 0, nothing can be taken."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used, self._changed = limit, 0, asyncio.Event()

    @property
    def is_unused(self) -> bool:
        return not self._used

    async def take(self, amount: int) -> None:
        """Waits until the amount fits. One that is over the limit waits until it is alone."""
        while not self._limit or (self._used and self._used + amount > self._limit):
            await self._change()
        self._used += amount

    async def overdraw(self, amount: int) -> None:
        """Waits only until some of the amount fits."""
        while self._used >= self._limit:
            await self._change()
        self._used += amount

    def give_back(self, amount: int) -> None:
        self._used -= amount
        self._changed.set()

    def set_limit(self, limit: int) -> None:
        self._limit = limit
        self._changed.set()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class _BegunLine(NamedTuple):
    output: "asyncio.Future[OutputLine]"
    ahead_bytes: int


class LinePipeline:
    """One pass over the lines that a batch's files lack.

    `translate` makes a line's calls of its body. It gives None if the batch has been stopped and
    its model is unknown. `queued` counts the rows that are with the model.
    """

    def __init__(
        self,
        batches: BatchRecords,
        batch: StoredBatch,
        queued: Allowance,
        stop_reason: str = "",
        *,
        jobs: BatchJobs,
        translate: Callable[[Json], Awaitable[Translation | None]],
    ) -> None:
        """With a `stop_reason`, `cancelled` or `expired`, nothing is submitted."""
        self._batches, self._batch, self._jobs = batches, batch, jobs
        self._translate, self._queued, self._stop_reason = translate, queued, stop_reason
        self._recorded = batch.completed + batch.failed
        self._begun: deque[_BegunLine] = deque()
        self._has_begun, self._ahead = asyncio.Event(), Allowance(_AHEAD_BYTES)
        self._tasks = asyncio.TaskGroup()

    async def run(self, lines: AsyncIterator[InputLine]) -> None:
        """`lines` are all of the file's."""
        first, position = self._recorded, 0
        async with self._tasks:
            self._tasks.create_task(self._record_all())
            async for line in lines:
                if position >= first:
                    may_have_jobs = not self._stop_reason or position < first + _MOST_LINES_AHEAD
                    await self._begin(line, may_have_jobs=may_have_jobs)
                position += 1

    async def _begin(self, line: InputLine, *, may_have_jobs: bool) -> None:
        request = load_object(line.text)
        line_id = f"batch_req_{self._batch.id.removeprefix('batch_')}_{line.number}"
        custom_id = request["custom_id"]
        try:
            translation = await self._translate(request["body"]) if may_have_jobs else None
        except (InvalidRequest, ModelError) as error:
            await self._add_ready(line, answered(line_id, custom_id, *describe_error(error)))
            return
        if translation is None:
            await self._add_ready(line, unanswered(line_id, custom_id, self._stop_reason))
            return
        calls = translation.calls
        ahead_bytes = await self._make_room(line, sum(map(rows_of, calls)))
        runs = [await self._start(f"{line_id}-{at}", call) for at, call in enumerate(calls)]
        output = self._tasks.create_task(self._answer(line_id, custom_id, translation, runs))
        self._add(_BegunLine(output, ahead_bytes))

    async def _add_ready(self, line: InputLine, output: OutputLine) -> None:
        """For a line that has no calls."""
        ready: asyncio.Future[OutputLine] = asyncio.get_running_loop().create_future()
        ready.set_result(output)
        self._add(_BegunLine(ready, await self._make_room(line, rows=1)))

    def _add(self, line: _BegunLine) -> None:
        self._begun.append(line)
        self._has_begun.set()

    async def _make_room(self, line: InputLine, rows: int) -> int:
        """Returns the bytes that the line takes until it is recorded."""
        ahead_bytes = len(line.text) + _ROW_BYTES * rows
        # Long lines overdraw, or the model would be idle while each is recorded.
        await self._ahead.overdraw(ahead_bytes)
        return ahead_bytes

    async def _start(self, name: str, call: Call) -> "asyncio.Task[JobOutcome | None]":
        if self._stop_reason:
            return self._tasks.create_task(self._jobs.recover(name, call))
        rows = rows_of(call)
        try:
            async with asyncio.timeout(_PATIENCE_S):
                await self._queued.take(rows)
        except TimeoutError:
            await self._queued.overdraw(rows)
        run = self._tasks.create_task(self._jobs.run(name, call))
        run.add_done_callback(lambda _: self._queued.give_back(rows))
        return run

    async def _answer(
        self,
        line_id: str,
        custom_id: str,
        translation: Translation,
        runs: list["asyncio.Task[JobOutcome | None]"],
    ) -> OutputLine:
        outcomes = [outcome for run in runs if (outcome := await run) is not None]
        if len(outcomes) < len(runs):
            return unanswered(line_id, custom_id, self._stop_reason)
        try:
            return answered(line_id, custom_id, 200, _response(translation, outcomes))
        except BatchlineError as error:
            return answered(line_id, custom_id, *describe_error(error))

    async def _record_all(self) -> None:
        begun = self._begun
        while self._recorded < self._batch.total:
            if not begun:
                self._has_begun.clear()
                await self._has_begun.wait()
            if not begun[0].output.done():
                await asyncio.wait([begun[0].output])
                await asyncio.sleep(_RECORD_PAUSE_S)
            lines: list[OutputLine] = []
            size = freed = 0
            while begun and begun[0].output.done() and size < CHUNK_BYTES:
                output, ahead_bytes = begun.popleft()
                lines.append(output.result())
                size, freed = size + len(lines[-1].text), freed + ahead_bytes
            outputs = [line.text for line in lines if not line.has_failed]
            errors = [line.text for line in lines if line.has_failed]
            tokens = [line.tokens for line in lines if line.tokens]
            await self._batches.record(
                self._batch,
                self._recorded,
                outputs,
                errors,
                tokens,
                is_stopping=bool(self._stop_reason),
            )
            self._recorded += len(lines)
            self._ahead.give_back(freed)


def _response(translation: Translation, outcomes: list[JobOutcome]) -> Json:
    """Raises the line's first error."""
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, BatchlineError):
            raise outcome
        for answer in outcome:
            translation.take(index, answer)
    return translation.response()
