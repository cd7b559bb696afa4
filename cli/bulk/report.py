"""What a run says on stderr."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console
from rich.text import Text

from .rows import Tally

_MOST_BAD_ROWS = 50


class _Rate(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        rate = task.finished_speed or task.speed
        return Text("" if rate is None else f"{rate:,.{0 if rate >= 100 else 1}f} rows/s")


class ProgressReport:
    """The progress bar, and the messages that are printed above it."""

    def __init__(self) -> None:
        self._bar: progress.Progress | None = None
        self._said: set[str] = set()
        self._bad_rows = 0

    def say(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)  # While there is a bar, rich puts this above it.

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def bad_row(self, error: str) -> None:
        self._bad_rows += 1
        if self._bad_rows <= _MOST_BAD_ROWS:
            self.say(error)
        else:
            self.say_once("more rows have failed; their errors are only in the output")

    @contextlib.contextmanager
    def bar(self, tally: Tally, count_rows: Callable[[], int]) -> Iterator[None]:
        """Only a terminal gets a bar, and only then are the rows counted."""
        if not sys.stderr.isatty():
            yield
            return
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TextColumn("{task.completed:,}/{task.total:,} rows{task.description}"),
            _Rate(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=Console(stderr=True),
            refresh_per_second=4,
        )
        self._bar.add_task("", total=count_rows(), completed=tally.rows)
        with self._bar:
            yield

    def advance(self, tally: Tally) -> None:
        if self._bar is not None:
            failed = f", {tally.failed:,} failed" if tally.failed else ""
            self._bar.update(self._bar.task_ids[0], completed=tally.rows, description=failed)
