"""Flow control: how far a sender of responses may run ahead of their reader."""

from collections import deque

#: A sender waits once this many responses, or this many bytes, are unacknowledged.
DEFAULT_WINDOW = 256
WINDOW_BYTES = 4 * 2**20
#: How many streams an instance may have open, counting those that wait for their readers.
MAX_OPEN_STREAMS = 1024


class Window:
    """Counts the responses, and their bytes, that one reader has yet to acknowledge."""

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count
        self._sizes: deque[int] = deque()
        self._bytes = 0
        self.acknowledged = 0
        #: Whether another response may be sent. True while none is unacknowledged, so a response
        #: of any size gets through.
        self.is_open = True

    def add(self, size: int) -> None:
        self._sizes.append(size)
        self._bytes += size
        self.is_open = len(self._sizes) < self._max_count and self._bytes < WINDOW_BYTES

    def acknowledge(self, count: int) -> None:
        """The reader has taken this many in all. Repeats and stale counts do no harm."""
        while self.acknowledged < count and self._sizes:
            self._bytes -= self._sizes.popleft()
            self.acknowledged += 1
        self.is_open = len(self._sizes) < self._max_count and self._bytes < WINDOW_BYTES
