"""Submits jobs to Redis: one at a time, or in bulk with backpressure."""

import asyncio
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeVar

from ..broker.callbacks.hosts import check_callback
from ..broker.keys import job_key
from ..broker.queue.routing import Admission
from ..core import wire
from ..core.errors import BatchlineError, InvalidRequest, Overloaded
from ..core.names import brief
from ..storage.payloads import with_parcels
from .channel import Channel
from .coalescer import Coalescer, settle
from .job_options import FOREIGN_JOB, FOREIGN_SET, OTHER_SET, JobOptions, taken
from .payloads import StoreOutage
from .requests import Inputs, build_request, digest, request_options, spellings
from .set_hold import SetHold

T = TypeVar("T")

#: A request id, or None for a random one, and the inputs.
Item: TypeAlias = tuple[str | None, Inputs]

#: The deadline of a job for a model that nobody has registered, whose name may be misspelt.
UNKNOWN_MODEL_TIMEOUT_S = 24 * 3600.0

#: After this many jobs or bytes, a bulk submission reads no more items until those are stored.
_WINDOW_JOBS = 256
_WINDOW_BYTES = 16 * 2**20
#: How long to wait before sending again the jobs that a full queue has refused.
_FULL_PAUSE_S = 0.05
#: How many items of a list or a tuple are read before the event loop gets a turn.
_ITEMS_A_TURN = 64


class Storable(Protocol):
    """A job that `store_in_order` can send: a new one, or a failed one that is retried."""

    def send(self) -> "asyncio.Future[str]":
        """Gives the digest that Redis has for the job's id, or why it refuses the job."""

    def take_verdict(self, verdict: str) -> None:
        """Act on what `send` gave. Raises `InvalidRequest` if that is a conflict."""


class Submission:
    """One job on its way to Redis."""

    def __init__(
        self, channel: Channel, options: JobOptions, inputs: Inputs, fields: dict[str, Any]
    ) -> None:
        self._channel = channel
        self._options = options
        self._inputs = inputs
        self.id: str = fields["id"]
        normalizer = channel.normalizer
        request, layout = build_request(
            channel.model, normalizer, job_key(self.id), options.reply, inputs, fields, borrow=True
        )
        if normalizer is None and request.timeout is None:
            request.timeout = UNKNOWN_MODEL_TIMEOUT_S
        tensors = request.inputs  # For the digest: `offload` swaps large ones for references.
        self.parcels = channel.payloads.offload(request) if normalizer else []
        self._digest = digest(tensors)
        self.admission = Admission.of(
            channel.keys,
            normalizer.config if normalizer else None,
            request,
            layout.rows if layout else 1,
        )
        self.admission.make_job(request, self._digest, options.note)
        if options.job_set or options.callback or request.tenant:
            self.admission.extras |= options.extras(request.tenant)

    def send(self) -> "asyncio.Future[str]":
        future = asyncio.get_running_loop().create_future()
        self._channel.store(self.admission, future, self.parcels)
        return future

    def take_verdict(self, verdict: str) -> None:
        """Raises `InvalidRequest` if the job that Redis has under this id has other inputs."""
        if verdict == self._digest:
            return
        if verdict in (FOREIGN_JOB, FOREIGN_SET, OTHER_SET):
            raise taken(verdict, self._channel.model, self.id, self._options.job_set)
        if not self._is_repeat_of(verdict):
            raise InvalidRequest(
                f"model {self._channel.model!r}: the job {brief(self.id)} exists with other inputs"
            )

    def _is_repeat_of(self, stored_digest: str) -> bool:
        """Whether the stored job has this job's inputs, only in another shape or datatype."""
        config = self._channel.config
        # Decoded from the payload, since the caller of `submit_many` may have reused its arrays.
        sent = with_parcels(wire.decode_request(self.admission.payload).inputs, self.parcels)
        # If the stored job came before the model was registered, its lists were given the widest
        # datatype of their kind, not the declared one.
        untyped = build_request(self._channel.model, None, "", "", self._inputs, {})[0].inputs
        widened = {n: t for n, t in untyped.items() if n in sent and t.datatype != sent[n].datatype}
        forms = (sent, sent | widened) if widened else (sent,)
        return any(
            digest(each) == stored_digest for form in forms for each in spellings(form, config)
        )


async def submit(
    channel: Channel, options: JobOptions, inputs: Inputs, fields: dict[str, Any]
) -> str:
    """Returns the job's id once it is stored."""
    fields = _with_id(fields)
    await _check_durability_and_callback(channel, options)
    stored: asyncio.Future[str] = asyncio.get_running_loop().create_future()
    submission: Submission | None = None

    def send() -> None:
        nonlocal submission
        if not stored.done():  # It is done if the caller left during a configuration fetch.
            submission = Submission(channel, options, inputs, fields)
            channel.store(submission.admission, stored, submission.parcels)

    channel.config_watch.when_known(send, partial(settle, stored), must_exist=False)
    verdict = await stored
    assert submission is not None
    submission.take_verdict(verdict)
    return submission.id


