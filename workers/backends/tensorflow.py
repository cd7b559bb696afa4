"""Runs one signature of a TensorFlow SavedModel, on the CPU."""

import os
from typing import Any, TypeAlias

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # Hides TensorFlow's INFO messages.
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from ...core.config import Document
from ...core.datatypes import datatype_of
from ...core.errors import ConfigError
from ...core.messages import Result
from ...core.names import suggest
from ...core.tensor import Array
from ...repository.parameters import read_parameters
from ..scheduling.task import Task
from ..spec import InstanceSpec
from .arrays import ArrayBackend
from .signature import GraphTensor, check_graph, completed

_USUAL_SIGNATURE = "serving_default"

#: The inputs, and the names of the outputs that anyone wants.
_Batch: TypeAlias = tuple[dict[str, Array], list[str]]


class TensorFlowBackend(ArrayBackend[_Batch, dict[str, Any]]):
    """Owns a v1 session, which unlike a loaded function computes only the wanted outputs."""

    def __init__(self, spec: InstanceSpec) -> None:
        super().__init__(spec)
        settings = read_parameters(self.config.document)
        tags, name, signature = _find_signature(spec)
        inputs, outputs = _tensors(spec, signature)
        check_graph(f"signature {name!r}", self.config, inputs, outputs)
        #: The graph's name for each tensor of the signature.
        self._feeds = {key: signature.inputs[key].name for key in inputs}
        self._fetches = {key: signature.outputs[key].name for key in outputs}
        #: The scalar inputs, which Triton spells with dims of 1.
        self._scalars = [key for key, tensor in inputs.items() if tensor.shape == ()]
        options = tf.compat.v1.ConfigProto(
            device_count={"GPU": 0},
            allow_soft_placement=True,
            intra_op_parallelism_threads=settings.get("TF_NUM_INTRA_THREADS", 0),
            inter_op_parallelism_threads=settings.get("TF_NUM_INTER_THREADS", 0),
        )
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=options)
        try:
            tf.compat.v1.saved_model.load(self._session, tags, str(spec.model_file))
        except (tf.errors.OpError, RuntimeError, ValueError) as error:
            raise ConfigError(f"TensorFlow cannot load {spec.model_file}: {error}") from None

    def gather(self, tasks: list[Task]) -> _Batch:
        arrays = self.unwrap_scalar_inputs(self.join_inputs(tasks), self._scalars, tasks)
        return arrays, self.wanted_outputs(tasks)

    def compute(self, inputs: _Batch) -> dict[str, Any]:
        arrays, wanted = inputs
        fetches = {name: self._fetches[name] for name in wanted}
        feeds = {feed: arrays[name] for name, feed in self._feeds.items()}
        return dict(self._session.run(fetches, feeds))

    def scatter(self, inputs: _Batch, outputs: dict[str, Any], tasks: list[Task]) -> list[Result]:
        # A scalar string comes as bytes, whose trailing zeros a string dtype would drop.
        arrays = {
            name: np.asarray(value, object if isinstance(value, bytes) else None)
            for name, value in outputs.items()
        }
        return self.split_outputs(self.wrap_scalar_outputs(arrays), tasks)

    def unload(self) -> None:
        self._session.close()


def completed_from_signature(spec: InstanceSpec) -> Document:
    _, _, signature = _find_signature(spec)
    return completed(spec.config, *_tensors(spec, signature))


def _find_signature(spec: InstanceSpec) -> tuple[list[str], str, Any]:
    """The graph's tags, the signature's name and the signature, as the parameters choose them."""
    settings = read_parameters(spec.config.document)
    path = spec.model_file / "saved_model.pb"
    try:
        saved = SavedModel.FromString(path.read_bytes())
    except (OSError, DecodeError) as error:
        raise ConfigError(f"{spec.model_file} is not a SavedModel's folder: {error}") from None
    graphs = {",".join(sorted(graph.meta_info_def.tags)): graph for graph in saved.meta_graphs}
    tags = sorted((settings.get("TF_GRAPH_TAG") or "serve").split(","))
    if (graph := graphs.get(tag := ",".join(tags))) is None:
        raise ConfigError(f"{path} has no graph with TF_GRAPH_TAG {tag!r}; {suggest(tag, graphs)}")
    # TensorFlow keeps operations of its own as signatures, such as __saved_model_init_op.
    names = sorted(name for name in graph.signature_def if not name.startswith("__"))
    name = settings.get("TF_SIGNATURE_DEF") or (names[0] if len(names) == 1 else _USUAL_SIGNATURE)
    if name not in names:
        raise ConfigError(
            f"{path} has no signature {name!r} for TF_SIGNATURE_DEF; {suggest(name, names)}"
        )
    return tags, name, graph.signature_def[name]


def _tensors(
    spec: InstanceSpec, signature: Any
) -> tuple[dict[str, GraphTensor], dict[str, GraphTensor]]:
    """Describe the signature's inputs and outputs.

    Outputs that are not configured are left out, since they may be of kinds that we cannot carry.
    """
    names = sorted(signature.outputs)
    configured = spec.config.model_outputs
    if spec.config.outputs and configured.keys() <= set(names):
        names = list(configured)
    return (
        {key: _describe("input", key, signature.inputs[key]) for key in sorted(signature.inputs)},
        {key: _describe("output", key, signature.outputs[key]) for key in names},
    )


def _describe(kind: str, name: str, info: Any) -> GraphTensor:
    if not info.name:
        raise ConfigError(f"{kind} {name!r} is sparse or ragged, which no datatype can carry")
    dtype = tf.as_dtype(info.dtype)
    datatype = datatype_of(np.dtype(dtype.as_numpy_dtype)) if dtype.is_numpy_compatible else None
    if datatype is None:
        raise ConfigError(f"{kind} {name!r} is {dtype.name}, which no datatype can carry")
    shape = info.tensor_shape
    return GraphTensor(datatype, None if shape.unknown_rank else tuple(d.size for d in shape.dim))
