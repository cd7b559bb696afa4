"""Requests that are alike travel as one cohort, which is checked, routed and run as one.

A cohort is a `Request` with `members`, and its answer is a `Result` with a `count`. Each of their
tensors has one member's shape, and the data of all members, one after another. So whatever goes by
shapes treats a cohort exactly as it would treat any member alone.

A cohort is divided wherever its members part ways. `cuts` are then the positions at which the parts
begin, followed by the cohort's size.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from .datatypes import BYTES
from .messages import CohortMember, Request, Result
from .tensor import LARGE_BYTES, Tensor, as_tensor, row_offsets
from .tracing import Parent

#: The most requests in a cohort. A larger one would save little more, and cost more to divide.
MAX_MEMBERS = 64
#: A model is "light" if a call computes for less than this. Only then is the overhead of sending
#: each request by itself large enough to be worth saving.
LIGHT_S = 0.0005
#: A light model runs small batches one after another, and they are answered together. Such a
#: series begins no further batch once it has `MAX_SERIES` requests, or has run for `SERIES_S`.
MAX_SERIES = 16
SERIES_S = 0.002
#: How long an instance counts as busy after a batch that had to wait for the one before it.
BUSY_S = 0.05


class _HasRequest(Protocol):
    @property
    def request(self) -> Request: ...


T = TypeVar("T", bound=_HasRequest)


def travels_alone(request: Request) -> bool:
    """Whether the request can never be in a cohort: it belongs to a sequence, is a stream, comes
    from another model, has untyped inputs, or is traced.
    """
    is_in_sequence = request.sequence_id or request.sequence_start or request.sequence_end
    if is_in_sequence or request.window or request.callers or request.untyped:
        return True
    return bool(request.traceparent and Parent.parse(request.traceparent))


def signature(request: Request, layout: Hashable = None) -> Hashable | None:
    """What the members of a cohort have in common. None for a request that can join no others.

    A caller that has checked the request, and knows that its inputs are small, may pass its
    `Layout` to save going through the tensors again.
    """
    # A cohort has room for one receipt only, so requests that each bring their own cannot join.
    if request.members or request.receipt or travels_alone(request):
        return None
    if layout is None and (layout := _layout(request.inputs, request.outputs)) is None:
        return None
    return layout, request.version, request.priority, request.queue_timeout, request.tenant


def group_alike(
    items: Sequence[T], signatures: Iterable[Hashable | None], *, in_order: bool
) -> list[list[T]]:
    """The items that can share a cohort, in the order in which the first of each came.

    `signatures` has the `signature` of each item. With `in_order`, an item does not join an earlier
    group if it would then overtake a request with which it could share a batch.
    """
    groups: list[list[T]] = []
    # For each signature, the group that later items may still join.
    open_groups: dict[Hashable, list[T]] = {}
    # The signature last seen with these row shapes. Requests that agree in them can share a batch.
    latest_by_row_shapes: dict[Hashable, Hashable] = {}
    end = 0
    for kind, run in groupby(signatures):
        start, end = end, end + len(list(run))
        if in_order:
            inputs = items[start].request.inputs
            row_shapes = frozenset([(name, tensor.shape[1:]) for name, tensor in inputs.items()])
            if latest_by_row_shapes.get(row_shapes) != kind:
                latest_by_row_shapes[row_shapes] = kind
                open_groups.pop(kind, None)
        if kind is None:
            groups += [[item] for item in items[start:end]]
        elif kind in open_groups:
            open_groups[kind] += items[start:end]
        else:
            groups.append(open_groups.setdefault(kind, list(items[start:end])))
    return groups


def join_requests(requests: Sequence[Request], members: tuple[CohortMember, ...]) -> Request:
    """The cohort of requests that have one signature."""
    inputs = _join_tensors([request.inputs for request in requests])
    return with_members(requests[0], inputs, members)


def join_results(results: Iterable[Result]) -> list[Result]:
    """Merge each run of members' results whose small outputs agree in names, types and shapes.

    A result that has an error or parameters stays by itself.
    """

    def kind(result: Result) -> Hashable:
        if result.error is None and not result.parameters and (layout := _layout(result.outputs)):
            return layout
        return id(result)  # Equal to no other result's kind.

    runs = (list(run) for _, run in groupby(results, kind))
    return [
        Result(_join_tensors([r.outputs for r in run]), count=len(run)) if len(run) > 1 else run[0]
        for run in runs
    ]


def cuts_between(fates: Iterable[object]) -> list[int]:
    """Cut wherever neighbours differ in `fates`, one value a member: a, a, b gives [0, 2, 3]."""
    return [0, *accumulate(len(list(run)) for _, run in groupby(fates))]


def divide_request(request: Request, cuts: Sequence[int]) -> list[Request]:
    return [
        with_members(request, inputs, request.members[start:stop])
        for inputs, (start, stop) in zip(
            divide_tensors(request.inputs, cuts), pairwise(cuts), strict=True
        )
    ]


def divide_result(result: Result, cuts: Sequence[int]) -> list[Result]:
    return [
        replace(result, outputs=outputs, count=stop - start)
        for outputs, (start, stop) in zip(
            divide_tensors(result.outputs, cuts), pairwise(cuts), strict=True
        )
    ]


def divide_tensors(tensors: Mapping[str, Tensor], cuts: Sequence[int]) -> list[dict[str, Tensor]]:
    parts: list[dict[str, Tensor]] = [{} for _ in cuts[1:]]
    for name, tensor in tensors.items():
        for part, data in zip(parts, divide_data(tensor, cuts), strict=True):
            part[name] = as_tensor((tensor.datatype, tensor.shape, data))
    return parts


def divide_data(tensor: Tensor, cuts: Sequence[int]) -> list[bytes]:
    """Each part's data. Parts of large numeric data are views, so that nothing is copied."""
    data: Any
    datatype, shape, data = tensor
    offsets = row_offsets(as_tensor((datatype, (cuts[-1], *shape), data)))
    if type(data) is bytes and len(data) >= LARGE_BYTES and datatype != BYTES:
        data = memoryview(data)
    return [data[offsets[start] : offsets[stop]] for start, stop in pairwise(cuts)]


