"""The calls of KServe's `GRPCInferenceService` that run no model."""

from collections.abc import Awaitable, Callable
from typing import Any

from google.protobuf import json_format
from tritonclient.grpc import service_pb2 as pb

from ...core.errors import NotFound
from ...core.names import brief
from ...repository.schema import from_document
from ..admin import Admin
from .codec import plain_parameters
from .rpc import RpcConnection, UnaryRpc


class SimpleRpc(UnaryRpc):
    """A unary call whose coroutine, `run`, takes the request message and returns the response."""

    def __init__(
        self,
        request_class: Any,
        run: Callable[[Any], Awaitable[Any]],
        connection: RpcConnection,
        stream_id: int,
    ) -> None:
        super().__init__(connection, stream_id)
        self._request_class = request_class
        self._run = run

    def on_request(self, message: memoryview) -> None:
        self.spawn(self._answer(self._request_class.FromString(bytes(message))))

    async def _answer(self, request: Any) -> None:
        # Any caller may read the log and trace settings, but only an operator may change them.
        if isinstance(request, pb.LogSettingsRequest | pb.TraceSettingRequest) and request.settings:
            self.caller.require_operator()
        self.send([(await self._run(request)).SerializeToString()], ends_call=True)


class AdminMethods:
    """Translates between protobuf messages and `Admin`'s calls.

    Each method has the name of the RPC that it serves, by which `GrpcService` finds it.
    """

    def __init__(self, admin: Admin) -> None:
        self._admin, self._regions = admin, admin.regions

    async def ServerLive(self, request: Any) -> Any:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, request: Any) -> Any:
        return pb.ServerReadyResponse(ready=await self._admin.server_obstacle() is None)

    async def ModelReady(self, request: Any) -> Any:
        obstacle = await self._admin.model_obstacle(request.name, request.version)
        return pb.ModelReadyResponse(ready=obstacle is None)

    async def ServerMetadata(self, request: Any) -> Any:
        return pb.ServerMetadataResponse(**self._admin.server_metadata)

    async def ModelMetadata(self, request: Any) -> Any:
        return pb.ModelMetadataResponse(**await self._admin.metadata(request.name, request.version))

    async def ModelConfig(self, request: Any) -> Any:
        config = await self._admin.config(request.name, request.version)
        # Copy by way of bytes, so that fields unknown to an older tritonclient are still sent.
        response = pb.ModelConfigResponse()
        response.config.MergeFromString(from_document(config.document).SerializeToString())
        return response

    async def ModelStatistics(self, request: Any) -> Any:
        report = await self._admin.statistics(request.name, request.version)
        for model in report["model_stats"]:  # Protobuf 4 takes no dict as a map's value.
            by_index = model["response_stats"]
            by_index.update({i: pb.InferResponseStatistics(**by_index[i]) for i in by_index})
        return pb.ModelStatisticsResponse(**report)

    async def RepositoryIndex(self, request: Any) -> Any:
        return pb.RepositoryIndexResponse(models=await self._admin.index(request.ready))

    async def RepositoryModelLoad(self, request: Any) -> Any:
        await self._admin.load(request.model_name, plain_parameters(request.parameters))
        return pb.RepositoryModelLoadResponse()

    async def RepositoryModelUnload(self, request: Any) -> Any:
        parameters = plain_parameters(request.parameters)
        await self._admin.unload(request.model_name, parameters)
        return pb.RepositoryModelUnloadResponse()

    async def LogSettings(self, request: Any) -> Any:
        settings = await self._admin.settings.log(plain_parameters(request.settings))
        fields = {bool: "bool_param", int: "uint32_param", str: "string_param"}
        values = {name: {fields[type(value)]: value} for name, value in settings.items()}
        return json_format.ParseDict({"settings": values}, pb.LogSettingsResponse())

    async def TraceSetting(self, request: Any) -> Any:
        """Over gRPC each trace setting is a list of strings, and an empty list clears it."""
        given = {name: list(setting.value) for name, setting in request.settings.items()}
        changes = {
            name: values[0] if len(values) == 1 and name != "trace_level" else values or None
            for name, values in given.items()
        }
        settings = await self._admin.settings.trace(request.model_name, changes)
        lists = {n: {"value": v if isinstance(v, list) else [v]} for n, v in settings.items()}
        return json_format.ParseDict({"settings": lists}, pb.TraceSettingResponse())

    async def SystemSharedMemoryStatus(self, request: Any) -> Any:
        regions = {region["name"]: region for region in self._regions.status(request.name)}
        return json_format.ParseDict({"regions": regions}, pb.SystemSharedMemoryStatusResponse())

    async def SystemSharedMemoryRegister(self, request: Any) -> Any:
        self._regions.register(request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    async def SystemSharedMemoryUnregister(self, request: Any) -> Any:
        self._regions.unregister(request.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    # No CUDA region can be registered. But Triton's clients clear both kinds before they begin.

    async def CudaSharedMemoryStatus(self, request: Any) -> Any:
        self._regions.check_allowed()
        if request.name:
            raise NotFound(f"Unable to find cuda shared memory region {brief(request.name)}")
        return pb.CudaSharedMemoryStatusResponse()

    async def CudaSharedMemoryUnregister(self, request: Any) -> Any:
        self._regions.check_allowed()
        return pb.CudaSharedMemoryUnregisterResponse()
