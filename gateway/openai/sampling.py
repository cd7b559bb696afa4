"""Gives a model its sampling parameters, in the ways that Triton's language models take them."""

import json
from typing import Any

from ...core.config import ModelConfig
from ...core.messages import check_parameters
from ...core.openai_task import SWITCHES, OpenAiTask
from ...core.tensor import Tensor
from .errors import BadParameter
from .fields import FieldRule, Json, integer, number, optional
from .translation import column

_MAX_STOPS = 16
_ANYTHING = FieldRule(lambda _: True, "")


def _is_stop(value: Any) -> bool:
    stops = value if type(value) is list else [value]
    return len(stops) <= _MAX_STOPS and all(type(stop) is str and stop for stop in stops)


_RULES = {
    "max_tokens": integer(1, 2**31 - 1),
    "temperature": number(0, 2),
    "top_p": number(0, 1),
    "frequency_penalty": number(-2, 2),
    "presence_penalty": number(-2, 2),
    "seed": integer(-(2**63), 2**63 - 1),
    "stop": FieldRule(_is_stop, f"a string or a list of up to {_MAX_STOPS}, none of them empty"),
}


def take_sampling(body: Json, task: OpenAiTask) -> Json:
    """Removes the parameters that the model honours. `stop` becomes a list."""
    given = {name: optional(body, name, _RULES.get(name, _ANYTHING)) for name in task.sampling}
    if "max_tokens" in given and (
        limit := optional(body, "max_completion_tokens", _RULES["max_tokens"])
    ):
        if given["max_tokens"] not in (None, limit):
            raise BadParameter("max_tokens", "'max_tokens' and 'max_completion_tokens' differ")
        given["max_tokens"] = limit
    if type(given.get("stop")) is str:
        given["stop"] = [given["stop"]]
    return {name: value for name, value in given.items() if value is not None and value != []}


def model_arguments(
    config: ModelConfig, sampling: Json, *, streams: bool
) -> tuple[dict[str, Tensor], Json]:
    """Returns the inputs other than the prompt, and the request's parameters.

    A sampling parameter goes to the model's input of the same name, if there is one. The rest go as
    JSON to its input `sampling_parameters`, or if it has none, become the request's parameters.
    """
    specs = config.inputs
    values: Json = dict.fromkeys(SWITCHES, True) | {"stream": streams and config.decoupled}
    values |= {name: _scalar(config, name, v) for name, v in sampling.items() if name in specs}
    rest = {name: value for name, value in sampling.items() if name not in specs}
    if "sampling_parameters" in specs:
        values["sampling_parameters"] = json.dumps(rest)
        rest = {}
    inputs = {name: column(specs[name], [v], name) for name, v in values.items() if name in specs}
    return inputs, {name: _scalar(config, name, value) for name, value in rest.items()}


def _scalar(config: ModelConfig, name: str, value: Any) -> Any:
    if name == "stop" and len(value) == 1:
        [value] = value
    try:
        check_parameters({name: value})
    except ValueError:
        raise BadParameter(
            name,
            f"{config} takes only one string or number as {name!r}, since it has no input "
            "'sampling_parameters'",
            "unsupported_value",
        ) from None
    return value
