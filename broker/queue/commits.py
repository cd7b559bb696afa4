"""Turns responses into the arguments of scripts/commit.lua, within what one call may carry."""

import math
from collections.abc import Iterable, Iterator

from msgspec import Struct

from ...core import wire
from ...core.cohorts import divide_result
from ...core.config import ModelConfig
from ...core.errors import BatchlineError, Cancelled, ModelError, Overloaded
from ...core.messages import Result
from .. import lua
from . import routing
from .delivery import NextOwner, QueueDelivery, QueueOrigin, Reply, breaks_sequence

# Lua unpacks under 8,000 values, and Redis buffers 1 GB for a client.
_MAX_CALL_ITEMS = 1000
_MAX_CALL_BYTES = 16 * 2**20
#: How long Redis remembers a sequence beyond its idle time, in case its instance has died.
_SEQUENCE_MEMORY_S = 3600


class Encoded(Struct):
    """A result, with the encoded response for each of its deliveries."""

    origin: QueueOrigin
    result: Result
    payloads: list[bytes]
    #: The result as it was given, before it was divided or an error took its place.
    given: Result


def calls(config: ModelConfig, replies: Iterable[Reply]) -> Iterator[list[Encoded]]:
    """A response that is too large becomes an error."""
    call: list[Encoded] = []
    items = size = 0
    for origin, result in replies:
        result.count = origin.count
        parts = [encoded := _encode(origin, result, result)]
        if (total := sum(map(len, encoded.payloads))) > _MAX_CALL_BYTES or not result.final:
            parts = [_within_limits(config, part) for part in apart(encoded)]
        for part in parts:
            call.append(part)
            items, size = items + len(part.payloads), size + total // len(parts)
            if items >= _MAX_CALL_ITEMS or size > _MAX_CALL_BYTES:
                yield call
                call, items, size = [], 0, 0
    if call:
        yield call


def apart(encoded: Encoded) -> list[Encoded]:
    """One for each member."""
    if (count := encoded.result.count) == 1:
        return [encoded]
    results = enumerate(divide_result(encoded.result, range(count + 1)))
    return [_encode(encoded.origin.part(at, at + 1), own, encoded.given) for at, own in results]


def as_failure(encoded: Encoded, error: BatchlineError) -> Encoded:
    """The final response that takes the place of a lone one that cannot be published."""
    return _encode(encoded.origin, Result({}, error, index=encoded.result.index), encoded.given)


def arguments(
    config: ModelConfig, consumer: str, own_queue: str, call: list[Encoded]
) -> lua.Command:
    headers, payloads = [], []
    for encoded in call:
        result, deliveries = encoded.result, encoded.origin.deliveries
        first, shared = deliveries[0], deliveries[0].shared
        common = (
            first.queue,
            _state(result),
            result.index,
            _handover(first, result, own_queue) if first.sequence else "",
            first.request.id if result.index else "",
            (shared.key, first.first, result.count, shared.size) if shared else (),
        )
        entries = [  # All as text, since Lua's MessagePack has no binary type.
            (d.entry.decode(), d.admitted_bytes, d.request.key, d.request.reply, d.job_origin)
            for d in deliveries
        ]
        headers.append((*common, *zip(*entries, strict=True)))
        payloads += encoded.payloads
    idle_s = config.sequencing.idle_s if config.sequencing else 0
    ttls_ms = math.ceil(config.result_ttl_s * 1000), math.ceil((idle_s + _SEQUENCE_MEMORY_S) * 1000)
    return (*ttls_ms, consumer, wire.pack(headers), *payloads)


def _encode(origin: QueueOrigin, result: Result, given: Result) -> Encoded:
    requests = [delivery.request for delivery in origin.deliveries]
    return Encoded(origin, result, wire.encode_responses(requests, result), given)


def _within_limits(config: ModelConfig, encoded: Encoded) -> Encoded:
    [delivery], result, [payload] = encoded.origin.deliveries, encoded.result, encoded.payloads
    error: BatchlineError | None = None
    if len(payload) > wire.MAX_MESSAGE_BYTES:
        error = ModelError(
            f"{config}: the response has {len(payload)} bytes "
            f"but the limit is {wire.MAX_MESSAGE_BYTES}; ask for fewer rows or outputs"
        )
    elif not result.final and not delivery.request.window:  # No reader holds this stream back.
        delivery.stored_bytes += len(payload)
        if delivery.stored_bytes > routing.MAX_QUEUED_BYTES:
            error = Overloaded(
                f"{config}: a stored stream may have {routing.MAX_QUEUED_BYTES:,} bytes; "
                "read a longer one with client.stream"
            )
    return encoded if error is None else as_failure(encoded, error)


def _state(result: Result) -> str:
    if not result.final:
        return "running"
    if result.error is None:
        return "succeeded"
    return "cancelled" if isinstance(result.error, Cancelled) else "failed"


def _handover(delivery: QueueDelivery, result: Result, own_queue: str) -> str:
    """The request's sequence, and where its next request is to go."""
    owner = delivery.next_owner
    if delivery.request.sequence_end:
        owner = NextOwner.NOBODY
    elif breaks_sequence(result):
        owner = NextOwner.LOST
    return f"{delivery.sequence} {own_queue if owner is NextOwner.THIS_CONSUMER else owner.value}"
