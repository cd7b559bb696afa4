"""The bodies of `/infer`: JSON, followed by the bytes of the tensors that are sent as binary."""

import math
import struct
from typing import Any

from msgspec import Struct, field

from ...core.datatypes import BYTES, ITEM_SIZES
from ...core.names import brief
from ...core.shapes import ANY
from ...core.tensor import from_array
from ..calls import Answer, Call, refuse_shared_memory
from .json_values import (
    array_from_json,
    dump,
    expect,
    load_object,
    member,
    pack_flat,
    plain,
    tensor_to_json,
)


class Encoding(Struct):
    """Which outputs are to be sent as binary."""

    default: bool = False
    outputs: dict[str, bool] = field(default_factory=dict)


def decode(call: Call, body: bytes, json_size: int | None) -> Encoding:
    """Fill in the call. With a `json_size` of 0, the body is the one input's bytes."""
    if json_size == 0:
        _decode_raw(call, body)
        return Encoding(default=True)
    position = len(body) if json_size is None else json_size
    if position > len(body):
        raise call.invalid(
            f"Inference-Header-Content-Length is {position} but the body has {len(body)} bytes"
        )
    request = load_object(body[:position])
    if request_id := member(request, "id", ""):
        call.options["request_id"] = request_id
    parameters: dict[str, Any] = member(request, "parameters", {})
    encoding = Encoding(member(parameters, "binary_data_output", False))
    parameters.pop("binary_data_output", None)
    call.set_parameters(parameters)

    for item in expect(request.get("inputs"), list, "'inputs'"):
        position = _decode_input(call, expect(item, dict, "each input"), body, position)
    if position < len(body):
        raise call.invalid(
            f"the body ends with {len(body) - position} bytes that no binary_data_size accounts for"
        )
    outputs: list[object] = member(request, "outputs", [])
    for output in outputs:
        item = expect(output, dict, "each output")
        name = expect(item.get("name"), str, "an output's 'name'")
        own: dict[str, Any] = member(item, "parameters", {})
        call.add_output(name, own)
        encoding.outputs[name] = member(own, "binary_data", encoding.default)
    return encoding


def encode(answer: Answer, encoding: Encoding, **more: object) -> tuple[bytes, int | None]:
    """The body, and the size of its JSON if anything follows that."""
    response: dict[str, object] = {"id": answer.id} if answer.id else {}
    response |= more | {"model_name": answer.model, "model_version": answer.version}
    if answer.parameters:
        response["parameters"] = {name: plain(value) for name, value in answer.parameters.items()}
    outputs: list[dict[str, object]] = []
    binary = []
    for name, tensor in answer.outputs.items():
        outputs.append({"name": name, "datatype": tensor.datatype, "shape": tensor.shape})
        if encoding.outputs.get(name, encoding.default):
            outputs[-1]["parameters"] = {"binary_data_size": len(tensor.data)}
            binary.append(tensor.data)
        else:
            outputs[-1]["data"] = tensor_to_json(name, tensor)
    text = dump(response | {"outputs": outputs})
    return (b"".join([text, *binary]), len(text)) if binary else (text, None)


def _decode_input(call: Call, item: dict[str, Any], body: bytes, position: int) -> int:
    """Returns where the next binary input starts."""
    name = expect(item.get("name"), str, "an input's 'name'")
    datatype, shape = item.get("datatype"), tuple(_array(item, "shape"))
    parameters: dict[str, Any] = member(item, "parameters", {})
    refuse_shared_memory(parameters)
    if (size := parameters.get("binary_data_size")) is None:
        data = _array(item, "data")
        try:
            packed = _json_bytes(datatype, shape, data)
        except ValueError as error:
            raise call.invalid(f"input {brief(name)} {error}") from None
        call.add_input(name, datatype, shape, packed)
        return position
    if "data" in item:
        raise call.invalid(f"input {brief(name)} has both data and binary_data_size")
    if type(size) is not int or not 0 <= size <= len(body) - position:
        raise call.invalid(
            f"input {brief(name)} has a binary_data_size of {brief(size)}, but "
            f"{len(body) - position} bytes are left after Inference-Header-Content-Length"
        )
    call.add_input(name, datatype, shape, body[position : position + size])
    return position + size


def _array(item: dict[str, Any], key: str) -> list[Any]:
    if type(value := item.get(key)) is list:
        return value
    return expect(value, list, f"the {key!r} of input {brief(item['name'])}")


def _json_bytes(datatype: object, shape: tuple[Any, ...], data: list[Any]) -> bytes:
    packed = pack_flat(data, datatype)
    array = array_from_json(data, datatype) if packed is None else None
    count = len(data) if array is None else array.size
    # `add_input` has the better message for a shape that is not made of sizes.
    is_shape = len(shape) < 64 and all(type(size) is int and 0 <= size < 2**63 for size in shape)
    if is_shape and count != math.prod(shape):
        raise ValueError(
            f"has {count} elements but its shape {list(shape)} needs {math.prod(shape)}"
        )
    return (packed or b"") if array is None else from_array(array).data


def _decode_raw(call: Call, body: bytes) -> None:
    if len(call.config.inputs) != 1:
        raise call.invalid(f"a raw request fills one input, but it has {len(call.config.inputs)}")
    [spec] = call.config.inputs.values()
    fixed = math.prod(size for size in spec.dims if size != ANY)
    if spec.datatype == BYTES:
        if fixed != 1:
            raise call.invalid(f"a raw request is one BYTES element, but {spec.name!r} has {fixed}")
        dims, body = (1,) * len(spec.dims), struct.pack("<I", len(body)) + body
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
