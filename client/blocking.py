"""The client, for threads: an `AsyncClient` on an event loop of its own."""

import contextlib
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Unpack

from ..core.errors import Unavailable
from ..core.window import DEFAULT_WINDOW
from .aio import AsyncClient
from .consume import BaseDelivery, Subscription
from .jobs import AsyncJob, JobStatus
from .loop import LoopThread
from .readers import Reader
from .requests import Inputs, Options, SharedOptions
from .response import Response
from .streams import AsyncStream
from .submit import Item


class Stream(Iterator[Response], contextlib.AbstractContextManager["Stream"]):
    """One request's responses, for `with` and `for`. Leaving before the end cancels the request."""

    def __init__(self, stream: AsyncStream, loop: LoopThread) -> None:
        self._stream, self._loop = stream, loop
        self._taken: deque[Response] = deque()
        self._cancel = weakref.finalize(self, loop.soon, stream._cancel)
        try:
            loop.run(stream.__aenter__())
        except BaseException:  # A KeyboardInterrupt can come once the request has been sent.
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cancel()

    def __next__(self) -> Response:
        if not self._taken:  # Many at once, because each call crosses between threads.
            self._taken += self._loop.run(self._stream._take(DEFAULT_WINDOW // 4))
        if not self._taken:
            raise StopIteration
        return self._taken.popleft()


class Delivery(BaseDelivery):
    """One response from `consume`. Until it is acknowledged, it can go to another consumer."""

    __slots__ = ("_loop",)

    def __init__(
        self, subscription: Subscription, entry: bytes, payload: bytes, loop: LoopThread
    ) -> None:
        super().__init__(subscription, entry, payload)
        self._loop = loop

    def ack(self) -> None:
        self._loop.run(self._subscription.ack(self._entry, self._size))


class Job:
    """A submitted request. The methods raise `NotFound` if it does not exist, or has expired."""

    __slots__ = ("_job", "_loop")

    def __init__(self, job: AsyncJob, loop: LoopThread) -> None:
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

    def stream(self, start: int = 0) -> Reader[Response]:
        """See `AsyncJob.stream`."""
        return Reader(self._responses(start))

    def _responses(self, start: int) -> Generator[Response, None, None]:
        pages = self._job._pages(start)

        async def next_page() -> list[Response] | None:
            return await anext(pages, None)

        while (responses := self._loop.run(next_page())) is not None:
            yield from responses

    def cancel(self) -> bool:
        """See `AsyncJob.cancel`."""
        return self._loop.run(self._job.cancel())

    def __repr__(self) -> str:
        return f"<Job model={self.model!r} id={self.id!r}>"


class Client(contextlib.AbstractContextManager["Client"]):
    """`AsyncClient` without `await`. Share one between threads: their requests travel together."""

    def __init__(self, url: str | None = None) -> None:
        self._client = AsyncClient(url)
        self._loop = LoopThread()

    def infer(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> Response:
        """Send a request and wait for its response."""
        return self._loop.run(self._client.infer(model, inputs, **options))

    def stream(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> Stream:
        """A request with any number of responses. A slow reader holds the model back."""
        return Stream(self._client.stream(model, inputs, **options), self._loop)

    def submit(
        self, model: str, inputs: Inputs, *, reply_to: str | None = None, **options: Unpack[Options]
    ) -> Job:
        """See `AsyncClient.submit`."""
        job = self._loop.run(self._client.submit(model, inputs, reply_to=reply_to, **options))
        return Job(job, self._loop)

    def submit_many(
        self,
        model: str,
        items: Iterable[Item],
        *,
        reply_to: str | None = None,
        **options: Unpack[SharedOptions],
    ) -> list[Job]:
        """See `AsyncClient.submit_many`. The items are read on the calling thread."""
        bulk = self._loop.run(self._client._bulk(model, reply_to, options))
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

    def consume(
        self, model: str, reply_to: str, *, group: str, idle_timeout: float | None = None
    ) -> Reader[Delivery]:
        """See `AsyncClient.consume`."""
        return Reader(
            self._deliveries(self._client._subscribe(model, reply_to, group, idle_timeout))
        )

    def _deliveries(self, subscription: Subscription) -> Generator[Delivery, None, None]:
        try:
            while found := self._loop.run(subscription.next()):
                yield Delivery(subscription, *found, self._loop)
        finally:
            with contextlib.suppress(Unavailable):  # Closing the client has unsubscribed.
                self._loop.run(self._client._unsubscribe(subscription))

    def delete_group(self, model: str, reply_to: str, group: str) -> bool:
        """See `AsyncClient.delete_group`."""
        return self._loop.run(self._client.delete_group(model, reply_to, group))

    def close(self) -> None:
        """See `AsyncClient.close`."""
        self._loop.close(self._client.close)

    def __exit__(self, *_: object) -> None:
        self.close()
