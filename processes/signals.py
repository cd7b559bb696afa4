"""Turns signals, and news from other threads, into something that an event loop can wait for."""

import contextlib
import logging
import os
import signal
import socket
import threading
import time
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
#: A process that is started with this variable stops only at its parent's `PARENT_STOP`.
SUPERVISED_VARIABLE = "_BATCHLINE_SUPERVISED"
PARENT_STOP = signal.SIGUSR1
#: How long a process may overrun its drain timeout before `limit_drain` ends it.
_DRAIN_GRACE_S = 8.0
#: How long the process then waits for its log to take the reason.
_LAST_RECORD_S = 0.5


class Waker:
    """Readable after `wake`, from any thread, until `clear`."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._writer.send(b"\0")

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(65536)


class Signals(Waker):
    """Owns a process's signal handlers, for good. A stop signal or a child's exit wakes it."""

    def __init__(self) -> None:
        super().__init__()
        #: Finish what has been started, then exit.
        self.stopping = False
        #: Ctrl-C was pressed again: exit now.
        self.impatient = False
        self._had_sigint = False
        self._stopped = threading.Event()
        signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        # Only a signal that has a handler is written to the wake-up descriptor.
        signal.signal(signal.SIGCHLD, _do_nothing)
        if os.environ.pop(SUPERVISED_VARIABLE, None):
            signal.signal(PARENT_STOP, self._on_stop)
            leave_stopping_to_parent()
            return
        for number in STOP_SIGNALS:
            is_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_nohup:
                signal.signal(number, self._on_stop)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def limit_drain(self, drain_timeout_s: float) -> None:
        """Exit soon after the drain's time is up, even if a silent Redis has us waiting."""

        def enforce() -> None:
            self._stopped.wait()
            time.sleep(drain_timeout_s + _DRAIN_GRACE_S)
            # What is stuck may be the log, if its pipe is full.
            threading.Timer(_LAST_RECORD_S, os._exit, [1]).start()
            logging.getLogger(__name__).error("the drain is stuck; exiting")
            os._exit(1)

        threading.Thread(target=enforce, name="drain limit", daemon=True).start()

    def _on_stop(self, number: int, _frame: FrameType | None) -> None:
        # One handler can interrupt another, and would then wait for ever for the event's lock.
        if not self.stopping:
            self.stopping = True
            self._stopped.set()
        self.wake()  # An event loop may have taken the wake-up descriptor for itself.
        if number == signal.SIGINT:
            self.impatient = self._had_sigint
            self._had_sigint = True


def leave_stopping_to_parent() -> None:
    """Ignore the stop signals that a terminal or init system sends to a whole process group.

    The parent knows in which order things must drain. What this process forks or runs is not
    affected, so a model's own process pool still ends when it is told to.
    """

    def set_handlers(handler: "signal._HANDLER") -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, handler)

    set_handlers(_do_nothing)
    os.register_at_fork(after_in_child=lambda: set_handlers(signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*STOP_SIGNALS, PARENT_STOP))


def _do_nothing(_number: int, _frame: FrameType | None) -> None:
    pass
