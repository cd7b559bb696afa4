"""Imports a `model.py`, and finds out which of the two styles it is written in."""

import importlib.util
import sys
from types import ModuleType
from typing import Any

from ...core.errors import ConfigError
from ...core.model import Model
from ..spec import InstanceSpec
from .base import Backend
from .native import NativeBackend
from .triton import pb_utils
from .triton.backend import TritonBackend


def load_python_backend(spec: InstanceSpec) -> Backend[Any, Any]:
    module = _import_model(spec)
    if triton_class := getattr(module, "TritonPythonModel", None):
        return TritonBackend(spec, triton_class)

    found = {
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Model) and value is not Model
    }
    # A shared base class, defined here or imported, is not the model.
    leaves = [c for c in found if not any(o is not c and issubclass(o, c) for o in found)]
    if len(leaves) != 1:
        names = ", ".join(sorted(leaf.__name__ for leaf in leaves)) or "none"
        raise ConfigError(
            f"{spec.model_file} must define TritonPythonModel or one subclass of "
            f"batchline.Model; it has {names}"
        )
    method = "stream" if spec.config.decoupled else "predict"
    if getattr(leaves[0], method) is getattr(Model, method):
        raise ConfigError(
            f"{leaves[0].__name__} in {spec.model_file} does not define {method}; a model needs "
            "stream if it has model_transaction_policy.decoupled, and predict if not"
        )
    return NativeBackend(spec, leaves[0])


def _import_model(spec: InstanceSpec) -> ModuleType:
    """The process is this model's alone, so its folders can go on the path, as in Triton."""
    sys.modules["triton_python_backend_utils"] = pb_utils
    pb_utils._model_directory = str(spec.directory)
    sys.path[:0] = [str(spec.directory), str(spec.model_directory)]
    found = importlib.util.spec_from_file_location(spec.model_file.stem, spec.model_file)
    if found is None or found.loader is None:
        raise ConfigError(f"{spec.model_file} is not a Python file")
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module
