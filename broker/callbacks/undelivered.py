"""The callbacks that no receiver has taken yet, for a person to look at and send again."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from ...core.errors import InvalidRequest
from ...core.names import brief
from .. import lua
from ..connection.async_client import AsyncRedisClient
from ..connection.client import RedisClient
from .events import ID_PATTERN, event_data, event_time
from .keys import CallbackKeys

#: One that is `waiting` will be tried again, and one that has `failed` only if it is resent.
STATUSES = ("waiting", "failed")
MAX_PAGE = 500
_RESEND = lua.Script("resend_callbacks")


@dataclass(frozen=True, slots=True)
class UndeliveredCallback:
    #: Its `webhook-id`.
    id: str
    status: str
    #: Without the query, which may be a secret.
    url: str
    #: The body's `type`, `timestamp` and `data`.
    type: str
    timestamp: datetime
    data: dict[str, Any]
    attempts: int
    #: Why the latest attempt failed, if there has been one.
    error: str | None


class _CallbackRecord(NamedTuple):
    """The fields of an `UndeliveredCallback` that are in the callback's hash, with its id."""

    id: str
    url: str
    event: str
    data: dict[str, Any]
    attempts: int
    error: str | None


async def list_undelivered(
    broker: AsyncRedisClient,
    model: str,
    *,
    status: str | None = None,
    tenant: str | None = None,
    cursor: str | None = None,
    limit: int = 100,
) -> tuple[list[UndeliveredCallback], str | None]:
    """A page, oldest first, and the cursor of the next page, or None after the last.

    Other tenants' callbacks are dropped after paging, so a short page need not be the last.
    """
    if status not in (None, *STATUSES):
        raise InvalidRequest(f"a callback's status is 'waiting' or 'failed', not {brief(status)}")
    if cursor and not re.fullmatch(ID_PATTERN, cursor):
        raise InvalidRequest(f"{brief(cursor)} is not a cursor that a listing of callbacks gave")
    if not 1 <= limit <= MAX_PAGE:
        raise InvalidRequest(f"a page has from 1 to {MAX_PAGE} callbacks, not {limit}")
    keys = CallbackKeys(broker.address.namespace, model)
    statuses = [status] if status else STATUSES
    # One id more than the limit shows whether there is a next page.
    span = (f"({cursor}" if cursor else "-", "+", "BYLEX", "LIMIT", 0, limit + 1)
    reads = [("ZRANGE", keys.callbacks(each), *span) for each in statuses]
    found = zip(statuses, await broker.call(*reads, retry_key=keys.load), strict=True)
    status_of = {name.decode(): each for each, names in found for name in names}
    ids = sorted(status_of)[:limit]
    page = [
        UndeliveredCallback(
            id=record.id,
            status=status_of[record.id],
            url=record.url,
            type=record.event,
            timestamp=event_time(record.id),
            data=record.data,
            attempts=record.attempts,
            error=record.error,
        )
        for record in await _read_records(broker, keys, ids, tenant)
    ]
    return page, ids[-1] if len(status_of) > limit else None


async def resend_callbacks(
    broker: AsyncRedisClient, model: str, ids: Sequence[str], *, tenant: str | None = None
) -> list[str]:
    """Make these callbacks due now. Returns the ids of those that were found."""
    keys = CallbackKeys(broker.address.namespace, model)
    resent = []
    ids = [name for name in dict.fromkeys(ids) if re.fullmatch(ID_PATTERN, name)]
    for start in range(0, len(ids), MAX_PAGE):
        found = await _read_records(broker, keys, ids[start : start + MAX_PAGE], tenant)
        resent += await broker.run(
            _RESEND, keys.anchor, [record.id for record in found], is_idempotent=True
        )
    return [name.decode() for name in resent]


def has_undelivered(broker: RedisClient, model: str) -> bool:
    keys = CallbackKeys(broker.address.namespace, model)
    return bool(broker.call("EXISTS", *map(keys.callbacks, STATUSES)))


def count_undelivered(broker: RedisClient, model: str) -> dict[str, int]:
    # A fleet with no callbacks may still have the ACL rules of 0.1.0, which lack ZCARD.
    if not has_undelivered(broker, model):
        return dict.fromkeys(STATUSES, 0)
    keys = CallbackKeys(broker.address.namespace, model)
    return {status: broker.call("ZCARD", keys.callbacks(status)) for status in STATUSES}


async def _read_records(
    broker: AsyncRedisClient, keys: CallbackKeys, ids: Sequence[str], tenant: str | None
) -> list[_CallbackRecord]:
    """Leaves out callbacks that are gone and, if `tenant` is given, those that are not its own."""
    fields = ("url", "event", "data", "attempts", "error")
    reads = [("HMGET", keys.callback(name), *fields) for name in ids]
    replies = await broker.call(*reads, retry_key=keys.load) if reads else []
    records = []
    for name, (url, event, stored, attempts, error) in zip(ids, replies, strict=True):
        if not url:
            continue
        data = event_data(keys.model, stored)
        if tenant in (None, data.get("tenant")):
            records.append(
                _CallbackRecord(
                    id=name,
                    url=url.decode().partition("?")[0],
                    event=event.decode(),
                    data=data,
                    attempts=int(attempts or 0),
                    error=error and error.decode(),
                )
            )
    return records
