"""The backends, each of which loads and runs one kind of model.

    Backend (base.py)              what a runner calls: gather, compute and scatter
      TritonBackend (triton/)      a `TritonPythonModel`, which gets a list of separate requests
      ArrayBackend (arrays.py)     any model that gets one array for each input
        NativeBackend              a `batchline.Model`; `SteppingBackend` if it defines `step`
        onnx.py, pytorch.py, openvino.py, tensorflow.py, fil.py

Each is imported only when it is used, so a process loads only the libraries that its model needs.
"""

import importlib.util
from typing import Any

from ...core.config import Document
from ...core.errors import ConfigError
from ...repository.backends import LIBRARIES, built_in_name, runs_python
from ..bls.caller import ModelCaller
from ..spec import InstanceSpec
from .base import Backend


def load_backend(spec: InstanceSpec, caller: ModelCaller | None = None) -> Backend[Any, Any]:
    _require_library(backend := built_in_name(spec.config.backend))
    if runs_python(spec.config.document):
        from .python import load_python_backend

        return load_python_backend(spec, caller or ModelCaller())
    match backend:
        case "onnxruntime":
            from .onnx import OnnxBackend

            return OnnxBackend(spec)
        case "pytorch":
            from .pytorch import TorchBackend

            return TorchBackend(spec)
        case "openvino":
            from .openvino import OpenVinoBackend

            return OpenVinoBackend(spec)
        case "fil":
            from .fil import ForestBackend

            return ForestBackend(spec)
        case "tensorflow":
            from .tensorflow import TensorFlowBackend

            return TensorFlowBackend(spec)
        case _:
            from .installed import load_installed_backend

            return load_installed_backend(spec)


def complete_config(spec: InstanceSpec) -> Document:
    """The configuration, with what a Python model or a graph adds to it."""
    _require_library(backend := built_in_name(spec.config.backend))
    match backend:
        case "onnxruntime":
            from .onnx import completed_from_graph

            return completed_from_graph(spec)
        case "openvino":
            from .openvino import completed_from_network

            return completed_from_network(spec)
        case "fil":
            from .fil import completed_from_forest

            return completed_from_forest(spec)
        case "tensorflow":
            from .tensorflow import completed_from_signature

            return completed_from_signature(spec)
        case _:
            from .python import completed_by_model

            return completed_by_model(spec)


def _require_library(backend: str) -> None:
    if backend in LIBRARIES:
        module, extra = LIBRARIES[backend]
        if importlib.util.find_spec(module) is None:
            raise ConfigError(f"it needs {module}: install Batchline with its `{extra}` extra")
