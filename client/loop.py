"""An event loop on a thread of its own, for callers that block."""

import asyncio
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from ..core.errors import Unavailable

T = TypeVar("T")
Cleanup: TypeAlias = Callable[[], Coroutine[Any, Any, None]]


class _Call(Generic[T]):
    """A coroutine that another thread waits for. The methods run on the loop.

    That thread waits on a bare lock, because a signal handler may raise in it at any moment. Inside
    a `Future`'s methods, that could leave the future locked, which would stop the loop for good.
    """

    result: T

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self.coroutine = coroutine
        self.error: BaseException | None = None
        self.ended = threading.Lock()
        self.ended.acquire()
        self._task: asyncio.Task[T] | None = None

    def begin(self) -> None:
        self._task = asyncio.create_task(self.coroutine)
        self._task.add_done_callback(self._end)

    async def cancel(self) -> None:
        if self._task is None:  # It has ended, or its caller never got to ask for `begin`.
            self.coroutine.close()
        else:
            self._task.cancel()

    def _end(self, task: asyncio.Task[T]) -> None:
        try:
            self.result = task.result()
        except BaseException as error:
            self.error = error
        self._task = None  # Freeing a task runs a callback, which would swallow an interrupt.
        self.ended.release()


class _Lookups(ThreadPoolExecutor):
    """Where the loop looks up host names and servers. Python shuts every pool down when the main
    thread ends, but other threads and `atexit` functions may still need a new connection.
    """

    def submit(self, action: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        with contextlib.suppress(RuntimeError):
            return super().submit(action, *arguments, **keywords)
        future: Future[T] = Future()
        future.set_result(action(*arguments, **keywords))
        return future


class LoopThread:
    """Owns the loop and its thread. Any other thread may run coroutines on it.

    With `on_drop`, it closes with that cleanup once nothing refers to it any more.
    """

    def __init__(self, on_drop: Cleanup | None = None) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_Lookups(thread_name_prefix="batchline-lookup"))
        self._pid = os.getpid()
        self._lock = threading.RLock()  # A finalizer may call `soon` at any moment.
        self._closed = False
        self._thread = threading.Thread(
            target=_serve, args=[self._loop], name="batchline-client", daemon=True
        )
        self._thread.start()
        self._on_drop = None
        if on_drop is not None:
            # If this object dies in a reference cycle, other finalizers of that cycle may still use
            # the loop, so it must close after them. A `__del__` here could run first. The garbage
            # collector does not track an array, so one that we own is freed only after they ran.
            self._lifeline = np.empty(0)
            self._on_drop = weakref.finalize(
                self._lifeline, _begin_closing, self._loop, self._pid, on_drop
            )
            self._on_drop.atexit = False

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Wait for the coroutine's result, or cancel it if a signal handler raises meanwhile."""
        call = None
        try:
            call = _Call(coroutine)
            self._wait_for(call)
        except BaseException:
            # Wait for the cancellation, since the caller may go on to change its input arrays.
            with contextlib.suppress(RuntimeError, Unavailable):  # `_post` has refused.
                self._wait_for(_Call((call or _Call(coroutine)).cancel()))
            raise
        if call.error is not None:
            raise call.error
        return call.result

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return self._post(coroutine, asyncio.run_coroutine_threadsafe, coroutine, self._loop)

    def soon(self, callback: Callable[..., None], *arguments: object) -> None:
        with self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(callback, *arguments)

    def close(self, cleanup: Cleanup) -> None:
        # After a fork or at exit, the lock may be held by a thread that will never run again.
        if os.getpid() != self._pid or sys.is_finalizing():
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
        if self._on_drop is not None:
            self._on_drop.detach()
        if (closing := _begin_closing(self._loop, self._pid, cleanup)) and self._can_wait():
            self._thread.join()
            closing.result()

    def _wait_for(self, call: _Call[Any]) -> None:
        self._post(call.coroutine, self._loop.call_soon_threadsafe, call.begin)
        call.ended.acquire()

    def _post(
        self, coroutine: Coroutine[Any, Any, Any], send: Callable[..., T], *arguments: object
    ) -> T:
        """Call `send`, which hands the coroutine to the loop, or raise if it would never run."""
        if os.getpid() != self._pid:
            coroutine.close()
            raise RuntimeError("a Client does not survive a fork; make one in each process")
        with self._lock:
            if self._closed or not self._can_wait():
                coroutine.close()
                raise Unavailable("the client was closed")
            return send(*arguments)

    def _can_wait(self) -> bool:
        """Whether this thread may block on the loop. Not if it is the loop's own, as it can be in a
        finalizer, nor once the interpreter is exiting and has stopped the loop's thread.
        """
        return not sys.is_finalizing() and threading.current_thread() is not self._thread


def _begin_closing(
    loop: asyncio.AbstractEventLoop, pid: int, cleanup: Cleanup
) -> Future[None] | None:
    if os.getpid() != pid:  # A forked child has no thread for the loop.
        return None
    closing = asyncio.run_coroutine_threadsafe(_finish(cleanup), loop)
    closing.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    return closing


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


async def _finish(cleanup: Cleanup) -> None:
    await cleanup()
    if callers := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(callers)  # Each caller has been given an error to raise.
