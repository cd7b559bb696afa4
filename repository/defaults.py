"""The values that Triton fills in, which models and clients may read from a configuration."""

import copy

from ..core.config import Document
from .schema import InstanceGroupProto, to_document

#: What Triton reports for a model that sets nothing here. It tunes nothing on a CPU.
OPTIMIZATION: Document = {
    "priority": "PRIORITY_DEFAULT",
    "input_pinned_memory": {"enable": True},
    "output_pinned_memory": {"enable": True},
    "gather_kernel_buffer_threshold": 0,
    "eager_batching": False,
}
_IDLE_MICROSECONDS = 1_000_000


def fill_instances(document: Document) -> None:
    """Fill in the defaults of `optimization` and `instance_group`. Not for an ensemble."""
    document["optimization"] = copy.deepcopy(OPTIMIZATION) | document.get("optimization", {})
    groups = document["instance_group"] or [to_document(InstanceGroupProto(name=document["name"]))]
    for index, group in enumerate(groups):
        group["name"] = group["name"] or f"{document['name']}_{index}"
        group["count"] = group["count"] or 1
    document["instance_group"] = groups


def fill_scheduling(document: Document) -> None:
    """Fill in the batchers' defaults. Call this only once `max_batch_size` is final."""
    sequences = document.get("sequence_batching")
    if sequences and not sequences["max_sequence_idle_microseconds"]:
        sequences["max_sequence_idle_microseconds"] = _IDLE_MICROSECONDS
    batching = document.get("dynamic_batching") or (sequences or {}).get("oldest")
    if batching and not batching["preferred_batch_size"] and document["max_batch_size"] > 0:
        batching["preferred_batch_size"] = [document["max_batch_size"]]
