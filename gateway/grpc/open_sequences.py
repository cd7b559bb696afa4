"""Lets a stopping gateway keep a gRPC stream until the sequences on it have ended.

Triton does so, and its clients do not expect to carry a sequence on over a new stream.
"""

import asyncio
import time
from collections.abc import Callable

from ..calls import Call

#: A stream on which no sequence has had a request or an answer for this long is not waited for.
QUIET_S = 3.0
#: Sequences may be abandoned with no end, so the oldest beyond these are forgotten.
_MAX_SEQUENCES = 4096
_POLL_S = 0.05


class OpenSequences:
    """Owns the list of one stream's sequences that have had a request, but not their last."""

    def __init__(self) -> None:
        #: A hash of each one's model and id, oldest first. An id itself may be long.
        self._open: dict[int, None] = {}
        self._last_active_s = 0.0
        self._is_closing = False

    def note(self, call: Call) -> None:
        """Take note of a request for a stateful model."""
        key = hash((call.config.name, call.options.get("sequence_id")))
        if self._is_closing and key not in self._open:
            return
        self._last_active_s = time.monotonic()
        self._open.pop(key, None)
        if not call.options.get("sequence_end"):
            self._open[key] = None
            if len(self._open) > _MAX_SEQUENCES:
                del self._open[next(iter(self._open))]

    def note_answer(self) -> None:
        if self._open:
            self._last_active_s = time.monotonic()

    def are_active(self, *, has_unanswered: bool) -> bool:
        is_recent = time.monotonic() < self._last_active_s + QUIET_S
        return bool(self._open) and (has_unanswered or is_recent)

    async def wait_for_ends(self, timeout_s: float, has_unanswered: Callable[[], bool]) -> None:
        """Wait until those that are open now have ended or gone quiet. Later ones do not count."""
        self._is_closing = True
        due_s = time.monotonic() + timeout_s
        while time.monotonic() < due_s:
            if not self.are_active(has_unanswered=has_unanswered()):
                return
            await asyncio.sleep(_POLL_S)
