"""The bodies of `/generate`: one flat JSON object, whose members are inputs or parameters."""

import math
from typing import Any

from ...core.config import TensorSpec
from ...core.names import brief
from ...core.shapes import ANY, Shape, fits
from ..calls import MAX_ITEMS, SEQUENCE_PARAMETERS, Answer, Call
from .json_tensors import data_from_json, flatten, tensor_to_json
from .json_values import dump, load_object, member, plain


def decode(call: Call, body: bytes) -> None:
    decode_members(call, load_object(body))


def decode_members(call: Call, members: dict[str, Any]) -> None:
    """Fill in the call. A model's input named `id` or `parameters` takes that member over."""
    specs = call.config.inputs
    if "id" not in specs:
        if request_id := member(members, "id", ""):
            call.set_id(request_id)
        members.pop("id", None)
    nested: dict[str, Any] = {}
    if "parameters" not in specs:
        nested = member(members, "parameters", {})
        members.pop("parameters", None)

    if len(members) + len(nested) > MAX_ITEMS + len(specs):
        raise call.too_many("parameters")
    parameters = {}
    for name, value in [*members.items(), *nested.items()]:
        if spec := specs.get(name):
            _add_input(call, spec, value)
        elif name in SEQUENCE_PARAMETERS and call.config.stateful:
            call.options[name] = value
        elif isinstance(value, list | dict):
            raise call.invalid(
                f"{brief(name)} is not an input, and a parameter must be a string, a number or "
                f"a boolean; the inputs are {', '.join(specs)}"
            )
        elif value is not None:
            parameters[name] = value
    call.options["parameters"] = parameters


def encode(answer: Answer, status: str | None = None) -> bytes:
    """The response's JSON. An output of one element is that element, and any other a flat list.

    Only a job has a `status`. In a job's response, an output or parameter that is named `status`
    or `id` gets the prefix `output_`, so that it does not hide the job's own.
    """
    response = {name: plain(value) for name, value in answer.parameters.items()}
    for name, tensor in answer.outputs.items():
        values = tensor_to_json(name, tensor)
        response[name] = values[0] if len(values) == 1 else values
    metadata = {"id": answer.id} if answer.id else {}
    if status is not None:
        metadata["status"] = status
        for name in metadata.keys() & response.keys():
            free = name
            while free in response:
                free = f"output_{free}"
            response[free] = response.pop(name)
    metadata |= {"model_name": answer.model, "model_version": answer.version}
    return dump(metadata | response)


def _add_input(call: Call, spec: TensorSpec, value: object) -> None:
    try:
        shape, elements = flatten(value if type(value) is list else [value])
        data = data_from_json(elements, spec.datatype)
        if len(shape) == 1:
            shape = _shape_of_flat_list(len(elements), spec.full_dims)
        elif spec.batched and fits(spec.dims, shape):
            shape = (1, *shape)
    except ValueError as error:
        raise call.invalid(f"input {spec.name!r} {error}") from None
    call.add_input(spec.name, spec.datatype, shape, data)


def _shape_of_flat_list(count: int, dims: Shape) -> Shape:
    """The shape that fits `dims` for a flat list of `count` elements. Raises `ValueError`.

    The innermost -1 takes what the fixed sizes leave, and any other -1 becomes 1.
    """
    shape = [1 if size == ANY else size for size in dims]
    free, rest = divmod(count, math.prod(shape))
    if rest or (ANY not in dims and free != 1):
        raise ValueError(f"has {count} elements, which do not fit {list(dims)}")
    if ANY in dims:
        shape[max(axis for axis, size in enumerate(dims) if size == ANY)] = free
    return tuple(shape)
