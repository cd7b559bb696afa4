"""Fills the gaps in a configuration from the tensors that a graph declares, by Triton's rules."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

from ...core.config import Document, ModelConfig
from ...core.datatypes import BYTES
from ...core.errors import ConfigError
from ...core.shapes import ANY, Shape
from .ragged import targets

DEFAULT_MAX_BATCH_SIZE = 4


class GraphTensor(NamedTuple):
    datatype: str
    #: With the batch dimension, if the tensor has one. None if even its rank is unknown.
    shape: Shape | None
    optional: bool = False


def completed(
    config: ModelConfig, inputs: Mapping[str, GraphTensor], outputs: Mapping[str, GraphTensor]
) -> Document:
    """A list of tensors that the configuration leaves empty gets all of the graph's."""
    document = copy.deepcopy(config.document)
    graph = {"input": inputs, "output": outputs}
    if not (config.max_batch_size or config.never_batches) and _can_batch(document, graph):
        document["max_batch_size"] = DEFAULT_MAX_BATCH_SIZE
    if document["max_batch_size"] > 1 and "sequence_batching" not in document:
        document.setdefault("dynamic_batching", {})

    # The scheduler gives and takes these, not the caller.
    internal = {*config.model_inputs, *config.model_outputs, *targets(config, "batch_input")}
    for kind, tensors in graph.items():
        document[kind] = document[kind] or [{"name": n} for n in tensors if n not in internal]
        for declared in document[kind]:
            if tensor := tensors.get(declared["name"]):
                _fill(kind, declared, tensor, batched=document["max_batch_size"] > 0)
    return document


def _can_batch(document: Document, graph: Mapping[str, Mapping[str, GraphTensor]]) -> bool:
    for kind, tensors in graph.items():
        # Dims that were written with their first dimension say that the model is not to batch.
        ranks = {
            t["name"]: len(t.get("reshape", {}).get("shape", t["dims"])) for t in document[kind]
        }
        for name, tensor in tensors.items():
            if not tensor.shape or tensor.shape[0] != ANY or ranks.get(name) == len(tensor.shape):
                return False
    return True


def _fill(kind: str, declared: Document, tensor: GraphTensor, *, batched: bool) -> None:
    if declared.get("data_type", "TYPE_INVALID") == "TYPE_INVALID":
        declared["data_type"] = f"TYPE_{'STRING' if tensor.datatype == BYTES else tensor.datatype}"
    if declared.get("dims"):
        return
    if tensor.shape is None:
        raise ConfigError(
            f"{kind} {declared['name']!r} has no shape in the graph; configure its dims"
        )
    if tensor.optional:
        declared["optional"] = True
    if batched and tensor.shape[:1] != (ANY,):
        raise ConfigError(
            f"{kind} {declared['name']!r} has shape {list(tensor.shape)} in the graph, so the "
            "model cannot batch; set max_batch_size to 0"
        )
    declared["dims"] = list(tensor.shape[1:] if batched else tensor.shape)
    if not declared["dims"]:
        declared |= {"dims": [1], "reshape": {"shape": []}}
