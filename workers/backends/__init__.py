"""The ways to run a model."""

from typing import Any

from ..spec import InstanceSpec
from .base import Backend


def load_backend(spec: InstanceSpec) -> Backend[Any, Any]:
    # Imported here, so that an instance loads only the libraries that its own model needs.
    if spec.config.backend == "onnxruntime":
        from .onnx import OnnxBackend

        return OnnxBackend(spec)
    from .python import load_python_backend

    return load_python_backend(spec)
