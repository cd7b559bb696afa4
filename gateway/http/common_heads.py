"""Makes a cache key of a request's head (its request line and headers).

A client's heads mostly differ only in `Content-Length`, and in "tags": the headers, such as
`X-Request-Id` or `traceparent`, that proxies and tracers add. With those taken out, what is left
is common to many requests, and `RouteTable` parses it only once.
"""

import re

from .heads import MAX_HEADERS

#: A tag's line. A malformed or folded one does not match, and so stays for the parser to judge.
#: No route can read a tag, since it is left out of the `Head`.
_TAG = re.compile(
    rb"\r\n(?i:x-|cf-|trace|b3|baggage|sentry-|request-id)[\w-]*+:[ -~]*+(?=\r\n[^\t ])"
)
_LENGTH = re.compile(rb"\r\ncontent-length: ([0-9]{1,15})\r\n", re.IGNORECASE)
_TRACEPARENT = re.compile(rb"\r\ntraceparent:([^\r]*)", re.IGNORECASE)


def common_head(text: bytes) -> tuple[bytes, int | None]:
    """The head with its tags removed and its `Content-Length` set to 1, and the real length.

    The length is None if none was replaced. `parse_head` refuses the new head exactly if it would
    refuse the given one.
    """
    if text.count(b"\n") <= MAX_HEADERS:  # Removing tags must not hide that there are too many.
        text = _TAG.sub(b"", text)
    if (length := _LENGTH.search(text)) is None:
        return text, None
    return b"%s1%s" % (text[: length.start(1)], text[length.end(1) :]), int(length[1])


def traceparent_of(text: bytes) -> str | None:
    """A valid head's `traceparent` header. None if it has none, or several that differ."""
    values = set(map(bytes.strip, _TRACEPARENT.findall(text)))
    return values.pop().decode(errors="replace") if len(values) == 1 else None
