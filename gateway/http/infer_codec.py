"""The bodies of `/infer`: JSON, followed by the bytes of the tensors that are sent as binary."""

import contextlib
import math
import struct
from typing import Annotated, Any, TypeAlias

from msgspec import Meta, Struct, field

from ...core.datatypes import BYTES, ITEM_SIZES
from ...core.errors import InvalidRequest
from ...core.names import brief
from ...core.shapes import ANY, Shape
from ...core.tensor import Tensor, as_tensor, typed_data_size
from ..calls import Answer, Call
from ..shared_memory import REGION
from .json_tensors import data_from_json, flatten, tensor_to_json
from .json_values import ObjectReader, dump, member, plain

#: The most bytes of a job's inputs that `describe_inputs` writes out as JSON.
_SHOWN_BYTES = 2**20
#: PHP and R write an empty map as `[]`, and Triton accepts that for a tensor's parameters.
_TensorParameters: TypeAlias = dict[str, Any] | tuple[()] | None


class Encoding(Struct, gc=False):
    """Which outputs are to be sent as binary."""

    default: bool = False
    outputs: dict[str, bool] = field(default_factory=dict)


class _JsonInput(Struct, gc=False):
    name: str
    #: `Call.add_input` checks the shape and the datatype further.
    shape: tuple[Annotated[int, Meta(le=2**63 - 1)], ...]
    datatype: str
    parameters: _TensorParameters = None
    data: list[Any] | None = None


class _JsonOutput(Struct, gc=False):
    name: str
    parameters: _TensorParameters = None


class _JsonRequest(Struct, gc=False):
    id: str | None = None
    parameters: dict[str, Any] | None = None
    inputs: list[_JsonInput] | None = None
    outputs: list[_JsonOutput] | None = None


class _AnsweredTensor(Struct, gc=False, omit_defaults=True):
    name: str
    datatype: str
    shape: Shape
    parameters: dict[str, int] | None = None
    data: list[Any] | None = None


class _JsonResponse(Struct, gc=False, omit_defaults=True):
    id: str = ""
    status: str | None = None
    model_name: str | None = None
    model_version: str | None = None
    parameters: dict[str, object] | None = None
    outputs: list[_AnsweredTensor] | None = None


_reader = ObjectReader(_JsonRequest)


def decode(call: Call, body: bytes | dict[str, Any], binary: bytes) -> Encoding:
    """Fill in the call from a body's JSON, which may be parsed already, and the data after it."""
    request = _reader.read(body) if isinstance(body, bytes) else _reader.convert(body)
    encoding = Encoding()
    if request.id:
        call.set_id(request.id)
    if parameters := request.parameters:
        encoding.default = member(parameters, "binary_data_output", False)
        parameters.pop("binary_data_output", None)
        if parameters:
            call.set_parameters(parameters)

    if request.inputs is None:
        raise InvalidRequest("'inputs' must be an array, but is missing")
    position = 0
    for item in request.inputs:
        position = _decode_input(call, item, binary, position)
    if position < len(binary):
        raise call.invalid(
            f"the body ends with {len(binary) - position} bytes "
            "that no binary_data_size accounts for"
        )
    for output in request.outputs or ():
        output_parameters = output.parameters or {}
        call.add_output(output.name, output_parameters)
        encoding.outputs[output.name] = member(output_parameters, "binary_data", encoding.default)
    return encoding


def encode(answer: Answer, encoding: Encoding, status: str | None = None) -> list[bytes]:
    """The JSON, and then the bytes of each binary output. Only a job has a `status`."""
    outputs = []
    parts = [b""]  # The first is a placeholder for the JSON.
    for name, tensor in answer.outputs.items():
        output = _AnsweredTensor(name, tensor.datatype, tensor.shape)
        outputs.append(output)
        if name in answer.shared:
            continue
        if encoding.outputs.get(name, encoding.default):
            output.parameters = {"binary_data_size": len(tensor.data)}
            parts.append(tensor.data)
        else:
            output.data = tensor_to_json(name, tensor)
    response = _JsonResponse(answer.id, status, answer.model, answer.version, None, outputs)
    if answer.parameters:
        response.parameters = {name: plain(value) for name, value in answer.parameters.items()}
    parts[0] = dump(response)
    return parts


