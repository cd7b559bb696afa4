"""Forms cohorts of the requests that were read together, and gives each member its response."""

from itertools import pairwise

from ...core import cohorts
from ...core.messages import CohortMember, Request, Result, as_cost
from .delivery import QueueCohort, QueueDelivery, QueueOrigin, Reply


def as_cohorts(
    deliveries: list[QueueDelivery], *, in_order: bool
) -> list[tuple[QueueOrigin, Request]]:
    """Each cohort's deliveries, and its one request. See `group_alike` for `in_order`."""
    if len(deliveries) == 1:
        return [(deliveries[0], deliveries[0].request)]
    signatures = [
        (kind, d.queue) if not d.runs_alone and (kind := cohorts.signature(d.request)) else None
        for d in deliveries
    ]
    return [
        _join(group[start : start + cohorts.MAX_MEMBERS])
        for group in cohorts.group_alike(deliveries, signatures, in_order=in_order)
        for start in range(0, len(group), cohorts.MAX_MEMBERS)
    ]


def one_by_one(deliveries: list[QueueDelivery]) -> list[tuple[QueueOrigin, Request]]:
    """As `as_cohorts`, for a model that takes each request alone."""
    lone: list[tuple[QueueOrigin, Request]] = []
    for delivery in deliveries:
        if members := delivery.request.members:
            requests = cohorts.divide_request(delivery.request, range(len(members) + 1))
            lone += [(delivery.part(at, at + 1), each) for at, each in enumerate(requests)]
        else:
            lone.append((delivery, delivery.request))
    return lone


def replies(origin: QueueOrigin, result: Result, enqueued_s: float) -> list[Reply]:
    """The replies to commit for a result, whose queue time was measured from `enqueued_s`.

    If members were enqueued at other times, the result is divided, so that each response has its
    own request's queue time.
    """
    times_s = [delivery.enqueued_s for delivery in origin.deliveries]
    if times_s.count(enqueued_s) == (count := len(times_s)):
        return [(origin, result)]
    cuts = [0, *[at for at in range(1, count) if times_s[at] != times_s[at - 1]], count]
    compute_s, padded_s, queue_s, input_s, output_s = result.cost
    found: list[Reply] = []
    for part, (start, stop) in zip(
        cohorts.divide_result(result, cuts), pairwise(cuts), strict=True
    ):
        waited_s = max(0.0, enqueued_s + queue_s - times_s[start])
        part.cost = as_cost((compute_s, padded_s, waited_s, input_s, output_s))
        found.append((origin.part(start, stop), part))
    return found


def _join(group: list[QueueDelivery]) -> tuple[QueueOrigin, Request]:
    if len(group) == 1:
        return group[0], group[0].request
    requests = [delivery.request for delivery in group]
    members = [
        CohortMember(
            r.key, r.id, r.parameters, r.timeout, r.timeout and delivery.enqueued_s + r.timeout
        )
        for r, delivery in zip(requests, group, strict=True)
    ]
    return QueueCohort(group), cohorts.join_requests(requests, tuple(members))
