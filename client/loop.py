"""An event loop on a thread of its own, for callers that block."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from ..core.errors import Unavailable

T = TypeVar("T")


class LoopThread:
    """Owns the loop and its thread. Any other thread may run coroutines on it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._pid = os.getpid()
        self._lock = threading.RLock()  # A finalizer may call `soon` at any moment.
        self._closed = False
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="batchline-client", daemon=True
        )
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self.start(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # After a KeyboardInterrupt, nobody waits for the result.

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if os.getpid() != self._pid:
            coroutine.close()
            raise RuntimeError("a Client does not survive a fork; make one in each process")
        with self._lock:
            # A caller on the loop's own thread is a finalizer, and waiting would never end.
            if self._closed or sys.is_finalizing() or threading.current_thread() is self._thread:
                coroutine.close()
                raise Unavailable("the client was closed")
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def soon(self, callback: Callable[..., None], *arguments: object) -> None:
        with self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(callback, *arguments)

    def close(self, cleanup: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def finish() -> None:
            await cleanup()
            if callers := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(callers)  # Each caller has been given an error to raise.

        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
        asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
