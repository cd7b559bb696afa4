"""The gRPC messages of inference."""

from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

from ...core.convert import to_tensor
from ...core.datatypes import BYTES
from ...core.names import brief
from ...core.tensor import from_array
from ..calls import Answer, Call, refuse_shared_memory

#: The field that holds each datatype's elements, if they are not sent as raw bytes.
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    BYTES: "bytes_contents",
}
_WANTS_EMPTY_FINAL = "triton_enable_empty_final_response"


def decode(call: Call, request: Any) -> bool:
    """Fill in the call. Returns whether a stream's end is to be sent even if it is empty."""
    if request.id:
        call.options["request_id"] = request.id
    parameters = plain_parameters(request.parameters)
    wants_empty_final = bool(parameters.pop(_WANTS_EMPTY_FINAL, False))
    call.set_parameters(parameters)

    raw = request.raw_input_contents
    for item in request.inputs:
        refuse_shared_memory(item.parameters)
    if raw and len(raw) != len(request.inputs):
        raise call.invalid(f"there are {len(request.inputs)} inputs but {len(raw)} raw contents")
    for position, item in enumerate(request.inputs):
        if raw and item.HasField("contents") and item.contents.ListFields():
            raise call.invalid(f"input {brief(item.name)} has both contents and raw contents")
        data = raw[position] if raw else _typed_contents(call, item)
        call.add_input(item.name, item.datatype, tuple(item.shape), data)
    for item in request.outputs:
        call.add_output(item.name, plain_parameters(item.parameters))
    return wants_empty_final


def encode(answer: Answer, response: Any = None) -> Any:
    """A `ModelInferResponse`: the one that is given, filled in, or else a new one."""
    response = service_pb2.ModelInferResponse() if response is None else response
    response.model_name, response.model_version = answer.model, answer.version
    response.id = answer.id
    for name, tensor in answer.outputs.items():
        response.outputs.add(name=name, datatype=tensor.datatype, shape=tensor.shape)
        response.raw_output_contents.append(tensor.data)
    for name, value in answer.parameters.items():
        setattr(response.parameters[name], _parameter_field(value), value)
    return response


def metadata(context: Any) -> dict[str, Any]:
    return dict(iter(context.invocation_metadata()))


def plain_parameters(parameters: Any) -> dict[str, Any]:
    return {
        name: getattr(parameter, choice)
        for name, parameter in parameters.items()
        if (choice := parameter.WhichOneof("parameter_choice"))
    }


def _parameter_field(value: object) -> str:
    if isinstance(value, bool):
        return "bool_param"
    if isinstance(value, int):
        return "int64_param" if value < 2**63 else "uint64_param"
    return "double_param" if isinstance(value, float) else "string_param"


def _typed_contents(call: Call, item: Any) -> bytes:
    expected = _CONTENTS.get(item.datatype)
    try:
        for field, _ in item.contents.ListFields():
            if field.name != expected:
                raise ValueError(
                    f"is {brief(item.datatype)}, so it goes in {expected or 'raw_input_contents'} "
                    f"and not in {field.name}"
                )
        if expected is None:
            return b""
        elements = list(getattr(item.contents, expected))
        if item.datatype == BYTES:
            return from_array(np.fromiter(elements, object, len(elements))).data
        return to_tensor(elements, item.datatype).data
    except ValueError as error:
        raise call.invalid(f"input {brief(item.name)} {error}") from None
