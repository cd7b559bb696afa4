"""Keeps a window of rows under way, and writes their results in order."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .report import ProgressReport
from .rows import Record, Row, Source, Writer, size_of
from .sender import Sender

#: No more rows are read while the window's inputs and results, held or expected, take this much.
_WINDOW_BYTES = 64 * 2**20
#: Requests under way are withdrawn past this size. It is well above `_WINDOW_BYTES`, so that small
#: changes in the size of results waste no work.
_WITHDRAW_BYTES = 96 * 2**20
#: A request takes no more rows once its inputs reach this size.
_REQUEST_BYTES = 4 * 2**20
#: The most requests in the window until the first result shows how large results are.
_FIRST_REQUESTS = 32
#: How long the oldest request may go unanswered before the user is told.
_SILENCE_S = 15.0
#: The expected size of a result rises at once, but falls by at most this factor with each result.
_ESTIMATE_DECAY = 0.99


@dataclass(slots=True, eq=False)
class RowParcel:
    """Rows that are next to each other and travel as one request, or one row that is bad."""

    rows: list[Row]
    #: The bytes of the inputs, and of the results once they have come.
    size: int
    task: asyncio.Task[None] | None = None

    @property
    def done(self) -> bool:
        return self.task.done() if self.task else self.rows[0].error is not None


def parcels(
    source: Source, records: Iterable[Record], first: int, most: int
) -> Iterator[RowParcel]:
    """Converts records to rows, and groups neighbours of equal shapes into parcels.

    `first` is the number of the first record, and `most` the most rows in a parcel.
    """
    parcel, layout = RowParcel([], 0), None
    for number, (place, content, file) in enumerate(records, first):
        row = Row(number, place, file)
        try:
            if isinstance(content, ValueError):
                raise content
            row.inputs = source.inputs(content)
        except ValueError as error:
            row.fail(error)
        previous, layout = layout, [(name, array.shape) for name, array in row.inputs.items()]
        if parcel.rows and (row.error or layout != previous):
            yield parcel
            parcel = RowParcel([], 0)
        parcel.rows.append(row)
        parcel.size += size_of(row.inputs)
        if row.error or len(parcel.rows) == most or parcel.size >= _REQUEST_BYTES:
            yield parcel
            parcel = RowParcel([], 0)
    if parcel.rows:
        yield parcel


class RowWindow:
    """The parcels that are read and not yet written, kept within a count and a size in bytes."""

    def __init__(
        self, sender: Sender, writer: Writer, report: ProgressReport, concurrency: int
    ) -> None:
        self._sender, self._writer, self._report = sender, writer, report
        self._concurrency = concurrency
        self._parcels: deque[RowParcel] = deque()
        #: The parcels that await results, and those that were withdrawn; both in the file's order.
        self._under_way: dict[RowParcel, asyncio.Task[None]] = {}
        self._withdrawn: deque[RowParcel] = deque()
        self._held_bytes = 0
        #: The expected size of a parcel's results: a slowly decaying maximum, or 0 before any.
        self._result_bytes = 0.0

    async def run(self, waiting: Iterator[RowParcel]) -> None:
        try:
            while await self._fill(waiting):
                if (head := self._parcels[0].task) is not None:
                    await asyncio.wait([head], timeout=_SILENCE_S)
                if not self._parcels[0].done:
                    self._report.say_once("still waiting: the model is slow, or no worker runs it")
                self._write_what_is_done()
        finally:
            tasks = [parcel.task for parcel in self._parcels if parcel.task]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _fill(self, waiting: Iterator[RowParcel]) -> bool:
        """Sends withdrawn parcels, then new, while there is room. False once all are written."""
        while self._withdrawn and (self._expected_bytes() < _WINDOW_BYTES or not self._under_way):
            self._send(self._withdrawn.popleft())
        while self._has_room() and (parcel := next(waiting, None)):
            self._parcels.append(parcel)
            self._held_bytes += parcel.size
            if not parcel.done:
                self._send(parcel)
        await asyncio.sleep(0)  # Ctrl-C must be heard even if every row is bad.
        return bool(self._parcels)

    def _has_room(self) -> bool:
        most = self._concurrency if self._result_bytes else min(self._concurrency, _FIRST_REQUESTS)
        return len(self._parcels) < most and self._expected_bytes() < _WINDOW_BYTES

    def _expected_bytes(self) -> float:
        return self._held_bytes + len(self._under_way) * self._result_bytes

    def _send(self, parcel: RowParcel) -> None:
        parcel.task = self._under_way[parcel] = asyncio.create_task(self._get_results(parcel))

    async def _get_results(self, parcel: RowParcel) -> None:
        await self._sender.answer(parcel.rows, self._note_result_size)
        del self._under_way[parcel]
        size = sum(size_of(row.outputs) for row in parcel.rows)
        parcel.size += size
        self._held_bytes += size
        self._note_result_size(size)

    def _note_result_size(self, result_bytes: int) -> None:
        """Updates the expected size, and withdraws the latest requests if theirs would not fit."""
        if result_bytes:
            self._result_bytes = max(result_bytes, _ESTIMATE_DECAY * self._result_bytes)
        while len(self._under_way) > 1 and self._expected_bytes() > _WITHDRAW_BYTES:
            parcel, task = next(reversed(self._under_way.items()))
            if task is asyncio.current_task():  # A running task might finish all the same.
                return
            del self._under_way[parcel]
            task.cancel()
            parcel.task = None
            for row in parcel.rows:  # A request that was split may have some of its results.
                row.outputs, row.error = {}, None
            self._withdrawn.appendleft(parcel)

    def _write_what_is_done(self) -> None:
        while self._parcels and self._parcels[0].done:
            parcel = self._parcels.popleft()
            self._held_bytes -= parcel.size
            if parcel.task is not None:
                parcel.task.result()
            for row in parcel.rows:
                self._writer.write(row)
                if row.error is not None:
                    self._report.bad_row(row.error)
        self._writer.flush()
        self._report.advance(self._writer.tally)
