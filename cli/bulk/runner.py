"""Keeps a window of rows under way, and writes their results in order."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .report import ProgressReport
from .rows import Record, Row, Source, Writer, size_of
from .sender import Sender

_WINDOW_BYTES = 64 * 2**20
_REQUEST_BYTES = 4 * 2**20
#: The window until the first answer shows how large answers are.
_FIRST_REQUESTS = 32
_SILENCE_S = 15.0


@dataclass(slots=True)
class Parcel:
    """Rows that are next to each other and travel as one request, or one row that is bad."""

    rows: list[Row]
    size: int
    task: asyncio.Task[None] | None = None

    @property
    def done(self) -> bool:
        return self.task is None or self.task.done()


def parcels(source: Source, records: Iterable[Record], first: int, most: int) -> Iterator[Parcel]:
    """`first` is the number of the first record, and `most` the rows in a request."""
    parcel, layout = Parcel([], 0), None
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
            parcel = Parcel([], 0)
        parcel.rows.append(row)
        parcel.size += size_of(row.inputs)
        if row.error or len(parcel.rows) == most or parcel.size >= _REQUEST_BYTES:
            yield parcel
            parcel = Parcel([], 0)
    if parcel.rows:
        yield parcel


class Runner:
    def __init__(
        self, sender: Sender, writer: Writer, report: ProgressReport, concurrency: int
    ) -> None:
        self._sender, self._writer, self._report = sender, writer, report
        self._concurrency = concurrency
        self._window: deque[Parcel] = deque()
        self._input_bytes = 0
        #: What a parcel's results are taken to need: the most lately, or None before the first.
        self._output_bytes: float | None = None

    async def run(self, waiting: Iterator[Parcel]) -> None:
        try:
            while await self._fill(waiting):
                if (head := self._window[0].task) is not None:
                    await asyncio.wait([head], timeout=_SILENCE_S)
                if not self._window[0].done:
                    self._report.say_once("still waiting: the model is slow, or no worker runs it")
                self._write_what_is_done()
        finally:
            tasks = [parcel.task for parcel in self._window if parcel.task]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _fill(self, waiting: Iterator[Parcel]) -> bool:
        """False once every row is written."""
        while self._has_room() and (parcel := next(waiting, None)):
            if parcel.rows[0].error is None:
                parcel.task = asyncio.create_task(self._sender.answer(parcel.rows))
            self._window.append(parcel)
            self._input_bytes += parcel.size
        await asyncio.sleep(0)  # Ctrl-C must be heard even if every row is bad.
        return bool(self._window)

    def _has_room(self) -> bool:
        count = len(self._window)
        if self._output_bytes is None and count >= _FIRST_REQUESTS:
            return False
        held = self._input_bytes + count * (self._output_bytes or 0)
        return count < self._concurrency and held < _WINDOW_BYTES

    def _write_what_is_done(self) -> None:
        while self._window and self._window[0].done:
            parcel = self._window.popleft()
            self._input_bytes -= parcel.size
            if parcel.task is not None:
                parcel.task.result()
            for row in parcel.rows:
                self._writer.write(row)
                if row.error is not None:
                    self._report.bad_row(row.error)
            if size := sum(size_of(row.outputs) for row in parcel.rows):
                self._output_bytes = max(size, 0.99 * (self._output_bytes or 0))
        self._writer.flush()
        self._report.advance(self._writer.tally)
