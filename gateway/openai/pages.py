"""OpenAI's lists, which a caller reads a page at a time."""

from collections.abc import AsyncIterator
from urllib.parse import parse_qsl

from ..callers import Caller
from ..http.exchange import Exchange
from ..http.replies import Reply, json_reply
from .fields import Json

#: The pattern of a file's or a batch's id in a path. No other text may become part of a Redis key.
ID = "(?P<name>[A-Za-z0-9_-]{1,64})"


def query_of(exchange: Exchange) -> Json:
    """The URL's query parameters. All are strings, but a numeric `limit` becomes an integer."""
    query: Json = dict(parse_qsl(exchange.target.head.query))
    if (limit := query.get("limit", "")).isdecimal() and len(limit) < 10:
        query["limit"] = int(limit)
    return query


def listed_tenant(caller: Caller) -> str | None:
    """The tenant to filter a list by. None, meaning all, for a caller that names no tenant."""
    return caller.tenant or None


async def page_reply(objects: AsyncIterator[Json], limit: int) -> Reply:
    data: list[Json] = []
    has_more = False
    async for each in objects:
        if has_more := len(data) == limit:
            break
        data.append(each)
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    page = {"data": data, "first_id": first, "last_id": last, "has_more": has_more}
    return json_reply({"object": "list"} | page)
