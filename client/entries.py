"""Makes a queue's entries of waiting callers' requests: which share one, and what is lent."""

import math
import time
from collections.abc import Sequence

from ..broker.keys import ModelKeys
from ..broker.queue.routing import Admission
from ..core import cohorts
from ..core.config import ModelConfig
from ..core.messages import CohortMember, Request, Result
from ..core.tensor import LARGE_BYTES
from .consumer_watch import ConsumerWatch
from .lending import Lender
from .pending import NOT_KEPT, Pending

#: Ends the key of each shared entry, and that of no request.
SHARED = ".shared"

_SILENCE_S = 0.25
#: The most bytes in a cohort that can be lent, either way. Beyond it, joining costs what it saves.
_LENT_COHORT_BYTES = 2**19


class SharingPolicy:
    """Owns what the latest response has shown of a model.

    Requests share entries only while a light model is answering them. Otherwise they may wait for
    long, and then each had better be withdrawn, counted and spread over instances by itself.
    """

    def __init__(self) -> None:
        self._until_s = -math.inf
        self._compute_s = 0.0

    def note_response(self, result: Result, now_s: float) -> None:
        if result.error is None:
            self._compute_s = result.cost.compute_seconds
            is_light = self._compute_s < cohorts.LIGHT_S
            self._until_s = now_s + _SILENCE_S if is_light else -math.inf

    def pays(self, now_s: float) -> bool:
        return now_s < self._until_s

    def series_size(self) -> int:
        """How many requests a model with no batching is likely to get through in one series."""
        return int(min(cohorts.MAX_SERIES, cohorts.SERIES_S / max(self._compute_s, 1e-6)))


class EntryMaker:
    """Chooses the cheapest form of entry that all of a model's consumers can read."""

    def __init__(
        self, keys: ModelKeys, consumers: ConsumerWatch, sharing: SharingPolicy, lender: Lender
    ) -> None:
        self._keys, self._consumers, self._sharing, self._lender = keys, consumers, sharing, lender

    def groups(self, config: ModelConfig | None, ready: list[Pending]) -> list[list[Pending]]:
        """The requests in groups that can each have one entry: alike, and at most a batch."""
        may_share = len(ready) > 1 and self._sharing.pays(time.monotonic())
        if not (
            may_share and config and config.takes_cohorts and self._consumers.all_take_cohorts()
        ):
            return [[pending] for pending in ready]
        signatures = [cohorts.signature(pending.request, pending.layout) for pending in ready]
        groups: list[list[Pending]] = []
        in_order = not config.is_ensemble and any(pending.keeps_order for pending in ready)
        for alike in cohorts.group_alike(ready, signatures, in_order=in_order):
            like = alike[0]
            limits = self._most_by_size(like.size), self._most_by_model(config, like.request)
            most = max(1, min(limits))
            groups += [alike[start : start + most] for start in range(0, len(alike), most)]
        return groups

    def entry(self, config: ModelConfig | None, group: list[Pending], rows: int = 1) -> Admission:
        """The group's entry, which each of its requests is told of. Raises `InvalidRequest`."""
        first, count = group[0], len(group)
        request = first.request
        if count > 1:
            request = shared_request(request.key + SHARED, [each.request for each in group])
        # A lent request may have to be sent again, and a stateful step must not be applied twice.
        may_lend = config is not None and not config.stateful
        pays = may_lend and self._lender.is_worthwhile(first.size * count, count)
        lent = (
            self._lender.lend(request) if pays and self._consumers.all_take_references() else None
        )
        admission = Admission.of(self._keys, config, lent.as_queued() if lent else request, rows)
        if count == 1:  # Its inputs may be views of arrays that the caller goes on using.
            first.request = lent.request if lent else NOT_KEPT
        for pending in group:
            pending.admission, pending.lent = admission, lent
        return admission

    def _most_by_model(self, config: ModelConfig, request: Request) -> int:
        if config.tenants.share(request.tenant).max_queue_size:  # Redis counts each by itself.
            return 1
        if not (config.batching.merges or config.is_ensemble):
            return self._sharing.series_size()
        shapes = [tensor.shape for tensor in request.inputs.values() if tensor.shape]
        if config.max_batch_size and (rows := max((shape[0] for shape in shapes), default=0)):
            return min(cohorts.MAX_MEMBERS, config.batching.max_rows // rows)
        return cohorts.MAX_MEMBERS

    def _most_by_size(self, input_bytes: int) -> int:
        if not self._consumers.all_take_references():
            return LARGE_BYTES // (1 + input_bytes)
        return _LENT_COHORT_BYTES // (1 + max(input_bytes, self._lender.output_bytes))


def shared_request(key: str, requests: Sequence[Request]) -> Request:
    members = [CohortMember(each.key, each.id, each.parameters, each.timeout) for each in requests]
    cohort = cohorts.join_requests(requests, tuple(members))
    cohort.key, cohort.id, cohort.parameters, cohort.timeout = key, "", {}, None
    return cohort
