"""Server reflection, by which tools such as grpcurl learn the services with no `.proto` file."""

from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto

from ...core.errors import Unavailable
from ...core.names import brief
from .framing import Code
from .rpc import Rpc
from .schemas import HEALTH, INFERENCE, POOL, REFLECTIONS, message_class

_Question = message_class("grpc.reflection.v1.ServerReflectionRequest")
_Description = message_class("grpc.reflection.v1.ServerReflectionResponse")


class Reflection(Rpc):
    """Answers each question as it comes."""

    def on_message(self, message: memoryview) -> None:
        question = _Question.FromString(bytes(message))
        try:
            found = _look_up(question)
        except KeyError as error:
            problem = {"error_code": Code.NOT_FOUND, "error_message": brief(error.args[0])}
            found = {"error_response": problem}
        answer = _Description(valid_host=question.host, original_request=question, **found)
        self.send([answer.SerializeToString()])
        if not self.has_room():
            self.pause()

    def on_last_message(self) -> None:
        self.send_status()

    def drained(self) -> None:
        self.resume()

    def wind_down(self) -> None:
        self.fail(Unavailable("the gateway is stopping"))


def _look_up(question: Any) -> dict[str, Any]:
    """The field of the response that answers. Raises `KeyError`."""
    match question.WhichOneof("message_request"):
        case "list_services":
            names = (INFERENCE, HEALTH, *REFLECTIONS)
            return {"list_services_response": {"service": [{"name": name} for name in names]}}
        case "file_by_filename":
            return _with_imports(POOL.FindFileByName(question.file_by_filename))
        case "file_containing_symbol":
            return _with_imports(_file_of(question.file_containing_symbol))
        case "all_extension_numbers_of_type":
            name = POOL.FindMessageTypeByName(question.all_extension_numbers_of_type).full_name
            return {"all_extension_numbers_response": {"base_type_name": name}}
    raise KeyError("no message here has extensions")


def _file_of(symbol: str) -> Any:
    try:
        return POOL.FindFileContainingSymbol(symbol)
    except KeyError:  # The pool does not count a method as a symbol.
        return POOL.FindMethodByName(symbol).containing_service.file


def _with_imports(file: Any) -> dict[str, Any]:
    """No file that is imported here imports another."""
    serialized = []
    for each in (file, *file.dependencies):
        each.CopyToProto(description := FileDescriptorProto())
        serialized.append(description.SerializeToString())
    return {"file_descriptor_response": {"file_descriptor_proto": serialized}}
