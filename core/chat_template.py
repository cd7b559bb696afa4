"""Renders a Hugging Face chat template, in Jinja's sandbox. Faults are raised as `ValueError`."""

import functools
import json
import re
from collections.abc import Mapping, Sequence, Sized
from datetime import UTC, datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

#: A prompt may have this many characters more than twice those of its messages.
MAX_ADDED_CHARACTERS = 2**20
_MAX_INTEGER_BITS = 4096
#: Hugging Face's `{% generation %}` block only marks the assistant's words for training. Jinja does
#: not know it, so it is rewritten as `{% with %}`, which just renders its body.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


class ChatRefusal(ValueError):
    """The template itself has turned the messages down, as for roles in the wrong order."""


class _Sandbox(ImmutableSandboxedEnvironment):
    """Also refuses the two operators that make a huge value in one step."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, count in ((left, right), (right, left)):  # Both "a" * 3 and 3 * "a" repeat.
            if isinstance(value, Sized) and isinstance(count, int):
                if len(value) * count > MAX_ADDED_CHARACTERS:
                    raise SecurityError(f"it repeats a value {count:,} times")
            elif isinstance(value, int) and isinstance(count, int):
                power = right if operator == "**" else 1
                if left.bit_length() * power > _MAX_INTEGER_BITS:
                    raise SecurityError("it computes a number that is too large")
        return super().call_binop(context, operator, left, right)


def _raise_exception(message: object) -> NoReturn:
    raise ChatRefusal(str(message)[:1000])


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
# Jinja's own filter escapes for HTML, which no model was trained on.
_SANDBOX.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
_SANDBOX.globals["raise_exception"] = _raise_exception
_SANDBOX.globals["strftime_now"] = lambda form: datetime.now(UTC).strftime(form)


@functools.lru_cache(maxsize=64)
def compile_template(source: str) -> Template:
    try:
        return _SANDBOX.from_string(_GENERATION_TAG.sub(r"\1with\2", source))
    except TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno}: {error.message}") from None
    except (RecursionError, SyntaxError):
        raise ValueError("it nests too deeply") from None


def render_chat(
    source: str, tokens: Mapping[str, str], messages: Sequence[Mapping[str, str]]
) -> str:
    """The prompt that asks for the assistant's next message."""
    given = sum(len(text) for message in messages for text in message.values())
    room = most = MAX_ADDED_CHARACTERS + 2 * given
    pieces = []
    try:
        for piece in compile_template(source).generate(
            tokens, messages=messages, tools=None, documents=None, add_generation_prompt=True
        ):
            if (room := room - len(piece)) < 0:
                raise ValueError(f"it makes more than {most:,} characters")
            pieces.append(piece)
    except (TemplateError, ArithmeticError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(str(error)) from None
    return "".join(pieces)
