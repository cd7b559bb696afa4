"""The versioned MessagePack codec. docs/wire-format.md is its specification."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NoReturn, TypeAlias, cast

import msgpack
import msgspec
from msgspec.msgpack import Ext

from .cohorts import MAX_MEMBERS, divide_data, travels_alone
from .datatypes import BYTES
from .errors import BatchlineError, InvalidRequest, Unsupported, error_from_code
from .messages import (
    NO_COST,
    REPLY_INBOX,
    REPLY_JOB,
    REPLY_STREAM,
    CohortMember,
    Cost,
    Parameters,
    Request,
    Result,
    checked_options,
    refuse_reserved,
)
from .names import NAME_PATTERN, NAME_RULE, brief, is_safe_name
from .stored import (
    MAX_STORED_BYTES,
    MIN_STORED_BYTES,
    PayloadStore,
    StoredData,
    has_references,
    is_object_id,
)
from .tensor import (
    Resident,
    Tensor,
    TensorLost,
    checked_tensor,
    typed_data_size,
    with_data,
)

FORMAT_VERSION = 1
#: That of a response with outputs in a payload store. A client that could not fetch them takes it
#: for a later format, and says so.
_STORED_VERSION = 2

#: Half of what Redis takes in one argument by default; beyond that it just hangs up.
MAX_MESSAGE_BYTES = 256 * 2**20


#: The MessagePack extension types of a reference to a tensor's data: in memory, and in a store.
REFERENCE, STORED = 1, 2
#: From this size on, a reference costs less than sending a tensor through Redis and its log.
LENT_BYTES = 2**14
#: Is in the error with which a consumer of any release answers a reference that it cannot read.
NEEDS_BYTES = "needs binary data"

#: Opens a reference by its encoding, or gives None.
Resolver: TypeAlias = Callable[[bytes], Resident | None]
_is_name = re.compile(NAME_PATTERN).fullmatch
_is_reply = re.compile(f"{REPLY_JOB}|(?:{REPLY_INBOX}|{REPLY_STREAM}){NAME_PATTERN}").fullmatch
_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
_LONGEST_S = 1e9
_Duration: TypeAlias = Annotated[float, msgspec.Meta(gt=0, lt=_LONGEST_S)]


class MalformedRequest(Exception):
    """Bytes that are not a valid request. `sender` is set if they did say where to answer."""

    def __init__(self, error: BatchlineError, sender: Request | None = None) -> None:
        super().__init__(error)
        self.error = error
        self.sender = sender


class Lent:
    """Stands for a tensor's data in a message that is to carry only this encoded `reference`."""

    def __init__(self, reference: bytes, size: int) -> None:
        self.reference, self._size = reference, size

    def __len__(self) -> int:
        return self._size


class _Request(msgspec.Struct, gc=False):
    """A request in a queue. Nil stands for an absent field."""

    v: Literal[1]
    key: str
    reply: str
    inputs: dict[str, Tensor]
    id: str | None = None
    outputs: tuple[str, ...] | None = None
    version: _Count | None = None
    priority: _Count | None = None
    parameters: dict[str, str | bool | int | float] | None = None
    timeout: _Duration | None = None
    sequence_id: _Count | str | None = None
    sequence_start: bool | None = None
    sequence_end: bool | None = None
    untyped: tuple[str, ...] | None = None
    queue_timeout: _Duration | None = None
    window: _Count | None = None
    callers: tuple[str, ...] | None = None
    traceparent: str | None = None
    trace_tensors: bool | None = None
    members: Annotated[tuple[CohortMember, ...], msgspec.Meta(max_length=MAX_MEMBERS)] = ()
    survives_errors: bool | None = None
    tenant: str | None = None
    result_store: PayloadStore | None = None
    receipt: bytes | None = None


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
    error: tuple[str, str] | None = None
    keys: tuple[str, ...] = ()


def plain(value: object) -> object:
    """For what MessagePack cannot pack by itself. Raises `TensorLost`."""
    if isinstance(value, Resident):
        return value.read()
    if isinstance(value, Lent):
        return Ext(REFERENCE, value.reference)
    if isinstance(value, StoredData):
        return Ext(STORED, msgspec.msgpack.encode(value.fields()))
    if isinstance(value, str):  # A subclass, such as numpy's.
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise TypeError(f"cannot pack {type(value).__name__}")


pack: Callable[[object], bytes] = msgspec.msgpack.Encoder(enc_hook=plain).encode
_decode_request = msgspec.msgpack.Decoder(_Request).decode
_decode_response = msgspec.msgpack.Decoder(_Response).decode
_decode_envelope = msgspec.msgpack.Decoder(_Envelope).decode
_decode_stored = msgspec.msgpack.Decoder(tuple[str, str, str, int, int]).decode


