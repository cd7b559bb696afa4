"""Imports a `model.py` as Triton does, and finds out which of the two styles it is written in."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from ...core.config import Document
from ...core.errors import ConfigError
from ...core.model import Model
from ..bls.caller import ModelCaller
from ..spec import InstanceSpec
from .base import Backend
from .native import NativeBackend
from .triton.auto_config import completed_by
from .triton.backend import TritonBackend
from .triton.pb_utils import import_for


def load_python_backend(spec: InstanceSpec, caller: ModelCaller) -> Backend[Any, Any]:
    pb_utils = import_for(spec, caller)
    module = _import_model(spec.model_file, spec.model_directory)
    if triton_class := getattr(module, "TritonPythonModel", None):
        return TritonBackend(spec, triton_class, pb_utils)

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


def completed_by_model(spec: InstanceSpec) -> Document:
    import_for(spec, ModelCaller())
    module = _import_model(spec.model_file, spec.model_directory)
    return completed_by(getattr(module, "TritonPythonModel", None), spec.config.document)


def _import_model(file: Path, model_directory: Path) -> ModuleType:
    """`1/model.py` becomes the module `1.model`, which is what makes relative imports work.

    Its folder and the model's go at the end of the path, so that a file which happens to share
    the name of an installed library does not hide that library.
    """
    if file.suffix != ".py" or "." in file.stem:
        raise ConfigError(f"{file} cannot be imported; it needs a name such as model.py")
    # A spawned child finds the package by its name, so the folder above it is on the path too.
    sys.path += map(str, dict.fromkeys([file.parent, file.parent.parent, model_directory]))
    # Found by its place and not by its name, which anything earlier on the path could have too.
    found = importlib.machinery.PathFinder.find_spec(file.parent.name, [str(file.parent.parent)])
    if found is None or not file.exists():
        raise ConfigError(f"{file} is missing")
    found.submodule_search_locations = [str(file.parent)]
    package = sys.modules[found.name] = importlib.util.module_from_spec(found)
    if found.origin and found.loader:
        found.loader.exec_module(package)
    return importlib.import_module(f"{found.name}.{file.stem}")
