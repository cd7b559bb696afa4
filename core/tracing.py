"""What is recorded of a traced request, and W3C's `traceparent`, which says whose child it is."""

import re
import secrets
from typing import Any, NamedTuple, Self

#: The parent span's id in a trace that Batchline has begun itself. W3C forbids an id of zeros.
NO_PARENT = "f" * 16
#: Version (never ff), trace id, parent span id, flags, and whatever a later version adds.
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")


class Parent(NamedTuple):
    trace_id: str
    span_id: str

    @classmethod
    def parse(cls, traceparent: str) -> Self | None:
        """None unless it is sampled. As W3C says, one that cannot be read is ignored."""
        found = _TRACEPARENT.fullmatch(traceparent)
        # An id of zeros is invalid, and the lowest flag is "sampled".
        if found and int(found[1], 16) and int(found[2], 16) and int(found[3], 16) & 1:
            return cls(found[1], found[2])
        return None

    @classmethod
    def new(cls) -> Self:
        return cls(secrets.token_hex(16), NO_PARENT)

    def child(self) -> "Parent":
        return Parent(self.trace_id, secrets.token_hex(8))

    def __str__(self) -> str:
        return f"00-{self.trace_id}-{self.span_id}-01"


class Span(NamedTuple):
    """One request's time with one model or ensemble. Times are seconds on Redis's clock."""

    trace_id: str
    span_id: str
    parent_id: str
    model: str
    version: int | None
    request_id: str
    #: The instance or the coordinator, and where it runs.
    process: str
    host: str
    queued_s: float
    started_s: float
    ended_s: float
    error: str | None
    #: An ensemble's span has none of the next four. The batch's input, compute and output times.
    phases_s: tuple[float, ...] = ()
    #: The batch's number in its instance, and how many requests and rows it had.
    batch: tuple[int, ...] = ()
    #: Each tensor's datatype and shape, and its bytes if those were asked for.
    inputs: dict[str, Any] | None = None
    outputs: dict[str, Any] | None = None
    #: Only for a stream: how many of its responses had outputs. `outputs` has each one's last.
    responses: int | None = None
