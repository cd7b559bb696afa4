"""Bounds the memory that one connection's unfinished messages take."""

from collections.abc import Callable

#: Above this, only the message that began first goes on, so that one always can finish.
CROWDED_BYTES = 2**26


class ReceiveBudget:
    """Knows how many bytes each stream has that are not yet taken, and decides which must wait."""

    def __init__(self, hold: Callable[[int, bool], None]) -> None:
        """`hold` is told of each change in whether a stream's sender is to be held back."""
        self._hold = hold
        self._sizes: dict[int, int] = {}
        #: The streams that only need more bytes, in the order in which their messages began.
        self._line: dict[int, None] = {}
        self._held: set[int] = set()
        self._is_crowded = False
        self.total = 0

    def is_held(self, stream_id: int) -> bool:
        return stream_id in self._held

    def update(self, stream_id: int, size: int, is_busy: bool) -> None:
        """A busy stream takes no message for now, so it waits however much room there is."""
        before = self._sizes.pop(stream_id, 0)
        self.total += size - before
        if size < before or is_busy:
            self._line.pop(stream_id, None)
        if size:
            self._sizes[stream_id] = size
            if not is_busy:
                self._line[stream_id] = None

        was_crowded, self._is_crowded = self._is_crowded, self.total > CROWDED_BYTES
        first = next(iter(self._line), None)
        must_wait = is_busy or (self._is_crowded and stream_id != first)
        self._set_held(stream_id, size > 0 and must_wait)
        if was_crowded and not self._is_crowded:
            for waiting in self._held & self._line.keys():
                self._set_held(waiting, False)
        elif first is not None:
            self._set_held(first, False)

    def _set_held(self, stream_id: int, is_held: bool) -> None:
        if is_held != (stream_id in self._held):
            self._held ^= {stream_id}
            self._hold(stream_id, is_held)
