"""Triton's bindings take bytes wherever they take a string, and models pass tensors' elements."""

from typing import Any


def as_text(value: Any) -> Any:
    """Bytes, or a subclass of `str` such as numpy's, as a plain `str`. Anything else as it is."""
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    return str.__str__(value) if isinstance(value, str) else value
