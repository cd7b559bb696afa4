"""Triton's forwarding of a request's headers to its model, as parameters."""

import re
from collections.abc import Iterable

#: The prefix that makes a pattern case-sensitive in Triton. Python's `re` does not accept it.
_CASE_SENSITIVE = "(?-i)"
#: Never forwarded: HTTP/2's pseudo-headers, and the names of parameters that the protocol defines.
#: Browsers, for one, send a header named `priority`.
_RESERVED = re.compile(r":|triton_|(sequence_(id|start|end)|priority|timeout)$", re.IGNORECASE)


class Forwarding:
    """Picks the headers in whose names a pattern is found."""

    def __init__(self, pattern: str, *, has_token: bool = False) -> None:
        """Raises `re.error`. With `has_token`, `Authorization` is secret and is not forwarded."""
        flags = re.NOFLAG if pattern.startswith(_CASE_SENSITIVE) else re.IGNORECASE
        self._pattern = re.compile(pattern.removeprefix(_CASE_SENSITIVE), flags)
        self._has_token = has_token

    def parameters(self, headers: Iterable[tuple[str, str]]) -> dict[str, str]:
        """The headers to pass to `Call.forward`. If one is repeated, its last value counts."""
        return {
            name: value
            for name, value in headers
            if self._pattern.search(name)
            and not _RESERVED.match(name)
            and not (self._has_token and name.lower() == "authorization")
        }
