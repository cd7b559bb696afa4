"""`batchline jobs watch`."""

import asyncio
import contextlib
import dataclasses
import datetime
import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import click
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ...broker.queue.set_records import SetProgress
from ...client.job_sets import AsyncJobSet
from ...core.errors import Unavailable

_RATE_WINDOW_S = 15.0


@dataclasses.dataclass(frozen=True)
class SetReading:
    progress: SetProgress
    #: None until there have been two readings.
    jobs_per_second: float | None

    @property
    def finished(self) -> int:
        return _finished(self.progress)

    @property
    def seconds_left(self) -> float | None:
        left = self.progress.total - self.finished
        return left / self.jobs_per_second if self.jobs_per_second and left else None

    def __str__(self) -> str:
        progress, rate = self.progress, self.jobs_per_second
        parts = [f"{self.finished:,}/{progress.total:,} finished"]
        for name in ("failed", "cancelled", "running"):
            if count := getattr(progress, name):
                parts.append(f"{count:,} {name}")
        if rate is not None:
            parts.append(f"{rate:,.{0 if rate >= 100 else 1}f} jobs/s")
        if self.seconds_left is not None:
            parts.append(f"{datetime.timedelta(seconds=math.ceil(self.seconds_left))} left")
        return ", ".join(parts)


class _FinishedCount(NamedTuple):
    at_s: float
    finished: int


class RateMeter:
    """Measures over the latest readings, so that the time left follows a change of pace."""

    def __init__(self) -> None:
        #: The readings at which the count changed, oldest first.
        self._seen: deque[_FinishedCount] = deque()

    def read(self, progress: SetProgress, now_s: float) -> SetReading:
        seen, finished = self._seen, _finished(progress)
        if seen and finished < seen[-1].finished:  # Jobs have been retried or deleted.
            seen.clear()
        # Drop old readings, but keep one from before the latest change, so that jobs which take
        # longer than the window still have a rate.
        while (
            len(seen) > 1 and now_s - seen[1].at_s >= _RATE_WINDOW_S and seen[1].finished < finished
        ):
            seen.popleft()
        rate = (finished - seen[0].finished) / (now_s - seen[0].at_s) if seen else None
        if not seen or finished != seen[-1].finished:
            seen.append(_FinishedCount(now_s, finished))
        return SetReading(progress, rate)


def _finished(progress: SetProgress) -> int:
    return progress.succeeded + progress.failed + progress.cancelled


_Show: TypeAlias = Callable[[SetReading], None]


async def watch_set(job_set: AsyncJobSet, *, interval_s: float, as_json: bool) -> SetProgress:
    """Returns the set's last counts, once it has ended."""
    meter, progress = RateMeter(), await job_set.progress()
    with _display(as_json=as_json) as show:
        show(meter.read(progress, time.monotonic()))
        is_away = False
        while not progress.ended:
            try:
                progress = await _next_progress(job_set, interval_s)
            except Unavailable as error:
                if not is_away:
                    click.echo(f"{error}; still watching", err=True)
                is_away = True
                # Once `outage_timeout` has passed, calls fail without waiting.
                await asyncio.sleep(interval_s)
            else:
                is_away = False
                show(meter.read(progress, time.monotonic()))
    if progress.failed and not as_json:
        flags = f"{job_set.model} --job-set {job_set.name} --status failed"
        click.echo(f"`batchline jobs list {flags}` lists the failures", err=True)
    return progress


async def _next_progress(job_set: AsyncJobSet, interval_s: float) -> SetProgress:
    try:
        return await job_set.wait(interval_s)
    except TimeoutError:
        return await job_set.progress()


@contextlib.contextmanager
def _display(*, as_json: bool) -> Iterator[_Show]:
    if as_json:
        yield lambda reading: click.echo(json.dumps(_report(reading)))
    elif not (console := Console()).is_terminal:
        yield lambda reading: click.echo(str(reading))
    else:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda reading: live.update(_bar(reading), refresh=True)


def _report(reading: SetReading) -> dict[str, object]:
    return dataclasses.asdict(reading.progress) | {
        "total": reading.progress.total,
        "jobs_per_second": reading.jobs_per_second,
        "seconds_left": reading.seconds_left,
    }


def _bar(reading: SetReading) -> Table:
    """The bar has a line of its own, so that it keeps its width as the text changes."""
    lines = Table.grid()
    lines.add_row(ProgressBar(reading.progress.total, reading.finished, width=60))
    lines.add_row(Text(str(reading)))
    return lines
