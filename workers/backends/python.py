"""Loads a `model.py`, and finds out which of the two styles it is written in."""

from typing import Any

from ...core.config import Document
from ...core.errors import ConfigError
from ...core.model import Model
from ..bls.caller import ModelCaller
from ..spec import InstanceSpec
from .base import Backend
from .model_imports import import_model
from .stepping import backend_for
from .triton.auto_config import completed_by
from .triton.backend import TritonBackend
from .triton.decoupled import DecoupledBackend
from .triton.iterative import IterativeBackend
from .triton.pb_utils import import_for


def load_python_backend(spec: InstanceSpec, caller: ModelCaller) -> Backend[Any, Any]:
    pb_utils = import_for(spec, caller)
    module = import_model(spec)
    if triton_class := getattr(module, "TritonPythonModel", None):
        if spec.config.iteration:
            return IterativeBackend(spec, triton_class, pb_utils)
        backend_class = DecoupledBackend if spec.config.decoupled else TritonBackend
        return backend_class(spec, triton_class, pb_utils)
    if spec.config.iteration:
        raise ConfigError(
            f"iterative_sequence is for a TritonPythonModel, and {spec.model_file} has none; "
            "a batchline.Model defines step instead, and needs no sequence_batching"
        )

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
    if backend := backend_for(spec, leaves[0]):
        return backend
    method = "stream or step" if spec.config.decoupled else "predict"
    raise ConfigError(
        f"{leaves[0].__name__} in {spec.model_file} does not define {method}; a model needs "
        "stream or step if it has model_transaction_policy.decoupled, and predict if not"
    )


def completed_by_model(spec: InstanceSpec) -> Document:
    import_for(spec, ModelCaller())
    module = import_model(spec)
    return completed_by(getattr(module, "TritonPythonModel", None), spec.config.document)
