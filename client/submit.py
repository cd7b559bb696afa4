"""Stores jobs."""

import asyncio
import secrets
from functools import partial
from typing import Any, TypeAlias

from ..broker.keys import job_key
from ..broker.queue.routing import Admission
from ..core import wire
from ..core.errors import BatchlineError, InvalidRequest, Overloaded
from ..core.messages import REPLY_JOB, REPLY_STREAM
from ..core.names import brief
from .channel import Channel
from .coalescer import Coalescer, settle
from .consume import checked_name
from .requests import Inputs, build_request, digest, request_options, spellings

#: A request id, or None for a random one, and the inputs.
Item: TypeAlias = tuple[str | None, Inputs]

#: The deadline of a job for a model that nobody has registered, whose name may be a slip.
UNKNOWN_MODEL_TIMEOUT_S = 24 * 3600.0

_WINDOW_JOBS = 256
_WINDOW_BYTES = 16 * 2**20
_FULL_PAUSE_S = 0.05


class Submission:
    """One job on its way to Redis."""

    def __init__(
        self,
        channel: Channel,
        reply: str,
        inputs: Inputs,
        fields: dict[str, Any],
        note: str | None = None,
    ) -> None:
        self._channel, self._inputs = channel, inputs
        self.id: str = fields["id"]
        normalizer = channel.normalizer
        request, rows = build_request(
            channel.model, normalizer, job_key(self.id), reply, inputs, fields, borrow=True
        )
        if normalizer is None and request.timeout is None:
            request.timeout = UNKNOWN_MODEL_TIMEOUT_S
        self._digest = digest(request.inputs)
        self.admission = Admission.of(
            channel.keys, normalizer.config if normalizer else None, request, rows
        )
        self.admission.make_job(request, self._digest, note)

    def send(self) -> "asyncio.Future[str]":
        future = asyncio.get_running_loop().create_future()
        self._channel.store(self.admission, future)
        return future

    def check_repeat(self, stored_digest: str) -> None:
        """Raises `InvalidRequest` if the job that Redis has under this id has other inputs."""
        if stored_digest == self._digest:
            return
        normalizer = self._channel.normalizer
        config = normalizer.config if normalizer else None
        # From the payload, since the caller of `submit_many` may have reused its arrays.
        sent = wire.decode_request(self.admission.payload).inputs
        # The first submission may have come before the model's datatypes were known.
        untyped = build_request(self._channel.model, None, "", "", self._inputs, {})[0].inputs
        widened = {n: t for n, t in untyped.items() if n in sent and t.datatype != sent[n].datatype}
        forms = (sent, sent | widened) if widened else (sent,)
        if all(stored_digest != digest(each) for form in forms for each in spellings(form, config)):
            raise InvalidRequest(
                f"model {self._channel.model!r}: the job {brief(self.id)} exists with other inputs"
            )


def reply_for(reply_to: str | None) -> str:
    return REPLY_JOB if reply_to is None else REPLY_STREAM + checked_name("stream", reply_to)


async def submit(
    channel: Channel, reply: str, inputs: Inputs, fields: dict[str, Any], note: str | None = None
) -> str:
    """Returns the job's id once it is stored."""
    fields = _with_id(fields)
    await channel.producer.check_durability()
    stored: asyncio.Future[str] = asyncio.get_running_loop().create_future()
    submission: Submission | None = None

    def send() -> None:
        nonlocal submission
        if not stored.done():  # Or else the caller has left while the job stood in line.
            submission = Submission(channel, reply, inputs, fields, note)
            channel.store(submission.admission, stored)

    channel.config.in_turn(send, partial(settle, stored), must_exist=False)
    stored_digest = await stored
    assert submission is not None
    submission.check_repeat(stored_digest)
    return submission.id


class Bulk:
    """A stream of jobs, stored in order while more are being prepared.

    `prepare` and `needs_flush` belong to the thread that has the items; the rest to the loop.
    """

    def __init__(self, channel: Channel, reply: str, fields: dict[str, Any]) -> None:
        self._channel, self._reply, self._fields = channel, reply, fields
        self._pending = Coalescer(self._store)
        self._error: BaseException | None = None
        self._abandoned = False
        self._window_jobs = self._window_bytes = 0
        self.ids: list[str] = []

    def prepare(self, item: Item) -> Submission:
        model, position = self._channel.model, len(self.ids)
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InvalidRequest(f"item {position} must be a pair: a request id, and the inputs")
        request_id, inputs = item
        try:
            fields = _with_id(self._fields | request_options(model, {"request_id": request_id}))
            submission = Submission(self._channel, self._reply, inputs, fields)
        except BatchlineError as error:
            raise error.within(f"item {position} ({brief(request_id)})") from None
        self.ids.append(submission.id)
        self._window_jobs += 1
        self._window_bytes += len(submission.admission.payload)
        return submission

    def needs_flush(self) -> bool:
        if self._window_jobs < _WINDOW_JOBS and self._window_bytes < _WINDOW_BYTES:
            return self._error is not None
        self._window_jobs = self._window_bytes = 0
        return True

    def put(self, submission: Submission) -> None:
        self._pending.add(submission)

    async def flush(self) -> None:
        """Wait until all that was put is stored, for as long as the queue is full."""
        await self._pending.flush()
        if (error := self._error) is not None:
            self._error = None
            raise error

    def abandon(self) -> None:
        self._abandoned = True

    async def _store(self, submissions: list[Submission]) -> None:
        while submissions and not self._abandoned:
            sent = [submission.send() for submission in submissions]
            await asyncio.wait(sent[-1:])  # The channel keeps their order.
            refused = []
            for submission, future in zip(submissions, sent, strict=True):
                try:
                    submission.check_repeat(future.result())
                except Overloaded:
                    refused.append(submission)
                except Exception as error:
                    self._error = self._error or error
            if submissions := refused:
                await asyncio.sleep(_FULL_PAUSE_S)


def _with_id(fields: dict[str, Any]) -> dict[str, Any]:
    return fields if fields.get("id") else fields | {"id": secrets.token_hex(16)}
