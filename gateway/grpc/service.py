"""Finds each new call's method, and checks its token."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from google.protobuf import message_factory
from tritonclient.grpc import service_pb2

from ...core.errors import InvalidRequest
from ...core.names import brief
from .. import statuses
from ..access import TENANT_HEADER, Access
from ..admin import Admin
from ..callers import OPERATOR, Caller
from ..forwarding import Forwarding
from ..inference import Inference
from ..port import Port
from . import health
from .admin import AdminMethods, SimpleRpc
from .framing import Code, MessageLimit
from .http2 import Headers, Http2Connection, Opener
from .inference import ModelInfer, ModelStreamInfer
from .reflection import Reflection
from .rpc import Rpc, RpcConnection
from .schemas import HEALTH, INFERENCE, REFLECTIONS

_Method: TypeAlias = Callable[[RpcConnection, int], Rpc]

#: Probes carry no token, and so may not make the gateway hold a large message.
_PROBE_LIMIT = MessageLimit(2**12, "which is the most for a probe")
_PROBE_PATHS = {
    f"/{name}".encode()
    for name in (
        f"{INFERENCE}/ServerLive",
        f"{INFERENCE}/ServerReady",
        f"{HEALTH}/Check",
        f"{HEALTH}/Watch",
    )
}
#: A tenant's token may not call a method whose path starts with one of these.
_OPERATOR_PREFIXES = tuple(
    f"/{INFERENCE}/{start}".encode()
    for start in ("RepositoryModel", "SystemSharedMemory", "CudaSharedMemory")
)
_TENANT_KEY = TENANT_HEADER.encode()


class GrpcService:
    """Owns the table of methods. `connect` makes the protocol of each new connection."""

    def __init__(
        self,
        inference: Inference,
        admin: Admin,
        access: Access,
        forwarding: Forwarding | None,
        max_bytes: int,
        drain_timeout_s: float,
    ) -> None:
        self._access = access
        self._max_bytes = max_bytes
        methods: dict[str, _Method] = {
            f"{INFERENCE}/ModelInfer": partial(ModelInfer, inference, forwarding),
            f"{INFERENCE}/ModelStreamInfer": partial(
                ModelStreamInfer, inference, forwarding, drain_timeout_s
            ),
            f"{HEALTH}/Check": partial(
                SimpleRpc, health.HealthRequest, partial(health.check, admin)
            ),
            f"{HEALTH}/Watch": partial(health.HealthWatch, admin),
            **{f"{service}/ServerReflectionInfo": Reflection for service in REFLECTIONS},
        }
        admin_methods = AdminMethods(admin)
        for method in service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods:
            if run := getattr(admin_methods, method.name, None):
                request_class = message_factory.GetMessageClass(method.input_type)
                methods[f"{INFERENCE}/{method.name}"] = partial(SimpleRpc, request_class, run)
        self._methods = {f"/{name}".encode(): method for name, method in methods.items()}

    def connect(self, port: Port) -> Http2Connection:
        return Http2Connection(port, self._opener_for)

    def _opener_for(self, http2: Http2Connection) -> Opener:
        return partial(self._open, RpcConnection(http2, self._max_bytes))

    def _open(self, connection: RpcConnection, stream_id: int, headers: Headers) -> Rpc:
        """Make the `Rpc` for a new stream. A refused call gets one that is over already."""
        metadata = dict(headers)
        path = metadata.get(b":path", b"")
        # A refusal is the arguments of `send_status`: gRPC's code, its details, the HTTP status.
        if not metadata.get(b"content-type", b"").startswith(b"application/grpc"):
            refusal = Code.INTERNAL, "this port serves gRPC, whose type is application/grpc", 415
        elif metadata.get(b":method") != b"POST":
            refusal = Code.INTERNAL, "a gRPC call is a POST", 405
        elif isinstance(caller := self._caller(path, metadata), InvalidRequest):
            refusal = Code[statuses.grpc_status(caller)], statuses.message(caller), 200
        elif (method := self._methods.get(path)) is None:
            refusal = Code.UNIMPLEMENTED, f"{brief(path.decode('latin-1'))} is not offered", 200
        else:
            rpc = method(connection, stream_id)
            if caller is not OPERATOR:
                rpc.caller = caller
            if path in _PROBE_PATHS:
                rpc.limit = _PROBE_LIMIT
            rpc.open(metadata)
            return rpc
        rpc = Rpc(connection, stream_id)
        rpc.send_status(*refusal)
        return rpc

    def _caller(self, path: bytes, metadata: dict[bytes, bytes]) -> Caller | InvalidRequest:
        """Who makes the call, or why they may not."""
        if not (self._access.needs_token or _TENANT_KEY in metadata) or path in _PROBE_PATHS:
            return OPERATOR
        try:
            caller = self._access.caller(
                metadata.get(b"authorization", b"").decode("latin-1"),
                metadata.get(_TENANT_KEY, b"").decode("latin-1"),
            )
            if path.startswith(_OPERATOR_PREFIXES):
                caller.require_operator()
        except InvalidRequest as error:
            return error
        return caller
