"""Imports a model's Python code as Triton does."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from ...core.errors import ConfigError
from ...repository.backends import is_python_based
from ..spec import InstanceSpec
from .bytecode import check_bytecode_in


def import_model(spec: InstanceSpec) -> ModuleType:
    if is_python_based(spec.config.document):
        return _import_backend(spec.model_file)
    return _import_version(spec.model_file, spec.model_directory)


def _import_backend(file: Path) -> ModuleType:
    """Import a Python-based backend as the module `model`, with its folder last on `sys.path`.

    It is not made part of a package, as a model's version is: one named after its folder, such as
    `vllm`, would hide the library that it runs.
    """
    check_bytecode_in(file.parent)
    sys.path.append(str(file.parent))
    found = importlib.machinery.PathFinder.find_spec(file.stem, [str(file.parent)])
    if found is None or found.loader is None:
        raise ConfigError(f"{file} is missing")
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def _import_version(file: Path, model_directory: Path) -> ModuleType:
    """`1/model.py` becomes the module `1.model`, which is what makes relative imports work.

    Its folder and the model's go at the end of the path, so that a file which happens to share
    the name of an installed library does not hide that library.
    """
    if file.suffix != ".py" or "." in file.stem:
        raise ConfigError(f"{file} cannot be imported; it needs a name such as model.py")
    check_bytecode_in(model_directory)
    # A spawned child finds the package by its name, so the folder above it is on the path too.
    sys.path += map(str, dict.fromkeys([file.parent, file.parent.parent, model_directory]))
    # Search only the parent folder: something earlier on `sys.path` could have the same name.
    found = importlib.machinery.PathFinder.find_spec(file.parent.name, [str(file.parent.parent)])
    if found is None or not file.exists():
        raise ConfigError(f"{file} is missing")
    found.submodule_search_locations = [str(file.parent)]
    package = sys.modules[found.name] = importlib.util.module_from_spec(found)
    if found.origin and found.loader:
        found.loader.exec_module(package)
    return importlib.import_module(f"{found.name}.{file.stem}")
