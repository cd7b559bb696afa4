"""Makes a prompt of a chat's messages, with the template in the model's configuration."""

from ...core.config import ModelConfig
from ...core.errors import ModelError
from .errors import BadParameter
from .fields import TEXT, FieldRule, Json, one_of, optional, refuse_rest, required

MAX_MESSAGES = 2048
_MESSAGES = FieldRule(
    lambda value: (
        type(value) is list and len(value) <= MAX_MESSAGES and set(map(type, value)) == {dict}
    ),
    f"a list of 1 to {MAX_MESSAGES:,} objects",
)
_ROLES = one_of("system", "developer", "user", "assistant")


def _is_text_part(part: object) -> bool:
    return type(part) is dict and part.get("type") == "text" and type(part.get("text")) is str


_CONTENT = FieldRule(
    lambda value: type(value) is str or (type(value) is list and all(map(_is_text_part, value))),
    "a string, or a list of parts whose type is 'text'",
)


def chat_prompt(config: ModelConfig, body: Json) -> str:
    """Removes `messages` from the body."""
    from ...core.chat_template import ChatRefusal, render_chat  # Only chat pays for Jinja.

    given = required(body, "messages", _MESSAGES)
    messages = [_message(config, each, f"messages[{at}].") for at, each in enumerate(given)]
    chat = config.document.get("derived", {}).get("chat", {})
    if "template" not in chat:
        cause = chat.get("fault", "it has no chat template")
        raise BadParameter(
            "model",
            f"{config} cannot chat: {cause}; use /v1/completions, or give it a chat_template.jinja",
        )
    try:
        return render_chat(chat["template"], chat["tokens"], messages)
    except ChatRefusal as refusal:
        raise BadParameter("messages", f"{config} refuses these messages: {refusal}") from None
    except ValueError as error:
        raise ModelError(f"{config}: its chat template failed: {error}") from None


def _message(config: ModelConfig, given: Json, path: str) -> dict[str, str]:
    role = required(given, "role", _ROLES, path)
    # A client that sends an earlier reply back as history may include these as empty lists.
    for name in ("annotations", "tool_calls"):
        if given.get(name) == []:
            del given[name]
    # `content` is checked last, so that a tool call, which has none, is refused as unsupported.
    content = given.pop("content", None)
    name = optional(given, "name", TEXT, path)
    refuse_rest(given, config, path)
    if type(content := required({"content": content}, "content", _CONTENT, path)) is list:
        content = "\n".join(part["text"] for part in content)
    message = {"role": "system" if role == "developer" else role, "content": content}
    return message | {"name": name} if name else message
