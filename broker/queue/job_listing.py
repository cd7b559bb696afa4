"""Finds jobs through their indexes, and reads what is known of them. For asyncio."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple, TypeAlias, cast

from ...core import wire
from ...core.errors import BatchlineError
from .. import lua
from ..connection.async_client import AsyncRedisClient
from ..keys import ModelKeys, entry_time_us

JobStatus: TypeAlias = Literal["queued", "running", "succeeded", "failed", "cancelled"]

_LIST_JOBS = lua.Script("list_jobs")
_EPOCH = datetime.fromtimestamp(0, UTC)
_TIMES = ("submitted", "entry", "started", "finished")
_FIELDS = ("state", "id", "set", "tenant", "attempts", "count", "error", *_TIMES)


class JobTicket(NamedTuple):
    """A job's entry in an index. An id can be submitted anew, so the key alone is not enough."""

    key: str
    submitted_us: int

    @classmethod
    def decode(cls, member: bytes) -> "JobTicket":
        key, submitted_us, *_ = member.decode().split(":")
        return cls(key, int(submitted_us))

    def is_for(self, submitted: bytes | None) -> bool:
        """Whether a record with this `submitted` field is the ticket's job."""
        return submitted is not None and int(submitted) == self.submitted_us


@dataclass(frozen=True, slots=True)
class JobInfo:
    """What was known of a job when it was read. Times are on Redis's clock."""

    id: str
    status: JobStatus
    job_set: str | None
    tenant: str | None
    #: How many times it has started to run.
    attempts: int
    submitted: datetime | None
    #: When its latest run began.
    started: datetime | None
    finished: datetime | None
    error: BatchlineError | None


async def read_tickets(
    broker: AsyncRedisClient,
    keys: ModelKeys,
    retention: str,
    *,
    status: str | None,
    tenant: str | None,
    job_set: str | None,
    after_us: int | None,
    limit: int,
    newest_first: bool = False,
) -> list[JobTicket]:
    """A page of tickets, in the order of submission. Some may be for jobs that have expired."""
    scope = (status or "", tenant or "", job_set or "")
    arguments = (retention, *scope, "" if after_us is None else after_us, limit, int(newest_first))
    while True:
        reply = await broker.run(_LIST_JOBS, keys.anchor, arguments, is_idempotent=True)
        if reply != lua.CALL_AGAIN:
            return list(map(JobTicket.decode, reply))


async def read_listed(
    broker: AsyncRedisClient, keys: ModelKeys, tickets: Sequence[JobTicket]
) -> list[JobInfo]:
    """The jobs of these tickets, less those that are gone."""
    records = await _read_records(broker, keys, [ticket.key for ticket in tickets])
    pairs = zip(tickets, records, strict=True)
    return [_info(record) for ticket, record in pairs if ticket.is_for(record.get("submitted"))]


async def read_info(
    broker: AsyncRedisClient, keys: ModelKeys, key: str, request_id: str
) -> JobInfo | None:
    """One job, read by its key, so that it need not be in any index."""
    [record] = await _read_records(broker, keys, [key])
    return _info(record | {"id": request_id.encode()}) if record else None


async def _read_records(
    broker: AsyncRedisClient, keys: ModelKeys, job_keys: Sequence[str]
) -> list[dict[str, bytes]]:
    """Each has the `_FIELDS` that exist, with a failure's last response as its `error`."""
    if not job_keys:
        return []
    reads = [("HMGET", keys.job(key), *_FIELDS) for key in job_keys]
    records = [
        {name: value for name, value in zip(_FIELDS, values, strict=True) if value is not None}
        for values in await broker.call(*reads, retry_key=keys.load)
    ]
    if failures := [
        (record, ("HGET", keys.job(key), int(record["count"]) - 1))
        for key, record in zip(job_keys, records, strict=True)
        if record.get("state") in (b"failed", b"cancelled") and "error" not in record
    ]:
        responses = await broker.call(*(read for _, read in failures), retry_key=keys.load)
        for (record, _), response in zip(failures, responses, strict=True):
            record["error"] = response or b""
    return records


def _info(record: dict[str, bytes]) -> JobInfo:
    submitted_us = int(record.get("submitted", 0)) or entry_time_us(record.get("entry", b"0"))
    started_us = int(record.get("started", 0)) * 1000
    response = record.get("error")
    return JobInfo(
        record["id"].decode(),
        cast(JobStatus, record["state"].decode()),
        record.get("set", b"").decode() or None,
        record.get("tenant", b"").decode() or None,
        # A first start sets only `started`, and no `attempts`.
        int(record.get("attempts", bool(started_us))),
        _moment(submitted_us),
        # A start's time is rounded down, so it can seem to precede the submission.
        _moment(started_us and max(started_us, submitted_us)),
        _moment(int(record.get("finished", 0))),
        wire.decode_response(response)[2].error if response else None,
    )


def _moment(time_us: int) -> datetime | None:
    return _EPOCH + timedelta(microseconds=time_us) if time_us else None