def stacked(tensor: Tensor, count: int) -> Tensor:
    """A cohort's tensor in the shape that all of its members' rows have together."""
    if count == 1:
        return tensor
    datatype, shape, data = tensor
    return as_tensor((datatype, (shape[0] * count, *shape[1:]), data))


def with_members(
    like: Request, inputs: dict[str, Tensor], members: tuple[CohortMember, ...]
) -> Request:
    """A copy of `like` for these members. With only one member, it is a plain request.

    Its own key, id, parameters and timeout are those of the member with the earliest deadline.
    """
    first_s = deadline_s(members)
    leader = next(member for member in members if member.deadline_s == first_s)
    return replace(
        like,
        inputs=inputs,
        key=leader.key,
        id=leader.id,
        parameters=leader.parameters,
        timeout=leader.timeout,
        members=members if len(members) > 1 else (),
    )


def deadline_s(members: Iterable[CohortMember]) -> float | None:
    """The earliest of the members' deadlines, or None if none has one."""
    return min([member.deadline_s for member in members if member.deadline_s], default=None)


def _layout(tensors: Mapping[str, Tensor], *extra: Hashable) -> Hashable | None:
    """A key made of `extra` and each tensor's name, datatype and shape.

    None if a tensor is large or its data lies elsewhere: copying it into a cohort would cost more
    than the cohort saves.
    """
    layout = list(extra)
    for name, (datatype, shape, data) in tensors.items():
        if type(data) is not bytes or len(data) >= LARGE_BYTES:
            return None
        layout += name, datatype, shape
    return tuple(layout)


def _join_tensors(each: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {
        name: as_tensor((datatype, shape, b"".join([tensors[name][2] for tensors in each])))
        for name, (datatype, shape, _) in each[0].items()
    }
