"""A gateway's HTTP/1.1 connection with no socket, on routes that need no model."""

import asyncio
import http.client
import io
from functools import partial
from typing import NamedTuple

import pytest
import uvloop

from batchline import InvalidRequest
from batchline.gateway.access import Access
from batchline.gateway.http.bodies import Limits
from batchline.gateway.http.connection import HttpConnection
from batchline.gateway.http.replies import Reply, event, tensor_reply
from batchline.gateway.http.routes import Route, RouteTable
from batchline.gateway.port import _TICK_S, Port

LIMIT = 2**20
GET = b"GET /now HTTP/1.1\r\nHost: h\r\n\r\n"


def echo(exchange):
    return tensor_reply([b"".join(exchange.take_body())])


async def echo_later(exchange):
    return echo(exchange)


async def fail_by_future(exchange):
    body, future = exchange.take_body(), asyncio.get_running_loop().create_future()
    future.set_exception(InvalidRequest(f"{len(body[0])} bytes are refused"))
    await future


async def events(exchange):
    for number in range(int(exchange.target.head.query)):
        await exchange.send_piece(event(b"%d" % number))


async def broken_events(exchange):
    await exchange.send_piece(event(b"0"))
    raise KeyError("a bug")


async def upload(exchange):
    """Reads as many pieces as the query says, and then no more."""
    for _ in range(int(exchange.target.head.query)):
        if not await exchange.read_upload():
            return Reply()
    return await asyncio.Event().wait()


ROUTES = [
    Route("POST", "/upload", upload, is_upload=True),
    Route("GET HEAD POST", "/now", echo, may_be_binary=True),
    Route("POST", "/later", echo_later, may_be_binary=True),
    Route("GET", "/never", lambda _: None),
    Route("GET", "/hello", lambda _: Reply([b"hello"])),
    Route("POST", "/probe", lambda _: Reply(), needs_token=False, reads_body=False),
    Route("POST", "/failing", fail_by_future),
    Route("GET", "/events", events),
    Route("GET", "/broken", broken_events),
]


class Answer(NamedTuple):
    status: int
    headers: object
    body: bytes


class Peer(asyncio.Transport):
    """Stands where the socket would, so that a test decides how bytes arrive and time passes."""

    def __init__(self, loop, port):
        super().__init__()
        self._loop, self._port = loop, port
        self.received, self.room = bytearray(), float("inf")
        self.is_closed = self.has_eof = self.is_paused = False
        self.protocol = port()
        self.protocol.connection_made(self)

    def writelines(self, parts):
        assert not self.has_eof
        self.received += b"".join(parts)
        if len(self.received) > self.room:
            self.protocol.pause_writing()

    def close(self):
        if not self.is_closed:
            self.is_closed = self.has_eof = True
            self._loop.call_soon(self.protocol.connection_lost, None)

    def is_closing(self):
        return self.is_closed

    def can_write_eof(self):
        return True

    def write_eof(self):
        self.has_eof = True

    def pause_reading(self):
        self.is_paused = True

    def resume_reading(self):
        self.is_paused = False

    def send(self, *pieces):
        async def deliver():
            for piece in filter(None, pieces):
                if not self.is_closed:
                    self.protocol.data_received(piece)
                await asyncio.sleep(0)
            quiet_turns = 0
            while quiet_turns < 8:
                before = len(self.received)
                await asyncio.sleep(0)
                is_quiet = len(self.received) == before and len(asyncio.all_tasks()) <= busy
                quiet_turns = quiet_turns + 1 if is_quiet else 0

        busy = 2 if self.room < float("inf") else 1  # A stream that is held back is a task.
        self._loop.run_until_complete(deliver())
        return self

    def wait(self, seconds):
        for _ in range(round(seconds / _TICK_S)):
            self._port._timer.cancel()
            self._port._tick()
        return self

    def answers(self, method="GET"):
        """As Python's own client reads them, which raises if anything is left over or cut short."""

        class Stream(io.BytesIO):
            def makefile(self, _mode):
                return self

            def close(self):
                pass

        stream, found = Stream(self.received.removesuffix(b"HTTP/1.1 100 Continue\r\n\r\n")), []
        while stream.tell() < len(stream.getvalue()):
            response = http.client.HTTPResponse(stream, method=method)
            response.begin()
            found.append(Answer(response.status, response.headers, response.read()))
        return found

    def statuses(self):
        return [answer.status for answer in self.answers()]


@pytest.fixture(scope="module")
def loop():
    loop = uvloop.new_event_loop()
    yield loop
    loop.close()


def connector(loop, token=None):
    """Gives a function that makes connections to one new port."""

    async def open_port():
        access = Access(token and {token: ""})
        return Port(partial(HttpConnection, RouteTable(ROUTES, access, Limits(2 * LIMIT, LIMIT))))

    port = loop.run_until_complete(open_port())
    return lambda: Peer(loop, port)


@pytest.fixture
def peer(loop):
    return connector(loop)()


def post(body, *headers, path="/now", version="1.1"):
    lines = [f"POST {path} HTTP/{version}", "Host: h", *headers]
    if not any(header.lower().startswith(("transfer-", "content-length")) for header in headers):
        lines.append(f"Content-Length: {len(body)}")
    return "\r\n".join([*lines, "", ""]).encode() + body
