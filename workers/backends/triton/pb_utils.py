"""What a Triton-style model imports as `triton_python_backend_utils`. The names are Triton's."""

import inspect
import json
import struct
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from ....core.errors import BatchlineError
from . import requests, senders, tensors
from .auto_config import AutoCompleteConfig
from .errors import TritonError, TritonModelException
from .logger import Logger
from .metrics import MetricFamily
from .requests import InferenceRequest, InferenceTrace, PreferredMemory
from .responses import InferenceResponse
from .runtime import Runtime
from .tensors import TritonTensor

NAME = "triton_python_backend_utils"


def _shown_as(name: str, original: type) -> Any:
    """Give a class Triton's name for it, wherever Python prints one and for `pickle`."""
    original.__name__ = original.__qualname__ = name
    original.__module__ = __name__
    for member in vars(original).values():
        if inspect.isfunction(method := getattr(member, "__func__", member)):
            method.__qualname__ = f"{name}.{method.__name__}"
    return original


Tensor = _shown_as("Tensor", TritonTensor)
ModelConfig = _shown_as("ModelConfig", AutoCompleteConfig)


def module_for(runtime: Runtime) -> ModuleType:
    """Each model has a module of its own, since a unit test may load several models."""

    def get_model_dir() -> str:
        return str(runtime.spec.directory)

    def is_model_ready(model_name: str, model_version: str | int = "") -> bool:
        version = str(model_version)
        if not (version in ("", "-1") or version.isdecimal()):
            raise TritonModelException(f"model_version must be a number, not {version!r}")
        try:
            return runtime.caller.is_ready(
                model_name, int(version) if version.isdecimal() else None
            )
        except BatchlineError as error:
            raise TritonModelException(str(error)) from None

    def bound(base: type) -> type:
        return type(base.__name__, (base,), {"__slots__": (), "_runtime": runtime})

    own = bound(InferenceRequest), bound(MetricFamily), get_model_dir, is_model_ready
    module = ModuleType(NAME, __doc__)
    vars(module).update({value.__name__: value for value in (*_SHARED, *own)})
    for source in (requests, senders, tensors):
        vars(module).update({n: v for n, v in vars(source).items() if n.startswith("TRITON")})
    vars(module).update(json=json, np=np, struct=struct)  # `import *` brings these in Triton.
    return module


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> TritonTensor | None:
    return inference_request._inputs.get(name)


def get_output_tensor_by_name(
    inference_response: InferenceResponse, name: str
) -> TritonTensor | None:
    return next((t for t in inference_response.output_tensors() if t.name() == name), None)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((t for t in model_config.get("input", ()) if t["name"] == name), None)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((t for t in model_config.get("output", ()) if t["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def load_model(model_name: str, config: str = "", files: object = None) -> None:
    raise TritonModelException(_NO_CONTROL.format("load", model_name))


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    raise TritonModelException(_NO_CONTROL.format("unload", model_name))


_NO_CONTROL = (
    "{0}_model is not supported inside a model; {0} {1!r} through the gateway's repository routes"
)
_SHARED: tuple[Any, ...] = (
    InferenceResponse,
    InferenceTrace,
    Logger,
    ModelConfig,
    PreferredMemory,
    Tensor,
    TritonError,
    TritonModelException,
    get_input_config_by_name,
    get_input_tensor_by_name,
    get_output_config_by_name,
    get_output_tensor_by_name,
    load_model,
    tensors.deserialize_bytes_tensor,
    tensors.numpy_to_triton_type,
    tensors.serialize_byte_tensor,
    tensors.triton_string_to_numpy,
    tensors.triton_to_numpy_type,
    unload_model,
    using_decoupled_model_transaction_policy,
)
