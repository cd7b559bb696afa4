"""`grpc.health.v1.Health`, which Kubernetes' probes and load balancers call."""

import asyncio
from typing import Any

from ...core.errors import NotFound, Unavailable
from ...core.names import brief
from ..admin import Admin
from .rpc import RpcConnection, UnaryRpc
from .schemas import INFERENCE, message_class

HealthRequest = message_class("grpc.health.v1.HealthCheckRequest")
_HealthResponse = message_class("grpc.health.v1.HealthCheckResponse")

#: The service that is serving whenever the gateway runs, and those that are while it is ready.
_LIVE, _READY = "liveness", ("", "readiness", INFERENCE)
_UNKNOWN = "SERVICE_UNKNOWN"
_WATCH_S = 1.0


async def check(admin: Admin, request: Any) -> Any:
    if (status := await _status(admin, request.service)) == _UNKNOWN:
        raise NotFound(
            f"there is no service {brief(request.service)}; "
            f"ask for {_LIVE!r}, or for readiness with no name"
        )
    return _HealthResponse(status=status)


class HealthWatch(UnaryRpc):
    """Sends a service's status, and then each change of it, until the gateway stops."""

    def __init__(self, admin: Admin, connection: RpcConnection, stream_id: int) -> None:
        super().__init__(connection, stream_id)
        self._admin, self._told = admin, ""

    def on_request(self, message: memoryview) -> None:
        self.spawn(self._watch(HealthRequest.FromString(bytes(message)).service))

    def wind_down(self) -> None:
        if self._told != _UNKNOWN:
            self._tell("NOT_SERVING")
        self.fail(Unavailable("the gateway is stopping"))

    async def _watch(self, service: str) -> None:
        while True:
            self._tell(await _status(self._admin, service))
            await asyncio.sleep(_WATCH_S)

    def _tell(self, status: str) -> None:
        if status != self._told:
            self._told = status
            self.send([_HealthResponse(status=status).SerializeToString()])


async def _status(admin: Admin, service: str) -> str:
    if service in _READY:
        return "SERVING" if await admin.server_obstacle() is None else "NOT_SERVING"
    return "SERVING" if service == _LIVE else _UNKNOWN
