"""The routes that page through a model's jobs, and through its undelivered callbacks."""

import dataclasses

from ....broker.callbacks.undelivered import list_undelivered, resend_callbacks
from ....client.job_board import JobBoard
from ....client.listing import PAGE_JOBS, JobFilter, list_page
from ....core.errors import NotFound
from ....core.names import brief
from ...inference import Inference
from ..exchange import Exchange
from ..replies import Reply, compressible_json, json_reply
from ..routes import MODEL, NAME, Route
from .forms import info_report, timestamp
from .query import Query


class ListingRoutes:
    """Lists jobs and callbacks. A caller with a tenant, by token or by name, sees only its own."""

    def __init__(self, inference: Inference) -> None:
        self._inference = inference

    def routes(self) -> list[Route]:
        return [
            Route("GET HEAD", f"{MODEL}/jobs", self._jobs),
            Route("GET HEAD", f"{MODEL}/callbacks", self._callbacks),
            Route("POST", f"{MODEL}/callbacks/{NAME}/resend", self._resend),
        ]

    async def _jobs(self, exchange: Exchange) -> Reply:
        query = Query(exchange.target, "status", "job_set", "cursor", "limit", "newest_first")
        board = await self._board(exchange, query)
        tenant = query.caller.tenant or None
        jobs, cursor = await list_page(
            board,
            JobFilter(query.text("status") or None, query.text("job_set") or None, tenant),
            query.text("cursor") or None,
            query.integer("limit", PAGE_JOBS),
            newest_first=bool(query.boolean("newest_first")),
        )
        return compressible_json({"jobs": list(map(info_report, jobs)), "next_cursor": cursor})

    async def _callbacks(self, exchange: Exchange) -> Reply:
        query = Query(exchange.target, "status", "cursor", "limit")
        channel = (await self._board(exchange, query)).channel
        callbacks, cursor = await list_undelivered(
            channel.broker,
            channel.model,
            status=query.text("status") or None,
            tenant=query.caller.tenant or None,
            cursor=query.text("cursor") or None,
            limit=query.integer("limit", PAGE_JOBS),
        )
        reports = [dataclasses.asdict(c) | {"timestamp": timestamp(c.timestamp)} for c in callbacks]
        return compressible_json({"callbacks": reports, "next_cursor": cursor})

    async def _resend(self, exchange: Exchange) -> Reply:
        query = Query(exchange.target)
        name = exchange.target.name
        channel = (await self._board(exchange, query)).channel
        tenant = query.caller.tenant or None
        if not await resend_callbacks(channel.broker, channel.model, [name], tenant=tenant):
            raise NotFound(f"model {channel.model!r} has no undelivered callback {brief(name)}")
        return json_reply({"id": name, "status": "waiting"}, 202)

    async def _board(self, exchange: Exchange, query: Query) -> JobBoard:
        target = exchange.target
        call = await self._inference.open_for_reading(target.model, target.version, query.caller)
        return self._inference.board(call)
