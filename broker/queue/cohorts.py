"""Forms cohorts of the requests that were read together, and gives each member its response."""

from collections.abc import Hashable, Sequence

from msgspec import Struct

from ...core import cohorts
from ...core.messages import Member, Request, Result, as_cost
from .delivery import QueueDelivery, Reply


class QueueCohort(Struct, eq=False):
    """Deliveries whose requests travel as one. Each keeps its own entry, and its own response."""

    deliveries: list[QueueDelivery]

    @property
    def enqueued_s(self) -> float:
        return self.deliveries[0].enqueued_s

    def part(self, start: int, stop: int) -> "QueueCohort | QueueDelivery":
        chosen = self.deliveries[start:stop]
        return chosen[0] if len(chosen) == 1 else QueueCohort(chosen)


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
        kind = (not delivery.retried and cohorts.signature(request)) or object()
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


def replies(group: Sequence[QueueDelivery], result: Result, enqueued_s: float) -> list[Reply]:
    """Each member's part of a result whose time in the queue counts from `enqueued_s`."""
    error, parameters, cost, version = result.error, result.parameters, result.cost, result.version
    compute_s, padded_s, queue_s, input_s, output_s = cost
    started_s, found = enqueued_s + queue_s, []
    parts = cohorts.divide_tensors(result.outputs, range(len(group) + 1))
    for delivery, outputs in zip(group, parts, strict=True):
        if delivery.enqueued_s != enqueued_s:
            enqueued_s = delivery.enqueued_s
            queue_s = max(0.0, started_s - enqueued_s)
            cost = as_cost((compute_s, padded_s, queue_s, input_s, output_s))
        found.append((delivery, Result(outputs, error, parameters, cost, version)))
    return found
