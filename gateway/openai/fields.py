"""Takes the parameters out of a request's body, and refuses by name those that are left."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from ...core.names import brief
from .errors import BadParameter

Json: TypeAlias = dict[str, Any]

#: Parameters that are accepted and ignored, since they change nothing in an answer.
_IGNORED = frozenset(
    {
        *("user", "safety_identifier", "metadata", "service_tier", "parallel_tool_calls"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    }
)
#: For each parameter, the values that mean "off" or "the default". They are accepted even where the
#: parameter is not supported, since frameworks send them whether or not their user chose them.
NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "store": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0, 0.0),
    "presence_penalty": (0, 0.0),
    "top_p": (1, 1.0),
    "stop": ([],),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


class FieldRule(NamedTuple):
    accepts: Callable[[Any], bool]
    #: What an error says that the value "must be", such as "a string".
    expected: str


TEXT = FieldRule(lambda value: type(value) is str, "a string")
BOOLEAN = FieldRule(lambda value: type(value) is bool, "true or false")
OBJECT = FieldRule(lambda value: type(value) is dict, "an object")


def one_of(*choices: str) -> FieldRule:
    return FieldRule(lambda value: value in choices, " or ".join(map(repr, choices)))


def number(least: float, most: float) -> FieldRule:
    return FieldRule(
        lambda value: type(value) in (int, float) and least <= value <= most,
        f"a number from {least} to {most}",
    )


def integer(least: int, most: int) -> FieldRule:
    return FieldRule(
        lambda value: type(value) is int and least <= value <= most,
        f"an integer from {least:,} to {most:,}",
    )


def optional(body: Json, name: str, rule: FieldRule, within: str = "") -> Any:
    """Removes the member. None if it is absent or null. `within` is the path to a nested body."""
    if (value := body.pop(name, None)) is not None and not rule.accepts(value):
        param = within + name
        raise BadParameter(param, f"{param!r} must be {rule.expected}, not {brief(value)}")
    return value


def required(body: Json, name: str, rule: FieldRule, within: str = "") -> Any:
    if (value := optional(body, name, rule, within)) is None:
        param = within + name
        raise BadParameter(param, f"{param!r} is required", "missing_required_parameter")
    return value


def refuse_rest(body: Json, refuser: object, within: str = "") -> None:
    """Raises `BadParameter` for the first member that is left and could change the answer.

    The message says that `refuser`, such as a model or an endpoint, does not support it.
    """
    for name, value in body.items():
        # By type too, since `logprobs: 0` asks for something, and `logprobs: false` does not.
        is_neutral = any(type(value) is type(v) and value == v for v in NEUTRAL.get(name, ()))
        if not (value is None or is_neutral or name in _IGNORED):
            param = within + name[:200]
            problem = f"{refuser} does not support the parameter {param!r}; leave it out"
            raise BadParameter(param, problem, "unsupported_parameter")


def texts(body: Json, name: str, most: int) -> list[str]:
    """Removes a required member that is a string or a list of them."""
    value = body.pop(name, None)
    if type(value) is str:
        return [value]
    if value is None:
        raise BadParameter(name, f"{name!r} is required", "missing_required_parameter")
    if type(value) is list and value and type(value[0]) in (int, list):
        raise BadParameter(name, f"{name!r} must be text, not tokens, since the model tokenizes")
    if type(value) is not list or set(map(type, value)) != {str}:
        raise BadParameter(name, f"{name!r} must be a string, or a list of one or more strings")
    if len(value) > most:
        raise BadParameter(name, f"{name!r} has {len(value):,} strings, but the most is {most:,}")
    return value
