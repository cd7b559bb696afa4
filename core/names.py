"""Names that end up in Redis keys and file paths, and help with misspelt ones."""

import difflib
import re
from collections.abc import Iterable

NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_SAFE_NAME = re.compile(NAME_PATTERN)

NAME_RULE = "use up to 128 ASCII letters, digits, '_', '.' or '-', and do not start with '.' or '-'"


def is_safe_name(name: object) -> bool:
    return isinstance(name, str) and _SAFE_NAME.fullmatch(name) is not None


def brief(value: object) -> str:
    """A repr that is short enough for a message, whatever a caller sent."""
    text = repr(value[:200] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 160 else f"{text[:157]}..."


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the likely one, or else all of them."""
    choices = {choice.lower(): choice for choice in known}
    if close := difflib.get_close_matches(name[:200].lower(), choices, n=1, cutoff=0.7):
        return f"did you mean {choices[close[0]]!r}?"
    return f"the choices are {', '.join(sorted(choices.values()))}" if choices else "there are none"
