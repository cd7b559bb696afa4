"""Runs an ONNX model with ONNX Runtime."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

from ...core.config import Document, TensorSpec
from ...core.datatypes import BYTES, ITEM_SIZES
from ...core.errors import ConfigError
from ...core.messages import Result
from ...core.shapes import ANY
from ...core.tensor import Array
from ...repository.parameters import read_parameters
from ..scheduling.task import Task
from ..spec import InstanceSpec
from .arrays import ArrayBackend
from .onnx_cuda import BoundSession, require_cuda, session_settings
from .ragged import targets
from .signature import GraphTensor, check_declared, check_rows, completed

#: What error messages call the model.
_GRAPH = "the ONNX graph"
#: ONNX's element types whose datatype is not simply their name in upper case.
_DATATYPES = {"float": "FP32", "double": "FP64", "float16": "FP16", "string": BYTES}
_THREAD_OPTIONS = {
    "intra_op_thread_count": "intra_op_num_threads",
    "inter_op_thread_count": "inter_op_num_threads",
}

#: The inputs, and the names of the outputs that anyone wants.
_Batch: TypeAlias = tuple[dict[str, Array], list[str]]


class OnnxBackend(ArrayBackend[_Batch, dict[str, Array]]):
    """Owns an ONNX Runtime session, whose graph it has checked against the configuration."""

    def __init__(self, spec: InstanceSpec) -> None:
        super().__init__(spec)
        options = self._options()
        self._run: Callable[[list[str], dict[str, Array]], list[Array]]
        if spec.gpu is None:
            self._session = _open(spec, options, providers=["CPUExecutionProvider"])
            self._run = self._session.run
        else:
            self._open_on_gpu(options)
        self._check_graph()
        specs = self.config.model_inputs
        nodes = self._session.get_inputs() + self._session.get_overridable_initializers()
        #: The graph's scalar inputs that are configured as Triton spells a scalar, with dims of 1.
        self._scalars = {
            node.name
            for node in nodes
            if not node.shape and node.name in specs and set(specs[node.name].model_dims) <= {1}
        }
        if self._scalars:  # ONNX Runtime shows a tensor of unknown rank as a scalar too.
            self._scalars -= _unranked(_graph_file(spec))

    def gather(self, tasks: list[Task]) -> _Batch:
        arrays = self.join_inputs(tasks)
        for name, array in arrays.items():
            if array.dtype.hasobject:  # ONNX strings are text; bytes would arrive as "b'...'".
                arrays[name] = self.decoded(name, array)
        return self.unwrap_scalar_inputs(arrays, self._scalars, tasks), self.wanted_outputs(tasks)

    def compute(self, inputs: _Batch) -> dict[str, Array]:
        arrays, wanted = inputs
        return dict(zip(wanted, self._run(wanted, arrays), strict=True))

    def scatter(self, inputs: _Batch, outputs: dict[str, Array], tasks: list[Task]) -> list[Result]:
        return self.split_outputs(self.wrap_scalar_outputs(outputs), tasks)

    def _check_graph(self) -> None:
        """Check the configuration against the graph. Raises `ConfigError`.

        It differs from `signature.check_graph` in three ways. An optional input or an initializer
        may be left out, and any input may be configured as optional. Only configured tensors are
        described, since the others may have types that no datatype can carry. And a ragged input's
        first dimension is checked too.
        """
        specs = self.config.model_inputs
        nodes = self._session.get_inputs()
        batch_inputs = targets(self.config, "batch_input")
        batch_outputs = targets(self.config, "batch_output")
        for node in nodes:
            if not (node.name in specs or node.name in batch_inputs or _is_optional(node)):
                filename = self.spec.model_file.name
                raise ConfigError(f"{filename} needs input {node.name!r}, which is not configured")
        _check_against_graph("input", specs, nodes + self._session.get_overridable_initializers())
        for node in nodes:
            if node.name in specs and specs[node.name].batched:
                check_rows(_GRAPH, node.name, _describe("input", node), self.config.max_batch_size)
        outputs = {  # A `batch_output` is flat in the graph. `ragged` skips the check of its shape.
            name: replace(spec, ragged=name in batch_outputs)
            for name, spec in self.config.model_outputs.items()
        }
        _check_against_graph("output", outputs, self._session.get_outputs())

    def _open_on_gpu(self, options: Any) -> None:
        self._session = _open(self.spec, options, **session_settings(self.device))
        require_cuda(self._session)
        specs = [*self.config.model_inputs.values(), *self.config.model_outputs.values()]
        if any(spec.datatype == BYTES for spec in specs):  # IO binding takes no strings.
            self._run, self.takes_gpu_inputs = self._session.run, False
        else:
            self._run = BoundSession(self._session, self.device).run

    def _options(self) -> Any:
        options = onnxruntime.SessionOptions()
        # Threads that spin between batches would starve Redis and the other instances.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # By default ONNX Runtime counts all the machine's cores, even those this process can't use.
        if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) != os.cpu_count():
            options.intra_op_num_threads = len(os.sched_getaffinity(0))
        for name, threads in read_parameters(self.config.document).items():
            setattr(options, _THREAD_OPTIONS[name], threads)
        return options


def completed_from_graph(spec: InstanceSpec) -> Document:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = _open(spec, options, providers=["CPUExecutionProvider"])
    inputs = {node.name: _describe("input", node) for node in session.get_inputs()}
    without_dims = {
        tensor["name"] for tensor in spec.config.document["input"] if not tensor["dims"]
    }
    for node in session.get_overridable_initializers():
        if node.name in without_dims:
            inputs[node.name] = _describe("input", node)._replace(optional=True)
    outputs = {
        node.name: _describe("output", node)
        for node in session.get_outputs()
        if node.name in spec.config.model_outputs or not spec.config.outputs
    }
    # An empty shape is a scalar's or an unknown one. Where no dims are configured, find out which.
    configured = {n for n, t in (spec.config.inputs | spec.config.outputs).items() if t.dims}
    ambiguous = {n for n, tensor in (inputs | outputs).items() if not tensor.shape} - configured
    if ambiguous and ambiguous & _unranked(_graph_file(spec)):
        for name in ambiguous & _unranked_after_inference(spec, options):
            tensors = inputs if name in inputs else outputs
            tensors[name] = tensors[name]._replace(shape=None)
    return completed(spec.config, inputs, outputs)


def _graph_file(spec: InstanceSpec) -> Path:
    return spec.model_file / "model.onnx" if spec.model_file.is_dir() else spec.model_file


def _unranked(path: Path) -> set[str]:
    from .onnx_ranks import unranked_tensors

    return unranked_tensors(path)


def _unranked_after_inference(spec: InstanceSpec, options: Any) -> set[str]:
    """The tensors whose rank is still unknown after ONNX Runtime's shape inference.

    It may infer that an output is a scalar. That shows only in a copy of the graph that it saves,
    and only if it saves the weights in a separate file.
    """
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/model.onnx"
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        _open(spec, options, providers=["CPUExecutionProvider"])
        return _unranked(Path(options.optimized_model_filepath))


def _open(spec: InstanceSpec, options: Any, **settings: Any) -> Any:
    path = _graph_file(spec)
    try:
        return onnxruntime.InferenceSession(str(path), options, **settings)
    except Exception as error:  # ONNX Runtime's errors share no other base.
        raise ConfigError(f"ONNX Runtime cannot load {path}: {error}") from None


def _is_optional(node: Any) -> bool:
    return bool(node.type.startswith("optional("))


def _describe(kind: str, node: Any) -> GraphTensor:
    optional = kind == "input" and _is_optional(node)
    tensor_type = node.type.removeprefix("optional(")[:-1] if optional else node.type
    element = tensor_type.removeprefix("tensor(").removesuffix(")")
    if element == "bfloat16":
        raise ConfigError(f"{kind} {node.name!r} is BF16, which the ONNX backend does not support")
    if (datatype := _DATATYPES.get(element, element.upper())) not in ITEM_SIZES:
        raise ConfigError(
            f"{kind} {node.name!r} is {node.type} in the ONNX graph, which no datatype can carry"
        )
    shape = tuple(size if isinstance(size, int) else ANY for size in node.shape)
    return GraphTensor(datatype, shape, optional)


def _check_against_graph(kind: str, specs: dict[str, TensorSpec], nodes: list[Any]) -> None:
    by_name = {node.name: node for node in nodes}
    check_declared(_GRAPH, kind, specs, by_name, lambda n: _describe(kind, by_name[n]))
