"""The HTTP routes for health, reports and model control."""

from functools import partial
from typing import Any

from aiohttp import web

from ...core.errors import Unsupported
from ..admin import SERVER_METADATA, Admin
from . import bodies
from .base import MODEL_PATHS, json_response, model_of
from .json_values import load_object, member

_NOT_OFFERED = {
    "/v2/systemsharedmemory/{rest:.*}": "shared-memory regions",
    "/v2/cudasharedmemory/{rest:.*}": "shared-memory regions",
    "/v2/logging": "log settings",
    "/v2/trace/setting": "trace settings",
    **{f"{path}/trace/setting": "trace settings" for path in MODEL_PATHS},
}


class AdminRoutes:
    """Gives each of `Admin`'s calls its route and its JSON."""

    def __init__(self, admin: Admin, limits: bodies.Limits) -> None:
        self._admin, self._limits = admin, limits

    def routes(self) -> list[web.RouteDef]:
        routes = [
            web.get("/v2", self._server_metadata),
            web.get("/v2/health/live", self._live),
            web.get("/v2/health/ready", self._ready),
            web.get("/v2/models/stats", self._statistics),
            web.post("/v2/repository/index", self._index),
            web.post("/v2/repository/models/{model}/load", self._load),
            web.post("/v2/repository/models/{model}/unload", self._unload),
        ]
        for path in MODEL_PATHS:
            routes += (
                web.get(path, self._metadata),
                web.get(f"{path}/ready", self._model_ready),
                web.get(f"{path}/config", self._config),
                web.get(f"{path}/stats", self._statistics),
            )
        for path, what in _NOT_OFFERED.items():
            routes.append(web.route("*", path, partial(_refuse, what)))
        return routes

    async def _server_metadata(self, request: web.Request) -> web.Response:
        return json_response(SERVER_METADATA)

    async def _live(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _ready(self, request: web.Request) -> web.Response:
        return _health(await self._admin.server_obstacle())

    async def _model_ready(self, request: web.Request) -> web.Response:
        return _health(await self._admin.model_obstacle(*model_of(request)))

    async def _metadata(self, request: web.Request) -> web.Response:
        return json_response(await self._admin.metadata(*model_of(request)))

    async def _config(self, request: web.Request) -> web.Response:
        fields = (await self._admin.config(*model_of(request))).document.items()
        return json_response({k: v for k, v in fields if k not in ("batchline", "derived")})

    async def _statistics(self, request: web.Request) -> web.Response:
        return json_response(await self._admin.statistics(*model_of(request)))

    async def _index(self, request: web.Request) -> web.Response:
        only_ready = member(await self._object(request), "ready", False)
        return json_response(await self._admin.index(only_ready))

    async def _load(self, request: web.Request) -> web.Response:
        await self._admin.load(request.match_info["model"], await self._parameters(request))
        return web.Response()

    async def _unload(self, request: web.Request) -> web.Response:
        await self._admin.unload(request.match_info["model"], await self._parameters(request))
        return web.Response()

    async def _parameters(self, request: web.Request) -> dict[str, Any]:
        return member(await self._object(request), "parameters", {})

    async def _object(self, request: web.Request) -> dict[str, Any]:
        body = await bodies.read_body(request, self._limits)
        return load_object(body) if body.strip() else {}


def _health(obstacle: str | None) -> web.Response:
    """KServe says no with a 4xx."""
    return web.Response() if obstacle is None else json_response({"error": obstacle}, 400)


async def _refuse(what: str, request: web.Request) -> web.Response:
    raise Unsupported(f"{what} are not offered")
