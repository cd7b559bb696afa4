"""The gRPC messages of inference.

A request's id and tensor bytes differ each time, while the rest of it repeats. So those two are cut
out here, and protobuf parses only the rest, once. A response is put together in the same way, since
serialized messages merge when they are joined.
"""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from msgspec import Struct
from tritonclient.grpc import service_pb2 as pb

from ...core.datatypes import BYTES, numpy_dtype
from ...core.elements import pack_elements
from ...core.names import brief
from ...core.shapes import Shape
from ...core.tensor import Tensor, checked_tensor
from ..calls import MAX_ID_LENGTH, MAX_ITEMS, Answer, Call
from ..shared_memory import PLACEMENT, REGION
from ..statuses import TooLarge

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
_OUTPUT_PARAMETERS = ("classification", *PLACEMENT)
#: Triton's C++ client sends these unsigned numbers as `int64_param`, so a large one is negative.
_UNSIGNED = frozenset({"sequence_id", "timeout"})
_WANTS_EMPTY_FINAL = "triton_enable_empty_final_response"
_IS_FINAL = "triton_final_response"

# Protobuf's wire types.
_VARINT = 0
_DELIMITED = 2
#: The bytes in a field of each fixed-size wire type.
_FIXED_SIZES = {1: 8, 5: 4}

# A field's key is its number, followed by three bits for its wire type.
_ID_KEY = 3 << 3 | _DELIMITED  # `id`, in both ModelInferRequest and ModelInferResponse
_RAW_INPUT_KEY = 7 << 3 | _DELIMITED  # ModelInferRequest.raw_input_contents
_RAW_OUTPUT_KEY = 6 << 3 | _DELIMITED  # ModelInferResponse.raw_output_contents
_STREAMED_RESPONSE_KEY = 2 << 3 | _DELIMITED  # ModelStreamInferResponse.infer_response

#: The most top-level fields that are read of a request: enough for `MAX_ITEMS` each of parameters,
#: inputs, raw contents and outputs, with room to spare for the rest.
_MAX_FIELDS = 5 * MAX_ITEMS
#: A shape is cut off at this length, which is still over `MAX_RANK` and so is refused later.
_MAX_READ_RANK = 64
#: An outline is cached only if its serialized form is no longer than this.
_MAX_CACHED_BYTES = 2048


class _InputOutline(Struct, gc=False):
    name: str
    datatype: str
    shape: Shape
    #: The tensor's parameters, if they place it in shared memory.
    placement: dict[str, Any] | None
    #: An `InferTensorContents`, and the names of those of its fields that have elements.
    contents: Any
    filled: list[str]


class Outline(Struct, gc=False):
    """All of a request but its id and its raw contents. Requests share it, so none may alter it."""

    model: str
    version: str
    parameters: dict[str, Any]
    #: A stream's end is to be sent even if it is empty.
    wants_empty_final: bool
    inputs: list[_InputOutline]
    #: How many of the inputs have their data in the message, and not in shared memory.
    inline_inputs: int
    #: Each requested output's name and parameters.
    outputs: list[tuple[str, dict[str, Any]]]


class ParsedRequest(Struct, gc=False):
    id: str
    raw_contents: list[memoryview]
    outline: Outline
    #: False if the message has more than `_MAX_FIELDS` fields, and the rest were not read.
    is_whole: bool


def parse(message: memoryview) -> ParsedRequest:
    """Reads a `ModelInferRequest`. Raises `DecodeError`, and leaves other faults to `decode`."""
    request_id = ""
    raw_contents = []
    # The stretches of the message between the fields that are cut out, and where the next starts.
    kept, kept_from = [], 0
    position, size = 0, len(message)
    try:
        for _ in range(_MAX_FIELDS):
            if position >= size:
                break
            start = position
            key, length = message[position], message[position + 1]
            # The usual case: a delimited field whose key and length are varints of one byte each.
            # 0x80 is a varint's continuation bit, and 0x07 is the key's wire type.
            if key & 0x87 == _DELIMITED and length < 0x80:
                position += 2
            else:
                key, position, length = _field_at(message, position)
            content, position = position, position + length
            if key == _RAW_INPUT_KEY:
                raw_contents.append(message[content:position])
            elif key == _ID_KEY:
                request_id = str(message[content:position], "utf-8")
            else:
                continue
            kept.append(message[kept_from:start])
            kept_from = position
    except IndexError:
        position = size + 1  # The message ends inside a key or a length, which is reported below.
    except UnicodeDecodeError:
        raise DecodeError("its id is not UTF-8") from None
    if position > size:
        raise DecodeError("it ends in the middle of a field")
    rest = b"".join([*kept, message[kept_from:position]])
    outline = _cached_outline(rest) if len(rest) <= _MAX_CACHED_BYTES else _outline(rest)
    return ParsedRequest(request_id, raw_contents, outline, position == size)


