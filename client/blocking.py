"""The client, for threads: an `AsyncClient` on an event loop of its own."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Self, TypeVar, Unpack

from ..core.errors import Unavailable
from .aio import AsyncClient
from .jobs import AsyncJob, JobStatus
from .requests import Inputs, Options, SharedOptions
from .response import Response
from .submit import Item

T = TypeVar("T")


class _LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="batchline-client", daemon=True
        )
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if os.getpid() != self._pid:
            coroutine.close()
            raise RuntimeError("a Client does not survive a fork; make one in each process")
        with self._lock:
            if self._closed:
                coroutine.close()
                raise Unavailable("the client was closed")
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After a KeyboardInterrupt, nobody is waiting for it.

    def soon(self, callback: Callable[..., None], *arguments: object) -> None:
        with self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(callback, *arguments)

    def close(self, cleanup: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def finish() -> None:
            await cleanup()
            if callers := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(callers)  # Each has been given an error to raise.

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


class Job:
    """A submitted request. The methods raise `NotFound` if it does not exist, or has expired."""

    __slots__ = ("_job", "_loop")

    def __init__(self, job: AsyncJob, loop: _LoopThread) -> None:
        self._job, self._loop = job, loop

    @property
    def id(self) -> str:
        """The `request_id`, which finds this job again from any process."""
        return self._job.id

    @property
    def model(self) -> str:
        return self._job.model

    def status(self) -> JobStatus:
        return self._loop.run(self._job.status())

    def result(self, timeout: float | None = None) -> Response:
        """See `AsyncJob.result`."""
        return self._loop.run(self._job.result(timeout))

    def cancel(self) -> bool:
        """See `AsyncJob.cancel`."""
        return self._loop.run(self._job.cancel())

    def __repr__(self) -> str:
        return f"<Job model={self.model!r} id={self.id!r}>"


class Client:
    """`AsyncClient` without `await`. Share one between threads: their requests travel together."""

    def __init__(self, url: str | None = None) -> None:
        self._client = AsyncClient(url)
        self._loop = _LoopThread()

    def infer(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> Response:
        """Send a request and wait for its response."""
        return self._loop.run(self._client.infer(model, inputs, **options))

    def submit(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> Job:
        """Store a request as a job. Repeating a `request_id` returns the job that exists."""
        return Job(self._loop.run(self._client.submit(model, inputs, **options)), self._loop)

    def submit_many(
        self, model: str, items: Iterable[Item], **options: Unpack[SharedOptions]
    ) -> list[Job]:
        """See `AsyncClient.submit_many`. The items are read on the calling thread."""
        bulk = self._loop.run(self._client._bulk(model, options))
        try:
            for item in items:
                self._loop.soon(bulk.put, bulk.prepare(item))
                if bulk.needs_flush():
                    self._loop.run(bulk.flush())
            self._loop.run(bulk.flush())
        except Exception:
            self._loop.run(bulk.flush())
            raise
        finally:
            bulk.abandon()
        return [self.job(model, request_id) for request_id in bulk.ids]

    def job(self, model: str, request_id: str) -> Job:
        """The job that was submitted under this id, by any process. Does no IO."""
        return Job(self._client.job(model, request_id), self._loop)

    def close(self) -> None:
        """Calls that are still waiting raise `Unavailable`. Jobs carry on."""
        self._loop.close(self._client.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
