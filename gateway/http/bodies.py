"""The limits on a body, where its JSON ends, and its compression."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct

from ...core.errors import InvalidRequest
from ...core.names import brief
from ..compression import CODINGS, expand
from ..statuses import TooLarge, UnknownEncoding

JSON_SIZE_HEADER = "Inference-Header-Content-Length"
#: `would_shrink` compresses about this many samples of a response, each of this size.
_SAMPLES = 8
_SAMPLE_BYTES = 512
#: A response is compressed only if its samples shrink to less than this share of their size.
_WORTHWHILE_SHARE = 0.8


@dataclass(frozen=True)
class Limits:
    #: The most bytes in a whole request, once it is expanded.
    request_bytes: int
    #: The most JSON in a request, which takes many times its size to parse.
    json_bytes: int


class BodyForm(Struct, frozen=True, gc=False):
    """What a request's headers say about its body."""

    #: How much of the body is JSON. None for all of it.
    json_size: int | None
    #: None if the body is not compressed.
    coding: str | None
    #: The limit on the body's size, both as it is sent and once it is expanded.
    max_bytes: int
    #: The command-line flag that sets `max_bytes`, for an error to name.
    flag: str

    def split(self, pieces: list[bytes]) -> tuple[bytes, bytes]:
        """The JSON and the binary data after it, each copied once."""
        if (wanted := self.json_size) is None:
            return b"".join(pieces), b""
        if len(pieces) == 1 and wanted <= len(pieces[0]):
            return pieces[0][:wanted], pieces[0][wanted:]
        left = wanted
        for index, piece in enumerate(pieces):
            if left <= len(piece):
                rest: list[bytes | memoryview] = [memoryview(piece)[left:], *pieces[index + 1 :]]
                return b"".join([*pieces[:index], piece[:left]]), b"".join(rest)
            left -= len(piece)
        if wanted:
            raise InvalidRequest(
                f"{JSON_SIZE_HEADER} is {wanted} but the body has {wanted - left} bytes"
            )
        return b"", b""

    def expand(self, pieces: list[bytes]) -> list[bytes]:
        assert self.coding is not None
        if (expanded := expand(b"".join(pieces), self.coding, self.max_bytes)) is None:
            raise self.too_large(f"the {self.coding} body expands to")
        return expanded

    def too_large(self, what: str) -> TooLarge:
        return TooLarge(f"{what} more than {self.max_bytes} bytes, the gateway's {self.flag}")


def body_form(
    headers: Mapping[str, str], limits: Limits, may_be_binary: bool, is_upload: bool
) -> BodyForm:
    """Work out a body's compression, JSON size and limit. Raises `InvalidRequest`."""
    coding: str | None = headers.get("content-encoding", "identity").lower()
    if coding == "identity":
        coding = None
    elif is_upload:
        raise UnknownEncoding(f"an upload takes no Content-Encoding, but has {brief(coding)}")
    elif coding not in CODINGS:
        raise UnknownEncoding(f"Content-Encoding must be gzip or deflate, not {brief(coding)}")
    only_json = BodyForm(None, coding, limits.json_bytes, "--max-json-bytes")
    json_size = None
    if may_be_binary and (text := headers.get("inference-header-content-length")) is not None:
        if not (text.isascii() and text.isdecimal() and len(text) < 19):
            raise InvalidRequest(f"{JSON_SIZE_HEADER} must be a number of bytes, not {brief(text)}")
        if (json_size := int(text)) > limits.json_bytes:
            raise only_json.too_large("the request's JSON has")
    elif limits.json_bytes < limits.request_bytes and not is_upload:
        return only_json
    return BodyForm(json_size, coding, limits.request_bytes, "--max-request-bytes")


def would_shrink(parts: Sequence[bytes]) -> bool:
    """Whether compression would shrink a response enough. One too small to sample is taken to.

    Floats in binary shrink by under a tenth, and compressing them takes ten times as long as the
    rest of their request.
    """
    if (stride := sum(map(len, parts)) // _SAMPLES) < 4 * _SAMPLE_BYTES:
        return True
    spots = ((part, at) for part in parts for at in range(0, len(part), stride))
    sample = b"".join(part[at : at + _SAMPLE_BYTES] for part, at in spots)
    return len(zlib.compress(sample, zlib.Z_BEST_SPEED)) < _WORTHWHILE_SHARE * len(sample)


def compress(parts: Sequence[bytes], coding: str) -> list[bytes]:
    packer = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=CODINGS[coding])
    return [*map(packer.compress, parts), packer.flush()]


def preferred_coding(accepted: str) -> str | None:
    """The coding that an `Accept-Encoding` header likes best. None for no compression."""
    best, best_weight = None, 0.0
    for choice in accepted.lower().split(",") if accepted else ():
        name, _, weight_text = choice.replace(" ", "").partition(";q=")
        try:
            weight = float(weight_text or 1)
        except ValueError:
            continue
        if weight > best_weight and (name in CODINGS or name == "identity"):
            best, best_weight = name, weight
    return None if best == "identity" else best
