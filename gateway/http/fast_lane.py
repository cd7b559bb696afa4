"""Answers plain `/infer` requests on a connection, and hands it to aiohttp at the first other.

aiohttp's work on a small request is several times our own. So this takes only what is simple and
common: HTTP/1.1 with a known length, no compression, and one request at a time. It never refuses a
request for its form. Whatever it is unsure of is aiohttp's to judge.
"""

import asyncio
import functools
import logging
import re
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple, cast

from ...core.errors import BatchlineError
from .. import statuses
from ..access import Access
from ..inference import Inference
from . import infer_codec
from .bodies import JSON_SIZE_HEADER, Limits
from .json_values import dump
from .silent import hand_over

log = logging.getLogger(__name__)

_HEAD = re.compile(
    rb"POST /v2/models/([\w.-]+)(?:/versions/(\d+))?/infer HTTP/1\.1((?:\r\n[\w-]+:[\t -~]*)*)"
)
_START = b"POST /v2/models/"
_NOT_SIMPLE = {
    "accept-encoding",
    "connection",
    "content-encoding",
    "expect",
    "transfer-encoding",
    "upgrade",
}
_HARMLESS = {("accept-encoding", "identity"), ("connection", "keep-alive")}
_MAX_HEAD_BYTES, _MAX_BODY_BYTES = 4096, 2**20
_IDLE_S = 3600.0


class _Head(NamedTuple):
    model: str
    version: str
    body_size: int
    json_size: int | None
    authorization: str | None
    traceparent: str | None


@functools.lru_cache(maxsize=1024)  # A client sends the same head again and again.
def parse_head(text: bytes) -> _Head | None:
    if (found := _HEAD.fullmatch(text)) is None:
        return None
    lines = [line.split(":", 1) for line in found[3].decode().split("\r\n")[1:]]
    headers = {name.lower(): value.strip() for name, value in lines}
    sizes = headers.get("content-length", ""), headers.get(JSON_SIZE_HEADER.lower(), "0")
    if (
        len(headers) < len(lines)
        or not all(size.isdecimal() and int(size) <= _MAX_BODY_BYTES for size in sizes)
        or any(
            (name, headers[name].lower()) not in _HARMLESS for name in _NOT_SIMPLE & headers.keys()
        )
    ):
        return None
    return _Head(
        found[1].decode(),
        (found[2] or b"").decode(),
        int(sizes[0]),
        int(sizes[1]) if JSON_SIZE_HEADER.lower() in headers else None,
        headers.get("authorization"),
        headers.get("traceparent"),
    )


class FastLane:
    """Makes the protocol of each new connection. `fallback` makes aiohttp's."""

    def __init__(
        self,
        inference: Inference,
        access: Access,
        limits: Limits,
        fallback: Callable[[], asyncio.Protocol],
    ) -> None:
        self.inference, self.access, self.fallback = inference, access, fallback
        self.max_body_bytes = min(limits.request_bytes, limits.json_bytes)
        self.connections: set[_Connection] = set()
        self.draining = False

    def __call__(self) -> asyncio.Protocol:
        return _Connection(self)

    async def drain(self) -> None:
        """Close each connection once its answer has been sent."""
        self.draining = True
        for connection in list(self.connections):
            connection.close_if_idle()
        if self.connections:
            await asyncio.wait([connection.left for connection in self.connections])


class _Connection(asyncio.Protocol):
    """Owns one connection's unread bytes, and the task that answers its current request."""

    def __init__(self, lane: FastLane) -> None:
        self._lane, self._loop = lane, asyncio.get_running_loop()
        self._unread = b""
        self._was_used = self._is_paused = self._is_backed_up = False
        self._task: asyncio.Task[None] | None = None
        #: Done once the connection is closed, with nothing left to send, or is aiohttp's.
        self.left: asyncio.Future[None] = self._loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._lane.connections.add(self)
        self._timer = self._loop.call_later(_IDLE_S, self._check_use)

    def connection_lost(self, error: Exception | None) -> None:
        self._leave()
        if self._task is not None:
            self._task.cancel()

    def data_received(self, data: bytes) -> None:
        self._unread = self._unread + data if self._unread else data
        if self._task is None and not self._is_backed_up:
            self._go_on()
        elif len(self._unread) > _MAX_BODY_BYTES and not self._is_paused:
            self._is_paused = True
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._is_backed_up = True

    def resume_writing(self) -> None:
        self._is_backed_up = False
        if self._task is None:
            self._go_on()

    def close_if_idle(self) -> None:
        if self._task is None:
            self._transport.close()

    def _go_on(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._transport.resume_reading()
        unread, lane = self._unread, self._lane
        end = unread.find(b"\r\n\r\n", 0, _MAX_HEAD_BYTES)
        if end < 0 and len(unread) < _MAX_HEAD_BYTES and _START.startswith(unread[: len(_START)]):
            return
        head = parse_head(unread[:end]) if end > 0 else None
        if not (
            head
            and head.body_size <= lane.max_body_bytes
            and lane.access.admits(head.authorization)
        ):
            self._leave()
            hand_over(self._transport, lane.fallback(), unread)
        elif len(unread) >= (stop := end + 4 + head.body_size):
            self._unread, self._was_used = unread[stop:], True
            self._task = self._loop.create_task(self._answer(head, unread[end + 4 : stop]))

    async def _answer(self, head: _Head, body: bytes) -> None:
        inference, status, json_size = self._lane.inference, 200, None
        try:
            call = await inference.open(head.model, head.version, head.traceparent)
            with inference.decoding(call):
                encoding = infer_codec.decode(call, body, head.json_size)
            body, json_size = infer_codec.encode(await inference.infer(call), encoding)
        except BatchlineError as error:
            status, body = statuses.http_status(error), dump({"error": statuses.message(error)})
        except Exception:
            log.exception("a request for %r failed", head.model)
            status, body = 500, dump({"error": statuses.OWN_FAULT})
        closes = self._lane.draining
        self._transport.write(_response_head(status, len(body), json_size, closes) + body)
        self._task = None
        if closes:
            self._transport.close()
        elif (self._unread or self._is_paused) and not self._is_backed_up:
            self._go_on()

    def _leave(self) -> None:
        self._lane.connections.discard(self)
        self._timer.cancel()
        self.left.set_result(None)

    def _check_use(self) -> None:
        if not self._was_used:
            self.close_if_idle()
        self._was_used, self._timer = False, self._loop.call_later(_IDLE_S, self._check_use)


@functools.lru_cache(maxsize=1024)
def _response_head(status: int, size: int, json_size: int | None, closes: bool) -> bytes:
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", f"Content-Length: {size}"]
    if json_size is None:
        lines.append("Content-Type: application/json")
    else:
        lines += "Content-Type: application/octet-stream", f"{JSON_SIZE_HEADER}: {json_size}"
    return "\r\n".join([*lines, *["Connection: close"] * closes, "", ""]).encode()
