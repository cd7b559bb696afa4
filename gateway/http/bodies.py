"""Reads HTTP bodies within the limits, and compresses and expands them."""

import asyncio
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from aiohttp import web

from ...core.errors import InvalidRequest
from ...core.names import brief
from ..statuses import TooLarge, UnknownEncoding

JSON_SIZE_HEADER = "Inference-Header-Content-Length"

_WINDOW_BITS = {"gzip": 31, "deflate": 15}
_PIECE_BYTES = 2**20
#: Anything larger is compressed on a thread, so that other requests go on.
_INLINE_BYTES = 2**16


@dataclass(frozen=True)
class Limits:
    #: The most bytes in a whole request, once it is expanded.
    request_bytes: int
    #: The most JSON in a request, which takes many times its size to parse.
    json_bytes: int


@dataclass(frozen=True, slots=True)
class _Limit:
    size: int
    flag: str

    def check(self, size: int, what: str) -> None:
        if size > self.size:
            raise TooLarge(f"{what} more than {self.size} bytes, the gateway's {self.flag}")


def json_size(request: web.Request) -> int | None:
    """How much of the body is JSON. None for all of it."""
    if (text := request.headers.get(JSON_SIZE_HEADER)) is None:
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise InvalidRequest(f"{JSON_SIZE_HEADER} must be a number of bytes, not {brief(text)}")
    return int(text)


async def read_body(request: web.Request, limits: Limits, json_size: int | None = None) -> bytes:
    limit = _Limit(limits.request_bytes, "--max-request-bytes")
    json_limit = _Limit(limits.json_bytes, "--max-json-bytes")
    if json_size is not None:
        json_limit.check(json_size, "the request's JSON has")
    elif json_limit.size < limit.size:
        limit = json_limit
    limit.check(request.content_length or 0, "the request has")
    coding = request.headers.get("Content-Encoding", "identity").lower()
    if coding != "identity" and coding not in _WINDOW_BITS:
        raise UnknownEncoding(f"Content-Encoding must be gzip or deflate, not {brief(coding)}")

    pieces, size = [], 0
    try:
        while piece := await request.content.readany():
            size += len(piece)
            limit.check(size, "the request has")
            pieces.append(piece)
    except web.RequestPayloadError as error:
        raise InvalidRequest(f"the body cannot be read: {error}") from None
    body = b"".join(pieces)
    return body if coding == "identity" else await asyncio.to_thread(_expand, body, coding, limit)


async def compress(request: web.Request, body: bytes) -> tuple[bytes, str | None]:
    """The body in the coding that the client likes best, and that coding."""
    if (coding := _preferred(request.headers.get("Accept-Encoding", ""))) is None:
        return body, None
    if len(body) <= _INLINE_BYTES:
        return zlib.compress(body, 1, _WINDOW_BITS[coding]), coding
    return await asyncio.to_thread(zlib.compress, body, 1, _WINDOW_BITS[coding]), coding


def _expand(body: bytes, coding: str, limit: _Limit) -> bytes:
    size = 0
    for piece in _pieces(body, coding):  # Measured first, so that a bomb gets no memory.
        size += len(piece)
        limit.check(size, f"the {coding} body expands to")
    return b"".join(_pieces(body, coding))


def _pieces(body: bytes, coding: str) -> Iterator[bytes]:
    expander = zlib.decompressobj(_WINDOW_BITS[coding])
    try:
        for start in range(0, len(body), _INLINE_BYTES):
            rest = body[start : start + _INLINE_BYTES]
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


def _preferred(accepted: str) -> str | None:
    best, best_weight = None, 0.0
    for choice in accepted.lower().split(",") if accepted else ():
        name, _, weight_text = choice.replace(" ", "").partition(";q=")
        try:
            weight = float(weight_text or 1)
        except ValueError:
            continue
        if weight > best_weight and (name in _WINDOW_BITS or name == "identity"):
            best, best_weight = name, weight
    return None if best == "identity" else best
