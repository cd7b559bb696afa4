"""Runs a model with OpenVINO, on the CPU."""

import importlib
import sys
from typing import Any, TypeAlias

import numpy as np

from ...core.config import Document, ModelConfig
from ...core.datatypes import BF16, BYTES, datatype_of, numpy_dtype
from ...core.errors import ConfigError
from ...core.messages import Result
from ...core.shapes import ANY
from ...core.tensor import Array
from ...repository.parameters import read_parameters
from ..scheduling.task import Task
from ..spec import InstanceSpec
from .arrays import ArrayBackend
from .signature import GraphTensor, check_graph, completed

# Importing OpenVINO reports the import to its maker, unless `openvino_telemetry` is unavailable.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
openvino = importlib.import_module("openvino")

#: What error messages call the model.
_GRAPH = "the OpenVINO model"
#: The element types whose arrays OpenVINO and numpy both read the same way.
_PLAIN = ("boolean", "f16", "f32", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64")

#: The inputs, and how many of their rows are real if they have been padded.
_Batch: TypeAlias = tuple[dict[str, Array], int | None]


class OpenVinoBackend(ArrayBackend[_Batch, dict[str, Array]]):
    """Owns a compiled model, which has been given the configuration's datatypes and batch size."""

    def __init__(self, spec: InstanceSpec) -> None:
        super().__init__(spec)
        config = self.config
        settings = read_parameters(config.document)
        #: Whether every batch is padded to `max_batch_size` rows, for which the model is compiled.
        self._pads = config.max_batch_size > 1 and any(
            settings.get(name) for name in ("ENABLE_BATCH_PADDING", "SKIP_OV_DYNAMIC_BATCHSIZE")
        )
        core = openvino.Core()
        network = _read(core, spec)
        try:
            network = _with_configured_datatypes(network, config)
            if settings.get("RESHAPE_IO_LAYERS"):
                _reshape_to_dims(network, config)
            _set_batch_dimension(network, config, config.max_batch_size if self._pads else ANY)
            compiled = core.compile_model(network, "CPU", _properties(settings))
        except RuntimeError as error:
            raise ConfigError(
                f"OpenVINO cannot run {spec.model_file} as it is configured: {error}"
            ) from None
        inputs, outputs = _tensors(network.inputs, config), _tensors(network.outputs, config)
        if self._pads:
            inputs = {name: _with_any_rows(tensor) for name, tensor in inputs.items()}
        check_graph(_GRAPH, config, inputs, outputs)
        self._scalars = [name for name, tensor in inputs.items() if tensor.shape == ()]
        self._request = compiled.create_infer_request()
        if self._request.query_state():
            problem = "its graph has state, which passes from each batch to the next, whoever asks"
            self.warn_once("", problem)

    def gather(self, tasks: list[Task]) -> _Batch:
        arrays = self.unwrap_scalar_inputs(self.join_inputs(tasks), self._scalars, tasks)
        if not self._pads:
            return arrays, None
        rows = sum(task.rows for task in tasks)
        for name, spec in self.config.model_inputs.items():
            if spec.batched and not spec.ragged and name not in self._scalars:
                row_padding = [(0, self.config.max_batch_size - rows)]
                other_axes = [(0, 0)] * (arrays[name].ndim - 1)
                arrays[name] = np.pad(arrays[name], row_padding + other_axes)
        return arrays, rows

    def compute(self, inputs: _Batch) -> dict[str, Array]:
        arrays, _ = inputs
        results = self._request.infer(arrays)
        return {name: results[name] for name in self.config.model_outputs}

    def scatter(self, inputs: _Batch, outputs: dict[str, Array], tasks: list[Task]) -> list[Result]:
        outputs = self.wrap_scalar_outputs(outputs)
        _, real_rows = inputs
        if real_rows is not None:
            for name, spec in self.config.model_outputs.items():
                if spec.batched and len(outputs[name]) == self.config.max_batch_size:
                    outputs[name] = outputs[name][:real_rows]
        return self.split_outputs(outputs, tasks)


def completed_from_network(spec: InstanceSpec) -> Document:
    config = spec.config
    network = _read(openvino.Core(), spec)
    return completed(config, _tensors(network.inputs, config), _tensors(network.outputs, config))


def _read(core: Any, spec: InstanceSpec) -> Any:
    try:
        return core.read_model(spec.model_file)
    except RuntimeError as error:
        raise ConfigError(f"OpenVINO cannot load {spec.model_file}: {error}") from None


def _properties(settings: dict[str, Any]) -> dict[str, Any]:
    # Instances are processes of their own, and would all pin their threads to the same cores.
    properties: dict[str, Any] = {"ENABLE_CPU_PINNING": False}
    for name in ("INFERENCE_NUM_THREADS", "NUM_STREAMS", "PERFORMANCE_HINT"):
        if name in settings:
            properties[name] = str(settings[name])
    # Left to itself, OpenVINO would compute in BF16 on some of a fleet's CPUs and not on others.
    properties["INFERENCE_PRECISION_HINT"] = "bf16" if settings.get("HINT_BF16") else "f32"
    return properties


def _with_configured_datatypes(network: Any, config: ModelConfig) -> Any:
    """The model, taking and returning the configured datatypes whatever its own are."""
    steps = openvino.preprocess.PrePostProcessor(network)
    for kind, specs, ports, step in (
        ("input", config.model_inputs, network.inputs, steps.input),
        ("output", config.model_outputs, network.outputs, steps.output),
    ):
        for name, spec in specs.items():
            if spec.datatype in (BYTES, BF16):
                raise ConfigError(
                    f"{kind} {name!r} is {spec.datatype}, which the OpenVINO backend does not "
                    "support"
                )
            if any(name in port.get_names() for port in ports):
                step(name).tensor().set_element_type(openvino.Type(numpy_dtype(spec.datatype)))
    return steps.build()


def _reshape_to_dims(network: Any, config: ModelConfig) -> None:
    inputs = _tensors(network.inputs, config)
    specs = [spec for spec in config.model_inputs.values() if not spec.ragged]
    network.reshape({s.name: list(s.full_model_dims) for s in specs if s.name in inputs})


def _set_batch_dimension(network: Any, config: ModelConfig, rows: int) -> None:
    """Make `rows`, which may be `ANY`, the first dimension of the batched inputs.

    A first dimension of 1 is left as it is if `max_batch_size` is 1 too.
    """
    shapes = {}
    for name, tensor in _tensors(network.inputs, config).items():
        spec = config.model_inputs.get(name)
        if not (spec and spec.batched and not spec.ragged and tensor.shape):
            continue
        if len(tensor.shape) != len(spec.full_model_dims):
            continue  # `check_graph` then reports the shape that the file has.
        if tensor.shape[0] != rows and not tensor.shape[0] == config.max_batch_size == 1:
            shapes[name] = [rows, *tensor.shape[1:]]
    if shapes:
        network.reshape(shapes)


def _with_any_rows(tensor: GraphTensor) -> GraphTensor:
    return tensor._replace(shape=(ANY, *tensor.shape[1:])) if tensor.shape else tensor


def _tensors(ports: list[Any], config: ModelConfig) -> dict[str, GraphTensor]:
    """Describe the ports. One with several names is listed under each that is configured."""
    tensors = {}
    configured = {*config.model_inputs, *config.model_outputs}
    for port in ports:
        element, shape = port.get_element_type(), port.get_partial_shape()
        plain = element.get_type_name() in _PLAIN
        sizes = None
        if shape.rank.is_static:
            sizes = tuple(size.get_length() if size.is_static else ANY for size in shape)
        names = port.get_names() & configured or sorted(port.get_names())[:1]
        for name in names or [port.get_node().get_friendly_name()]:
            # A tensor of any other type is offered as FP32, which OpenVINO converts.
            tensors[name] = GraphTensor(
                (plain and datatype_of(element.to_dtype())) or "FP32", sizes
            )
    return tensors
