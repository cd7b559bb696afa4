"""Triton's forwarding of a request's headers to its model, as parameters."""

import re
from collections.abc import Iterable

#: Triton's way to ask for a pattern that minds case. Python has no such flag.
_MIND_CASE = "(?-i)"
#: Parameters that the protocol defines. Browsers, for one, send a header named `priority`.
_RESERVED = re.compile(r":|triton_|(sequence_(id|start|end)|priority|timeout)$", re.IGNORECASE)


class Forwarding:
    """Picks the headers in whose names a pattern is found."""

    def __init__(self, pattern: str, *, has_token: bool = False) -> None:
        """Raises `re.error`. With `has_token`, `Authorization` is the gateway's own secret."""
        flags = re.NOFLAG if pattern.startswith(_MIND_CASE) else re.IGNORECASE
        self._pattern = re.compile(pattern.removeprefix(_MIND_CASE), flags)
        self._has_token = has_token

    def parameters(self, headers: Iterable[tuple[str, str]]) -> dict[str, str]:
        """For `Call.forward`. Of a header that is repeated, the last one counts."""
        return {
            name: value
            for name, value in headers
            if self._pattern.search(name)
            and not _RESERVED.match(name)
            and not (self._has_token and name.lower() == "authorization")
        }
