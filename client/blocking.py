"""The client, for threads: an `AsyncClient` on an event loop of its own."""

import contextlib
from collections import deque
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from typing import TypeVar, Unpack

from ..broker.queue.job_listing import JobInfo, JobStatus
from ..broker.queue.set_records import SetProgress
from ..core.errors import Unavailable
from ..core.messages import Result
from ..core.window import DEFAULT_WINDOW
from .aio import AsyncClient
from .consume import BaseDelivery, Subscription
from .job_options import job_options
from .job_sets import AsyncJobSet, JobResult
from .jobs import AsyncJob, JobDetails
from .listing import JobFilter, job_pages
from .loop import LoopThread
from .readers import Reader
from .requests import Inputs, Options, SharedOptions
from .response import Response
from .streams import AsyncStream
from .submit import Item

T = TypeVar("T")


class Stream(Iterator[Response], contextlib.AbstractContextManager["Stream"]):
    """One request's responses, for `with` and `for`. Leaving before the end cancels the request."""

    def __init__(self, stream: AsyncStream, loop: LoopThread) -> None:
        #: Kept, since an `AsyncStream` that is dropped cancels its request.
        self._stream = stream
        self._reader, self._loop = stream._reader, loop
        self._taken: deque[Result] = deque()
        try:
            loop.run(self._reader.open())
        except BaseException:  # A KeyboardInterrupt can come once the request has been sent.
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._loop.soon(self._reader.cancel)

    def __next__(self) -> Response:
        if not self._taken:
            self._loop.run(self._take())
        if not self._taken:
            raise StopIteration
        return Response(self._reader.request_id, self._taken.popleft())

    async def _take(self) -> None:
        """Take many at once, because each call crosses between threads. They are stored, and not
        returned, so that a caller who is interrupted can read on.
        """
        self._taken.extend(await self._reader.take(DEFAULT_WINDOW // 4))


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
        return Reader(_each(self._job._pages(start), self._loop))

    def cancel(self) -> bool:
        """See `AsyncJob.cancel`."""
        return self._loop.run(self._job.cancel())

    def info(self) -> JobInfo:
        """See `AsyncJob.info`."""
        return self._loop.run(self._job.info())

    def details(self) -> JobDetails:
        """See `AsyncJob.details`."""
        return self._loop.run(self._job.details())

    def retry(self) -> None:
        """See `AsyncJob.retry`."""
        self._loop.run(self._job.retry())

    def delete(self) -> None:
        """See `AsyncJob.delete`."""
        self._loop.run(self._job.delete())

    def __repr__(self) -> str:
        return f"<Job model={self.model!r} id={self.id!r}>"


class JobSet:
    """`AsyncJobSet` without `await`."""

    def __init__(self, job_set: AsyncJobSet, loop: LoopThread) -> None:
        self._set, self._loop = job_set, loop
        self.model, self.name = job_set.model, job_set.name

    def progress(self) -> SetProgress:
        return self._loop.run(self._set.progress())

    def wait(self, timeout: float | None = None) -> SetProgress:
        """See `AsyncJobSet.wait`."""
        return self._loop.run(self._set.wait(timeout))

    def results(self, after: int = 0) -> Reader[JobResult]:
        """See `AsyncJobSet.results`."""
        return Reader(_each(self._set.pages(after), self._loop))

    def cancel(self) -> int:
        """See `AsyncJobSet.cancel`."""
        return self._loop.run(self._set.cancel())

    def retry_failed(self) -> int:
        """See `AsyncJobSet.retry_failed`."""
        return self._loop.run(self._set.retry_failed())

    def __repr__(self) -> str:
        return f"<JobSet model={self.model!r} name={self.name!r}>"


class Client(contextlib.AbstractContextManager["Client"]):
    """`AsyncClient` without `await`. Share one between threads: their requests travel together."""

    def __init__(self, url: str | None = None) -> None:
        self._client = AsyncClient(url)
        self._loop = LoopThread(on_drop=self._client.close)

    def infer(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> Response:
        """Send a request and wait for its response."""
        return self._loop.run(self._client.infer(model, inputs, **options))

    def stream(self, model: str, inputs: Inputs, **options: Unpack[Options]) -> Stream:
        """A request with any number of responses. A slow reader holds the model back."""
        return Stream(self._client.stream(model, inputs, **options), self._loop)

    def submit(
        self,
        model: str,
        inputs: Inputs,
        *,
        reply_to: str | None = None,
        job_set: str | None = None,
        callback: str | None = None,
        **options: Unpack[Options],
    ) -> Job:
        """See `AsyncClient.submit`."""
        submitting = self._client.submit(
            model, inputs, reply_to=reply_to, job_set=job_set, callback=callback, **options
        )
        return Job(self._loop.run(submitting), self._loop)

    def submit_many(
        self,
        model: str,
        items: Iterable[Item],
        *,
        reply_to: str | None = None,
        job_set: str | None = None,
        callback: str | None = None,
        **options: Unpack[SharedOptions],
    ) -> list[Job]:
        """See `AsyncClient.submit_many`. The items are read on the calling thread."""
        bulk = self._client._bulk(model, job_options(reply_to, job_set, callback), options)
        try:
            self._loop.run(bulk.open())
            for item in items:
                self._loop.soon(bulk.put, bulk.prepare(item))
                if bulk.needs_flush():
                    self._loop.run(bulk.flush())
            self._loop.run(bulk.flush())
        except Exception:
            self._loop.run(bulk.flush())
            raise
        finally:
            with contextlib.suppress(Unavailable):  # The client is closed, and its hold will lapse.
                self._loop.run(bulk.close())
        return [self.job(model, request_id) for request_id in bulk.ids]

    def job(self, model: str, request_id: str) -> Job:
        """The job that was submitted under this id, by any process. Does no IO."""
        return Job(self._client.job(model, request_id), self._loop)

    def job_set(self, model: str, name: str, *, tenant: str | None = None) -> JobSet:
        """The jobs that were submitted with this `job_set`, by any process. Does no IO."""
        return JobSet(self._client.job_set(model, name, tenant=tenant), self._loop)

    def jobs(
        self,
        model: str,
        status: JobStatus | None = None,
        job_set: str | None = None,
        *,
        tenant: str | None = None,
    ) -> Reader[JobInfo]:
        """See `AsyncClient.jobs`."""
        pages = job_pages(self._client._board(model), JobFilter(status, job_set, tenant))
        return Reader(_each(pages, self._loop))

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
                self._loop.run(subscription.close())

    def delete_group(self, model: str, reply_to: str, group: str) -> bool:
        """See `AsyncClient.delete_group`."""
        return self._loop.run(self._client.delete_group(model, reply_to, group))

    def close(self) -> None:
        """See `AsyncClient.close`."""
        self._loop.close(self._client.close)

    def __exit__(self, *_: object) -> None:
        self.close()


def _each(pages: AsyncIterator[list[T]], loop: LoopThread) -> Generator[T, None, None]:
    """Yield each item, but fetch a page at a time, because each fetch crosses between threads."""

    async def next_page() -> list[T] | None:
        return await anext(pages, None)

    while (page := loop.run(next_page())) is not None:
        yield from page
