"""Writes a request for a queue, and reads one that anyone may have written."""

import contextlib
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, NoReturn, TypeAlias, cast

import msgpack
import msgspec
from msgspec.msgpack import Ext

from ..cohorts import MAX_MEMBERS, travels_alone
from ..datatypes import BYTES
from ..errors import BatchlineError, InvalidRequest, Unsupported
from ..messages import (
    REPLY_INBOX,
    REPLY_JOB,
    REPLY_STREAM,
    CohortMember,
    Request,
    checked_options,
    refuse_reserved,
)
from ..names import NAME_PATTERN, NAME_RULE, brief, is_safe_name
from ..stored import PayloadStore
from ..tensor import Resident, Tensor, TensorLost, checked_tensor, typed_data_size, with_data
from .packing import (
    FORMAT_VERSION,
    LENT_BYTES,
    NEEDS_BYTES,
    REFERENCE,
    STORED,
    checked_stored,
    pack,
    unpack,
)

#: Opens an encoded reference to shared memory. It returns None if this process cannot.
Resolver: TypeAlias = Callable[[bytes], Resident | None]
_is_name = re.compile(NAME_PATTERN).fullmatch
_is_reply = re.compile(f"{REPLY_JOB}|(?:{REPLY_INBOX}|{REPLY_STREAM}){NAME_PATTERN}").fullmatch
_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
_LONGEST_S = 1e9
_Duration: TypeAlias = Annotated[float, msgspec.Meta(gt=0, lt=_LONGEST_S)]


class MalformedRequest(Exception):
    """Bytes that are not a valid request.

    `sender` is a request with no inputs, to which `error` can be sent, or None if the bytes did not
    say where to answer. It has members only if a cohort failed on a reference that cannot be read.
    """

    def __init__(self, error: BatchlineError, sender: Request | None = None) -> None:
        super().__init__(error)
        self.error = error
        self.sender = sender


class _UnreadableReference(ValueError):
    """An input is a reference that cannot be read here."""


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


_decode_request = msgspec.msgpack.Decoder(_Request).decode


def may_refer(request: Request) -> bool:
    """Whether references to shared memory may stand for the request's inputs and outputs.

    If a reference cannot be read, the request must be sent again with bytes. Only a caller that
    waits can do that, and a sequence's request would lose its place in the sequence.
    """
    is_special = request.sequence_id or request.untyped or request.trace_tensors
    return request.reply.startswith(REPLY_INBOX) and not is_special


def refers_to_caller(payload: bytes) -> bool:
    """Whether a request that has been decoded before has a receipt, or a reference to memory."""
    given = _decode_request(payload)
    data = (cast(object, tensor.data) for tensor in given.inputs.values())
    return bool(given.receipt) or any(isinstance(d, Ext) and d.code == REFERENCE for d in data)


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
        # These two errors need no message, since `_raise_malformed` finds the fault again.
        if not (_is_name(given.key) and _is_reply(given.reply)):
            raise ValueError
        if given.tenant is not None and not _is_name(given.tenant):
            raise ValueError
        if given.parameters:
            refuse_reserved(given.parameters)
        if given.members:
            _check_members(given)
    except (ValueError, RecursionError) as error:
        _raise_malformed(payload, error)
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
            # Numeric bytes of the right length, the usual case, need no further check.
            if type(data) is not bytes or datatype == BYTES or len(data) != size:
                request.inputs[name] = _checked_input(request, name, resolve)
        except ValueError as error:
            sender = Request(given.key, given.reply, {}, request.id)
            if isinstance(error, _UnreadableReference):
                sender.members = given.members
            raise MalformedRequest(InvalidRequest(f"input {brief(name)} {error}"), sender) from None
    return request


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
    """Check one input in full, and open it if it is a reference. Raises `ValueError`."""
    tensor = request.inputs[name]
    datatype, shape, data = tensor
    if request.members:
        shape = (request.count, *shape)
    if not isinstance(reference := cast(object, data), Ext):
        checked_tensor(datatype, shape, data)
        return tensor
    if reference.code == STORED and not (request.members or name in request.untyped):
        return checked_stored(tensor, reference)
    is_allowed = reference.code == REFERENCE and may_refer(request)
    resident = resolve(bytes(reference.data)) if resolve and is_allowed else None
    if resident is not None and len(resident) >= LENT_BYTES:
        if datatype == BYTES:  # Its elements have to be counted, so it is copied at once.
            with contextlib.suppress(TensorLost):
                return with_data(tensor, checked_tensor(datatype, shape, bytes(resident)).data)
        elif len(resident) == typed_data_size(datatype, shape):
            return with_data(tensor, resident)
    raise _UnreadableReference(f"{NEEDS_BYTES}, not a reference that cannot be read here")


def _raise_malformed(payload: bytes, decode_error: Exception) -> NoReturn:
    """Raise the `MalformedRequest` for a payload that `decode_request` has refused.

    The payload is read again with no schema, to find out whom to answer, and to give a clearer
    message than msgspec does. That of `decode_error` is used only if no other fault is found.
    """
    try:
        fields = unpack(payload)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        fault = str(error) or type(error).__name__
        try:
            found = msgspec.msgpack.decode(payload, type=_Sender)
            sender = _sender(found.key, found.reply, found.id)
        except (ValueError, RecursionError, MalformedRequest):
            raise _malformed(f"not MessagePack ({fault})") from None
        message = f"the request cannot be read ({fault}); send data as bin, and keys as str"
        raise MalformedRequest(InvalidRequest(message), sender) from None
    if type(fields) is not dict:
        raise _malformed(f"a MessagePack {type(fields).__name__} and not a map")
    sender = _sender(fields.get("key"), fields.get("reply"), fields.get("id"))
    problem: BatchlineError = InvalidRequest(str(decode_error))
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
    raise MalformedRequest(problem, sender)


class _Sender(msgspec.Struct):
    """The fields that say whom to answer. msgspec skips the others, so those may be invalid."""

    key: str
    reply: str
    id: str | None = None


def _sender(key: Any, reply: object, caller_id: object) -> Request:
    """Whom to answer. Raises `MalformedRequest` if these fields do not tell."""
    if not is_safe_name(key):
        raise _malformed(f"without a usable key ({NAME_RULE})")
    if not (type(reply) is str and _is_reply(reply)):
        raise _malformed(
            f"without a usable reply: 'job', 'inbox:<name>' or 'stream:<name>' ({NAME_RULE})"
        )
    return Request(key, reply, {}, caller_id if type(caller_id) is str else "")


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
