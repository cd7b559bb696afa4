"""Turns responses into the arguments of scripts/commit.lua, within what one call may carry."""

import math
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from ...core import wire
from ...core.config import ModelConfig
from ...core.errors import BatchlineError, Cancelled, ModelError, Overloaded
from ...core.messages import Result
from .. import lua
from . import routing
from .delivery import NextOwner, QueueDelivery, Reply, breaks_sequence

# Lua unpacks under 8,000 values, and Redis buffers 1 GB for a client.
_MAX_CALL_ITEMS = 1000
_MAX_CALL_BYTES = 16 * 2**20
#: How long Redis remembers a sequence beyond its idle time, in case its instance has died.
_SEQUENCE_MEMORY_S = 3600

#: The members of a cohort, their result, and the encoded response of each.
Encoded: TypeAlias = tuple[list[QueueDelivery], Result, list[bytes]]


def calls(
    config: ModelConfig, replies: Iterable[Reply], over: set[QueueDelivery]
) -> Iterator[list[Encoded]]:
    """A response that is too large becomes an error, and its delivery is added to `over`."""
    call: list[Encoded] = []
    items = size = 0
    for origin, result in replies:
        deliveries = origin.deliveries
        payloads = wire.encode_responses([each.request for each in deliveries], result)
        parts, total = [(deliveries, result, payloads)], sum(map(len, payloads))
        if total > _MAX_CALL_BYTES or not result.final:
            parts = [_within_limits(config, part, over) for part in apart(parts[0])]
        for part in parts:
            call.append(part)
            items, size = items + len(part[2]), size + total // len(parts)
            if items >= _MAX_CALL_ITEMS or size > _MAX_CALL_BYTES:
                yield call
                call, items, size = [], 0, 0
    if call:
        yield call


def apart(encoded: Encoded) -> list[Encoded]:
    deliveries, result, payloads = encoded
    return [([each], result, [payload]) for each, payload in zip(deliveries, payloads, strict=True)]


def as_failure(encoded: Encoded, error: BatchlineError, over: set[QueueDelivery]) -> Encoded:
    """The final response that takes the place of a lone one that cannot be published."""
    [delivery], result, _ = encoded
    over.add(delivery)
    delivery.failure, failed = error, Result({}, error, index=result.index)
    return [delivery], failed, [wire.encode_response(delivery.request, failed)]


def arguments(
    config: ModelConfig, consumer: str, own_queue: str, call: list[Encoded]
) -> lua.Command:
    headers, payloads = [], []
    for deliveries, result, responses in call:
        first = deliveries[0]
        common = (
            first.queue,
            _state(result),
            result.index,
            _handover(first, result, own_queue) if first.sequence else "",
            first.request.id if result.index else "",
        )
        members = [  # All as text, since Lua's MessagePack has no binary type.
            (d.entry.decode(), d.admitted_bytes, d.request.key, d.request.reply, d.job_origin)
            for d in deliveries
        ]
        headers.append((*common, *zip(*members, strict=True)))
        payloads += responses
    idle_s = config.sequencing.idle_s if config.sequencing else 0
    ttls_ms = math.ceil(config.result_ttl_s * 1000), math.ceil((idle_s + _SEQUENCE_MEMORY_S) * 1000)
    return (*ttls_ms, consumer, wire.pack(headers), *payloads)


def _within_limits(config: ModelConfig, encoded: Encoded, over: set[QueueDelivery]) -> Encoded:
    [delivery], result, [payload] = encoded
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
    return encoded if error is None else as_failure(encoded, error, over)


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
