"""Reads and ends jobs, for asyncio."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...core import wire
from ...core.errors import BatchlineError
from ...core.messages import REPLY_JOB
from .. import lua
from ..connection.async_client import AsyncRedisClient
from ..keys import ModelKeys


@dataclass(frozen=True, slots=True)
class JobState:
    """One reading of a job's hash."""

    state: str
    reply: str
    #: Whatever the submitter stored with the job. A gateway keeps here how to present the outputs.
    note: bytes | None
    #: How many responses the job has had so far.
    count: int
    #: Seconds until the job's deadline or queue timeout, if it has one.
    remaining_s: float | None
    #: The responses that were asked for, as far as they exist.
    responses: list[bytes]
    #: When the latest run began, which tells one run from another.
    started: bytes | None
    #: The error that ended the job, if its responses go to a named stream.
    error: BatchlineError | None
    #: Each is empty if the job has none.
    tenant: str
    job_set: str
    #: The queue entry of its latest submission, which tells it from another job of the same id.
    entry: bytes

    @property
    def finished(self) -> bool:
        return self.state in ("succeeded", "failed", "cancelled")


async def read_jobs(
    broker: AsyncRedisClient, keys: ModelKeys, wanted: Sequence[tuple[str, range]]
) -> list[JobState | None]:
    """Each job's state, or None if it has no record. `wanted` pairs each job's key with the
    indexes of the responses to read.
    """
    fields = ("state", "reply", "note", "count", "started", "error", "tenant", "set", "entry")
    reads = [("HMGET", keys.job(key), *fields, *at) for key, at in wanted]
    deadlines = ("ZMSCORE", keys.deadlines, *(key for key, _ in wanted))
    (seconds, microseconds), due, *jobs = await broker.call(
        ("TIME",), deadlines, *reads, retry_key=keys.deadlines
    )
    now_s = int(seconds) + int(microseconds) / 1e6
    return [
        _state(values, due_ms and float(due_ms) / 1000 - now_s) if values[0] else None
        for values, due_ms in zip(jobs, due, strict=True)
    ]


def _state(values: list[Any], remaining_s: float | None) -> JobState:
    state, reply, note, count, started, error, tenant, job_set, entry, *responses = values
    return JobState(
        state.decode(),
        reply.decode() if reply else REPLY_JOB,
        note,
        int(count or 0),
        remaining_s,
        list(filter(None, responses)),
        started,
        error and wire.decode_response(error)[2].error,
        tenant.decode() if tenant else "",
        job_set.decode() if job_set else "",
        entry or b"",
    )


async def cancel_job(
    broker: AsyncRedisClient, keys: ModelKeys, key: str, message: str, retention: str
) -> bool:
    """Cancel a job. False if it had ended already."""
    # The random token lets a repeat of this call see that its first try ended the job.
    arguments = (key, message, retention, secrets.token_hex(8))
    return bool(await broker.run(lua.CANCEL_JOB, keys.anchor, arguments, is_idempotent=True))


async def expire_overdue(broker: AsyncRedisClient, keys: ModelKeys, retention: str) -> bool:
    """Ends some of the overdue jobs. Returns whether there is more to do."""
    arguments = (f"model {keys.model!r}", retention)
    reply = await broker.run(lua.EXPIRE, keys.anchor, arguments, is_idempotent=True)
    return bool(reply == lua.CALL_AGAIN)
