"""`execution_timeout_seconds`: ends the process if one call into its model takes too long."""

import contextlib
import faulthandler
import signal
import threading
from collections.abc import Iterator

#: What the process dies of, which tells its supervisor why.
TIMEOUT_SIGNAL = signal.SIGALRM


class Watchdog:
    """Times what runs inside its `with`.

    The kernel keeps the timer and does the killing, so a model that holds the GIL cannot put it
    off. First, every thread's stack goes to standard error, to show where the model hung.
    """

    def __init__(self, timeout_s: float | None) -> None:
        self.timeout_s = timeout_s
        self._thread: int | None = None
        if timeout_s:
            signal.signal(TIMEOUT_SIGNAL, signal.SIG_DFL)
            faulthandler.register(TIMEOUT_SIGNAL, chain=True)

    def __enter__(self) -> None:
        if self.timeout_s:
            self._thread = threading.get_ident()
            signal.setitimer(signal.ITIMER_REAL, self.timeout_s)

    def __exit__(self, *_: object) -> None:
        if self.timeout_s:
            self._thread = None
            signal.setitimer(signal.ITIMER_REAL, 0)

    def restart(self) -> None:
        """Restart the timer after a response, if the calling thread is the one being timed."""
        if self._thread == threading.get_ident():
            self.__enter__()

    def expire(self) -> None:
        """End the process now, as the timer would. It is for a hang found outside a `with`."""
        signal.raise_signal(TIMEOUT_SIGNAL)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the timer while the model waits for a reader. It then starts again from zero."""
        if self._thread != threading.get_ident():
            yield
            return
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()


NO_WATCHDOG = Watchdog(None)
