"""The HTTP routes for health, reports and model control."""

from functools import partial
from typing import Any

from ...core.errors import Unsupported
from ..admin import Admin
from .exchange import Exchange
from .json_values import load_object, member
from .replies import Reply, json_reply
from .routes import MODEL, Route

_READ, _ANY = "GET HEAD", "GET HEAD POST PUT DELETE"
_NOT_OFFERED = {
    "/v2/(?:system|cuda)sharedmemory/.*": "shared-memory regions",
    "/v2/logging": "log settings",
    f"(?:/v2|{MODEL})/trace/setting": "trace settings",
}


class AdminRoutes:
    """Gives each of `Admin`'s calls its route and its JSON."""

    def __init__(self, admin: Admin) -> None:
        self._admin = admin

    def routes(self) -> list[Route]:
        return [
            Route(_READ, "/v2", lambda _: json_reply(self._admin.server_metadata)),
            Route(_READ, "/v2/health/live", lambda _: Reply(), needs_token=False),
            Route(_READ, "/v2/health/ready", self._ready, needs_token=False),
            Route(_READ, f"(?:/v2/models|{MODEL})/stats", self._statistics),
            Route(_READ, MODEL, self._metadata),
            Route(_READ, f"{MODEL}/ready", self._model_ready),
            Route(_READ, f"{MODEL}/config", self._config),
            Route("POST", "/v2/repository/index", self._index),
            Route("POST", "/v2/repository/models/(?P<model>[^/]+)/load", self._load),
            Route("POST", "/v2/repository/models/(?P<model>[^/]+)/unload", self._unload),
            *(Route(_ANY, path, partial(_refuse, what)) for path, what in _NOT_OFFERED.items()),
        ]

    async def _ready(self, exchange: Exchange) -> Reply:
        return _health(await self._admin.server_obstacle())

    async def _model_ready(self, exchange: Exchange) -> Reply:
        return _health(await self._admin.model_obstacle(*_model_of(exchange)))

    async def _metadata(self, exchange: Exchange) -> Reply:
        return json_reply(await self._admin.metadata(*_model_of(exchange)))

    async def _config(self, exchange: Exchange) -> Reply:
        fields = (await self._admin.config(*_model_of(exchange))).document.items()
        return json_reply({k: v for k, v in fields if k not in ("batchline", "derived")})

    async def _statistics(self, exchange: Exchange) -> Reply:
        return json_reply(await self._admin.statistics(*_model_of(exchange)))

    async def _index(self, exchange: Exchange) -> Reply:
        return json_reply(await self._admin.index(member(_object(exchange), "ready", False)))

    async def _load(self, exchange: Exchange) -> Reply:
        await self._admin.load(exchange.target.model, member(_object(exchange), "parameters", {}))
        return Reply()

    async def _unload(self, exchange: Exchange) -> Reply:
        await self._admin.unload(exchange.target.model, member(_object(exchange), "parameters", {}))
        return Reply()


def _model_of(exchange: Exchange) -> tuple[str, str]:
    return exchange.target.model, exchange.target.version


def _object(exchange: Exchange) -> dict[str, Any]:
    text, _ = exchange.take_body()
    return load_object(text) if text.strip() else {}


def _health(obstacle: str | None) -> Reply:
    """KServe says no with a 4xx."""
    return Reply() if obstacle is None else json_reply({"error": obstacle}, 400)


def _refuse(what: str, exchange: Exchange) -> Reply:
    raise Unsupported(f"{what} are not offered")
