"""`/v1/batches`. These routes only store and show a batch; batch_runner.py runs it."""

import json
import re
from collections.abc import Callable
from typing import Any

from ...broker.openai.batches import BatchRecords, StoredBatch
from ...broker.openai.files import FileRecords
from ...core.errors import NotFound
from ...core.names import brief
from ..http.exchange import Exchange
from ..http.heads import HttpRefusal
from ..http.json_values import load_object
from ..http.replies import Reply, json_reply
from ..http.routes import Route
from .endpoints import ENDPOINTS
from .errors import BadParameter
from .fields import TEXT, FieldRule, Json, integer, one_of, optional, refuse_rest, required
from .files import find_file, take_lifetime
from .pages import ID, listed_tenant, page_reply, query_of

_UNITS_S = {"s": 1, "m": 60, "h": 3600}
_MAX_WINDOW_S = 24 * 3600
_ENDED = ("completed", "failed", "expired", "cancelled")
_SHOWN_AS_STORED = (
    *("endpoint", "input_file_id", "completion_window", "status", "created_at", "in_progress_at"),
    *("expires_at", "finalizing_at", "completed_at", "failed_at", "expired_at"),
    *("cancelling_at", "cancelled_at"),
)


def _is_metadata(value: Any) -> bool:
    return (
        type(value) is dict
        and len(value) <= 16
        and all(len(k) <= 64 and type(v) is str and len(v) <= 512 for k, v in value.items())
    )


_METADATA = FieldRule(_is_metadata, "up to 16 strings of 512 characters, under keys of 64")


class BatchRoutes:
    def __init__(
        self, batches: BatchRecords, files: FileRecords, on_created: Callable[[], None]
    ) -> None:
        self._batches, self._files, self._on_created = batches, files, on_created

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/batches", self._create),
            Route("GET HEAD", "/v1/batches", self._list),
            Route("GET HEAD", f"/v1/batches/{ID}", self._get),
            Route("POST", f"/v1/batches/{ID}/cancel", self._cancel),
        ]

    async def _create(self, exchange: Exchange) -> Reply:
        body = load_object(exchange.take_body()[0])
        caller = exchange.target.caller
        file_id = required(body, "input_file_id", TEXT)
        endpoint = required(body, "endpoint", one_of(*ENDPOINTS))
        window = required(body, "completion_window", TEXT)
        window_s = _window_s(window)
        metadata = optional(body, "metadata", _METADATA)
        output_ttl_s = take_lifetime(body, "output_expires_after")
        refuse_rest(body, "/v1/batches")
        if (await find_file(self._files, caller, file_id)).purpose != "batch":
            raise BadParameter("input_file_id", f"the purpose of {file_id!r} is not 'batch'")
        batch = await self._batches.create(
            caller.tenant,
            file_id,
            endpoint=endpoint,
            completion_window=window,
            window_s=window_s,
            metadata=json.dumps(metadata),
            output_ttl_s=output_ttl_s,
        )
        self._on_created()
        return json_reply(_describe(batch))

    async def _list(self, exchange: Exchange) -> Reply:
        query = query_of(exchange)
        tenant = listed_tenant(exchange.target.caller)
        limit = optional(query, "limit", integer(1, 100)) or 20
        batches = self._batches.scan(tenant, query.get("after", ""), newest_first=True)
        return await page_reply((_describe(batch) async for batch in batches), limit)

    async def _get(self, exchange: Exchange) -> Reply:
        return json_reply(_describe(await self._named_batch(exchange)))

    async def _cancel(self, exchange: Exchange) -> Reply:
        batch = await self._named_batch(exchange)
        batch = await self._batches.cancel(batch.id) or batch
        if batch.cancelling_at is None:
            raise HttpRefusal(409, f"the batch cannot be cancelled: its status is {batch.status!r}")
        return json_reply(_describe(batch))

    async def _named_batch(self, exchange: Exchange) -> StoredBatch:
        batch = await self._batches.get(name := exchange.target.name)
        if batch is None or not exchange.target.caller.may_see(batch.tenant):
            raise NotFound(f"there is no batch {name!r}; it may have expired")
        return batch


def _window_s(window: str) -> int:
    found = re.fullmatch("([1-9][0-9]{0,4})([smh])", window)
    if found and (seconds := int(found[1]) * _UNITS_S[found[2]]) <= _MAX_WINDOW_S:
        return seconds
    raise BadParameter(
        "completion_window",
        f"'completion_window' must be '24h', or a shorter time such as '30m', not {brief(window)}",
    )


def _describe(batch: StoredBatch) -> Json:
    has_ended = batch.status in _ENDED
    return {
        "id": batch.id,
        "object": "batch",
        **{name: getattr(batch, name) for name in _SHOWN_AS_STORED},
        "model": batch.model or None,
        "output_file_id": batch.output_file_id if has_ended and batch.completed else None,
        "error_file_id": batch.error_file_id if has_ended and batch.failed else None,
        "errors": {"object": "list", "data": json.loads(batch.errors)} if batch.errors else None,
        "request_counts": {
            "total": batch.total,
            "completed": batch.completed,
            "failed": batch.failed,
        },
        "usage": _usage(batch),
        "metadata": json.loads(batch.metadata),
    }


def _usage(batch: StoredBatch) -> Json | None:
    """The token counts. None unless every completed line has some: a partial sum would mislead."""
    if not 0 < batch.metered == batch.completed:
        return None
    return {
        "input_tokens": batch.input_tokens,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": batch.output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": batch.input_tokens + batch.output_tokens,
    }
