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
#: Inputs with a reference to nowhere.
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
    size = 0 if fields.pop(b"admitted", None) is None else len(payload)
    enqueued_s = entry_time_s(origin := entry)
    delivery = QueueDelivery(request, queue, entry, size, False, enqueued_s, request.key)
    if fields:
        with contextlib.suppress(KeyError, ValueError, OverflowError):
            delivery.enqueued_s, origin = entry_time_s(fields[b"origin"]), fields[b"origin"]
        delivery.retried, delivery.replayed = b"retried" in fields, REPLAYED in fields
        if queue.endswith(TAKEN):  # Elsewhere, a producer may have written any field.
            delivery.taken_from = fields.get(b"from", b"").decode(errors="replace")
        if (postponed := fields.get(b"postponed", b"")[:9]).isdigit():
            delivery.postponed, delivery.is_last_attempt = int(postponed), b"last" in fields
        if (sequence := fields.get(b"sequence")) and sequence.isalnum():
            delivery.sequence, delivery.lost = sequence.decode(), b"lost" in fields
    if request.reply.startswith(_JOB_REPLIES):
        text = origin.decode(errors="replace")
        # A "!" marks an entry that came through the admit script, and so has a record already.
        delivery.token, delivery.job_origin = f"{request.key}@{text}", text + "!" * bool(size)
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
