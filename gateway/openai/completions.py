"""`/v1/completions` and `/v1/chat/completions`, whole or in chunks."""

import codecs
import secrets
import time
from collections.abc import Iterator
from typing import ClassVar

from ...core.datatypes import BYTES
from ...core.errors import ModelError
from ...core.openai_task import GENERATE, OpenAiTask
from ...core.tensor import to_array
from ..calls import Answer, Call
from .errors import BadParameter
from .fields import BOOLEAN, OBJECT, Json, optional, refuse_rest, texts
from .messages import chat_prompt
from .sampling import model_arguments, take_sampling
from .translation import Translation, column, token_count

MAX_PROMPTS = 128


class _Generated:
    """What a model has said so far in answer to one prompt."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.finish_reason = "stop"
        self.prompt_tokens: int | None = None
        self.completion_tokens: int | None = None
        # A token may end in the middle of a character.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def new_text(self, answer: Answer, output: str) -> str:
        """Decode the text that this answer adds, and note its token counts and finish reason."""
        reason = answer.parameters.get("finish_reason") or _output_bytes(answer, "finish_reason")
        if reason and reason != b"None":  # vLLM's models send the text "None" until they finish.
            self.finish_reason = _as_text(reason)
        if (count := token_count(answer, "prompt_tokens", "num_input_tokens")) is not None:
            self.prompt_tokens = count
        if (count := token_count(answer, "completion_tokens", "num_output_tokens")) is not None:
            # The parameter is a total, but the output counts only its own response's tokens.
            is_total = "completion_tokens" in answer.parameters
            self.completion_tokens = count if is_total else count + (self.completion_tokens or 0)
        return self._decoder.decode(_output_bytes(answer, output), answer.final)


def _output_bytes(answer: Answer, output: str) -> bytes:
    tensor = answer.outputs.get(output)
    return b"".join(to_array(tensor).flat) if tensor and tensor.datatype == BYTES else b""


def _as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


class Completion(Translation):
    """A request to `/v1/completions`. Each prompt is one model call, and one of the `choices`."""

    task_name = GENERATE
    _id_prefix: ClassVar[str] = "cmpl"
    _object: ClassVar[str] = "text_completion"
    _chunk_object: ClassVar[str] = "text_completion"
    _prompt_param: ClassVar[str] = "prompt"

    def __init__(self, blank: Call, task: OpenAiTask, body: Json) -> None:
        super().__init__(blank, task, body)
        self.streams = bool(optional(body, "stream", BOOLEAN))
        self._streams_usage = self._take_stream_options(body)
        sampling = take_sampling(body, task)
        prompts = self._take_prompts(body)
        refuse_rest(body, self.config)

        self._id = f"{self._id_prefix}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        inputs, parameters = model_arguments(self.config, sampling, streams=self.streams)
        self._options["parameters"] = parameters
        for prompt in prompts:
            text = column(task.input, [prompt], self._prompt_param)
            self._add_call(inputs | {task.input.name: text})
        self._generated = [_Generated() for _ in prompts]

    def take(self, index: int, answer: Answer) -> None:
        self._generated[index].pieces.append(self._new_text(index, answer))

    def response(self) -> Json:
        choices = [
            _choice(index, self._whole_content("".join(each.pieces)), each.finish_reason)
            for index, each in enumerate(self._generated)
        ]
        usage = self._usage()
        return self._envelope(self._object, choices) | ({"usage": usage} if usage else {})

    def chunks(self, index: int, answer: Answer) -> Iterator[Json]:
        """In place of `take`, for a request that streams. The text is not kept."""
        generated = self._generated[index]
        if text := self._new_text(index, answer):
            yield self._chunk([_choice(index, self._chunk_content(text), None)])
        if answer.final:
            yield self._chunk([_choice(index, self._chunk_content(""), generated.finish_reason)])

    def last_chunks(self) -> Iterator[Json]:
        if self._streams_usage and (usage := self._usage()):
            yield self._chunk([]) | {"usage": usage}

    def _new_text(self, index: int, answer: Answer) -> str:
        """Check the answer's text output, and decode it.

        Only a decoupled model may leave the output out, as in the response that ends its stream.
        """
        name = self._task.output.name
        if (tensor := answer.outputs.get(name)) is None:
            if not self.config.decoupled:
                raise ModelError(f"{self.config} gave no output {name!r}")
        elif tensor.datatype != BYTES and tensor.data:  # numpy takes an empty list for floats.
            raise ModelError(f"{self.config}: output {name!r} is {tensor.datatype}, and not text")
        return self._generated[index].new_text(answer, name)

    def _take_prompts(self, body: Json) -> list[str]:
        return texts(body, "prompt", MAX_PROMPTS)

    def _whole_content(self, text: str) -> Json:
        return {"text": text}

    def _chunk_content(self, text: str) -> Json:
        return {"text": text}

    def _take_stream_options(self, body: Json) -> bool:
        """Removes `stream_options`. Returns whether the stream is to end with its token usage."""
        if not (options := optional(body, "stream_options", OBJECT)):
            return False
        if not self.streams:
            raise BadParameter("stream_options", "'stream_options' needs 'stream' to be true")
        wants_usage = optional(options, "include_usage", BOOLEAN, "stream_options.")
        options.pop("include_obfuscation", None)  # It only pads the chunks.
        refuse_rest(options, self.config, "stream_options.")
        return bool(wants_usage)

    def _usage(self) -> Json | None:
        prompt = completion = 0
        for each in self._generated:
            if each.prompt_tokens is None or each.completion_tokens is None:
                return None
            prompt += each.prompt_tokens
            completion += each.completion_tokens
        total = prompt + completion
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = self._envelope(self._chunk_object, choices)
        return chunk | {"usage": None} if self._streams_usage else chunk

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        about = {"id": self._id, "object": kind, "created": self._created}
        return about | {"model": self.config.name, "choices": choices}


class ChatCompletion(Completion):
    _id_prefix = "chatcmpl"
    _object = "chat.completion"
    _chunk_object = "chat.completion.chunk"
    _prompt_param = "messages"
    #: Only a stream's first chunk carries the `role`.
    _has_named_role = False

    def _take_prompts(self, body: Json) -> list[str]:
        return [chat_prompt(self.config, body)]

    def _whole_content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_content(self, text: str) -> Json:
        if self._has_named_role:
            return {"delta": {"content": text} if text else {}}
        self._has_named_role = True
        return {"delta": {"role": "assistant", "content": text}}


def _choice(index: int, content: Json, finish_reason: str | None) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
