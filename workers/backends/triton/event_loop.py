"""The event loops on which an `async execute` runs."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

T = TypeVar("T")

#: How many batches may be under way. A batch can outlast its requests, as when they are cancelled.
_MAX_BATCHES = 1024


def run_on(runner: asyncio.Runner, coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end on the calling thread.

    Unlike `Runner.run`, this goes on if another task on the loop calls `sys.exit`.
    """
    task = runner.get_loop().create_task(coroutine)
    _run_until(task)
    return task.result()


class BackgroundLoop:
    """Runs a decoupled model's batches side by side, on a thread of its own."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._closing: asyncio.Future[None] = self._loop.create_future()
        self._batches: set[Future[None]] = set()
        self._thread = threading.Thread(target=_run_until, args=[self._closing], daemon=True)
        self._thread.start()

    def start(self, batch: Coroutine[Any, Any, None]) -> None:
        future = asyncio.run_coroutine_threadsafe(batch, self._loop)
        self._batches.add(future)
        future.add_done_callback(self._batches.discard)

    def wait_until_free(self, timeout_s: float | None, on_blocked: Callable[[], None]) -> None:
        """Wait until the loop has begun every batch, is not blocked, and has room for another.

        `on_blocked` is called whenever the loop has made no turn for `timeout_s`.
        """
        begun = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop)
        while not wait([begun], timeout_s).done:
            # `begun` takes several turns of the loop. Only a single slow turn counts as blocked.
            turned = threading.Event()
            self._loop.call_soon_threadsafe(turned.set)
            if not turned.wait(timeout_s):
                on_blocked()
        if len(batches := self._batches.copy()) >= _MAX_BATCHES:
            wait(batches, return_when=FIRST_COMPLETED)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set_result, None)
        self._thread.join()
        self._runner.close()


def _run_until(future: asyncio.Future[Any]) -> None:
    """Run the future's loop until it is done. A task's `sys.exit` ends only that task."""
    loop = future.get_loop()
    future.add_done_callback(lambda _: loop.stop())
    while not future.done():
        with contextlib.suppress(SystemExit):
            loop.run_forever()
