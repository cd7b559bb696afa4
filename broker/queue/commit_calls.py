"""Turns responses into the arguments of scripts/commit.lua, within what one call may carry."""

import math
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from ...core import wire
from ...core.cohorts import divide_result
from ...core.config import ModelConfig
from ...core.errors import BatchlineError, Cancelled, ModelError, Overloaded
from ...core.messages import Result
from .. import lua
from . import routing
from .delivery import NextOwner, QueueDelivery, QueueOrigin, Reply, breaks_sequence
from .retention import MAX_KEPT_REQUEST_BYTES, retention_of

#: A call is full at this many responses or bytes. Both stay well under hard limits: Lua's `unpack`
#: fails at 8,000 values, and Redis buffers at most 1 GB for a client.
_MAX_CALL_ITEMS = 1000
_MAX_CALL_BYTES = 16 * 2**20
#: A failed job takes the script longer, since its request is copied and kept. So it counts as this
#: many more responses, and each byte of its request as this many bytes.
_FAILURE_ITEMS = 8
_FAILURE_BYTES = 16
#: How long Redis remembers a sequence beyond its idle time, in case its instance has died.
_SEQUENCE_MEMORY_S = 3600


class Encoded(Struct):
    """Encoded responses for one origin, in one of two forms.

    If `result` is final, `payloads` has a response for each of the origin's deliveries. Otherwise
    it has consecutive responses of one stream, and `result` is the first of them.
    """

    origin: QueueOrigin
    result: Result
    payloads: list[bytes]
    #: The result as it was given, before it was divided or an error took its place.
    original: Result

    def addressees(self) -> list[QueueDelivery]:
        """The delivery of each payload."""
        return self.origin.deliveries * (1 if self.result.final else len(self.payloads))


def split_into_calls(config: ModelConfig, replies: Iterable[Reply]) -> Iterator[list[Encoded]]:
    """The encoded responses for each call of the script. One that is too large becomes an error."""
    call: list[Encoded] = []
    items = size = 0
    for origin, results in _group_by_stream(replies):
        encode = _encode_final if results[0].final else _encode_partial
        for part in encode(config, origin, results):
            call.append(part)
            items, size = items + len(part.payloads), size + sum(map(len, part.payloads))
            if _fails_job(part):
                kept = min(part.origin.deliveries[0].admitted_bytes, MAX_KEPT_REQUEST_BYTES)
                items, size = items + _FAILURE_ITEMS, size + _FAILURE_BYTES * kept
            if items >= _MAX_CALL_ITEMS or size > _MAX_CALL_BYTES:
                yield call
                call, items, size = [], 0, 0
    if call:
        yield call


def one_per_response(encoded: Encoded) -> list[Encoded]:
    """Divide a stream's run, or a cohort's result, into single responses.

    A cohort's result stays whole if an output is lent: a reference to memory cannot be sliced.
    """
    origin, result, original = encoded.origin, encoded.result, encoded.original
    if not result.final:
        indexed = enumerate(encoded.payloads, result.index)
        return [
            Encoded(origin, replace(result, index=at), [each], original) for at, each in indexed
        ]
    data: list[object] = [tensor.data for tensor in result.outputs.values()]
    if result.count == 1 or wire.Lent in map(type, data):
        return [encoded]
    results = enumerate(divide_result(result, range(result.count + 1)))
    return [_encode(origin.part(at, at + 1), own, original) for at, own in results]


def as_failure(encoded: Encoded, error: BatchlineError) -> Encoded:
    """The final response that takes the place of one that cannot be published."""
    result = Result({}, error, index=encoded.result.index, count=encoded.result.count)
    return _encode(encoded.origin, result, encoded.original)


def leading_arguments(config: ModelConfig, consumer: str) -> lua.Command:
    """The arguments with which each of a consumer's calls begins."""
    idle_s = config.sequencing.idle_s if config.sequencing else 0
    return retention_of(config), math.ceil((idle_s + _SEQUENCE_MEMORY_S) * 1000), consumer


def arguments(own_queue: str, call: list[Encoded]) -> lua.Command:
    """The arguments after the `leading_arguments`: the packed headers, then each response."""
    headers = [_header(run, own_queue) for run in _group_by_header(call)]
    return (wire.pack(headers), *[payload for encoded in call for payload in encoded.payloads])


def _header(run: list[Encoded], own_queue: str) -> tuple[object, ...]:
    """The header for these responses. The top of scripts/commit.lua lists its fields."""
    encoded = run[0]
    result, first = encoded.result, encoded.origin.deliveries[0]
    entries = [  # All as text, since Lua's MessagePack has no binary type.
        (
            d.entry.decode(),
            d.admitted_bytes,
            d.request.key,
            d.request.reply,
            d.job_origin,
            _sequence_handover(d, each.result, own_queue) if d.sequence else "",
        )
        for each in run
        for d in each.origin.deliveries
    ]
    shared = first.shared
    return (
        first.queue,
        _state(result),
        result.index,
        len(entries) if result.final else len(encoded.payloads),
        first.request.id if result.index else "",
        (shared.key, first.first, result.count, shared.size) if shared else (),
        result.error.traceback if result.error and _fails_job(encoded) else "",
        *zip(*entries, strict=True),  # One array for each field, with an item for each entry.
    )


