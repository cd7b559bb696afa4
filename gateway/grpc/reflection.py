"""Server reflection, by which tools such as grpcurl learn the services with no `.proto` file."""

from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto

from ...core.errors import Unavailable
from ...core.names import brief
from .framing import Code
from .rpc import Rpc
from .schemas import HEALTH, INFERENCE, POOL, REFLECTIONS, message_class

_ReflectionRequest = message_class("grpc.reflection.v1.ServerReflectionRequest")
_ReflectionResponse = message_class("grpc.reflection.v1.ServerReflectionResponse")


class Reflection(Rpc):
    """`ServerReflectionInfo`: a stream that answers each request as it comes."""

    def on_message(self, message: memoryview) -> None:
        request = _ReflectionRequest.FromString(bytes(message))
        try:
            found = _look_up(request)
        except KeyError as error:
            problem = {"error_code": Code.NOT_FOUND, "error_message": brief(error.args[0])}
            found = {"error_response": problem}
        answer = _ReflectionResponse(valid_host=request.host, original_request=request, **found)
        self.send([answer.SerializeToString()])
        if not self.has_room():
            self.pause()

    def on_last_message(self) -> None:
        self.send_status()

    def drained(self) -> None:
        self.resume()

    def wind_down(self) -> None:
        self.fail(Unavailable("the gateway is stopping"))


def _look_up(request: Any) -> dict[str, Any]:
    """The response's field that answers the request, by name. Raises `KeyError` if none does."""
    match request.WhichOneof("message_request"):
        case "list_services":
            names = (INFERENCE, HEALTH, *REFLECTIONS)
            return {"list_services_response": {"service": [{"name": name} for name in names]}}
        case "file_by_filename":
            return _with_imports(POOL.FindFileByName(request.file_by_filename))
        case "file_containing_symbol":
            return _with_imports(_file_of(request.file_containing_symbol))
        case "all_extension_numbers_of_type":
            name = POOL.FindMessageTypeByName(request.all_extension_numbers_of_type).full_name
            return {"all_extension_numbers_response": {"base_type_name": name}}
    raise KeyError("no message here has extensions")


def _file_of(symbol: str) -> Any:
    try:
        return POOL.FindFileContainingSymbol(symbol)
    except KeyError:  # The pool does not count a method as a symbol.
        return POOL.FindMethodByName(symbol).containing_service.file


def _with_imports(file: Any) -> dict[str, Any]:
    """A file's descriptor, with its imports'. In `POOL`, no import has imports of its own."""
    serialized = []
    for each in (file, *file.dependencies):
        each.CopyToProto(description := FileDescriptorProto())
        serialized.append(description.SerializeToString())
    return {"file_descriptor_response": {"file_descriptor_proto": serialized}}
