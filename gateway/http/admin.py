"""The HTTP routes for health, reports and model control."""

import base64
from typing import Any

from ...broker.fleet.loader import FILE_PREFIX
from ...core.errors import InvalidRequest, NotFound, Unsupported
from ...core.names import brief
from ..admin import Admin
from .exchange import Exchange
from .json_values import load_object, member
from .replies import Reply, json_reply
from .routes import MODEL, NAME, Route

_READ = "GET HEAD"
#: Each of these paths names one region, or with no `/region/<name>`, all of them.
_SYSTEM_REGIONS = f"/v2/systemsharedmemory(?:/region/{NAME})?"
_CUDA_REGIONS = f"/v2/cudasharedmemory(?:/region/{NAME})?"


class AdminRoutes:
    """Gives each of `Admin`'s calls its route and its JSON."""

    def __init__(self, admin: Admin) -> None:
        self._admin, self._regions = admin, admin.regions

    def routes(self) -> list[Route]:
        return [
            Route(_READ, "/v2", lambda _: json_reply(self._admin.server_metadata)),
            Route(_READ, "/v2/health/live", lambda _: Reply(), needs_token=False, reads_body=False),
            Route(_READ, "/v2/health/ready", self._ready, needs_token=False, reads_body=False),
            Route(_READ, f"(?:/v2/models|{MODEL})/stats", self._statistics),
            Route(_READ, MODEL, self._metadata),
            Route(_READ, f"{MODEL}/ready", self._model_ready),
            Route(_READ, f"{MODEL}/config", self._config),
            Route("POST", "/v2/repository/index", self._index),
            Route(f"{_READ} POST", "/v2/logging", self._log_settings),
            Route(f"{_READ} POST", f"(?:/v2|{MODEL})/trace/setting", self._trace_settings),
            *(route._replace(is_for_operator=True) for route in self._operators_routes()),
        ]

    def _operators_routes(self) -> list[Route]:
        return [
            Route("POST", "/v2/repository/models/(?P<model>[^/]+)/load", self._load),
            Route("POST", "/v2/repository/models/(?P<model>[^/]+)/unload", self._unload),
            Route("POST", f"/v2/systemsharedmemory/region/{NAME}/register", self._register),
            Route("POST", f"{_SYSTEM_REGIONS}/unregister", self._unregister),
            Route(_READ, f"{_SYSTEM_REGIONS}/status", self._regions_status),
            Route("POST", f"{_CUDA_REGIONS}/unregister", self._unregister_cuda),
            Route(_READ, f"{_CUDA_REGIONS}/status", self._cuda_status),
            Route("POST", f"/v2/cudasharedmemory/region/{NAME}/register", _refuse_cuda),
        ]

    async def _ready(self, exchange: Exchange) -> Reply:
        return _health(await self._admin.server_obstacle())

    async def _model_ready(self, exchange: Exchange) -> Reply:
        return _health(await self._admin.model_obstacle(*_model_and_version(exchange)))

    async def _metadata(self, exchange: Exchange) -> Reply:
        return json_reply(await self._admin.metadata(*_model_and_version(exchange)))

    async def _config(self, exchange: Exchange) -> Reply:
        fields = (await self._admin.config(*_model_and_version(exchange))).document.items()
        # Triton's schema has neither of these two sections, which are Batchline's own.
        return json_reply({k: v for k, v in fields if k not in ("batchline", "derived")})

    async def _statistics(self, exchange: Exchange) -> Reply:
        return json_reply(await self._admin.statistics(*_model_and_version(exchange)))

    async def _index(self, exchange: Exchange) -> Reply:
        return json_reply(await self._admin.index(member(_json_body(exchange), "ready", False)))

    async def _load(self, exchange: Exchange) -> Reply:
        parameters: dict[str, Any] = member(_json_body(exchange), "parameters", {})
        for name in [name for name in parameters if name.startswith(FILE_PREFIX)]:
            try:  # Triton's C++ client, like the `base64` command, breaks its text into lines.
                text = "".join(str.splitlines(parameters[name]))
                parameters[name] = base64.b64decode(text, validate=True)
            except (TypeError, ValueError):
                raise InvalidRequest(f"the parameter {brief(name)} must be base64") from None
        await self._admin.load(exchange.target.model, parameters)
        return Reply()

    async def _unload(self, exchange: Exchange) -> Reply:
        parameters: dict[str, Any] = member(_json_body(exchange), "parameters", {})
        await self._admin.unload(exchange.target.model, parameters)
        return Reply()

    async def _log_settings(self, exchange: Exchange) -> Reply:
        return json_reply(await self._admin.settings.log(_changed_settings(exchange)))

    async def _trace_settings(self, exchange: Exchange) -> Reply:
        changes = _changed_settings(exchange)
        return json_reply(await self._admin.settings.trace(exchange.target.model, changes))

    def _register(self, exchange: Exchange) -> Reply:
        region = _json_body(exchange)
        self._regions.register(
            exchange.target.name,
            region.get("key"),
            region.get("offset", 0),
            region.get("byte_size"),
        )
        return Reply()

    def _unregister(self, exchange: Exchange) -> Reply:
        self._regions.unregister(exchange.target.name)
        return Reply()

    def _regions_status(self, exchange: Exchange) -> Reply:
        return json_reply(self._regions.status(exchange.target.name))

    def _unregister_cuda(self, exchange: Exchange) -> Reply:
        """There are no CUDA regions, but Triton's clients clear both kinds before they begin."""
        self._regions.check_allowed()
        return Reply()

    def _cuda_status(self, exchange: Exchange) -> Reply:
        self._regions.check_allowed()
        if name := exchange.target.name:
            raise NotFound(f"Unable to find cuda shared memory region {brief(name)}")
        return json_reply([])


def _model_and_version(exchange: Exchange) -> tuple[str, str]:
    return exchange.target.model, exchange.target.version


def _json_body(exchange: Exchange) -> dict[str, Any]:
    text, _ = exchange.take_body()
    return load_object(text) if text.strip() else {}


def _changed_settings(exchange: Exchange) -> dict[str, Any]:
    """The settings that a request changes. Anyone may read them, with an empty body."""
    if changes := _json_body(exchange):
        exchange.target.caller.require_operator()
    return changes


def _health(obstacle: str | None) -> Reply:
    """KServe reports "not ready" with a 4xx status, not with 503."""
    return Reply() if obstacle is None else json_reply({"error": obstacle}, 400)


def _refuse_cuda(exchange: Exchange) -> Reply:
    raise Unsupported("CUDA regions are not offered")
