"""HTTP/1.1 connections: one request at a time on each, within limits on time and memory.

A request passes through these, in order:

    RequestReader  cuts the bytes into a head (the request line and headers) and a body
    RouteTable     turns the head into a `Target`: the route's handler, the caller, the body's limit
    Exchange       runs the handler, writes its answer, and then calls `end_exchange`
"""

import asyncio
import contextlib
import math
import socket
from collections.abc import Sequence
from typing import cast

from ...processes.open_files import MAX_SILENCE_S
from ..port import MAX_CONNECTIONS, Port
from .exchange import Exchange, Target
from .heads import HttpRefusal
from .reader import BodyTooLarge, RequestReader
from .replies import CONTINUE, STATUS_LINES, error_reply
from .routes import RouteTable

#: How long a request's line and headers may take to arrive.
HEAD_S = MAX_SILENCE_S
#: How long a client may pause in the middle of a body.
BODY_PAUSE_S = 60.0
#: How long a connection may be idle between requests. It is longer than a load balancer's idle
#: timeout, so that the balancer closes first, and never sends a request just as we close.
IDLE_S = 3600.0

#: At a stop, how long a connection that is new or was just used has for one more request.
LAST_CALL_S = 0.5

#: A connection is read no further while this much waits behind its current request.
_READ_AHEAD_BYTES = 2**18


