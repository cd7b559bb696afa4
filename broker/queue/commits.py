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

#: A response with its encoding.
Encoded: TypeAlias = tuple[QueueDelivery, Result, bytes]


def calls(
    config: ModelConfig, replies: Iterable[Reply], over: set[QueueDelivery]
) -> Iterator[list[Encoded]]:
    """A response that is too large becomes an error, and its delivery is added to `over`."""
    call: list[Encoded] = []
    size = 0
    for delivery, result in replies:
        payload = wire.encode_response(delivery.request, result)
        encoded = delivery, result, payload
        is_ordinary = result.final and len(payload) <= wire.MAX_MESSAGE_BYTES
        if not is_ordinary and (error := _too_large(config, delivery, result, len(payload))):
            encoded = as_failure(encoded, error, over)
        call.append(encoded)
        size += len(encoded[2])
        if len(call) == _MAX_CALL_ITEMS or size > _MAX_CALL_BYTES:
            yield call
            call, size = [], 0
    if call:
        yield call


def as_failure(encoded: Encoded, error: BatchlineError, over: set[QueueDelivery]) -> Encoded:
    """The final response that takes the place of one that cannot be published."""
    delivery, result, _ = encoded
    over.add(delivery)
    if result.final:
        result.error = error
    failed = Result({}, error, index=result.index)
    return delivery, failed, wire.encode_response(delivery.request, failed)


def arguments(
    config: ModelConfig, consumer: str, own_queue: str, call: list[Encoded]
) -> lua.Command:
    headers = [  # All as text, since Lua's MessagePack has no binary type.
        (
            delivery.queue,
            delivery.entry.decode(),
            delivery.admitted_bytes,
            delivery.request.key,
            delivery.request.reply,
            delivery.job_origin.decode(errors="replace"),
            _state(result),
            result.index,
            _handover(delivery, result, own_queue) if delivery.sequence else "",
            delivery.request.id if result.index else "",
        )
        for delivery, result, _ in call
    ]
    idle_s = config.sequencing.idle_s if config.sequencing else 0
    return (
        math.ceil(config.result_ttl_s * 1000),
        math.ceil((idle_s + _SEQUENCE_MEMORY_S) * 1000),
        consumer,
        wire.pack(headers),
        *[payload for _, _, payload in call],
    )


def _too_large(
    config: ModelConfig, delivery: QueueDelivery, result: Result, size: int
) -> BatchlineError | None:
    if size > wire.MAX_MESSAGE_BYTES:
        return ModelError(
            f"{config}: the response has {size} bytes "
            f"but the limit is {wire.MAX_MESSAGE_BYTES}; ask for fewer rows or outputs"
        )
    if not result.final and not delivery.request.window:  # No reader holds this stream back.
        delivery.stored_bytes += size
        if delivery.stored_bytes > routing.MAX_QUEUED_BYTES:
            return Overloaded(
                f"{config}: a stored stream may have {routing.MAX_QUEUED_BYTES:,} bytes; "
                "read a longer one with client.stream"
            )
    return None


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