async def submit_all(
    channel: Channel,
    options: JobOptions,
    fields: dict[str, Any],
    items: Iterable[Item] | AsyncIterable[Item],
) -> list[str]:
    """Returns the jobs' ids. The items before a bad one are stored before its error is raised."""
    bulk = Bulk(channel, options, fields)
    try:
        await bulk.open()
        async for item in _iterate(items):
            bulk.put(bulk.prepare(item))
            if bulk.needs_flush():
                await bulk.flush()
        await bulk.flush()
    except Exception:
        await bulk.flush()
        raise
    finally:
        await bulk.close()
    return bulk.ids


class Bulk:
    """A stream of jobs, stored in order while more are being prepared. From `open` to `close`,
    their job set does not end.

    `prepare` and `needs_flush` belong to the thread that has the items; the rest to the loop.
    """

    def __init__(self, channel: Channel, options: JobOptions, fields: dict[str, Any]) -> None:
        self._channel, self._options, self._fields = channel, options, fields
        self._hold = SetHold(channel, options, fields.get("tenant"))
        self._unstored = Coalescer(self._store)
        self._error: BaseException | None = None
        self._is_closed = False
        self._window_jobs = self._window_bytes = 0
        self.ids: list[str] = []

    async def open(self) -> None:
        await self._channel.config_watch.refresh()
        await _check_durability_and_callback(self._channel, self._options)
        await self._hold.open()

    def prepare(self, item: Item) -> Submission:
        """Check and encode an item, for `put`. An error names the item's position."""
        model, position = self._channel.model, len(self.ids)
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InvalidRequest(f"item {position} must be a pair: a request id, and the inputs")
        request_id, inputs = item
        try:
            fields = _with_id(self._fields | request_options(model, {"request_id": request_id}))
            submission = Submission(self._channel, self._options, inputs, fields)
        except BatchlineError as error:
            raise error.within(f"item {position} ({brief(request_id)})") from None
        self.ids.append(submission.id)
        self._window_jobs += 1
        self._window_bytes += len(submission.admission.payload)
        for parcel in submission.parcels:
            self._window_bytes += len(parcel.data)
        return submission

    def needs_flush(self) -> bool:
        """Whether to `flush` now: storing a job has failed, or the window is full and restarts."""
        if self._window_jobs < _WINDOW_JOBS and self._window_bytes < _WINDOW_BYTES:
            return self._error is not None
        self._window_jobs = self._window_bytes = 0
        return True

    def put(self, submission: Submission) -> None:
        self._unstored.add(submission)

    async def flush(self) -> None:
        """Wait until all that was put is stored, for as long as the queue is full."""
        await self._unstored.flush()
        if (error := self._error) is not None:
            self._error = None
            raise error

    async def close(self) -> None:
        """Send no more jobs, not even those that were `put`, and let the job set end."""
        self._is_closed = True
        await self._hold.release()

    async def _store(self, submissions: list[Submission]) -> None:
        # The payload store may be offered, or withdrawn, during a long submission.
        self._channel.config_watch.keep_fresh()
        error = await store_in_order(submissions, lambda: self._is_closed)
        self._error = self._error or error


async def store_in_order(
    jobs: Sequence[Storable], give_up: Callable[[], bool] = lambda: False
) -> Exception | None:
    """Send the jobs, and send again those that a full queue or a payload store's outage refused,
    until none is left or `give_up` says so. Returns the first error of any other kind.
    """
    first_error = None
    while jobs and not give_up():
        sent = [job.send() for job in jobs]
        # Verdicts mostly come in order, so waiting for the last spares a callback on each future.
        await asyncio.wait(sent[-1:])
        if late := [future for future in sent if not future.done()]:
            await asyncio.wait(late)
        refused = []
        for job, future in zip(jobs, sent, strict=True):
            try:
                job.take_verdict(future.result())
            except (Overloaded, StoreOutage):
                refused.append(job)
            except Exception as error:
                first_error = first_error or error
        if jobs := refused:
            await asyncio.sleep(_FULL_PAUSE_S)
    return first_error


async def _check_durability_and_callback(channel: Channel, options: JobOptions) -> None:
    await channel.producer.check_durability()
    if options.callback is not None:
        await check_callback(channel.broker, options.callback)


def _with_id(fields: dict[str, Any]) -> dict[str, Any]:
    return fields if fields.get("id") else fields | {"id": secrets.token_hex(16)}


async def _iterate(items: Iterable[T] | AsyncIterable[T]) -> AsyncIterator[T]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        # Any other iterable may block for its next item, so first let the loop send what is ready.
        per_turn = _ITEMS_A_TURN if isinstance(items, list | tuple) else 1
        for count, item in enumerate(items, 1):
            yield item
            if not count % per_turn:
                await asyncio.sleep(0)
