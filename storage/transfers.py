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
_THREADS = 8
_IDLE_S = 10.0
_COMPLAINT_S = 30.0


class Transfers:
    """Owns threads that come with the work and go without it.

    Unlike those of a `ThreadPoolExecutor`, they do not keep a process from ending while a store
    is silent.
    """

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._warner = Warner(log, _COMPLAINT_S)

    def start(self, action: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        with self._lock:
            self._work.put((future, action))
            if self._threads < _THREADS:
                self._threads += 1
                threading.Thread(target=self._serve, name="transfers", daemon=True).start()
        return future

    def insist(self, action: Callable[[], T], give_up: Callable[[], bool]) -> T:
        """Repeat an action until the store takes it, or until `give_up` says to raise its error."""
        while True:
            try:
                return action()
            except StoreError as error:
                if give_up():
                    raise
                self.complain(error)
            time.sleep(RETRY_PAUSE_S)

    def complain(self, error: StoreError) -> None:
        """Logs now and then, however many transfers wait."""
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
