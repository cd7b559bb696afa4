"""Reads and ends jobs, for asyncio."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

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
    #: The submitter's own. A gateway keeps here how to present the outputs.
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

    @property
    def finished(self) -> bool:
        return self.state in ("succeeded", "failed", "cancelled")


async def read_jobs(
    broker: AsyncRedisClient, keys: ModelKeys, wanted: Sequence[tuple[str, range]]
) -> list[JobState | None]:
    """For each job's key, and the indexes of the responses wanted. None if there is no job."""
    fields = ("state", "reply", "note", "count", "started", "error")
    reads = [("HMGET", keys.job(key), *fields, *at) for key, at in wanted]
    deadlines = ("ZMSCORE", keys.deadlines, *(key for key, _ in wanted))
    (seconds, microseconds), due, *jobs = await broker.call(
        ("TIME",), deadlines, *reads, repeat=keys.deadlines
    )
    now_s = int(seconds) + int(microseconds) / 1e6
    return [
        state
        and JobState(
            state.decode(),
            reply.decode() if reply else REPLY_JOB,
            note,
            int(count or 0),
            due_ms and float(due_ms) / 1000 - now_s,
            list(filter(None, responses)),
            started,
            error and wire.decode_response(error)[2].error,
        )
        for (state, reply, note, count, started, error, *responses), due_ms in zip(
            jobs, due, strict=True
        )
    ]


async def cancel_job(
    broker: AsyncRedisClient, keys: ModelKeys, key: str, message: str, result_ttl_ms: int
) -> bool:
    """False if the job had ended already."""
    arguments = (key, message, result_ttl_ms, secrets.token_hex(8))
    return bool(await broker.run(lua.ABORT, keys.anchor, arguments, repeat=True))


async def expire_overdue(broker: AsyncRedisClient, keys: ModelKeys, result_ttl_ms: int) -> None:
    await broker.run(lua.EXPIRE, keys.anchor, (f"model {keys.model!r}", result_ttl_ms), repeat=True)
