"""What a route answers, and the bytes that HTTP has for it."""

import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus

from msgspec import Struct

from ...core.errors import BatchlineError
from .. import statuses
from .heads import HttpRefusal
from .json_values import dump

log = logging.getLogger(__name__)

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
EVENT_STREAM = (
    b"Content-Type: text/event-stream; charset=utf-8\r\n"
    b"Cache-Control: no-cache\r\n"
    b"X-Accel-Buffering: no\r\n"
)
_JSON = b"Content-Type: application/json\r\n"
_BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"


class Reply(Struct, gc=False):
    #: The body, in parts, so that a large tensor is sent without being copied.
    parts: Sequence[bytes] = ()
    #: Header lines, each with its CRLF. `Content-Length`, `Connection` and CORS are added later.
    headers: bytes = b""
    status: int = 200
    #: The body may be compressed for a client that accepts that, unless it is small.
    is_compressible: bool = False


def header_lines(headers: Mapping[str, str]) -> bytes:
    """Encode headers. Nothing is escaped, so text that came from a caller must be quoted first."""
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()


def json_reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Reply:
    return Reply([dump(value)], _JSON + header_lines(headers or {}), status)


def compressible_json(value: object, status: int = 200) -> Reply:
    return Reply([dump(value)], _JSON, status, is_compressible=True)


def tensor_reply(parts: list[bytes]) -> Reply:
    """The first part is JSON, and any others are binary tensors."""
    return Reply(parts, _JSON if len(parts) == 1 else _BINARY % len(parts[0]), 200, True)


def error_reply(error: BaseException) -> Reply:
    """An error that is the gateway's own fault is logged, and the caller is not shown it."""
    if isinstance(error, BatchlineError):
        return json_reply({"error": statuses.message(error)}, statuses.http_status(error))
    if isinstance(error, HttpRefusal):
        return json_reply({"error": str(error)}, error.status, error.headers)
    log.error("an HTTP request failed", exc_info=error)
    return json_reply({"error": statuses.OWN_FAULT}, 500)


def event(data: bytes, *, kind: str | None = None, index: int | None = None) -> bytes:
    """One server-sent event. `data` must have no line break, which holds for JSON from `dump`."""
    head = f"event: {kind}\n" if kind else ""
    head += "" if index is None else f"id: {index}\n"
    return b"%sdata: %s\n\n" % (head.encode(), data)
