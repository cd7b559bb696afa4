"""Forms cohorts of the requests that were read together, and gives each member its response."""

from collections.abc import Hashable, Sequence
from itertools import pairwise

from msgspec.structs import replace

from ...core import cohorts
from ...core.messages import Member, Request, Result, as_cost
from .delivery import QueueCohort, QueueDelivery, QueueOrigin, Reply


def group_alike(deliveries: list[QueueDelivery], *, in_order: bool) -> list[list[QueueDelivery]]:
    """The deliveries that can share a cohort, in the order in which the first of each came.

    With `in_order`, none joins a cohort ahead of a request with which it could share a batch.
    """
    if len(deliveries) == 1:
        return [deliveries]
    groups: list[list[QueueDelivery]] = []
    filling: dict[Hashable, list[QueueDelivery]] = {}
    latest_by_row_shapes: dict[Hashable, Hashable] = {}
    kind: Hashable = None
    for delivery in deliveries:
        request, previous = delivery.request, kind
        # A retry may have ended its last process, and must not put others at risk.
        kind = (not delivery.retried and cohorts.signature(request, delivery.queue)) or object()
        if in_order and kind != previous:
            row_shapes = frozenset([(name, t.shape[1:]) for name, t in request.inputs.items()])
            if latest_by_row_shapes.get(row_shapes) != kind:
                latest_by_row_shapes[row_shapes] = kind
                filling.pop(kind, None)
        group = filling.get(kind)
        if group is None or len(group) == cohorts.MAX_MEMBERS:
            groups.append(group := [])
            filling[kind] = group
        group.append(delivery)
    return groups


def apart(deliveries: list[QueueDelivery]) -> list[list[QueueDelivery]]:
    return [[delivery] for delivery in deliveries]


def join(group: Sequence[QueueDelivery], keys: Sequence[str] = ()) -> Request:
    """The one request of a group. Its members go by their own keys, unless others are given."""
    requests = [delivery.request for delivery in group]
    members = [
        Member(key, r.id, r.parameters, r.timeout, r.timeout and delivery.enqueued_s + r.timeout)
        for key, r, delivery in zip(keys or [r.key for r in requests], requests, group, strict=True)
    ]
    return cohorts.join_requests(requests, tuple(members))


def replies(cohort: QueueCohort, result: Result, enqueued_s: float) -> list[Reply]:
    """The result's time in the queue counts from `enqueued_s`. It is divided among the members
    that came at other times, so that each is told its own.
    """
    times_s = [delivery.enqueued_s for delivery in cohort.deliveries]
    result.count = count = len(times_s)
    if times_s.count(enqueued_s) == count:
        return [(cohort.part(0, count), result)]
    cuts = [0, *[at for at in range(1, count) if times_s[at] != times_s[at - 1]], count]
    compute_s, padded_s, queue_s, input_s, output_s = result.cost
    found: list[Reply] = []
    for part, (start, stop) in zip(
        cohorts.divide_result(result, cuts), pairwise(cuts), strict=True
    ):
        waited_s = max(0.0, enqueued_s + queue_s - times_s[start])
        part.cost = as_cost((compute_s, padded_s, waited_s, input_s, output_s))
        found.append((cohort.part(start, stop), part))
    return found


def as_published(origin: QueueOrigin, result: Result) -> list[Reply]:
    """What a committed result came to for each member, some of which may have had an error."""
    if not (result.final and any(delivery.failure for delivery in origin.deliveries)):
        return [(origin, result)]
    return [
        (delivery, replace(result, outputs={}, error=delivery.failure or result.error, count=1))
        for delivery in origin.deliveries
    ]