def _group_by_header(call: list[Encoded]) -> list[list[Encoded]]:
    """Group the responses that can share a header, and so be acknowledged by one XACK.

    Those are consecutive successes from one queue, each its request's only response, and none for
    a shared entry. Any other gets a header to itself.
    """
    runs: list[list[Encoded]] = []
    open_queue = None
    for encoded in call:
        result, first = encoded.result, encoded.origin.deliveries[0]
        is_plain = result.final and not (result.error or result.index or first.shared)
        if is_plain and first.queue == open_queue:
            runs[-1].append(encoded)
        else:
            runs.append([encoded])
            open_queue = first.queue if is_plain else None
    return runs


def _encode(origin: QueueOrigin, result: Result, original: Result) -> Encoded:
    requests = [delivery.request for delivery in origin.deliveries]
    return Encoded(origin, result, wire.encode_responses(requests, result), original)


def _group_by_stream(replies: Iterable[Reply]) -> list[tuple[QueueOrigin, list[Result]]]:
    """Each final result by itself, and a stream's other results in runs of consecutive ones."""
    runs: list[tuple[QueueOrigin, list[Result]]] = []
    latest: dict[QueueOrigin, list[Result]] = {}
    for origin, result in replies:
        if result.final:
            runs.append((origin, [result]))
        elif (run := latest.get(origin)) and result.index == run[-1].index + 1:
            run.append(result)
        else:
            latest[origin] = run = [result]
            runs.append((origin, run))
    return runs


def _encode_final(config: ModelConfig, origin: QueueOrigin, results: list[Result]) -> list[Encoded]:
    [result] = results
    result.count = origin.count
    encoded = _encode(origin, result, result)
    if sum(map(len, encoded.payloads)) <= _MAX_CALL_BYTES and not _fails_job(encoded):
        return [encoded]
    return [_fail_if_oversized(config, part) for part in one_per_response(encoded)]


def _fails_job(encoded: Encoded) -> bool:
    if encoded.result.error is None or not encoded.result.final:
        return False
    return any(delivery.job_origin for delivery in encoded.origin.deliveries)


def _encode_partial(config: ModelConfig, delivery: QueueOrigin, run: list[Result]) -> list[Encoded]:
    """Encode a run of a stream's responses that are not final. A stream is never a cohort."""
    assert isinstance(delivery, QueueDelivery)
    requests = (delivery.request,)
    payloads = [wire.encode_responses(requests, result)[0] for result in run]
    return _split_to_fit(config, delivery, run, payloads)


def _split_to_fit(
    config: ModelConfig, delivery: QueueDelivery, run: list[Result], payloads: list[bytes]
) -> list[Encoded]:
    """Halve a stream's run of responses until each part is within the limits. A single response
    that still exceeds what Redis may store becomes an error.
    """
    size = sum(map(len, payloads))
    # No reader holds back a stream that has no window, so Redis stores all of it.
    stored_bytes = 0 if delivery.request.window else delivery.stored_bytes + size
    exceeds_storage = stored_bytes > routing.MAX_QUEUED_BYTES
    must_split = exceeds_storage or size > _MAX_CALL_BYTES or len(run) > _MAX_CALL_ITEMS
    if must_split and (half := len(run) // 2):
        first = _split_to_fit(config, delivery, run[:half], payloads[:half])
        return first + _split_to_fit(config, delivery, run[half:], payloads[half:])
    delivery.stored_bytes = stored_bytes
    encoded = Encoded(delivery, run[0], payloads, run[0])
    if exceeds_storage:
        error = Overloaded(
            f"{config}: a stored stream may have {routing.MAX_QUEUED_BYTES:,} bytes; "
            "read a longer one with client.stream"
        )
        return [as_failure(encoded, error)]
    return [_fail_if_oversized(config, encoded)]


def _fail_if_oversized(config: ModelConfig, lone: Encoded) -> Encoded:
    if (size := len(lone.payloads[0])) <= wire.MAX_MESSAGE_BYTES:
        return lone
    error = ModelError(
        f"{config}: the response has {size} bytes "
        f"but the limit is {wire.MAX_MESSAGE_BYTES}; ask for fewer rows or outputs"
    )
    return as_failure(lone, error)


def _state(result: Result) -> str:
    if not result.final:
        return "running"
    if result.error is None:
        return "succeeded"
    return "cancelled" if isinstance(result.error, Cancelled) else "failed"


def _sequence_handover(delivery: QueueDelivery, result: Result, own_queue: str) -> str:
    """The request's sequence, and where its next request is to go."""
    owner = delivery.next_owner
    if delivery.request.sequence_end:
        owner = NextOwner.NOBODY
    elif breaks_sequence(result):
        owner = NextOwner.LOST
    elif delivery.sequence_is_ours and owner is NextOwner.THIS_CONSUMER:
        owner = NextOwner.UNCHANGED
    return f"{delivery.sequence} {own_queue if owner is NextOwner.THIS_CONSUMER else owner.value}"
