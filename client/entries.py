"""Decides which of the requests that leave together share an entry of their queue."""

import math
from collections.abc import Sequence

from ..core import cohorts
from ..core.config import ModelConfig
from ..core.messages import CohortMember, Request, Result
from ..core.tensor import LARGE_BYTES
from .pending import Pending

#: Beside more computing than this, what an entry of its own costs a request is next to nothing.
_LIGHT_S = 0.0005
_SILENCE_S = 0.25


class SharingPolicy:
    """Owns what the latest response has shown of a model.

    Requests share entries only while a light model is answering them. Otherwise they may wait for
    long, and then each had better be withdrawn, counted and spread over instances by itself.
    """

    def __init__(self) -> None:
        self._until_s = -math.inf

    def hear(self, result: Result, now_s: float) -> None:
        if result.error is None:
            is_light = result.cost.compute_seconds < _LIGHT_S
            self._until_s = now_s + _SILENCE_S if is_light else -math.inf

    def pays(self, now_s: float) -> bool:
        return now_s < self._until_s


def sharers(config: ModelConfig, items: Sequence[Pending]) -> list[Sequence[Pending]]:
    """The groups that can each have one entry: alike, and no more than a batch."""
    signatures = [cohorts.signature(item.request, item.layout) for item in items]
    groups: list[Sequence[Pending]] = []
    for alike in cohorts.group_alike(items, signatures, in_order=not config.is_ensemble):
        most = _most_members(config, alike[0].request)
        groups += [alike[start : start + most] for start in range(0, len(alike), most)]
    return groups


def shared_request(key: str, requests: Sequence[Request]) -> Request:
    members = [CohortMember(each.key, each.id, each.parameters, each.timeout) for each in requests]
    cohort = cohorts.join_requests(requests, tuple(members))
    cohort.key, cohort.id, cohort.parameters, cohort.timeout = key, "", {}, None
    return cohort


def _most_members(config: ModelConfig, request: Request) -> int:
    if config.tenants.share(request.tenant).max_queue_size:  # Redis counts each by itself.
        return 1
    tensors = request.inputs.values()
    most = min(cohorts.MAX_MEMBERS, LARGE_BYTES // (1 + sum(len(each.data) for each in tensors)))
    if config.max_batch_size and (rows := max((t.shape[0] for t in tensors if t.shape), default=0)):
        most = min(most, config.batching.max_rows // rows)
    return max(1, most)
