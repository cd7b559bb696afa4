"""Reads job sets, holds them open and cancels them. For asyncio."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...core import wire
from ...core.messages import REPLY_JOB
from .. import lua
from ..connection.async_client import AsyncRedisClient
from ..keys import ModelKeys
from .job_listing import JobTicket

_READ, _HOLD = lua.Script("read_set"), lua.Script("hold_set")
CANCEL_SET = lua.Script("cancel_set")


@dataclass(frozen=True, slots=True)
class SetProgress:
    """How many of a set's jobs were in each state, at one moment."""

    queued: int
    running: int
    succeeded: int
    failed: int
    cancelled: int
    #: Every job has finished, and no `submit_many` is adding more.
    ended: bool

    @property
    def total(self) -> int:
        return self.queued + self.running + self.succeeded + self.failed + self.cancelled


@dataclass(frozen=True, slots=True)
class SetState:
    """One reading of a job set."""

    tenant: str
    progress: SetProgress
    #: Finished jobs, each with its position among the set's results.
    finished: list[tuple[JobTicket, int]]


@dataclass(frozen=True, slots=True)
class JobEnding:
    """How a job of a set has ended."""

    id: str
    state: str
    position: int
    note: bytes | None
    #: Its final response. If its responses go to a stream, only an error is here.
    response: bytes | None


async def read_set(
    broker: AsyncRedisClient, keys: ModelKeys, name: str, retention: str, after: int, limit: int
) -> SetState | None:
    """A job set's state, with up to `limit` of the jobs that finished after the position `after`.
    None if there is no such set.
    """
    arguments = (retention, name, after, limit)
    reply: Any = lua.CALL_AGAIN
    while reply == lua.CALL_AGAIN:
        reply = await broker.run(_READ, keys.anchor, arguments, is_idempotent=True)
    if reply is None:
        return None
    tenant, ended, (queued, running, succeeded, failed, cancelled), flat = reply
    progress = SetProgress(queued, running, succeeded, failed, cancelled, bool(ended))
    tickets = map(JobTicket.decode, flat[::2])
    positions = (int(float(score)) for score in flat[1::2])
    return SetState(tenant.decode(), progress, list(zip(tickets, positions, strict=True)))


async def read_endings(
    broker: AsyncRedisClient, keys: ModelKeys, finished: Sequence[tuple[JobTicket, int]]
) -> list[JobEnding]:
    """How each of these jobs ended, leaving out any that has since been deleted or retried."""
    # A job's responses are under their indexes, so the field 0 has the first.
    fields = ("finished", "id", "state", "note", "count", "reply", "error", 0)
    reads = [("HMGET", keys.job(ticket.key), *fields) for ticket, _ in finished]
    endings = []
    records = await broker.call(*reads, retry_key=keys.load)
    for (ticket, position), record in zip(finished, records, strict=True):
        ended, job_id, state, note, count, reply, error, response = record
        if ended is None or int(ended) != position:
            continue
        if reply.decode() != REPLY_JOB:
            response = error
        elif int(count) > 1:
            last = ("HGET", keys.job(ticket.key), int(count) - 1)
            [response] = await broker.call(last, retry_key=keys.load)
        endings.append(JobEnding(job_id.decode(), state.decode(), position, note, response))
    return endings


async def hold_set(
    broker: AsyncRedisClient,
    keys: ModelKeys,
    name: str,
    retention: str,
    *,
    holder: str,
    lasts_s: float,
    set_fields: Mapping[str, object] | None = None,
) -> bool:
    """Keep a set from ending for `lasts_s`, or with 0, release this holder's hold.

    With `set_fields`, make the set if need be, and return False if it is another tenant's.
    """
    packed = b"" if set_fields is None else wire.pack(set_fields)
    arguments = (retention, name, holder, round(lasts_s * 1000), packed)
    return bool(await broker.run(_HOLD, keys.anchor, arguments, is_idempotent=True))


async def cancel_set(
    broker: AsyncRedisClient, keys: ModelKeys, name: str, retention: str, message: str
) -> int:
    """Returns how many jobs this has ended. Those that are submitted meanwhile are spared."""
    total, has_more = 0, True
    until_us = b""  # The first call sets this cut-off, and later ones pass it back.
    while has_more:
        arguments = (retention, name, message, secrets.token_hex(8), until_us)
        reply = await broker.run(CANCEL_SET, keys.anchor, arguments, is_idempotent=True)
        count, until_us, has_more = reply
        total += count
    return total
