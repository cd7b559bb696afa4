"""What the endpoints that run a model have in common. A translation does no IO."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ...core.config import ModelConfig, TensorSpec
from ...core.convert import to_tensor
from ...core.datatypes import BYTES
from ...core.openai_task import OpenAiTask
from ...core.tensor import Tensor, from_array, to_array
from ..calls import Answer, Call
from .errors import BadParameter
from .fields import Json


class Translation(ABC):
    """Turns one OpenAI request into model calls, and their answers into its response.

    Making one takes the parameters out of the body, and raises `BadParameter`. Its calls start as
    copies of `blank`, which has the model, the tenant and the trace.
    """

    #: The task of the models that the endpoint is for.
    task_name: ClassVar[str]

    def __init__(self, blank: Call, task: OpenAiTask, body: Json) -> None:
        self.config: ModelConfig = blank.config
        self._options = blank.options
        self._caller = blank.caller
        self._task = task
        self.calls: list[Call] = []

    @abstractmethod
    def take(self, index: int, answer: Answer) -> None:
        """One answer to `calls[index]`. Raises `ModelError` if the API cannot present it."""

    @abstractmethod
    def response(self) -> Json:
        """The body, once every answer has been taken."""

    def _add_call(self, inputs: dict[str, Tensor]) -> None:
        self.calls.append(
            Call(self.config, self._options.copy(), caller=self._caller, inputs=inputs)
        )


def column(spec: TensorSpec, values: Sequence[object], param: str) -> Tensor:
    """An input tensor with a row for each value. An error names the request parameter `param`."""
    shape = (len(values),) + (1,) * (len(spec.dims) + spec.batched - 1)
    try:
        if spec.datatype == BYTES:
            return from_array(np.array(values, object).reshape(shape))
        return to_tensor(values, spec.datatype).with_shape(shape)
    except ValueError as error:
        raise BadParameter(param, f"{param!r} {error}") from None


def token_count(answer: Answer, parameter: str, output: str) -> int | None:
    """A token count from a response's parameter, or else from an output, as vLLM's models give."""
    if type(count := answer.parameters.get(parameter)) is int:
        return count
    tensor = answer.outputs.get(output)
    return int(to_array(tensor).sum()) if tensor and "INT" in tensor.datatype else None