def unpack(payload: bytes | memoryview) -> Any:
    """Unlike msgspec, this library can give arrays as tuples without knowing what is in them."""
    return msgpack.unpackb(payload, use_list=False)


def may_refer(request: Request) -> bool:
    """Whether references may stand for the request's inputs and outputs. Only a caller that waits
    can send it again if one fails, and a sequence's request would then have lost its place.
    """
    is_special = request.sequence_id or request.untyped or request.trace_tensors or request.members
    return request.reply.startswith(REPLY_INBOX) and not is_special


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
        if request.survives_errors:
            fields["survives_errors"] = True
    if request.callers:
        fields["callers"] = request.callers
    if request.traceparent:
        fields["traceparent"] = request.traceparent
        if request.trace_tensors:
            fields["trace_tensors"] = True
    if request.tenant:
        fields["tenant"] = request.tenant
    if request.result_store:
        fields["result_store"] = request.result_store
    if request.receipt:
        fields["receipt"] = request.receipt
    if request.members:
        fields["members"] = request.members
    return pack(fields)


def decode_request(payload: bytes, resolve: Resolver | None = None) -> Request:
    """Read bytes that anyone may have written. Raises nothing but `MalformedRequest`."""
    try:
        given = _decode_request(payload)
        if not (_is_name(given.key) and _is_reply(given.reply)):
            raise ValueError
        if given.tenant is not None and not _is_name(given.tenant):
            raise ValueError
        if given.parameters:
            refuse_reserved(given.parameters)
        if given.members:
            _check_members(given)
    except (ValueError, RecursionError) as error:
        _name_the_fault(payload, error)
    request = Request(
        given.key,
        given.reply,
        given.inputs,
        given.id or "",
        given.outputs or (),
        given.version,
        given.priority or 0,
        given.parameters or {},
        given.timeout,
        given.sequence_id,
        given.sequence_start or False,
        given.sequence_end or False,
        given.untyped or (),
        given.queue_timeout,
        given.window or 0,
        given.callers or (),
        given.traceparent or "",
        given.trace_tensors or False,
        given.members,
        given.survives_errors or False,
        given.tenant or "",
        given.result_store,
        receipt=given.receipt,
    )
    count = len(given.members) or 1
    for name, (datatype, shape, data) in given.inputs.items():
        try:
            size = count * typed_data_size(datatype, shape)
            if type(data) is not bytes or datatype == BYTES or len(data) != size:
                request.inputs[name] = _checked_input(request, name, resolve)
        except ValueError as error:
            invalid = InvalidRequest(f"input {brief(name)} {error}")
            raise MalformedRequest(
                invalid, Request(given.key, given.reply, {}, request.id)
            ) from None
    return request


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
    if result.explicit:
        fields["explicit"] = True
    if result.error is not None:
        fields["error"] = error_fields(result.error)
    if requests[0].result_store and has_references(result.outputs):
        fields["v"] = _STORED_VERSION
    if members := requests[0].members:
        fields["keys"] = [member.key for member in members]
    if len(requests) == 1:
        return [pack(fields)]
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
        response = _known_part(payload)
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
        (),
        response.explicit,
        len(response.keys) or 1,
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
            outputs[name] = _checked_stored(tensor, data)
    return outputs if has_references(outputs) else None


def with_outputs(payload: bytes, outcome: dict[str, Tensor] | BatchlineError) -> bytes:
    """The plain form of a response whose `stored_outputs` are fetched, or cannot be."""
    fields = msgspec.msgpack.decode(payload) | {"v": FORMAT_VERSION, "outputs": outcome}
    if isinstance(outcome, BatchlineError):
        fields |= {"outputs": {}, "error": error_fields(outcome)}
    return pack(fields)


def decode_stored(encoded: bytes | memoryview) -> StoredData:
    """Raises `ValueError` unless it names a payload in a model's folder of its store."""
    try:
        reference = StoredData(*_decode_stored(encoded))
    except msgspec.DecodeError:
        raise ValueError(f"{NEEDS_BYTES}, not a reference that cannot be read") from None
    if not (_is_name(reference.model) and is_object_id(reference.id)):
        raise ValueError(f"refers to {brief(reference.name)}, which is not a payload's name")
    if not MIN_STORED_BYTES <= reference.size <= MAX_STORED_BYTES:
        raise ValueError(
            f"refers to {reference.size} bytes, but a stored tensor has from "
            f"{MIN_STORED_BYTES} to {MAX_STORED_BYTES}"
        )
    return reference


def error_fields(error: BatchlineError) -> tuple[str, str]:
    # A model's exception may say anything, including what UTF-8 cannot encode.
    return error.code, str(error).encode(errors="backslashreplace").decode()


