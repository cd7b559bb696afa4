"""Runs transfers in the background, and waits out a store that is away."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ..processes.warner import Warner
from .store import StoreError

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_PAUSE_S = 0.25
_MAX_THREADS = 8
#: A thread ends once it has had no work for this long.
_IDLE_S = 10.0
_WARNING_INTERVAL_S = 30.0


class Transfers:
    """A pool of daemon threads, which start on demand and end when idle.

    A `ThreadPoolExecutor` joins its threads at exit, so a store that hangs would keep the process
    from ending.
    """

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._warner = Warner(log, _WARNING_INTERVAL_S)

    def start(self, action: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        with self._lock:
            self._work.put((future, action))
            if self._threads < _MAX_THREADS:
                self._threads += 1
                threading.Thread(target=self._serve, name="transfers", daemon=True).start()
        return future

    def retry(self, action: Callable[[], T], give_up: Callable[[], bool]) -> T:
        """Retry an action after each `StoreError`, or raise that error once `give_up` is true."""
        while True:
            try:
                return action()
            except StoreError as error:
                if give_up():
                    raise
                self.warn(error)
            time.sleep(RETRY_PAUSE_S)

    def warn(self, error: StoreError) -> None:
        """Log that the store has failed, rate-limited across all the transfers that wait for it."""
        self._warner.warn(f"{error}; waiting for the payload store")

    def _serve(self) -> None:
        while True:
            try:
                _carry_out(*self._work.get(timeout=_IDLE_S))
            except queue.Empty:
                with self._lock:
                    if self._work.empty():
                        self._threads -= 1
                        return


def _carry_out(future: "Future[T]", action: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)
