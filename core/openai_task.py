"""What a model does in the OpenAI API, by its `batchline.openai` or by its tensors' names."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .config import ModelConfig, TensorSpec
from .datatypes import BF16, BYTES
from .names import brief, suggest
from .shapes import ANY

EMBEDDINGS = "embeddings"
GENERATE = "generate"
#: The sampling parameters that a model is assumed to honour, unless it lists its own.
USUAL_SAMPLING = ("max_tokens", "temperature", "top_p", "seed", "stop")
#: The optional inputs of Triton's vLLM backend that are set to true wherever a model has them.
SWITCHES = (
    "exclude_input_in_output",
    "return_finish_reason",
    "return_num_input_tokens",
    "return_num_output_tokens",
)

_FIELDS = ("task", "input", "output", "sampling_parameters", "batch_concurrency")
_FLOATS = ("FP16", BF16, "FP32", "FP64")
#: Fields of an OpenAI request that cannot be sampling parameters. The gateway reads them itself, or
#: they ask for a form of answer that it cannot give.
_NOT_SAMPLING = {
    *("model", "prompt", "messages", "stream", "stream_options", "max_completion_tokens"),
    *("n", "best_of", "echo", "logprobs", "top_logprobs", "tools", "functions"),
}


@dataclass(frozen=True, slots=True)
class OpenAiTask:
    #: `EMBEDDINGS` or `GENERATE`.
    name: str
    input: TensorSpec
    output: TensorSpec
    #: The sampling parameters that the model honours.
    sampling: tuple[str, ...]
    #: How many rows of OpenAI batches may be queued or running, for each instance. None for the
    #: default.
    batch_concurrency: int | None


def openai_task(config: ModelConfig) -> OpenAiTask | None:
    """None if the model is not for this API. Raises `ValueError` if it says so but does not fit."""
    if (section := config.document.get("batchline", {}).get("openai")) is not None:
        return _declared_task(config, section)
    try:
        return _declared_task(config, {})
    except ValueError:
        return None


def _declared_task(config: ModelConfig, section: Mapping[str, Any]) -> OpenAiTask:
    for field in section:
        if field not in _FIELDS:
            hint = suggest(str(field), _FIELDS)
            raise ValueError(f"unknown field {brief(f'batchline.openai.{field}')}; {hint}")
    if (name := section.get("task", GENERATE)) not in (EMBEDDINGS, GENERATE):
        raise ValueError(f"batchline.openai.task must be embeddings or generate, not {brief(name)}")
    if config.stateful:
        raise ValueError("batchline.openai is not for stateful models")
    find = functools.partial(_tensor, section)
    task = OpenAiTask(
        name,
        find("input", "text_input", config.inputs),
        find("output", "text_output", config.outputs),
        _sampling(section, name),
        _batch_concurrency(section),
    )
    _check_inputs(config, task)
    _check_output(config, task)
    return task


def _tensor(
    section: Mapping[str, Any], field: str, usual: str, specs: Mapping[str, TensorSpec]
) -> TensorSpec:
    """The tensor that the section names in `field`, or by default the one called `usual`."""
    if field not in section and usual not in specs:
        raise ValueError(f"batchline.openai needs `{field}`; {suggest('', specs)}")
    if type(name := section.get(field, usual)) is not str or name not in specs:
        hint = suggest(str(name), specs)
        raise ValueError(f"batchline.openai.{field}: there is no {field} {brief(name)}; {hint}")
    return specs[name]


def _sampling(section: Mapping[str, Any], task: str) -> tuple[str, ...]:
    field = "batchline.openai.sampling_parameters"
    if "sampling_parameters" not in section:
        return USUAL_SAMPLING if task == GENERATE else ()
    if task != GENERATE:
        raise ValueError(f"{field} is only for the task generate")
    names = section["sampling_parameters"]
    if type(names) is not list or not all(type(name) is str for name in names):
        raise ValueError(f"{field} must be a list of names, not {brief(names)}")
    if taken := sorted(_NOT_SAMPLING.intersection(names)):
        raise ValueError(f"{field} has {taken[0]!r}, which cannot be passed on to a model")
    return tuple(names)


def _batch_concurrency(section: Mapping[str, Any]) -> int | None:
    rows: int | None = section.get("batch_concurrency")
    if rows is not None and (type(rows) is not int or rows < 1):
        raise ValueError(
            f"batchline.openai.batch_concurrency must be an integer of 1 or more, not {brief(rows)}"
        )
    return rows


def _check_inputs(config: ModelConfig, task: OpenAiTask) -> None:
    text = task.input
    if text.datatype != BYTES or not set(text.dims) <= {1, ANY}:
        raise ValueError(f"batchline.openai: input {text.name!r} must be a STRING with dims [1]")
    filled = {text.name}
    if task.name == GENERATE:
        filled |= {"sampling_parameters", "stream", *SWITCHES, *task.sampling}
    for name, spec in config.inputs.items():
        if not spec.optional and name not in filled:
            raise ValueError(
                f"batchline.openai: input {name!r} must be optional, since the API has no value "
                "for it"
            )


def _check_output(config: ModelConfig, task: OpenAiTask) -> None:
    output = task.output
    if task.name == GENERATE:
        if output.datatype != BYTES:
            raise ValueError(f"batchline.openai: output {output.name!r} must be a STRING")
    elif output.datatype not in _FLOATS or sum(size not in (1, ANY) for size in output.dims) > 1:
        raise ValueError(f"batchline.openai: output {output.name!r} must be a vector of floats")
    elif config.decoupled:
        raise ValueError("batchline.openai: the task embeddings is not for decoupled models")
