"""Waits for a store that is away."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from ...storage.store import StoreAway
from .rows import SIGNALLED, Stopped

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PAUSE_S = 0.5


@dataclass(slots=True)
class Patience:
    """Retries calls to a bucket through an outage, for up to `seconds` (`--patience`)."""

    seconds: float
    say: Callable[[str], None]

    def run_out(self) -> None:
        """From now on, each call gets one try."""
        self.seconds = 0

    def retry(self, call: Callable[[], T]) -> T:
        """Repeats the call for as long as its store is away. Raises `Stopped`."""
        try:
            return call()
        except StoreAway as error:
            if self.seconds:
                self.say(f"waiting for up to {self.seconds:g} s: {error}")
            last = error
        due_s = time.monotonic() + self.seconds
        with _stopping_at_signals():
            while time.monotonic() < due_s:
                time.sleep(_PAUSE_S)
                try:
                    result = call()
                except StoreAway as error:
                    last = error
                else:
                    self.say("carrying on")
                    return result
        raise Stopped(last)


def stop_at(number: int, _frame: object = None) -> NoReturn:
    """Raises `Stopped` with the exit status for this signal. It also serves as a signal handler."""
    raise Stopped("run it again, without --overwrite, to carry on", SIGNALLED + number)


@contextlib.contextmanager
def _stopping_at_signals() -> Iterator[None]:
    """Handles Ctrl-C and SIGTERM during a wait that keeps the loop's own handlers from running."""
    former = {number: signal.signal(number, stop_at) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)
