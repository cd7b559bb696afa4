"""Stores failed jobs again, from the requests that were kept."""

import asyncio
import contextlib
import dataclasses

from ..broker.queue.failed_jobs import FailedJob, read_failed
from ..broker.queue.routing import Admission
from ..core import wire
from ..core.errors import BatchlineError, InvalidRequest
from ..core.messages import Request
from ..core.names import brief
from ..core.stored import has_references
from .channel import Channel
from .job_options import NOT_FAILED, JobOptions
from .requests import digest


class Resubmission:
    """A failed job on its way back into its queue, by the same script as a new one."""

    def __init__(self, channel: Channel, job: FailedJob) -> None:
        assert job.request is not None
        self._channel = channel
        request = wire.decode_request(job.request)
        rows = 1
        if (normalizer := channel.normalizer) is not None:
            with contextlib.suppress(BatchlineError):  # The job will fail again, and say why.
                rows = normalizer(request).rows
        self.admission = Admission.of(channel.keys, channel.config, request, rows)
        self.admission.make_job(request, job.digest or "", job.note)
        options = JobOptions(job_set=job.job_set, callback=job.callback)
        self.admission.extras |= options.extras(request.tenant) | {"retry": job.entry}
        #: Whether Redis took it, which it does not if someone else has retried or deleted the job.
        self.is_stored = False

    def send(self) -> "asyncio.Future[str]":
        future = asyncio.get_running_loop().create_future()
        self._channel.store(self.admission, future)
        return future

    def take_verdict(self, verdict: str) -> None:
        self.is_stored = verdict != NOT_FAILED


async def read_failed_job(channel: Channel, key: str) -> FailedJob | None:
    """None unless there is a job with this key, and it has failed."""
    [found] = [jobs async for jobs in read_failed(channel.broker, channel.keys, [key])]
    return found[0] if found else None


async def resubmission(channel: Channel, job: FailedJob) -> Resubmission | BatchlineError:
    """Prepare a failed job to be sent again. A permanent error, such as an input that the payload
    store has lost, is returned. A temporary one is raised.

    If the model no longer has a payload store, inputs that lie in one are fetched, and go as bytes.
    """
    assert job.request is not None
    if channel.payloads.store is None:
        request = wire.decode_request(job.request)
        if has_references(request.inputs):
            if isinstance(inputs := await channel.payloads.fetch(request.inputs), BatchlineError):
                return inputs
            request.inputs, request.result_store = inputs, None
            job = dataclasses.replace(job, request=wire.encode_request(request))
    try:
        return Resubmission(channel, job)
    except InvalidRequest as error:
        return error


async def resubmit(channel: Channel, job_id: str, job: FailedJob) -> bool:
    """Store one failed job again. False if someone else has retried or deleted it."""
    if isinstance(again := await resubmission(channel, job), BatchlineError):
        raise InvalidRequest(f"the job {brief(job_id)} cannot be retried: {again}")
    again.take_verdict(await again.send())
    return again.is_stored


async def rerun(channel: Channel, request: Request, payload: bytes) -> bool:
    """Retry a job from an encoded copy of its request, even if its inputs were not kept.

    False unless the job of that key has failed, and with that request's inputs.
    """
    await channel.config_watch.refresh()
    await channel.producer.check_durability()
    failed = await read_failed_job(channel, request.key)
    if failed is None or failed.digest != digest(request.inputs):
        return False
    return await resubmit(channel, request.id, dataclasses.replace(failed, request=payload))