def describe_inputs(inputs: dict[str, Tensor], is_binary: bool) -> tuple[object, list[bytes]]:
    """A stored request's `inputs` as JSON, and if `is_binary`, their data as separate parts.

    Otherwise the data is in the JSON, unless it is too large, or is BYTES that are not UTF-8.
    """
    items, parts = [], []
    room = _SHOWN_BYTES
    for name, tensor in inputs.items():
        items.append(item := _AnsweredTensor(name, tensor.datatype, tensor.shape))
        if is_binary:
            item.parameters = {"binary_data_size": len(tensor.data)}
            parts.append(tensor.data)
        elif len(tensor.data) <= room:
            room -= len(tensor.data)
            with contextlib.suppress(InvalidRequest):
                item.data = tensor_to_json(name, tensor)
    return items, parts


def _decode_input(call: Call, item: _JsonInput, binary: bytes, position: int) -> int:
    """Add an input from shared memory, JSON or `binary[position:]`. Returns the next position."""
    name, datatype, shape = item.name, item.datatype, item.shape
    size = None
    if item.parameters:
        size = item.parameters.get("binary_data_size")
        if REGION in item.parameters:
            if size is not None or item.data is not None:
                raise call.invalid(f"input {brief(name)} has both a {REGION} and data of its own")
            call.add_shared_input(name, datatype, shape, item.parameters)
            return position
    if size is None:
        if item.data is None and 0 not in shape:  # Go writes an empty slice as null.
            raise call.invalid(f"input {brief(name)} has neither data nor binary_data_size")
        call.add_input(name, datatype, shape, item.data or [], _json_tensor)
        return position
    if item.data is not None:
        raise call.invalid(f"input {brief(name)} has both data and binary_data_size")
    if type(size) is not int or not 0 <= size <= len(binary) - position:
        raise call.invalid(
            f"input {brief(name)} has a binary_data_size of {brief(size)}, but "
            f"{len(binary) - position} bytes are left after Inference-Header-Content-Length"
        )
    call.add_input(name, datatype, shape, binary[position : position + size])
    return position + size


def _json_tensor(datatype: str, shape: Shape, nested: list[Any]) -> Tensor:
    needed = typed_data_size(datatype, shape) // ITEM_SIZES[datatype]
    _, elements = flatten(nested)
    data = data_from_json(elements, datatype)
    if len(elements) != needed:
        raise ValueError(f"has {len(elements)} elements but its shape {list(shape)} needs {needed}")
    return as_tensor((datatype, shape, data))


def decode_raw(call: Call, body: bytes) -> Encoding:
    """Fill in the call from a body with no JSON, which is the one input's bytes."""
    if len(call.config.inputs) != 1:
        raise call.invalid(f"a raw request fills one input, but it has {len(call.config.inputs)}")
    [spec] = call.config.inputs.values()
    fixed = math.prod(size for size in spec.dims if size != ANY)
    if spec.datatype == BYTES:
        if fixed != 1:
            raise call.invalid(f"a raw request is one BYTES element, but {spec.name!r} has {fixed}")
        dims = (1,) * len(spec.dims)
        body = struct.pack("<I", len(body)) + body  # A BYTES element starts with its length.
    else:
        if spec.dims.count(ANY) > 1:
            raise call.invalid(
                f"a raw request cannot give the shape of {spec.name!r}, which has more than one -1"
            )
        free, rest = divmod(len(body), fixed * ITEM_SIZES[spec.datatype])
        if rest or (ANY not in spec.dims and free != 1):
            raise call.invalid(
                f"a raw request of {len(body)} bytes does not fit input {spec.name!r}, "
                f"which is {spec.datatype} {list(spec.dims)}"
            )
        dims = tuple(free if size == ANY else size for size in spec.dims)
    call.add_input(spec.name, spec.datatype, (1, *dims) if spec.batched else dims, body)
    return Encoding(default=True)
