"""Reads a queue's entry into a delivery, and writes a delivery's requests out as entries again."""

import contextlib
from typing import cast

from msgspec.structs import replace

from ...core import wire
from ...core.cohorts import divide_request
from ...core.messages import REPLY_JOB, REPLY_STREAM, Request
from ...core.tensor import Tensor, TensorLost
from ..keys import entry_time_s
from .delivery import TAKEN, QueueDelivery, SharedEntry
from .reader import REPLAYED

_JOB_REPLIES = (REPLY_JOB, REPLY_STREAM)
#: Inputs that no consumer can resolve, so that the next one asks the caller to send the bytes.
_UNREADABLE = {"": Tensor("BOOL", (0,), cast(bytes, wire.Lent(b"", 0)))}


def read_delivery(
    queue: str,
    entry: bytes,
    fields: dict[bytes, bytes],
    resolve: wire.Resolver | None,
    sender: Request | None = None,
) -> QueueDelivery:
    """Raises `MalformedRequest`, unless a `sender` is given to stand for the request."""
    payload = fields.pop(b"request", b"")
    request = sender or wire.decode_request(payload, resolve)
    admitted_bytes = 0 if fields.pop(b"admitted", None) is None else len(payload)
    origin = entry  # The request's first entry, unless the fields say that it has been moved.
    enqueued_s = entry_time_s(origin)
    delivery = QueueDelivery(request, queue, entry, admitted_bytes, False, enqueued_s, request.key)
    if fields:  # Most entries have no others. Any Redis client may write them, so none is trusted.
        with contextlib.suppress(KeyError, ValueError, OverflowError):
            delivery.enqueued_s, origin = entry_time_s(fields[b"origin"]), fields[b"origin"]
        delivery.retried = b"retried" in fields
        delivery.replayed = REPLAYED in fields
        if queue.endswith(TAKEN):  # Only there is "from" known to be a script's.
            delivery.taken_from = fields.get(b"from", b"").decode(errors="replace")
        if (postponed := fields.get(b"postponed", b"")[:9]).isdigit():  # Nine digits at most.
            delivery.postponed, delivery.is_last_attempt = int(postponed), b"last" in fields
        if (sequence := fields.get(b"sequence")) and sequence.isalnum():
            delivery.sequence, delivery.lost = sequence.decode(), b"lost" in fields
    if request.reply.startswith(_JOB_REPLIES):
        text = origin.decode(errors="replace")
        # A "!" marks an entry that came through the admit script, and so has a record already.
        delivery.job_origin = text + "!" if admitted_bytes else text
        delivery.token = f"{request.key}@{text}"
    if members := request.members:
        delivery.shared = SharedEntry(request.key, len(members), len(members))
        for member in members:
            member.deadline_s = member.timeout and delivery.enqueued_s + member.timeout
        request.timeout = min([each.timeout for each in members if each.timeout], default=None)
    return delivery


def standalone_payloads(
    delivery: QueueDelivery, payload: bytes, resolve: wire.Resolver | None
) -> list[bytes]:
    """Each of the delivery's requests in a form that needs neither its cohort nor its caller.

    `payload` is that of its entry. A request whose inputs cannot be read still refers to them, so
    that its next consumer asks its caller for the bytes.
    """
    if not (delivery.shared or wire.refers_to_caller(payload)):
        return [payload]
    try:
        request = replace(wire.decode_request(payload, resolve), receipt=None)
        if not delivery.shared:
            return [wire.encode_request(request)]
        members = divide_request(request, range(request.count + 1))[delivery.first :]
        return list(map(wire.encode_request, members[: delivery.count]))
    except (wire.MalformedRequest, TensorLost):
        if not delivery.shared:
            return [payload]
    reply = delivery.request.reply
    return [wire.encode_request(Request(key, reply, _UNREADABLE)) for key in delivery.tokens]
