"""The messages of gRPC's standard health and reflection services, and a pool of all that we serve.

They are built here, because the packages that ship them (grpcio-health-checking and
grpcio-reflection) require a newer protobuf than tritonclient allows.
"""

from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from tritonclient.grpc import service_pb2

from ...repository.schema import MODEL_CONFIG_FILE

INFERENCE = "inference.GRPCInferenceService"
HEALTH = "grpc.health.v1.Health"
#: Two names for one protocol. Older tools know only the second.
_REFLECTION_PACKAGES = ("grpc.reflection.v1", "grpc.reflection.v1alpha")
REFLECTIONS = tuple(f"{package}.ServerReflection" for package in _REFLECTION_PACKAGES)
HEALTH_STATUSES = ("UNKNOWN", "SERVING", "NOT_SERVING", "SERVICE_UNKNOWN")

# Each message's fields, as "[repeated|oneof] TYPE NAME NUMBER". A message has at most one oneof.
_HEALTH_MESSAGES = {
    "HealthCheckRequest": ["string service 1"],
    "HealthCheckResponse": ["ServingStatus status 1"],
}
_REFLECTION_MESSAGES = {
    "ServerReflectionRequest": [
        "string host 1",
        "oneof string file_by_filename 3",
        "oneof string file_containing_symbol 4",
        "oneof ExtensionRequest file_containing_extension 5",
        "oneof string all_extension_numbers_of_type 6",
        "oneof string list_services 7",
    ],
    "ExtensionRequest": ["string containing_type 1", "int32 extension_number 2"],
    "ServerReflectionResponse": [
        "string valid_host 1",
        "ServerReflectionRequest original_request 2",
        "oneof FileDescriptorResponse file_descriptor_response 4",
        "oneof ExtensionNumberResponse all_extension_numbers_response 5",
        "oneof ListServiceResponse list_services_response 6",
        "oneof ErrorResponse error_response 7",
    ],
    "FileDescriptorResponse": ["repeated bytes file_descriptor_proto 1"],
    "ExtensionNumberResponse": ["string base_type_name 1", "repeated int32 extension_number 2"],
    "ListServiceResponse": ["repeated ServiceResponse service 1"],
    "ServiceResponse": ["string name 1"],
    "ErrorResponse": ["int32 error_code 1", "string error_message 2"],
}


def _file(package: str, name: str, messages: dict[str, list[str]]) -> FileDescriptorProto:
    path = f"{package.replace('.', '/')}/{name}.proto"
    file = FileDescriptorProto(name=path, package=package, syntax="proto3")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for *marks, kind, field_name, number in map(str.split, fields):
            label = "LABEL_REPEATED" if "repeated" in marks else "LABEL_OPTIONAL"
            field = message.field.add(name=field_name, number=int(number), label=label)
            if kind.islower():  # A scalar type, and not the name of a message or an enum.
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type_name = kind
            if "oneof" in marks:
                field.oneof_index = 0
        if any(field.HasField("oneof_index") for field in message.field):
            is_request = message_name.endswith("Request")
            message.oneof_decl.add(name="message_request" if is_request else "message_response")
    return file


def _health_file() -> FileDescriptorProto:
    file = _file("grpc.health.v1", "health", _HEALTH_MESSAGES)
    _, response = file.message_type
    statuses = response.enum_type.add(name="ServingStatus")
    for number, name in enumerate(HEALTH_STATUSES):
        statuses.value.add(name=name, number=number)
    methods = file.service.add(name="Health").method
    types = {"input_type": "HealthCheckRequest", "output_type": "HealthCheckResponse"}
    methods.add(name="Check", **types)
    methods.add(name="Watch", server_streaming=True, **types)
    return file


def _reflection_file(package: str) -> FileDescriptorProto:
    file = _file(package, "reflection", _REFLECTION_MESSAGES)
    file.service.add(name="ServerReflection").method.add(
        name="ServerReflectionInfo",
        input_type="ServerReflectionRequest",
        output_type="ServerReflectionResponse",
        client_streaming=True,
        server_streaming=True,
    )
    return file


def _pool() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(MODEL_CONFIG_FILE.SerializeToString())
    pool.AddSerializedFile(service_pb2.DESCRIPTOR.serialized_pb)
    for file in (_health_file(), *map(_reflection_file, _REFLECTION_PACKAGES)):
        pool.AddSerializedFile(file.SerializeToString())
    return pool


POOL = _pool()


def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(name))
