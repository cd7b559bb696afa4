"""KServe's `GRPCInferenceService`. The methods are named after its calls."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf import json_format, message_factory
from tritonclient.grpc import service_pb2 as pb

from ...core.errors import BatchlineError, DeadlineExceeded, Unsupported
from ...repository.schema import from_document
from .. import statuses
from ..access import REFUSAL, Access
from ..admin import SERVER_METADATA, Admin
from ..inference import Inference
from ..waits import Waits
from . import codec
from .convoy import Convoy
from .stream import InferStream

_Method: TypeAlias = Callable[[Any, Any], Awaitable[Any]]

_SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
#: Probes carry no token.
_OPEN_METHODS = ("ServerLive", "ServerReady")
#: A status travels as metadata, of which clients take about 8 KB.
_MAX_DETAILS_BYTES = 2500


class GrpcService:
    """Checks each call's token, runs it, and turns its error into a status."""

    def __init__(self, inference: Inference, admin: Admin, access: Access, waits: Waits) -> None:
        self._waits, self._convoy = waits, Convoy()
        self._inference, self._admin, self._access = inference, admin, access

    def handler(self) -> Any:
        handlers = {}
        for method in _SERVICE.methods:
            run = getattr(self, method.name, functools.partial(_refuse, method.name))
            kind = grpc.unary_unary_rpc_method_handler
            if method.client_streaming:
                kind = grpc.stream_stream_rpc_method_handler
            handlers[method.name] = kind(
                self._guarded(run, is_open=method.name in _OPEN_METHODS),
                message_factory.GetMessageClass(method.input_type).FromString,
                message_factory.GetMessageClass(method.output_type).SerializeToString,
            )
        return grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)

    def _guarded(self, run: _Method, is_open: bool) -> _Method:
        needs_token = self._access.token is not None and not is_open
        admits = self._access.admits

        async def guarded(request: Any, context: Any) -> Any:
            if needs_token and not admits(codec.metadata(context).get("authorization")):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, REFUSAL)
            try:
                return await run(request, context)
            except BatchlineError as error:
                details = statuses.message(error).encode()[:_MAX_DETAILS_BYTES]
                await context.abort(_status(error, context), details.decode(errors="ignore"))

        return guarded

    async def ModelInfer(self, request: Any, context: Any) -> Any:
        traceparent = codec.metadata(context).get("traceparent")
        call = await self._inference.open(request.model_name, request.model_version, traceparent)
        with self._inference.decoding(call):
            codec.decode(call, request)
        if (remaining_s := context.time_remaining()) is not None and remaining_s < 1e8:
            call.options["timeout"] = max(remaining_s, 1e-3)
        async with self._convoy:
            return codec.encode(await self._inference.infer(call))

    async def ModelStreamInfer(self, requests: Any, context: Any) -> None:
        await InferStream(self._inference, self._waits, context).run()

    async def ServerLive(self, request: Any, context: Any) -> Any:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, request: Any, context: Any) -> Any:
        return pb.ServerReadyResponse(ready=await self._admin.server_obstacle() is None)

    async def ModelReady(self, request: Any, context: Any) -> Any:
        obstacle = await self._admin.model_obstacle(request.name, request.version)
        return pb.ModelReadyResponse(ready=obstacle is None)

    async def ServerMetadata(self, request: Any, context: Any) -> Any:
        return pb.ServerMetadataResponse(**SERVER_METADATA)

    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        return pb.ModelMetadataResponse(**await self._admin.metadata(request.name, request.version))

    async def ModelConfig(self, request: Any, context: Any) -> Any:
        config = await self._admin.config(request.name, request.version)
        return pb.ModelConfigResponse(config=from_document(config.document))

    async def ModelStatistics(self, request: Any, context: Any) -> Any:
        report = await self._admin.statistics(request.name, request.version)
        return json_format.ParseDict(report, pb.ModelStatisticsResponse())

    async def RepositoryIndex(self, request: Any, context: Any) -> Any:
        return pb.RepositoryIndexResponse(models=await self._admin.index(request.ready))

    async def RepositoryModelLoad(self, request: Any, context: Any) -> Any:
        await self._admin.load(request.model_name, codec.plain_parameters(request.parameters))
        return pb.RepositoryModelLoadResponse()

    async def RepositoryModelUnload(self, request: Any, context: Any) -> Any:
        parameters = codec.plain_parameters(request.parameters)
        await self._admin.unload(request.model_name, parameters)
        return pb.RepositoryModelUnloadResponse()


async def _refuse(name: str, request: Any, context: Any) -> None:
    raise Unsupported(f"{name} is not offered")


def _status(error: BatchlineError, context: Any) -> Any:
    """A queue's timeout is UNAVAILABLE, as in Triton. The call's own deadline has its own code."""
    is_late = isinstance(error, DeadlineExceeded) and "queue timeout" not in str(error)
    if is_late and context.time_remaining() is not None:
        return grpc.StatusCode.DEADLINE_EXCEEDED
    return grpc.StatusCode[statuses.grpc_status(error)]
