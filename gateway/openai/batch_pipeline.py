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

#: How long a call waits for room for all of its rows, before it settles for room for some. A line
#: that the model has postponed may hold the rest for hours.
_PATIENCE_S = 10.0
#: Answers gather for this long before they are written, since each write adds a chunk to a file.
_RECORD_PAUSE_S = 0.05
#: The memory budget for lines that are begun but not yet recorded. Each is charged its own length,
#: and `_ROW_BYTES` for each of its rows as an estimate of the answer.
_AHEAD_BYTES = 8 * 2**20
_ROW_BYTES = 8 * 2**10
#: No more lines than this fit in that budget, so those further ahead cannot have jobs yet.
_MOST_LINES_AHEAD = _AHEAD_BYTES // _ROW_BYTES


class WeightedSemaphore:
    """A weighted semaphore for one waiting task, with a limit that can change. 0 admits nothing."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._used = 0
        self._changed = asyncio.Event()

    @property
    def is_unused(self) -> bool:
        return not self._used

    async def take(self, amount: int) -> None:
        """Waits until the amount fits. One that is over the limit waits until it is alone."""
        while not self._limit or (self._used and self._used + amount > self._limit):
            await self._wait_for_change()
        self._used += amount

    async def overdraw(self, amount: int) -> None:
        """Waits until there is any room, then takes the whole amount, even past the limit."""
        while self._used >= self._limit:
            await self._wait_for_change()
        self._used += amount

    def give_back(self, amount: int) -> None:
        self._used -= amount
        self._changed.set()

    def set_limit(self, limit: int) -> None:
        self._limit = limit
        self._changed.set()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class _BegunLine(NamedTuple):
    output: "asyncio.Future[OutputLine]"
    #: What the line is charged against `_AHEAD_BYTES`.
    ahead_bytes: int


class LinePipeline:
    """Answers and records the input lines that are not yet in the batch's output or error file.

    `translate` turns a line's body into model calls. It gives None if the batch has been stopped
    and its model is unknown. `queued` limits the rows that are queued or running in the model.
    """

    def __init__(
        self,
        batches: BatchRecords,
        batch: StoredBatch,
        queued: WeightedSemaphore,
        stop_reason: str = "",
        *,
        jobs: BatchJobs,
        translate: Callable[[Json], Awaitable[Translation | None]],
    ) -> None:
        """With a `stop_reason`, `cancelled` or `expired`, nothing is submitted."""
        self._batches = batches
        self._batch = batch
        self._jobs = jobs
        self._translate = translate
        self._queued = queued
        self._stop_reason = stop_reason
        self._recorded = batch.completed + batch.failed
        #: The lines that are begun but not yet recorded, in the input file's order.
        self._begun: deque[_BegunLine] = deque()
        self._line_added = asyncio.Event()
        self._ahead = WeightedSemaphore(_AHEAD_BYTES)
        self._tasks = asyncio.TaskGroup()

    async def run(self, lines: AsyncIterator[InputLine]) -> None:
        """`lines` is the whole input file. Those that are already recorded are skipped."""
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
        runs = [await self._start_call(f"{line_id}-{at}", call) for at, call in enumerate(calls)]
        output = self._tasks.create_task(self._answer(line_id, custom_id, translation, runs))
        self._add(_BegunLine(output, ahead_bytes))

    async def _add_ready(self, line: InputLine, output: OutputLine) -> None:
        """For a line that has no calls."""
        ready: asyncio.Future[OutputLine] = asyncio.get_running_loop().create_future()
        ready.set_result(output)
        self._add(_BegunLine(ready, await self._make_room(line, rows=1)))

    def _add(self, line: _BegunLine) -> None:
        self._begun.append(line)
        self._line_added.set()

    async def _make_room(self, line: InputLine, rows: int) -> int:
        """Returns the bytes that the line takes until it is recorded."""
        ahead_bytes = len(line.text) + _ROW_BYTES * rows
        # Long lines overdraw, or the model would be idle while each is recorded.
        await self._ahead.overdraw(ahead_bytes)
        return ahead_bytes

    async def _start_call(self, name: str, call: Call) -> "asyncio.Task[JobOutcome | None]":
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
                self._line_added.clear()
                await self._line_added.wait()
            if not begun[0].output.done():
                await asyncio.wait([begun[0].output])
                await asyncio.sleep(_RECORD_PAUSE_S)
            await self._record_answered()

    async def _record_answered(self) -> None:
        """Write the answered lines at the front of `_begun`, up to about one chunk of a file."""
        begun = self._begun
        lines: list[OutputLine] = []
        size = freed = 0
        while begun and begun[0].output.done() and size < CHUNK_BYTES:
            output, ahead_bytes = begun.popleft()
            lines.append(output.result())
            size += len(lines[-1].text)
            freed += ahead_bytes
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
