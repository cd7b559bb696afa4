"""`/v1/embeddings`: a list of texts goes to its model in as many requests as it needs."""

import math

import numpy as np

from ...core.datatypes import BYTES
from ...core.errors import ModelError
from ...core.openai_task import EMBEDDINGS, OpenAiTask
from ...core.tensor import Tensor, from_array, to_array
from ..calls import Answer, Call
from ..http.json_tensors import tensor_to_json
from .errors import BadParameter
from .fields import Json, one_of, optional, refuse_rest, texts
from .translation import Translation, column, token_count

MAX_TEXTS = 2048
_FORMATS = one_of("float", "base64")
_TOKENS_OUTPUT = "num_input_tokens"


class Embeddings(Translation):
    task_name = EMBEDDINGS

    def __init__(self, blank: Call, task: OpenAiTask, body: Json) -> None:
        super().__init__(blank, task, body)
        given = texts(body, "input", MAX_TEXTS)
        if "" in given:
            raise BadParameter("input", f"'input' has an empty string at {given.index('')}")
        self._is_base64 = optional(body, "encoding_format", _FORMATS) == "base64"
        if body:
            # `dimensions` is accepted only if it asks for the length that the vectors have anyway.
            if body.get("dimensions") == max(task.output.dims, default=1) > 1:
                del body["dimensions"]
            refuse_rest(body, self.config)

        if len(outputs := self.config.outputs) > 1:
            counts = (_TOKENS_OUTPUT,) if _TOKENS_OUTPUT in outputs else ()
            self._options["outputs"] = (task.output.name, *counts)
        self._count = len(given)
        self._rows_per_call = self.config.max_batch_size or 1
        for start in range(0, len(given), self._rows_per_call):
            rows = given[start : start + self._rows_per_call]
            self._add_call({task.input.name: column(task.input, rows, "input")})
        self._items: list[Json | None] = [None] * len(given)
        #: The sum of the answers' token counts. None once any answer has come without one.
        self._tokens: int | None = 0

    def take(self, index: int, answer: Answer) -> None:
        start = index * self._rows_per_call
        rows = min(self._rows_per_call, self._count - start)
        tensor = self._vectors(answer, rows)
        # `dump` writes bytes as base64.
        flat = tensor.data if self._is_base64 else tensor_to_json("", tensor)
        size = len(flat) // rows
        for row in range(rows):
            vector = flat if rows == 1 else flat[row * size : (row + 1) * size]
            at = start + row
            self._items[at] = {"object": "embedding", "index": at, "embedding": vector}
        if self._tokens is not None:
            tokens = token_count(answer, "prompt_tokens", _TOKENS_OUTPUT)
            self._tokens = None if tokens is None else self._tokens + tokens

    def response(self) -> Json:
        response: Json = {"object": "list", "data": self._items, "model": self.config.name}
        if self._tokens is not None:
            response["usage"] = {"prompt_tokens": self._tokens, "total_tokens": self._tokens}
        return response

    def _vectors(self, answer: Answer, rows: int) -> Tensor:
        """The output in FP32, which is how clients read base64."""
        spec = self._task.output
        if (tensor := answer.outputs.get(spec.name)) is None:
            raise ModelError(f"{self.config} gave no output {spec.name!r}")
        if tensor.datatype == BYTES:
            raise ModelError(f"{self.config}: output {spec.name!r} is BYTES, and not numbers")
        width = max(tensor.shape[spec.batched :], default=1)
        if not width or math.prod(tensor.shape) != rows * width:
            raise ModelError(
                f"{self.config}: output {spec.name!r} has shape {list(tensor.shape)}, "
                f"which is not one vector for each of {rows} texts"
            )
        if tensor.datatype == "FP32":
            return tensor
        return from_array(to_array(tensor).astype(np.float32))
