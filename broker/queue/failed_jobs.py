"""Reads what was kept of failed jobs, and deletes them. For asyncio."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from .. import lua
from ..connection.async_client import AsyncRedisClient
from ..keys import ModelKeys

#: About how many bytes of kept jobs one round trip reads.
_READ_BYTES = 16 * 2**20
#: The fields of a job's record that fill `FailedJob`'s after `request`, in the same order.
_TEXT_FIELDS = ("entry", "digest", "set", "callback", "note", "traceback")


@dataclass(frozen=True, slots=True)
class FailedJob:
    """All that it takes to store a failed job again."""

    #: The encoded request, unless it was not kept.
    request: bytes | None
    #: The queue entry of the run that failed, which tells that run from any other.
    entry: str | None
    digest: str | None
    job_set: str | None
    callback: str | None
    note: str | None
    traceback: str | None


async def read_failed(
    broker: AsyncRedisClient, keys: ModelKeys, job_keys: Sequence[str]
) -> AsyncIterator[list[FailedJob]]:
    """Those of the jobs that have failed, a few megabytes at a time."""
    sizes = await broker.call(
        *(("HGET", keys.job(k), "kept") for k in job_keys), retry_key=keys.load
    )
    groups: list[list[lua.Command]] = []
    room = 0
    for key, size in zip(job_keys, sizes, strict=True):
        if room <= 0:
            groups.append([])
            room = _READ_BYTES
        groups[-1].append(("HMGET", keys.job(key), "state", "request", *_TEXT_FIELDS))
        room -= int(size or 0)
    for reads in groups:
        yield [
            FailedJob(request, *(text.decode() if text else None for text in texts))
            for state, request, *texts in await broker.call(*reads, retry_key=keys.load)
            if state == b"failed"
        ]


async def delete_job(
    broker: AsyncRedisClient, keys: ModelKeys, key: str, entry: bytes, retention: str
) -> str | None:
    """Delete a failed or cancelled job. Any other stays, and its state is returned.

    `entry` names the submission, so that a repeated call spares a new job with the same id.
    """
    arguments = (key, entry, retention, "failed", "cancelled")
    state: bytes | None = await broker.run(
        lua.FORGET_JOB, keys.anchor, arguments, is_idempotent=True
    )
    return state.decode() if state else None
