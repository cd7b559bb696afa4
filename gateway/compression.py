"""Expands a request that came compressed, within a limit."""

import zlib
from collections.abc import Iterator

from ..core.errors import InvalidRequest

#: Each coding's `wbits`, by which zlib knows it.
CODINGS = {"gzip": 31, "deflate": 15}
#: With these, zlib goes by the data's own header. Triton does too, so clients may swap the names.
_EITHER_CODING = 47
#: How much zlib is given at a time, and how much it may make of that at a time.
_STEP_BYTES, _PIECE_BYTES = 2**16, 2**20


def expand(body: bytes | memoryview, coding: str, most_bytes: int) -> list[bytes] | None:
    """The pieces that it expands to. None if they are too much. Raises `InvalidRequest`."""
    size = 0
    for piece in _expansion(body, coding):  # Measured first, so that a bomb gets no memory.
        if (size := size + len(piece)) > most_bytes:
            return None
    return list(_expansion(body, coding))


def _expansion(body: bytes | memoryview, coding: str) -> Iterator[bytes]:
    expander = zlib.decompressobj(_EITHER_CODING)
    try:
        for start in range(0, len(body), _STEP_BYTES):
            rest = body[start : start + _STEP_BYTES]
            while True:
                yield (piece := expander.decompress(rest, _PIECE_BYTES))
                if expander.unused_data:
                    raise zlib.error("more follows its end")
                if len(piece) < _PIECE_BYTES:
                    break
                rest = expander.unconsumed_tail
        if not expander.eof:
            raise zlib.error("it is cut short")
    except zlib.error as error:
        raise InvalidRequest(f"the body is not valid {coding}: {error}") from None
