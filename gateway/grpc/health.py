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

#: The service name that is SERVING whenever the gateway runs.
_LIVE = "liveness"
#: The service names that are SERVING while the server is ready.
_READY = ("", "readiness", INFERENCE)
_UNKNOWN = "SERVICE_UNKNOWN"
_WATCH_INTERVAL_S = 1.0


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
        self._admin = admin
        self._sent_status = ""

    def on_request(self, message: memoryview) -> None:
        self.spawn(self._watch(HealthRequest.FromString(bytes(message)).service))

    def wind_down(self) -> None:
        if self._sent_status != _UNKNOWN:
            self._send_if_changed("NOT_SERVING")
        self.fail(Unavailable("the gateway is stopping"))

    async def _watch(self, service: str) -> None:
        while True:
            self._send_if_changed(await _status(self._admin, service))
            await asyncio.sleep(_WATCH_INTERVAL_S)

    def _send_if_changed(self, status: str) -> None:
        if status != self._sent_status:
            self._sent_status = status
            self.send([_HealthResponse(status=status).SerializeToString()])


async def _status(admin: Admin, service: str) -> str:
    if service in _READY:
        return "SERVING" if await admin.server_obstacle() is None else "NOT_SERVING"
    return "SERVING" if service == _LIVE else _UNKNOWN
