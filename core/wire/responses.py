"""Writes and reads responses, also those of later releases and with outputs in a store."""

from collections.abc import Sequence
from typing import Any, cast

import msgspec
from msgspec.msgpack import Ext

from ..cohorts import divide_data
from ..errors import BatchlineError, Unsupported, error_from_code
from ..messages import NO_COST, Cost, Parameters, Request, Result
from ..stored import has_references
from ..tensor import Tensor
from .packing import FORMAT_VERSION, checked_stored, pack

#: The format version of a response with outputs in a payload store. A client that is too old to
#: fetch them does not know this version, and so asks to be upgraded.
_STORED_VERSION = 2


class _Envelope(msgspec.Struct):
    """What a response has in any format version."""

    v: int
    key: str


class _Outputs(msgspec.Struct):
    outputs: dict[str, Tensor] = msgspec.field(default_factory=dict)


class _Response(_Envelope):
    id: str
    index: int
    final: bool
    version: int | None = None
    outputs: dict[str, Tensor] = msgspec.field(default_factory=dict)
    cost: Cost = NO_COST
    parameters: Parameters | None = None
    explicit: bool = False
    step_explicit: bool = False
    left_out: bool = False
    error: tuple[str, str] | None = None
    keys: tuple[str, ...] = ()


_decode_response = msgspec.msgpack.Decoder(_Response).decode
_decode_envelope = msgspec.msgpack.Decoder(_Envelope).decode


def encode_response(request: Request, result: Result) -> bytes:
    return encode_responses([request], result)[0]


def encode_responses(requests: Sequence[Request], result: Result) -> list[bytes]:
    """The response of each request, if the result is for several. A cohort that came as one
    request gets one response.
    """
    fields: dict[str, Any] = {
        "v": FORMAT_VERSION,
        "key": requests[0].key,
        "id": requests[0].id,
        "index": result.index,
        "final": result.final,
        "version": result.version,
        "outputs": result.outputs,
        "cost": result.cost,
    }
    if result.parameters:
        fields["parameters"] = result.parameters
    if result.left_out:
        fields["left_out"] = True
    if result.explicit:
        fields["explicit"] = True
    if result.step_explicit:
        fields["step_explicit"] = True
    if result.error is not None:
        fields["error"] = error_fields(result.error)
    if requests[0].result_store and has_references(result.outputs):
        fields["v"] = _STORED_VERSION
    if members := requests[0].members:
        fields["keys"] = [member.key for member in members]
    if len(requests) == 1:
        return [pack(fields)]
    # One message serves as a template: each request's key, id and data are written into it in turn.
    # Its tensors are lists, [datatype, shape, data], so that their data can be replaced.
    outputs = fields["outputs"] = {name: list(tensor) for name, tensor in result.outputs.items()}
    cuts = range(len(requests) + 1)
    columns = [(outputs[name], divide_data(t, cuts)) for name, t in result.outputs.items()]
    payloads = []
    for position, request in enumerate(requests):
        fields["key"], fields["id"] = request.key, request.id
        for tensor, data in columns:
            tensor[2] = data[position]
        payloads.append(pack(fields))
    return payloads


def decode_response(payload: bytes) -> tuple[str, str, Result]:
    """The request's key, the caller's id, and the result."""
    keys, request_id, result = decode_responses(payload)
    return keys[0], request_id, result


def decode_responses(payload: bytes) -> tuple[Sequence[str], str, Result]:
    """As `decode_response`, for a caller that may have sent a cohort: it has each member's key."""
    try:
        response = _decode_response(payload)
    except msgspec.ValidationError:
        response = _decode_later_release(payload)
    if response.v != FORMAT_VERSION:
        error = Unsupported(f"the response has format version {response.v}; upgrade this client")
        return (response.key,), "", Result({}, error)
    result = Result(
        response.outputs,
        error_from_code(*response.error) if response.error else None,
        response.parameters,
        response.cost,
        response.version,
        response.index,
        response.final,
        (),  # `skipped`
        response.explicit,
        len(response.keys) or 1,  # `count`
        response.step_explicit,
        response.left_out,
    )
    return response.keys or (response.key,), response.id, result


def may_have_stored_outputs(payload: bytes) -> bool:
    return bool(payload) and _decode_envelope(payload).v == _STORED_VERSION


def stored_outputs(payload: bytes) -> dict[str, Tensor] | None:
    """A response's outputs, if any is in a payload store. Raises `ValueError`."""
    if not may_have_stored_outputs(payload):
        return None
    outputs = msgspec.msgpack.decode(payload, type=_Outputs).outputs
    for name, tensor in outputs.items():
        if isinstance(data := cast(object, tensor.data), Ext):
            outputs[name] = checked_stored(tensor, data)
    return outputs if has_references(outputs) else None


def with_outputs(payload: bytes, outcome: dict[str, Tensor] | BatchlineError) -> bytes:
    """Rewrite a response that has `stored_outputs` as an ordinary one.

    `outcome` is the fetched outputs, or the error that fetching them ended with.
    """
    fields = msgspec.msgpack.decode(payload) | {"v": FORMAT_VERSION, "outputs": outcome}
    if isinstance(outcome, BatchlineError):
        fields |= {"outputs": {}, "error": error_fields(outcome)}
    return pack(fields)


def error_fields(error: BatchlineError) -> tuple[str, str]:
    # A model's exception may say anything, including what UTF-8 cannot encode.
    return error.code, str(error).encode(errors="backslashreplace").decode()


def _decode_later_release(payload: bytes) -> _Response:
    """What can be read of a later release's response, with its other version or longer arrays."""
    envelope = _decode_envelope(payload)
    if envelope.v != FORMAT_VERSION:
        return _Response(envelope.v, envelope.key, id="", index=0, final=True)
    fields = msgspec.msgpack.decode(payload)
    for name, length in (("cost", len(NO_COST)), ("error", 2)):
        if isinstance(fields.get(name), list):
            del fields[name][length:]
    return msgspec.convert(fields, _Response)