def _known_part(payload: bytes) -> _Response:
    """What can be read of a later release's response, with its other version or longer arrays."""
    envelope = _decode_envelope(payload)
    if envelope.v != FORMAT_VERSION:
        return _Response(envelope.v, envelope.key, "", 0, True)
    fields = msgspec.msgpack.decode(payload)
    for name, length in (("cost", len(NO_COST)), ("error", 2)):
        if isinstance(fields.get(name), list):
            del fields[name][length:]
    return msgspec.convert(fields, _Response)


def _check_members(given: _Request) -> None:
    keys = {member.key for member in given.members}
    if len(keys) < len(given.members) or not all(map(_is_name, keys)):
        raise ValueError(f"members must each have a key of their own ({NAME_RULE})")
    is_plain = given.reply.startswith(REPLY_INBOX) and not travels_alone(cast(Request, given))
    if len(keys) < 2 or not is_plain:
        raise ValueError("members must be two or more plain requests whose caller waits")
    for member in given.members:
        if member.deadline_s is not None:
            raise ValueError("members have a timeout, from which their deadline is worked out")
        if member.timeout is not None and not 0 < member.timeout < _LONGEST_S:
            raise ValueError(f"members must have a positive timeout or nil, not {member.timeout}")
        if member.parameters:
            refuse_reserved(member.parameters)


def _checked_input(request: Request, name: str, resolve: Resolver | None) -> Tensor:
    tensor = request.inputs[name]
    datatype, shape, data = tensor
    if not isinstance(reference := cast(object, data), Ext):
        checked_tensor(datatype, (request.count, *shape) if request.members else shape, data)
        return tensor
    if reference.code == STORED and not (request.members or name in request.untyped):
        return _checked_stored(tensor, reference)
    is_allowed = reference.code == REFERENCE and may_refer(request)
    resident = resolve(bytes(reference.data)) if resolve and is_allowed else None
    if resident is not None and len(resident) >= LENT_BYTES:
        if datatype == BYTES:  # Its elements have to be counted, so it is copied at once.
            with contextlib.suppress(TensorLost):
                return checked_tensor(datatype, shape, bytes(resident))
        elif len(resident) == typed_data_size(datatype, shape):
            return with_data(tensor, resident)
    raise ValueError(f"{NEEDS_BYTES}, not a reference that cannot be read here")


def _checked_stored(tensor: Tensor, encoded: Ext) -> Tensor:
    datatype, shape, _ = tensor
    reference, size = decode_stored(bytes(encoded.data)), typed_data_size(datatype, shape)
    if reference.size < size or (reference.size > size and datatype != BYTES):
        raise ValueError(f"has {reference.size} bytes but {datatype} {list(shape)} needs {size}")
    return with_data(tensor, cast(bytes, reference))


def _name_the_fault(payload: bytes, refusal: Exception) -> NoReturn:
    """Say in the format's own terms why these bytes were refused, and to whom, if they tell."""
    try:
        fields = unpack(payload)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise _malformed(f"not MessagePack ({str(error) or type(error).__name__})") from None
    if type(fields) is not dict:
        raise _malformed(f"a MessagePack {type(fields).__name__} and not a map")
    key, reply, caller_id = fields.get("key", ""), fields.get("reply", ""), fields.get("id")
    if not is_safe_name(key):
        raise _malformed(f"without a usable key ({NAME_RULE})")
    if not (type(reply) is str and _is_reply(reply)):
        raise _malformed(
            f"without a usable reply: 'job', 'inbox:<name>' or 'stream:<name>' ({NAME_RULE})"
        )
    problem: BatchlineError = InvalidRequest(str(refusal))
    try:
        if (version := fields.get("v")) != FORMAT_VERSION:
            problem = Unsupported(
                f"the request has format version {brief(version)}; "
                f"this release reads {FORMAT_VERSION}"
            )
        else:
            if not fields.get("members"):  # A cohort's data is more than its shapes say.
                _check_inputs(fields.get("inputs"))
            checked_options(fields)
    except ValueError as error:
        problem = InvalidRequest(str(error))
    except RecursionError:
        problem = InvalidRequest("the request nests too deeply")
    sender = Request(key, reply, {}, caller_id if type(caller_id) is str else "")
    raise MalformedRequest(problem, sender)


def _check_inputs(inputs: Any) -> None:
    if type(inputs) is not dict:
        raise ValueError("inputs must be a map of names to tensors")
    for name, parts in inputs.items():
        if type(name) is not str:
            raise ValueError(f"input names must be strings, not {brief(name)}")
        try:
            if type(parts) is not tuple or len(parts) != 3:
                raise ValueError("must be the array [datatype, shape, data]")
            checked_tensor(*parts)
        except ValueError as error:
            raise ValueError(f"input {brief(name)} {error}") from None


def _malformed(what: str) -> MalformedRequest:
    return MalformedRequest(InvalidRequest(f"a queue entry is not a request: it is {what}"))
