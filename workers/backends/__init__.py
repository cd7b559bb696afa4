"""The ways to run a model.

Each is imported only when it is used, so a process loads only the libraries that its model needs.
"""

from typing import Any

from ...core.config import Document
from ..host import Host
from ..spec import InstanceSpec
from .base import Backend


def load_backend(spec: InstanceSpec, host: Host | None = None) -> Backend[Any, Any]:
    match spec.config.backend:
        case "python":
            from .python import load_python_backend

            return load_python_backend(spec, host or Host())
        case "onnxruntime":
            from .onnx import OnnxBackend

            return OnnxBackend(spec)
        case _:
            from .installed import load_installed_backend

            return load_installed_backend(spec)


def complete_config(spec: InstanceSpec) -> Document:
    """The configuration, with what a Python model or an ONNX graph adds to it."""
    if spec.config.backend == "onnxruntime":
        from .onnx import completed_from_graph

        return completed_from_graph(spec)
    from .python import completed_by_model

    return completed_by_model(spec)
