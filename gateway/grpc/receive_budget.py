"""Bounds the memory that one connection's unfinished messages take."""

from collections.abc import Callable

#: With more than this buffered, a connection is crowded, and its streams' senders are held back.
#: The oldest unfinished message is exempt, so that one can always finish and free its memory.
CROWDED_BYTES = 2**26


class ReceiveBudget:
    """Counts the received bytes that each stream has buffered, and decides which must wait."""

    def __init__(self, hold: Callable[[int, bool], None]) -> None:
        """`hold(stream_id, is_held)` is called to stop a stream's sender, or to let it go on."""
        self._hold = hold
        self._sizes: dict[int, int] = {}
        #: An ordered set of the streams that are part-way through a message, oldest message first.
        self._receiving: dict[int, None] = {}
        self._held: set[int] = set()
        self._is_crowded = False
        self.total = 0

    def is_held(self, stream_id: int) -> bool:
        return stream_id in self._held

    def update(self, stream_id: int, size: int, is_busy: bool) -> None:
        """Record that a stream has `size` bytes buffered, and hold or release streams to suit.

        `is_busy` means that its call is paused. It is then held even if there is room.
        """
        before = self._sizes.pop(stream_id, 0)
        self.total += size - before
        if size < before or is_busy:  # If it shrank, a message was taken: the next starts last.
            self._receiving.pop(stream_id, None)
        if size:
            self._sizes[stream_id] = size
            if not is_busy:
                self._receiving[stream_id] = None

        was_crowded = self._is_crowded
        self._is_crowded = self.total > CROWDED_BYTES
        first = next(iter(self._receiving), None)
        must_wait = is_busy or (self._is_crowded and stream_id != first)
        self._set_held(stream_id, size > 0 and must_wait)
        if was_crowded and not self._is_crowded:
            for waiting in self._held & self._receiving.keys():
                self._set_held(waiting, False)
        elif first is not None:
            self._set_held(first, False)

    def _set_held(self, stream_id: int, is_held: bool) -> None:
        if is_held != (stream_id in self._held):
            self._held ^= {stream_id}
            self._hold(stream_id, is_held)
