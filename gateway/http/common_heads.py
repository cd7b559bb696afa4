"""Takes out of a head what differs between a client's requests, so the rest is parsed only once."""

import re

from .heads import MAX_HEADERS

#: A well-formed line of a header with which a proxy or a tracer tags each request. No route can
#: read one, since it is left out of the `Head`.
_TAG = re.compile(
    rb"\r\n(?i:x-|cf-|trace|b3|baggage|sentry-|request-id)[\w-]*+:[ -~]*+(?=\r\n[^\t ])"
)
_LENGTH = re.compile(rb"\r\ncontent-length: ([0-9]{1,15})\r\n", re.IGNORECASE)
_TRACEPARENT = re.compile(rb"\r\ntraceparent:([^\r]*)", re.IGNORECASE)


def common_head(text: bytes) -> tuple[bytes, int | None]:
    """The head with no tags and a `Content-Length` of 1, and the length that it had, if that was
    replaced. `parse_head` refuses this head exactly if it would refuse the given one.
    """
    if text.count(b"\n") <= MAX_HEADERS:
        text = _TAG.sub(b"", text)
    if (length := _LENGTH.search(text)) is None:
        return text, None
    return b"%s1%s" % (text[: length.start(1)], text[length.end(1) :]), int(length[1])


def traceparent_of(text: bytes) -> str | None:
    """From a valid head. Several that differ count as none."""
    values = set(map(bytes.strip, _TRACEPARENT.findall(text)))
    return values.pop().decode(errors="replace") if len(values) == 1 else None
