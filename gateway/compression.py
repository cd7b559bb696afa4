"""Decompresses a request's body or a gRPC message, within a limit on its expanded size."""

import zlib
from collections.abc import Iterator

from ..core.errors import InvalidRequest

#: Each coding's `wbits`, by which zlib knows it.
CODINGS = {"gzip": 31, "deflate": 15}
#: The `wbits` with which zlib tells gzip from deflate by the data's header. Triton does the same,
#: so its clients get away with naming the wrong coding.
_EITHER_CODING = 47
#: How much compressed data zlib is given at a time.
_STEP_BYTES = 2**16
#: The most that one call of zlib may return.
_PIECE_BYTES = 2**20


def expand(body: bytes | memoryview, coding: str, max_bytes: int) -> list[bytes] | None:
    """The expanded body, in pieces, or None if it exceeds `max_bytes`. Raises `InvalidRequest`.

    The first pass only measures and keeps nothing, so that a decompression bomb takes no memory.
    """
    size = 0
    for piece in _expansion(body, coding):
        if (size := size + len(piece)) > max_bytes:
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