class HttpConnection(asyncio.Protocol):
    """Reads a request, starts its `Exchange`, and reads the next once that one has ended."""

    __slots__ = (
        "_exchange",
        "_is_closing",
        "_is_new",
        "_is_reading_paused",
        "_more_body",
        "_port",
        "_reader",
        "_routes",
        "_target",
        "_transport",
        "_unsent",
        "_writable",
        "closes_after_reply",
        "patience_s",
    )

    def __init__(self, routes: RouteTable, port: Port) -> None:
        self._routes = routes
        self._port = port
        self._reader = RequestReader()
        #: The request whose body is still coming.
        self._target: Target | None = None
        self._exchange: Exchange | None = None
        self._unsent: list[bytes] = []
        #: Exists only while the socket's write buffer is full. It fires when writing may resume.
        self._writable: asyncio.Event | None = None
        #: Exists only while an upload's route waits for more of the body. It fires when some comes.
        self._more_body: asyncio.Event | None = None
        self.closes_after_reply = False
        self._is_closing = False
        self._is_reading_paused = False
        #: No request has been answered yet.
        self._is_new = True
        #: Seconds until the port calls `time_out`. Infinite while the gateway works on a request.
        self.patience_s = HEAD_S

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._port.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._is_closing = True
        self._port.remove(self)
        exchange, self._exchange = self._exchange, None
        if exchange and exchange.work:
            exchange.work.cancel()
            exchange.work = None

    def data_received(self, data: bytes) -> None:
        if self._is_closing:
            return
        self._reader.feed(data)
        self._read()
        if self._more_body:
            self._more_body.set()
        if self._reader.unread > _READ_AHEAD_BYTES and not self._is_reading_paused:
            self._is_reading_paused = True
            self._transport.pause_reading()

    def eof_received(self) -> None:
        self.flush()

    def pause_writing(self) -> None:
        self._writable = asyncio.Event()

    def resume_writing(self) -> None:
        writable, self._writable = self._writable, None
        if writable:
            writable.set()
        self._port.loop.call_soon(self._read_backlog)

    def write(self, parts: Sequence[bytes]) -> None:
        if not self._unsent:
            self._port.flush_soon(self)
        self._unsent += parts

    async def await_room(self) -> None:
        """Flush, and wait if that leaves the socket's write buffer full."""
        self.flush()
        if self._writable:
            await self._writable.wait()

    async def read_upload(self) -> bytes:
        """The next piece of an upload, or b"" at its end. Raises `BodyTooLarge` or `HttpRefusal`.

        The socket is read only as fast as this is called.
        """
        while target := self._target:
            last = self._reader.take_body(target.head.body_size, target.max_bytes)
            if last is not None:
                self._target = None
                return b"".join(last)
            if piece := b"".join(self._reader.take_start_of_body()):
                return piece
            self._more_body = asyncio.Event()
            self.patience_s = BODY_PAUSE_S
            self._resume_socket()
            await self._more_body.wait()
            self._more_body = None
            self.patience_s = math.inf
        return b""

    def end_exchange(self) -> None:
        if self._exchange:
            self._exchange.work = None  # Breaks the reference cycle between the two.
        self._exchange = None
        self._is_new = False
        self.patience_s = IDLE_S
        if self.closes_after_reply:
            self._close_or_linger()
        elif self._reader.unread:  # In a later turn, so that a long pipeline holds nobody up.
            self._port.loop.call_soon(self._read_backlog)

    def turn_away(self) -> None:
        self._refuse(HttpRefusal(503, f"this port has {MAX_CONNECTIONS} connections already"))

    def wind_down(self) -> None:
        """Close after the current request, or after one that is likely to be on its way."""
        self.closes_after_reply = True
        if self._exchange or self._target or self._reader.unread:
            return
        idle_s = IDLE_S - self.patience_s
        # A client does not retry a POST that crosses our close, so give an active one a moment.
        if self._is_new or idle_s <= LAST_CALL_S:
            self.patience_s = LAST_CALL_S
        else:
            self._close()

    def time_out(self) -> None:
        if self._target and not self._is_closing:
            self._refuse(HttpRefusal(408, f"no more of the body came for {BODY_PAUSE_S:g} s"))
        elif self._reader.unread and not self._writable:
            self._refuse(HttpRefusal(408, f"the request's headers took more than {HEAD_S:g} s"))
        else:
            self._close()

    def flush(self) -> None:
        parts, self._unsent = self._unsent, []
        if parts and not self._transport.is_closing():
            self._transport.writelines(parts)

    def _read_backlog(self) -> None:
        """Go on with input that had to wait for the previous answer, or for a full socket."""
        if self._is_closing:
            return
        self._read()
        if self._reader.unread <= _READ_AHEAD_BYTES:
            self._resume_socket()

    def _resume_socket(self) -> None:
        if self._is_reading_paused and not self._transport.is_closing():
            self._is_reading_paused = False
            self._transport.resume_reading()

    def _read(self) -> None:
        """Parse what has come of the next request, and start its exchange once it is ready."""
        if self._exchange or self._writable:
            return
        reader = self._reader
        try:
            if (target := self._target) is None:
                if (text := reader.take_head()) is None:
                    if reader.unread:
                        self.patience_s = min(self.patience_s, HEAD_S)
                    return
                target = self._routes.target_of(text)
            if (body := reader.take_body(target.head.body_size, target.max_bytes)) is None:
                if self._target is None and target.head.expects_continue:
                    self.write([CONTINUE])
                self._target = target
                self.patience_s = BODY_PAUSE_S
                if target.is_upload:
                    # An upload may be answered before its body ends, so no request can follow it.
                    self.closes_after_reply = True
                    self._start(target, [])
                return
        except HttpRefusal as refusal:
            self._target = target  # `_refuse` takes the error's format and CORS headers from it.
            self._refuse(refusal)
            return
        except BodyTooLarge:
            assert target is not None
            body = None  # `Exchange.take_body` raises the 413.
            self.closes_after_reply = True
        self._target = None
        self._start(target, body)

    def _start(self, target: Target, body: list[bytes] | None) -> None:
        self.patience_s = math.inf
        if not target.head.keeps_alive:
            self.closes_after_reply = True
        self._exchange = exchange = Exchange(self, target, body)
        exchange.start()

    def _refuse(self, refusal: HttpRefusal) -> None:
        """Send an error without going through an `Exchange`, and close."""
        reply = (self._target.error_reply if self._target else error_reply)(refusal)
        ending = b"Content-Length: %d\r\nConnection: close\r\n\r\n" % sum(map(len, reply.parts))
        cors = self._target.cors if self._target else b""
        self.write([STATUS_LINES[reply.status], reply.headers, cors, ending, *reply.parts])
        self._linger()

    def _close_or_linger(self) -> None:
        if self._target or self._reader.is_unfinished:
            self._linger()
        else:
            self._close()

    def _close(self) -> None:
        """Close the socket, once what has been written is sent."""
        self.flush()
        transport = self._transport
        self._is_closing = True
        self.patience_s = math.inf
        if transport.is_closing():
            return
        # Closing TLS waits for the client's close_notify, which an idle connection in a client's
        # pool never sends. Shutting down our reading side ends that wait.
        if transport.get_extra_info("sslcontext") and not transport.get_write_buffer_size():
            with contextlib.suppress(OSError), transport.get_extra_info("socket").dup() as copy:
                copy.shutdown(socket.SHUT_RD)
        transport.close()

    def _linger(self) -> None:
        """Drop what still comes, until the client closes or its time is up.

        Closing a socket with bytes unread resets it, and the client might never see its answer.
        """
        self.flush()
        self._reader = RequestReader()
        self._is_closing = True
        self.patience_s = HEAD_S
        self._resume_socket()
        if not self._transport.is_closing() and self._transport.can_write_eof():
            self._transport.write_eof()