def decode(call: Call, request: ParsedRequest) -> None:
    """Fill in the call."""
    outline, raw = request.outline, request.raw_contents
    if not request.is_whole:
        raise call.too_many("parameters, inputs or outputs")
    if request.id:
        call.set_id(request.id)
    if outline.parameters:
        call.set_parameters(dict(outline.parameters))
    if raw and len(raw) != outline.inline_inputs:
        raise call.invalid(f"there are {outline.inline_inputs} inputs but {len(raw)} raw contents")
    position = 0
    for item in outline.inputs:
        if item.filled and (raw or item.placement):
            other = "a shared memory region" if item.placement else "raw contents"
            raise call.invalid(f"input {brief(item.name)} has both contents and {other}")
        if item.placement:
            call.add_shared_input(item.name, item.datatype, item.shape, item.placement)
        elif raw:
            call.add_input(item.name, item.datatype, item.shape, raw[position])
            position += 1
        else:
            call.add_input(item.name, item.datatype, item.shape, item, _typed_tensor)
    for name, parameters in outline.outputs:
        call.add_output(name, parameters)


def encode(answer: Answer) -> list[bytes]:
    """The parts of a `ModelInferResponse`."""
    parts = [_model_fields(answer.model, answer.version)]
    if answer.id:
        text = answer.id.encode()
        parts += _field_start(_ID_KEY, len(text)), text
    for name, value in answer.parameters.items():
        is_small = type(value) is bool or type(value) is int
        parts.append((_cached_parameter if is_small else _parameter_field)(name, value))
    for name, (datatype, shape, data) in answer.outputs.items():
        if name in answer.shared:
            data = b""  # Not left out, so that the other outputs' contents keep their places.
        parts += (
            _output_field(name, datatype, shape),
            _field_start(_RAW_OUTPUT_KEY, len(data)),
            data,
        )
    return parts


def encode_streamed(answer: Answer) -> list[bytes]:
    """The parts of a `ModelStreamInferResponse`."""
    parts = [*encode(answer), _cached_parameter(_IS_FINAL, answer.final)]
    return [_field_start(_STREAMED_RESPONSE_KEY, sum(map(len, parts))), *parts]


def encode_streamed_error(request_id: str, text: str, is_final: bool) -> list[bytes]:
    message = pb.ModelStreamInferResponse(error_message=text)
    message.infer_response.id = request_id[:MAX_ID_LENGTH]
    message.infer_response.parameters[_IS_FINAL].bool_param = is_final
    return [message.SerializeToString()]


def plain_parameters(parameters: Any) -> dict[str, Any]:
    """A protobuf map of parameters as a dict of Python values. Raises `TooLarge`."""
    if len(parameters) > MAX_ITEMS:
        raise TooLarge(f"the request has more than {MAX_ITEMS:,} parameters")
    return _plain_values(parameters, parameters)


def _plain_values(parameters: Any, names: Iterable[str]) -> dict[str, Any]:
    """Those of the named parameters that are there, and have a value."""
    return {
        name: getattr(parameters[name], choice)
        for name in names
        if name in parameters and (choice := parameters[name].WhichOneof("parameter_choice"))
    }


def _field_at(message: memoryview, position: int) -> tuple[int, int, int]:
    """A field's key, where its content starts, and the content's length."""
    key, position = _varint_at(message, position)
    if (wire_type := key & 7) in _FIXED_SIZES:
        return key, position, _FIXED_SIZES[wire_type]
    number, end = _varint_at(message, position)
    if wire_type == _VARINT:
        return key, position, end - position
    if wire_type != _DELIMITED:
        raise DecodeError(f"it has a field of the wire type {wire_type}")
    return key, end, number


