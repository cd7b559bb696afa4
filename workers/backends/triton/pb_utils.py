"""What a Triton-style model imports as `triton_python_backend_utils`. The names are Triton's."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ....core.datatypes import from_config_name, numpy_dtype
from ....core.tensor import Array
from ....core.tensor import to_array as _to_array
from ...streams import Stream as _Stream
from ...task import Task as _Task

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1

_model_directory = ""
_log = logging.getLogger("batchline.model")


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = range(4)
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(4, 8)

    def __init__(self, message: str, code: int = INTERNAL) -> None:
        self._message, self._code = str(message), code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code


class Tensor:
    __slots__ = ("_array", "_name")

    def __init__(self, name: str, numpy_array: Array) -> None:
        self._name = name
        # A copy, as in Triton: models fill one buffer again and again while they answer a batch.
        self._array = np.array(numpy_array, order="C")

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def is_cpu(self) -> bool:
        return True


class InferenceRequest:
    """A request that was passed to `execute`."""

    __slots__ = ("_inputs", "_sender", "_task")

    def __init__(self, *_args: object, **_kwargs: object) -> None:
        raise TritonModelException("this release does not support calls from one model to another")

    @classmethod
    def _of(cls, task: _Task) -> "InferenceRequest":
        request = cls.__new__(cls)
        request._task = task
        request._inputs = inputs = {}
        for name, wire_tensor in task.inputs.items():
            tensor = inputs[name] = Tensor.__new__(Tensor)
            tensor._name, tensor._array = name, _to_array(wire_tensor)
        return request

    _task: _Task
    _sender: "ResponseSender"
    _inputs: dict[str, Tensor]

    def inputs(self) -> list[Tensor]:
        return list(self._inputs.values())

    def request_id(self) -> str:
        return self._task.request.id

    def requested_output_names(self) -> list[str]:
        return list(self._task.outputs)

    def parameters(self) -> str:
        return json.dumps(self._task.request.parameters)

    def is_cancelled(self) -> bool:
        return self._task.cancelled

    def get_response_sender(self) -> "ResponseSender":
        if not hasattr(self, "_sender"):
            raise TritonModelException("only a decoupled model has response senders")
        self._sender._stream.touched = True
        return self._sender

    def correlation_id(self) -> int | str:
        return self._task.request.sequence_id or 0

    def flags(self) -> int:
        request = self._task.request
        return (
            request.sequence_start * TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
            | request.sequence_end * TRITONSERVER_REQUEST_FLAG_SEQUENCE_END
        )


class InferenceResponse:
    __slots__ = ("_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._tensors = list(output_tensors or ())
        self._error = (
            error if error is None or type(error) is TritonError else TritonError(str(error))
        )
        self._parameters = parameters

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error


class ResponseSender:
    """May be used from any thread. `send` waits while the reader is behind."""

    def __init__(self, stream: _Stream, send: Callable[[object, bool], None]) -> None:
        self._stream, self._send = stream, send

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        final = bool(flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        if response is None and not final:
            raise TritonModelException("send needs a response, or the final flag")
        self._send(response, final)

    def is_cancelled(self) -> bool:
        return self._stream.task.cancelled


class Logger:
    VERBOSE, INFO, WARNING, ERROR = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR

    @staticmethod
    def log(message: str, level: int = INFO) -> None:
        _log.log(level, "%s", message)

    @staticmethod
    def log_verbose(message: str) -> None:
        _log.debug("%s", message)

    @staticmethod
    def log_info(message: str) -> None:
        _log.info("%s", message)

    @staticmethod
    def log_warn(message: str) -> None:
        _log.warning("%s", message)

    @staticmethod
    def log_error(message: str) -> None:
        _log.error("%s", message)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return inference_request._inputs.get(name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((t for t in inference_response.output_tensors() if t.name() == name), None)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((t for t in model_config.get("input", ()) if t["name"] == name), None)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((t for t in model_config.get("output", ()) if t["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> type[np.generic]:
    scalar_type: type[np.generic] = numpy_dtype(from_config_name(triton_type_string)).type
    return scalar_type


def get_model_dir() -> str:
    return _model_directory
