"""Lets a stopping gateway keep a gRPC stream until the sequences on it have ended.

Triton does so, and its clients do not expect to carry a sequence on over a new stream.
"""

import asyncio
import time

from ..calls import Call

#: A stream on which no sequence has had a request for this long is not waited for.
QUIET_S = 3.0
#: Sequences may be abandoned with no end, so the oldest beyond these are forgotten.
_MAX_SEQUENCES = 4096
_POLL_S = 0.05


class OpenSequences:
    """Owns the list of one stream's sequences that have had a request, but not their last."""

    def __init__(self) -> None:
        #: A hash of each one's model and id, oldest first. An id itself may be long.
        self._open: dict[int, None] = {}
        self._last_request_s = 0.0
        self._is_closing = False

    def note(self, call: Call) -> None:
        """Take note of a request for a stateful model."""
        key = hash((call.config.name, call.options.get("sequence_id")))
        if self._is_closing and key not in self._open:
            return
        self._last_request_s = time.monotonic()
        self._open.pop(key, None)
        if not call.options.get("sequence_end"):
            self._open[key] = None
            if len(self._open) > _MAX_SEQUENCES:
                del self._open[next(iter(self._open))]

    def are_active(self) -> bool:
        return bool(self._open) and time.monotonic() < self._last_request_s + QUIET_S

    async def wait_for_ends(self, timeout_s: float) -> None:
        """Wait until those that are open now have ended or gone quiet. Later ones do not count."""
        self._is_closing = True
        due_s = time.monotonic() + timeout_s
        while self.are_active() and time.monotonic() < due_s:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
