"""Encodes requests as stream entries: which of them share one, and which use shared memory."""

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
SHARED_KEY_SUFFIX = ".shared"

#: How long after a light model's latest response its requests may still share entries.
_SHARE_FOR_S = 0.25
#: The most bytes of inputs, or of outputs, in a cohort that can use shared memory. Beyond it,
#: joining the tensors costs as much as sharing an entry saves.
_LENT_COHORT_BYTES = 2**19


class SharingPolicy:
    """Decides from a model's latest response whether its requests should share entries.

    They share only while a light (fast) model is answering. Otherwise they may be queued for long,
    and separate entries can be withdrawn, counted and spread over instances one by one.
    """

    def __init__(self) -> None:
        self._until_s = -math.inf
        self._compute_s = 0.0

    def note_response(self, result: Result, now_s: float) -> None:
        if result.error is None:
            self._compute_s = result.cost.compute_seconds
            is_light = self._compute_s < cohorts.LIGHT_S
            self._until_s = now_s + _SHARE_FOR_S if is_light else -math.inf

    def pays(self, now_s: float) -> bool:
        """Whether sharing entries is worthwhile now."""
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
            by_size = self._max_members_by_size(alike[0].size)
            by_model = self._max_members_by_model(config, alike[0].request)
            most = max(1, min(by_size, by_model))
            groups += [alike[start : start + most] for start in range(0, len(alike), most)]
        return groups

    def entry(self, config: ModelConfig | None, group: list[Pending], rows: int = 1) -> Admission:
        """Encode a group as one entry, and record that entry in each of its `Pending`s.

        `rows` matters only to queue limits. Raises `InvalidRequest`.
        """
        first, count = group[0], len(group)
        request = first.request
        if count > 1:
            request = shared_request(
                request.key + SHARED_KEY_SUFFIX, [each.request for each in group]
            )
        # A lent request may have to be sent again, and a stateful step must not be applied twice.
        may_lend = config is not None and not config.stateful
        lent = None
        if (
            may_lend
            and self._lender.is_worthwhile(first.size * count, count)
            and self._consumers.all_take_references()
        ):
            lent = self._lender.lend(request)
        admission = Admission.of(self._keys, config, lent.as_queued() if lent else request, rows)
        if count == 1:
            # Drop the original, whose inputs may be views of arrays that the caller goes on using.
            first.request = lent.request if lent else NOT_KEPT
        for pending in group:
            pending.admission, pending.lent = admission, lent
        return admission

    def _max_members_by_model(self, config: ModelConfig, request: Request) -> int:
        if config.tenants.share(request.tenant).max_queue_size:
            return 1  # Redis counts a tenant's requests against its limit one entry at a time.
        if not (config.batching.merges or config.is_ensemble):
            return self._sharing.series_size()
        shapes = [tensor.shape for tensor in request.inputs.values() if tensor.shape]
        if config.max_batch_size and (rows := max((shape[0] for shape in shapes), default=0)):
            return min(cohorts.MAX_MEMBERS, config.batching.max_rows // rows)
        return cohorts.MAX_MEMBERS

    def _max_members_by_size(self, input_bytes: int) -> int:
        if not self._consumers.all_take_references():
            return LARGE_BYTES // (1 + input_bytes)
        return _LENT_COHORT_BYTES // (1 + max(input_bytes, self._lender.output_bytes))


def shared_request(key: str, requests: Sequence[Request]) -> Request:
    """Join alike requests into a cohort. Each member keeps its key, id, parameters and timeout."""
    members = [CohortMember(each.key, each.id, each.parameters, each.timeout) for each in requests]
    cohort = cohorts.join_requests(requests, tuple(members))
    cohort.key, cohort.id, cohort.parameters, cohort.timeout = key, "", {}, None
    return cohort
