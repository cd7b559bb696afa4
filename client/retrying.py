"""Stores failed jobs again, from the requests that were kept."""

import asyncio
import contextlib
import dataclasses

from ..broker.queue.failed_jobs import FailedJob, read_failed
from ..broker.queue.routing import Admission
from ..core import wire
from ..core.errors import BatchlineError
from ..core.messages import Request
from ..core.stored import has_references
from .channel import Channel
from .job_options import NOT_FAILED, JobOptions
from .requests import digest


async def as_readable(channel: Channel, job: FailedJob) -> FailedJob:
    """With bytes in place of its references, unless the model's consumers still take those."""
    if job.request is None or channel.payloads.store is not None:
        return job
    if not has_references((request := wire.decode_request(job.request)).inputs):
        return job
    request.inputs, request.result_store = await channel.payloads.with_bytes(request.inputs), None
    return dataclasses.replace(job, request=wire.encode_request(request))


class Resubmission:
    """A failed job on its way back into its queue, by the same script as a new one."""

    def __init__(self, channel: Channel, job: FailedJob) -> None:
        assert job.request is not None
        self._channel, normalizer, rows = channel, channel.normalizer, 1
        request = wire.decode_request(job.request)
        if normalizer is not None:
            with contextlib.suppress(BatchlineError):  # The job will fail again, and say why.
                rows = normalizer(request).rows
        config = normalizer.config if normalizer else None
        self.admission = Admission.of(channel.keys, config, request, rows)
        self.admission.make_job(request, job.digest or "", job.note)
        options = JobOptions(job_set=job.job_set, callback=job.callback)
        self.admission.extras |= options.extras(request.tenant) | {"retry": job.entry}
        #: Whether Redis took it, which it does not if someone else has retried or deleted the job.
        self.is_stored = False

    def send(self) -> "asyncio.Future[str]":
        future = asyncio.get_running_loop().create_future()
        self._channel.store(self.admission, future)
        return future

    def check_repeat(self, stored_digest: str) -> None:
        self.is_stored = stored_digest != NOT_FAILED


async def rerun(channel: Channel, request: Request, payload: bytes) -> bool:
    """Retry a job from an encoded copy of its request, even if its inputs were not kept.

    False unless the job of that key has failed, and with that request's inputs.
    """
    await channel.config.refresh()
    await channel.producer.check_durability()
    [found] = [jobs async for jobs in read_failed(channel.broker, channel.keys, [request.key])]
    if not found or found[0].digest != digest(request.inputs):
        return False
    job = await as_readable(channel, dataclasses.replace(found[0], request=payload))
    again = Resubmission(channel, job)
    again.check_repeat(await again.send())
    return again.is_stored
