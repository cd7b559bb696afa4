"""Checks a configuration against the tensors that a graph declares, and completes it from them."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from ...core.config import Document, ModelConfig, TensorSpec
from ...core.datatypes import BYTES
from ...core.errors import ConfigError
from ...core.names import suggest
from ...core.shapes import ANY, Shape, fits
from .ragged import targets

#: What Triton gives a model that can batch and has no `max_batch_size`.
DEFAULT_MAX_BATCH_SIZE = 4


class GraphTensor(NamedTuple):
    """An input or output as a model's file declares it."""

    datatype: str
    #: With the batch dimension, if the tensor has one. None if even its rank is unknown.
    shape: Shape | None
    optional: bool = False


def check_graph(
    graph: str,
    config: ModelConfig,
    inputs: Mapping[str, GraphTensor],
    outputs: Mapping[str, GraphTensor],
) -> None:
    """Raise `ConfigError` unless the configuration fits a graph that needs all of its inputs.

    `graph` is what error messages call it.
    """
    check_declared(graph, "input", config.model_inputs, inputs, inputs.__getitem__)
    batch_inputs, batch_outputs = targets(config, "batch_input"), targets(config, "batch_output")
    for name, tensor in inputs.items():
        spec = config.model_inputs.get(name)
        if name not in batch_inputs and (spec is None or spec.optional):
            raise ConfigError(f"{graph} needs input {name!r}, which no required input gives")
        if spec and spec.batched and not spec.ragged:
            check_rows(graph, name, tensor, config.max_batch_size)
    specs = {  # A `batch_output` is flat in the graph. `ragged` skips the check of its shape.
        name: replace(spec, ragged=name in batch_outputs)
        for name, spec in config.model_outputs.items()
    }
    check_declared(graph, "output", specs, outputs, outputs.__getitem__)


def check_rows(graph: str, name: str, tensor: GraphTensor, max_batch_size: int) -> None:
    """An input that is batched must take any number of rows that a batch can have."""
    rows = tensor.shape[0] if tensor.shape else ANY
    if rows > 0 and not rows == max_batch_size == 1:
        raise ConfigError(
            f"input {name!r} has a fixed first dimension of {rows} in {graph}, "
            "so it cannot batch; set max_batch_size to 0 and give the full dims"
        )


def check_declared(
    graph: str,
    kind: str,
    specs: Mapping[str, TensorSpec],
    names: Collection[str],
    describe: Callable[[str], GraphTensor],
) -> None:
    """Each configured tensor must be among the graph's `names`, with its datatype and shape."""
    for name, spec in specs.items():
        if name not in names:
            raise ConfigError(f"{graph} has no {kind} {name!r}; {suggest(name, names)}")
        datatype, dims, _ = describe(name)
        if datatype != spec.datatype:
            raise ConfigError(
                f"{kind} {name!r} is {datatype} in {graph} but configured as {spec.datatype}"
            )
        if dims and not spec.ragged and not fits(dims, spec.full_model_dims):
            raise ConfigError(
                f"{kind} {name!r} has shape {list(dims)} in {graph} "
                f"but is configured as {list(spec.full_model_dims)}"
            )


def completed(
    config: ModelConfig, inputs: Mapping[str, GraphTensor], outputs: Mapping[str, GraphTensor]
) -> Document:
    """The configuration, with its gaps filled from the graph by Triton's rules.

    An `input` or `output` list that is empty gets all of the graph's tensors.
    """
    document = copy.deepcopy(config.document)
    graph = {"input": inputs, "output": outputs}
    if not (config.max_batch_size or config.never_batches) and _can_batch(document, graph):
        document["max_batch_size"] = DEFAULT_MAX_BATCH_SIZE
    if document["max_batch_size"] > 1 and "sequence_batching" not in document:
        document.setdefault("dynamic_batching", {})

    # Controls, states and batch inputs are the scheduler's business, so they are not added.
    internal = {*config.model_inputs, *config.model_outputs, *targets(config, "batch_input")}
    for kind, tensors in graph.items():
        document[kind] = document[kind] or [{"name": n} for n in tensors if n not in internal]
        for declared in document[kind]:
            if tensor := tensors.get(declared["name"]):
                _fill(kind, declared, tensor, batched=document["max_batch_size"] > 0)
    return document


def _can_batch(document: Document, graph: Mapping[str, Mapping[str, GraphTensor]]) -> bool:
    for kind, tensors in graph.items():
        # Configured dims of the graph's full rank leave no room for a batch dimension.
        ranks = {
            t["name"]: len(t.get("reshape", {}).get("shape", t["dims"])) for t in document[kind]
        }
        for name, tensor in tensors.items():
            if not tensor.shape or tensor.shape[0] != ANY or ranks.get(name) == len(tensor.shape):
                return False
    return True


def _fill(kind: str, declared: Document, tensor: GraphTensor, *, batched: bool) -> None:
    """Give a configured tensor the datatype and dims that it lacks, from the graph's."""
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
    if not declared["dims"]:  # Triton's way to configure a scalar.
        declared |= {"dims": [1], "reshape": {"shape": []}}
