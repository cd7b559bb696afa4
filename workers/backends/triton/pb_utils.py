"""What a Triton-style model imports as `triton_python_backend_utils`. The names are Triton's."""

import contextlib
import enum
import functools
import importlib
import inspect
import json
import logging
import struct
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ....broker.fleet.loader import FILE_PREFIX, files_among
from ....core.errors import BatchlineError
from ...bls.caller import ModelCaller
from ...spec import InstanceSpec
from . import requests, senders, tensors
from .auto_config import AutoCompleteConfig
from .errors import TritonError, TritonModelException
from .metrics import MetricFamily
from .requests import InferenceRequest, InferenceTrace, PreferredMemory
from .responses import InferenceResponse
from .runtime import Runtime
from .tensors import TritonTensor
from .text import as_text

_log = logging.getLogger("batchline.model")

#: The modules that a model may import, and the folder that holds them.
MODULES = ("triton_python_backend_utils", "c_python_backend_utils")
FOLDER = str(Path(__file__).with_name("importable"))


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


def import_for(spec: InstanceSpec, caller: ModelCaller) -> ModuleType:
    """Import a fresh `triton_python_backend_utils`, and tie it to this model.

    Each model has a module of its own, since a unit test may load several in one process.
    """
    if FOLDER not in sys.path:
        sys.path.insert(0, FOLDER)
    for name in MODULES:
        sys.modules.pop(name, None)
    module = importlib.import_module(MODULES[0])
    runtime: Runtime = module.InferenceRequest._runtime
    runtime.spec, runtime.caller = spec, caller
    return module


def new_names() -> dict[str, Any]:
    """The contents of one `triton_python_backend_utils`, with a `Runtime` of their own."""
    runtime = Runtime()

    def get_model_dir() -> str:
        return str(runtime.model().directory)

    def is_model_ready(model_name: str, model_version: str | int = "") -> bool:
        model_name, version = as_text(model_name), str(as_text(model_version))
        if not (version in ("", "-1") or version.isdecimal()):
            raise TritonModelException(f"model_version must be a number, not {version!r}")
        with _as_tritons_exception():
            return runtime.caller.is_ready(
                model_name, int(version) if version.isdecimal() else None
            )

    def load_model(
        model_name: str, config: str = "", files: Mapping[str, bytes] | None = None
    ) -> None:
        if not isinstance(config := as_text(config or ""), str):
            raise TritonModelException("config must be a string that holds JSON")
        given = {as_text(name): data for name, data in (files or {}).items()}
        if not all(name.startswith(FILE_PREFIX) for name in given):
            raise TritonModelException("each key of files must be like 'file:1/model.onnx'")
        with _as_tritons_exception():
            runtime.caller.load(as_text(model_name), config or None, files_among(given))

    def unload_model(model_name: str, unload_dependents: bool = False) -> None:
        with _as_tritons_exception():
            runtime.caller.unload(as_text(model_name), dependents=unload_dependents)

    def with_runtime(base: type) -> type:
        return type(base.__name__, (base,), {"__slots__": (), "_runtime": runtime})

    functions = get_model_dir, is_model_ready, load_model, unload_model
    per_model = with_runtime(InferenceRequest), with_runtime(MetricFamily), *functions
    names = {value.__name__: value for value in (*_SAME_FOR_ALL_MODELS, *per_model)}
    for source in (requests, senders, tensors):  # Triton's constants are defined where they apply.
        names |= {name: value for name, value in vars(source).items() if name.startswith("TRITON")}
    return names | {"json": json, "np": np, "struct": struct}  # `import *` brings these in Triton.


class Logger:
    """Writes to the instance's log."""

    class LogLevel(enum.IntEnum):
        VERBOSE = logging.DEBUG
        INFO = logging.INFO
        WARNING = logging.WARNING
        ERROR = logging.ERROR

    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: str, level: int = LogLevel.INFO) -> None:
        _log.log(level, "%s", as_text(message))

    log_verbose = staticmethod(functools.partial(log, level=VERBOSE))
    log_info = staticmethod(functools.partial(log, level=INFO))
    log_warn = staticmethod(functools.partial(log, level=WARNING))
    log_error = staticmethod(functools.partial(log, level=ERROR))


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


@contextlib.contextmanager
def _as_tritons_exception() -> Iterator[None]:
    try:
        yield
    except BatchlineError as error:
        raise TritonModelException(str(error)) from None


_SAME_FOR_ALL_MODELS: tuple[Any, ...] = (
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
    tensors.deserialize_bytes_tensor,
    tensors.numpy_to_triton_type,
    tensors.serialize_byte_tensor,
    tensors.triton_string_to_numpy,
    tensors.triton_to_numpy_type,
    using_decoupled_model_transaction_policy,
)