def _varint_at(message: memoryview, position: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for count in range(10):
        byte = message[position + count]
        number |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return number, position + count + 1
    raise DecodeError("it has a number of more than ten bytes")


def _outline(serialized: bytes) -> Outline:
    request = pb.ModelInferRequest.FromString(serialized)
    parameters = _plain_values(request.parameters, request.parameters)
    for name in _UNSIGNED & parameters.keys():
        if type(number := parameters[name]) is int:
            parameters[name] = number % 2**64
    wants_empty_final = bool(parameters.pop(_WANTS_EMPTY_FINAL, False))
    inputs = [
        _InputOutline(
            item.name,
            item.datatype,
            tuple(item.shape[:_MAX_READ_RANK]),
            _plain_values(item.parameters, PLACEMENT) if REGION in item.parameters else None,
            item.contents,
            [field.name for field, _ in item.contents.ListFields()],
        )
        for item in request.inputs
    ]
    return Outline(
        request.model_name,
        request.model_version,
        parameters,
        wants_empty_final,
        inputs,
        sum(item.placement is None for item in inputs),
        [
            (item.name, _plain_values(item.parameters, _OUTPUT_PARAMETERS))
            for item in request.outputs
        ],
    )


_cached_outline = functools.lru_cache(maxsize=1024)(_outline)


def _typed_tensor(datatype: str, shape: Shape, item: _InputOutline) -> Tensor:
    """An input's tensor from its typed `contents`, such as `fp32_contents`. Raises `ValueError`."""
    expected = _CONTENTS.get(datatype)
    for field in item.filled:
        if field != expected:
            raise ValueError(
                f"is {brief(datatype)}, so it goes in {expected or 'raw_input_contents'} "
                f"and not in {field}"
            )
    data = _tensor_bytes(item.contents, datatype) if item.filled else b""
    return checked_tensor(datatype, shape, data)


def _tensor_bytes(contents: Any, datatype: str) -> bytes:
    """A tensor's data, from an `InferTensorContents` that fills only this datatype's field."""
    elements = getattr(contents, _CONTENTS[datatype])
    if datatype == BYTES:
        return pack_elements(elements)
    dtype = numpy_dtype(datatype)
    if dtype.kind == "f":
        # Serialized, the field is a key, a length, and then the floats just as a tensor has them.
        contents.DiscardUnknownFields()
        packed: bytes = contents.SerializeToString()
        return packed[-len(elements) * dtype.itemsize :]
    wide = np.asarray(elements, np.int64 if dtype.kind == "i" else np.uint64)
    narrow = wide.astype(dtype)
    if (is_changed := narrow != wide).any():
        bounds = np.iinfo(dtype)
        raise ValueError(
            f"holds {wide[is_changed][0]}, outside {datatype}'s {bounds.min} to {bounds.max}"
        )
    return narrow.tobytes()


@functools.lru_cache(maxsize=4096)
def _field_start(key: int, length: int) -> bytes:
    """What comes before a delimited field's content: its one-byte key, and its length's varint."""
    start = [key]
    while length >= 0x80:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*start, length])


@functools.lru_cache(maxsize=1024)
def _model_fields(model: str, version: str) -> bytes:
    return _response_fields(model_name=model, model_version=version)


@functools.lru_cache(maxsize=4096)
def _output_field(name: str, datatype: str, shape: Shape) -> bytes:
    return _response_fields(outputs=[{"name": name, "datatype": datatype, "shape": shape}])


def _parameter_field(name: str, value: object) -> bytes:
    if isinstance(value, bool):
        choice = "bool_param"
    elif isinstance(value, int):
        choice = "int64_param" if value < 2**63 else "uint64_param"
    else:
        choice = "double_param" if isinstance(value, float) else "string_param"
    return _response_fields(parameters={name: pb.InferParameter(**{choice: value})})


_cached_parameter = functools.lru_cache(maxsize=1024, typed=True)(_parameter_field)


def _response_fields(**fields: object) -> bytes:
    serialized: bytes = pb.ModelInferResponse(**fields).SerializeToString()
    return serialized
