"""What all HTTP routes share: errors, access, responses and server-sent events."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from ...core.errors import BatchlineError
from .. import statuses
from ..access import REFUSAL, Access
from .bodies import JSON_SIZE_HEADER, compress
from .json_values import dump

log = logging.getLogger(__name__)

#: A model's routes start with either of these.
MODEL_PATHS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version:[0-9]+}")

#: Probes carry no token.
_OPEN_PATHS = ("/v2/health/live", "/v2/health/ready")
#: Proxies drop a connection that is silent for long.
_KEEP_ALIVE_S = 15.0


def application(access: Access) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not access.admits(request.headers.get("Authorization")) and (
            request.path not in _OPEN_PATHS
        ):
            return json_response({"error": REFUSAL}, 401, {"WWW-Authenticate": "Bearer"})
        try:
            return await handler(request)
        except BatchlineError as error:
            return json_response({"error": statuses.message(error)}, statuses.http_status(error))
        except web.HTTPException as error:
            allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
            problem = f"{error.reason}: {request.method} {request.rel_url.raw_path[:200]}"
            return json_response({"error": problem}, error.status, allowed)
        except ConnectionError:
            return web.Response(status=499)  # The client has hung up, and will not see it.
        except Exception:
            log.exception("a request to %r failed", request.rel_url.raw_path[:200])
            return json_response({"error": statuses.OWN_FAULT}, 500)

    return web.Application(middlewares=[guard])


def model_of(request: web.Request) -> tuple[str, str]:
    return request.match_info.get("model", ""), request.match_info.get("version", "")


def json_response(
    value: object, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    return web.Response(
        body=dump(value), status=status, headers=headers, content_type="application/json"
    )


async def tensor_response(
    request: web.Request, body: bytes, json_size: int | None = None
) -> web.Response:
    headers = {"Content-Type": "application/json"}
    if json_size is not None:
        headers = {"Content-Type": "application/octet-stream", JSON_SIZE_HEADER: str(json_size)}
    body, coding = await compress(request, body)
    if coding:
        headers["Content-Encoding"] = coding
    return web.Response(body=body, headers=headers)


def event(data: bytes, *, kind: str | None = None, index: int | None = None) -> bytes:
    """`data` is JSON, which has no line breaks that could start another field."""
    head = f"event: {kind}\n" if kind else ""
    head += "" if index is None else f"id: {index}\n"
    return b"%sdata: %s\n\n" % (head.encode(), data)


def event_stream() -> web.StreamResponse:
    return web.StreamResponse(
        headers={
            "Content-Type": "text/event-stream; charset=utf-8",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",
        }
    )


@contextlib.asynccontextmanager
async def kept_alive(write: Callable[[bytes], Awaitable[None]]) -> AsyncIterator[None]:
    async def tick() -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(_KEEP_ALIVE_S)
                await write(b":\n\n")

    ticker = asyncio.create_task(tick())
    try:
        yield
    finally:
        ticker.cancel()
