"""HTTP/1.1 connections: one request at a time on each, within limits on time and memory."""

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

#: How long a head may take, a body may pause, and a connection may rest between requests. The
#: rest is longer than a load balancer's, which would else send requests as we close.
HEAD_S, BODY_PAUSE_S, IDLE_S = MAX_SILENCE_S, 60.0, 3600.0

#: At a stop, how long a connection that is new or was just used has for one more request.
LAST_CALL_S = 0.5

#: A connection is read no further while this much waits behind its current request.
_READ_AHEAD_BYTES = 2**18


class HttpConnection(asyncio.Protocol):
    """Reads a request, starts its `Exchange`, and reads the next once that one has ended."""

    __slots__ = (
        "_arrival",
        "_exchange",
        "_is_closing",
        "_is_new",
        "_is_paused",
        "_port",
        "_reader",
        "_room",
        "_routes",
        "_target",
        "_transport",
        "_unsent",
        "closes_after_reply",
        "patience_s",
    )

    def __init__(self, routes: RouteTable, port: Port) -> None:
        self._routes, self._port, self._reader = routes, port, RequestReader()
        #: The request whose body is still coming.
        self._target: Target | None = None
        self._exchange: Exchange | None = None
        self._unsent: list[bytes] = []
        #: Not None while the client is behind with reading. It is set once that is over.
        self._room: asyncio.Event | None = None
        #: Not None while an upload's route waits for more of its body. It is set once some comes.
        self._arrival: asyncio.Event | None = None
        self.closes_after_reply = self._is_closing = self._is_paused = False
        #: No request has been answered yet.
        self._is_new = True
        #: How much longer the client has for its next move.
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
        if self._arrival:
            self._arrival.set()
        if self._reader.unread > _READ_AHEAD_BYTES and not self._is_paused:
            self._is_paused = True
            self._transport.pause_reading()

    def eof_received(self) -> None:
        self.flush()

    def pause_writing(self) -> None:
        self._room = asyncio.Event()

    def resume_writing(self) -> None:
        room, self._room = self._room, None
        if room:
            room.set()
        self._port.loop.call_soon(self._resume)

    def write(self, parts: Sequence[bytes]) -> None:
        if not self._unsent:
            self._port.flush_soon(self)
        self._unsent += parts

    async def await_room(self) -> None:
        self.flush()
        if self._room:
            await self._room.wait()

    async def read_upload(self) -> bytes:
        """The client is read only as fast as this is called. Raises as the reader's `take_body`."""
        while target := self._target:
            if (
                last := self._reader.take_body(target.head.body_size, target.most_bytes)
            ) is not None:
                self._target = None
                return b"".join(last)
            if piece := b"".join(self._reader.take_start_of_body()):
                return piece
            self._arrival, self.patience_s = asyncio.Event(), BODY_PAUSE_S
            self._unpause()
            await self._arrival.wait()
            self._arrival, self.patience_s = None, math.inf
        return b""

    def end_exchange(self) -> None:
        if self._exchange:
            self._exchange.work = None  # The two refer to each other.
        self._exchange, self._is_new, self.patience_s = None, False, IDLE_S
        if self.closes_after_reply:
            self._finish()
        elif self._reader.unread:  # In a later turn, so that a long pipeline holds nobody up.
            self._port.loop.call_soon(self._resume)

    def turn_away(self) -> None:
        self._refuse(HttpRefusal(503, f"this port has {MAX_CONNECTIONS} connections already"))

    def wind_down(self) -> None:
        """Take no request but the one that has begun, or is likely to be on its way."""
        self.closes_after_reply = True
        if self._exchange or self._target or self._reader.unread:
            return
        idle_s = IDLE_S - self.patience_s
        # Clients do not send a POST again if its connection closes.
        if self._is_new or idle_s <= LAST_CALL_S:
            self.patience_s = LAST_CALL_S
        else:
            self._close()

    def time_out(self) -> None:
        if self._target and not self._is_closing:
            self._refuse(HttpRefusal(408, f"no more of the body came for {BODY_PAUSE_S:g} s"))
        elif self._reader.unread and not self._room:
            self._refuse(HttpRefusal(408, f"the request's headers took more than {HEAD_S:g} s"))
        else:
            self._close()

    def flush(self) -> None:
        parts, self._unsent = self._unsent, []
        if parts and not self._transport.is_closing():
            self._transport.writelines(parts)

    def _resume(self) -> None:
        if self._is_closing:
            return
        self._read()
        if self._reader.unread <= _READ_AHEAD_BYTES:
            self._unpause()

    def _unpause(self) -> None:
        if self._is_paused and not self._transport.is_closing():
            self._is_paused = False
            self._transport.resume_reading()

    def _read(self) -> None:
        if self._exchange or self._room:
            return
        reader = self._reader
        try:
            if (target := self._target) is None:
                if (text := reader.take_head()) is None:
                    if reader.unread:
                        self.patience_s = min(self.patience_s, HEAD_S)
                    return
                target = self._routes.target_of(text)
            if (body := reader.take_body(target.head.body_size, target.most_bytes)) is None:
                if self._target is None and target.head.expects_continue:
                    self.write([CONTINUE])
                self._target, self.patience_s = target, BODY_PAUSE_S
                if target.is_upload:  # Its answer may come before its end, so nothing can follow.
                    self.closes_after_reply = True
                    self._start(target, [])
                return
        except HttpRefusal as refusal:
            self._target = target  # Its API says in what shape to refuse.
            self._refuse(refusal)
            return
        except BodyTooLarge:
            assert target is not None
            body, self.closes_after_reply = None, True
        self._target = None
        self._start(target, body)

    def _start(self, target: Target, body: list[bytes] | None) -> None:
        self.patience_s = math.inf
        if not target.head.keeps_alive:
            self.closes_after_reply = True
        self._exchange = exchange = Exchange(self, target, body)
        exchange.start()

    def _refuse(self, refusal: HttpRefusal) -> None:
        """Answer where there is no exchange to do so, and close."""
        reply = (self._target.error_reply if self._target else error_reply)(refusal)
        ending = b"Content-Length: %d\r\nConnection: close\r\n\r\n" % sum(map(len, reply.parts))
        cors = self._target.cors if self._target else b""
        self.write([STATUS_LINES[reply.status], reply.headers, cors, ending, *reply.parts])
        self._linger()

    def _finish(self) -> None:
        if self._target or self._reader.is_unfinished:
            self._linger()
        else:
            self._close()

    def _close(self) -> None:
        """What has been written is still sent."""
        self.flush()
        transport = self._transport
        self._is_closing, self.patience_s = True, math.inf
        if transport.is_closing():
            return
        # TLS would wait for the client's own farewell, which a pool of connections never reads.
        if transport.get_extra_info("sslcontext") and not transport.get_write_buffer_size():
            with contextlib.suppress(OSError), transport.get_extra_info("socket").dup() as twin:
                twin.shutdown(socket.SHUT_RD)
        transport.close()

    def _linger(self) -> None:
        """Drop what still comes, until the client closes or its time is up.

        Closing a socket with bytes unread resets it, and the client might never see its answer.
        """
        self.flush()
        self._reader = RequestReader()
        self._is_closing, self.patience_s = True, HEAD_S
        self._unpause()
        if not self._transport.is_closing() and self._transport.can_write_eof():
            self._transport.write_eof()
