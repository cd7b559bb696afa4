"""The versioned MessagePack codec. docs/wire-format.md is its specification."""

from collections.abc import Callable
from typing import Any

import msgpack
import msgspec

from .errors import BatchlineError, InvalidRequest, Unsupported, error_from_code
from .messages import (
    NO_COST,
    REPLY_INBOX,
    REPLY_JOB,
    REPLY_STREAM,
    Cost,
    Parameters,
    Request,
    Result,
    checked_options,
)
from .names import NAME_RULE, brief, is_safe_name
from .tensor import Resident, Tensor, checked_tensor

FORMAT_VERSION = 1

#: Half of what Redis takes in one argument by default; beyond that it just hangs up.
MAX_MESSAGE_BYTES = 256 * 2**20


class MalformedRequest(Exception):
    """Bytes that are not a valid request. `sender` is set if they did say where to answer."""

    def __init__(self, error: BatchlineError, sender: Request | None = None) -> None:
        super().__init__(error)
        self.error = error
        self.sender = sender


class _Envelope(msgspec.Struct):
    """What a response has in any format version."""

    v: int
    key: str


class _Response(_Envelope):
    id: str
    index: int
    final: bool
    version: int | None = None
    outputs: dict[str, Tensor] = msgspec.field(default_factory=dict)
    cost: Cost = NO_COST
    parameters: Parameters | None = None
    explicit: bool = False
    error: tuple[str, str] | None = None


def plain(value: object) -> object:
    """For what MessagePack cannot pack by itself. Raises `TensorLost`."""
    if isinstance(value, Resident):
        return value.read()
    if isinstance(value, str):  # A subclass, such as numpy's.
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise TypeError(f"cannot pack {type(value).__name__}")


pack: Callable[[object], bytes] = msgspec.msgpack.Encoder(enc_hook=plain).encode
_decode_response = msgspec.msgpack.Decoder(_Response).decode


def unpack(payload: bytes | memoryview) -> Any:
    """Unlike msgspec, this library can give arrays as tuples without knowing what is in them."""
    return msgpack.unpackb(payload, use_list=False)


def encode_request(request: Request) -> bytes:
    fields = {
        "v": FORMAT_VERSION,
        "key": request.key,
        "reply": request.reply,
        "inputs": request.inputs,
    }
    if request.id:
        fields["id"] = request.id
    if request.outputs:
        fields["outputs"] = request.outputs
    if request.version is not None:
        fields["version"] = request.version
    if request.priority:
        fields["priority"] = request.priority
    if request.parameters:
        fields["parameters"] = request.parameters
    if request.timeout is not None:
        fields["timeout"] = request.timeout
    if request.sequence_id is not None:
        fields["sequence_id"] = request.sequence_id
    if request.sequence_start:
        fields["sequence_start"] = True
    if request.sequence_end:
        fields["sequence_end"] = True
    if request.untyped:
        fields["untyped"] = request.untyped
    if request.queue_timeout is not None:
        fields["queue_timeout"] = request.queue_timeout
    if request.window:
        fields["window"] = request.window
    if request.callers:
        fields["callers"] = request.callers
    if request.traceparent:
        fields["traceparent"] = request.traceparent
        if request.trace_tensors:
            fields["trace_tensors"] = True
    return pack(fields)


def decode_request(payload: bytes) -> Request:
    """Read bytes that anyone may have written. Raises nothing but `MalformedRequest`."""
    try:
        fields = unpack(payload)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise _malformed(f"not MessagePack ({str(error) or type(error).__name__})") from None
    if type(fields) is not dict:
        raise _malformed(f"a MessagePack {type(fields).__name__} and not a map")
    key, reply = fields.pop("key", ""), fields.pop("reply", "")
    if not is_safe_name(key):
        raise _malformed(f"without a usable key ({NAME_RULE})")
    if reply != REPLY_JOB and not _is_named_reply(reply):
        raise _malformed(
            f"without a usable reply: 'job', 'inbox:<name>' or 'stream:<name>' ({NAME_RULE})"
        )

    problem: BatchlineError
    try:
        if (version := fields.pop("v", None)) == FORMAT_VERSION:
            inputs = _checked_inputs(fields.pop("inputs", None))
            return Request(key, reply, inputs, **(checked_options(fields) if fields else fields))
        problem = Unsupported(
            f"the request has format version {brief(version)}; this release reads {FORMAT_VERSION}"
        )
    except ValueError as error:
        problem = InvalidRequest(str(error))
    except RecursionError:
        problem = InvalidRequest("the request nests too deeply")
    caller_id = fields.get("id")
    raise MalformedRequest(
        problem, Request(key, reply, {}, caller_id if type(caller_id) is str else "")
    )


def encode_response(request: Request, result: Result) -> bytes:
    fields: dict[str, Any] = {
        "v": FORMAT_VERSION,
        "key": request.key,
        "id": request.id,
        "index": result.index,
        "final": result.final,
        "version": result.version,
        "outputs": result.outputs,
        "cost": result.cost,
    }
    if result.parameters:
        fields["parameters"] = result.parameters
    if result.explicit:
        fields["explicit"] = True
    if result.error is not None:
        fields["error"] = error_fields(result.error)
    return pack(fields)


def decode_response(payload: bytes) -> tuple[str, str, Result]:
    """The request's key, the caller's id, and the result."""
    try:
        response = _decode_response(payload)
    except msgspec.ValidationError:
        response = _known_part(payload)
    if response.v != FORMAT_VERSION:
        error = Unsupported(f"the response has format version {response.v}; upgrade this client")
        return response.key, "", Result({}, error)
    result = Result(
        response.outputs,
        error_from_code(*response.error) if response.error else None,
        response.parameters,
        response.cost,
        response.version,
        response.index,
        response.final,
        (),
        response.explicit,
    )
    return response.key, response.id, result


def error_fields(error: BatchlineError) -> tuple[str, str]:
    # A model's exception may say anything, including what UTF-8 cannot encode.
    return error.code, str(error).encode(errors="backslashreplace").decode()


def _known_part(payload: bytes) -> _Response:
    """What can be read of a later release's response, with its other version or longer arrays."""
    envelope = msgspec.msgpack.decode(payload, type=_Envelope)
    if envelope.v != FORMAT_VERSION:
        return _Response(envelope.v, envelope.key, "", 0, True)
    fields = msgspec.msgpack.decode(payload)
    for name, length in (("cost", len(NO_COST)), ("error", 2)):
        if isinstance(fields.get(name), list):
            del fields[name][length:]
    return msgspec.convert(fields, _Response)


def _checked_inputs(inputs: Any) -> dict[str, Tensor]:
    if type(inputs) is not dict:
        raise ValueError("inputs must be a map of names to tensors")
    checked = {}
    for name, parts in inputs.items():
        if type(name) is not str:
            raise ValueError(f"input names must be strings, not {brief(name)}")
        try:
            if type(parts) is not tuple or len(parts) != 3:
                raise ValueError("must be the array [datatype, shape, data]")
            checked[name] = checked_tensor(*parts)
        except ValueError as error:
            raise ValueError(f"input {brief(name)} {error}") from None
    return checked


def _is_named_reply(reply: object) -> bool:
    return (
        type(reply) is str
        and reply.startswith((REPLY_INBOX, REPLY_STREAM))
        and is_safe_name(reply.partition(":")[2])
    )


def _malformed(what: str) -> MalformedRequest:
    return MalformedRequest(InvalidRequest(f"a queue entry is not a request: it is {what}"))
