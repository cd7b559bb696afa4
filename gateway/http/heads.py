"""A request's line and headers. llhttp, through httptools, judges their syntax."""

from collections.abc import Mapping

import httptools
from msgspec import Struct

from ...core.names import brief

MAX_HEAD_BYTES = 2**16
MAX_HEADERS = 256


class HttpRefusal(Exception):
    """An error with its own HTTP status. Those that gRPC shares are `BatchlineError`s instead."""

    def __init__(self, status: int, problem: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(problem)
        self.status, self.headers = status, headers


class Head(Struct, frozen=True, gc=False):
    """A parsed request line and headers.

    The one that a route sees has been through `common_head`. So `headers` lacks `x-*` and tracing
    headers, and its `content-length` is a placeholder: use `body_size`.
    """

    method: str
    #: The path and the query, both as they were sent, with their percent signs.
    path: str
    query: str
    #: By name, in lower case. A repeated header's different values are joined with commas.
    headers: dict[str, str]
    #: None for a body that comes in chunks.
    body_size: int | None
    is_http_10: bool
    keeps_alive: bool
    #: The client waits for `100 Continue` before it sends the body.
    expects_continue: bool


def parse_head(text: bytes) -> Head:
    """`text` ends with the head's blank line. Raises `HttpRefusal`."""
    parts = _HeadParts()
    parser = httptools.HttpRequestParser(parts)
    feed_parser(parser, text)
    version = parser.get_http_version()
    fields = parts.fields
    if version != "1.1" and version != "1.0":
        raise HttpRefusal(505, f"this port speaks HTTP/1.1 and HTTP/1.0, not HTTP/{version}")
    if len(fields) > MAX_HEADERS:
        raise HttpRefusal(431, f"the request has more than {MAX_HEADERS} headers")

    headers: dict[str, str] = {}
    for name, value in fields:
        key = name.decode().lower()
        given = value.strip().decode("utf-8", "replace")
        if (earlier := headers.setdefault(key, given)) != given:
            headers[key] = f"{earlier}, {given}"

    # HTTP allows any number of leading zeros, but `int` refuses thousands of digits.
    body_size: int | None = int(headers.get("content-length", "0").lstrip("0") or 0)
    if (coding := headers.get("transfer-encoding")) is not None:
        if coding.lower() != "chunked" or "content-length" in headers:
            raise HttpRefusal(
                400, f"Transfer-Encoding must be chunked, with no length, not {brief(coding)}"
            )
        body_size = None
    expects = version == "1.1" and headers.get("expect")
    if expects and expects.lower() != "100-continue":
        raise HttpRefusal(417, f"Expect must be 100-continue, not {brief(expects)}")

    # The parser's `should_keep_alive` will not do: it is reset once a request with no body ends.
    options = headers.get("connection", "").lower().replace(",", " ").split()
    keeps_alive = "close" not in options and (version == "1.1" or "keep-alive" in options)

    path, _, query = parts.target.decode(errors="replace").partition("?")
    if not path.startswith("/"):  # A client that takes us for a proxy sends a whole URL.
        path = "/" + path.partition("://")[2].partition("/")[2]
    return Head(
        parser.get_method().decode(),
        path,
        query,
        headers,
        body_size,
        is_http_10=version == "1.0",
        keeps_alive=keeps_alive,
        expects_continue=bool(expects),
    )


def header_fields(text: bytes) -> list[tuple[bytes, bytes]]:
    """A valid head's headers, as they were sent."""
    parts = _HeadParts()
    feed_parser(httptools.HttpRequestParser(parts), text)
    return parts.fields


def feed_parser(parser: httptools.HttpRequestParser, data: bytes) -> None:
    """Raises `HttpRefusal`."""
    try:
        parser.feed_data(data)
    except httptools.HttpParserUpgrade:
        pass  # A server may ignore the offer of another protocol, such as h2c.
    except httptools.HttpParserError as error:
        raise HttpRefusal(400, f"the request is not valid HTTP/1.1: {error}") from None


class _HeadParts:
    """The callbacks through which httptools reports a request's target and headers."""

    __slots__ = ("fields", "target")

    def __init__(self) -> None:
        self.target = b""
        self.fields: list[tuple[bytes, bytes]] = []

    def on_url(self, target: bytes) -> None:
        if self.target:  # llhttp lets the line of an HTTP/0.9 request end with a bare LF.
            raise ValueError("a second request line")
        self.target = target

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append((name, value))
