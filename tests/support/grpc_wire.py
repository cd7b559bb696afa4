"""A gRPC connection with no socket: a client that writes raw frames, and methods to call."""

import asyncio
import struct
from collections import defaultdict

import ngh2
import pytest
import uvloop

from batchline.gateway.grpc.framing import Code
from batchline.gateway.grpc.http2 import Http2Connection
from batchline.gateway.grpc.rpc import Rpc, RpcConnection, UnaryRpc
from batchline.gateway.port import _TICK_S, Port

LIMIT = 2**23


class Echo(UnaryRpc):
    def on_request(self, message):
        self.send([bytes(message)], ends_call=True)


class EchoEach(Rpc):
    def on_message(self, message):
        self.send([bytes(message)])
        if not self.has_room():
            self.pause()

    def drained(self):
        self.resume()

    def on_last_message(self):
        self.send_status()


class Never(UnaryRpc):
    def on_request(self, message):
        self.connection.waiting.add(self)

    def on_over(self):
        self.connection.waiting.discard(self)


class Broken(UnaryRpc):
    def on_request(self, message):
        raise KeyError("a bug")


METHODS = {b"/echo": Echo, b"/each": EchoEach, b"/never": Never, b"/broken": Broken}


def framed(message, flag=0):
    return struct.pack(">BI", flag, len(message)) + message


class Reply:
    def __init__(self):
        self.data, self.headers, self.is_closed = bytearray(), {}, False

    @property
    def code(self):
        return Code(int(self.headers[b"grpc-status"])) if b"grpc-status" in self.headers else None

    @property
    def details(self):
        return self.headers[b"grpc-message"].decode()


class Wire(asyncio.Transport):
    """A client, and the socket to it. A test decides how bytes arrive and how time passes."""

    def __init__(self, loop):
        async def make_port():
            return Port(lambda port: Http2Connection(port, self._opener_for))

        async def connect():
            self.connection = self.port()
            self.connection.connection_made(self)

        self.loop, self.replies, self.goaways = loop, defaultdict(Reply), []
        self.written, self.writes = bytearray(), 0
        self.is_closed = self.has_eof = self.is_paused = self.is_full = False
        #: The streams whose data the client does not acknowledge.
        self.unread = set()
        self.client = ngh2.Connection(
            ngh2.Role.CLIENT, ngh2.Configuration(auto_window_update=False)
        )
        self.client.initiate_connection()
        self.client.set_local_window_size(2**31 - 1)
        self.port = loop.run_until_complete(make_port())
        loop.run_until_complete(connect())

    def _opener_for(self, connection):
        self.calls = RpcConnection(connection, LIMIT)
        self.calls.waiting = set()
        return self._open

    def _open(self, stream_id, headers):
        metadata = dict(headers)
        call = METHODS.get(metadata.get(b":path"), Echo)(self.calls, stream_id)
        call.open(metadata)
        return call

    # The client

    def call(self, path, data=b"", is_last=True, **metadata):
        headers = {":method": "POST", ":scheme": "http", ":authority": "h", ":path": path}
        headers |= {name.replace("_", "-"): value for name, value in metadata.items()}
        stream_id = self.client.send_request([(k.encode(), v.encode()) for k, v in headers.items()])
        self.client.send_data(stream_id, data, end_stream=is_last)
        return stream_id

    def ask(self, *arguments, **options):
        stream_id = self.call(*arguments, **options)
        self.settle()
        return self.replies[stream_id]

    def arrive(self, data):
        """Have the server read these bytes, with no turn of its loop."""
        size = len(buffer := self.connection.get_buffer(-1))
        for start in range(0, len(data), size):
            if not self.is_closed:
                piece = data[start : start + size]
                buffer[: len(piece)] = piece
                self.connection.buffer_updated(len(piece))

    def feed(self, data):
        """Give the server these bytes, and let it do all that it can."""

        async def deliver():
            self.arrive(data)
            for _ in range(3):
                await asyncio.sleep(0)
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others)
                await asyncio.sleep(0)

        self.loop.run_until_complete(deliver())

    def hear(self):
        data, self.written = self.written, bytearray()
        if data:
            self.client.receive_data(data)
        for event in self.client.events():
            match event:
                case ngh2.ResponseReceived() | ngh2.TrailersReceived():
                    self.replies[event.stream_id].headers |= dict(event.headers)
                case ngh2.DataReceived():
                    self.replies[event.stream_id].data += event.data
                    if event.stream_id not in self.unread and not self.has_eof:
                        self.client.acknowledge_received_data(len(event.data), event.stream_id)
                case ngh2.StreamClosed():
                    self.replies[event.stream_id].is_closed = True
                case ngh2.GoAwayReceived():
                    self.goaways.append(event.last_stream_id)
        return bool(data)

    def settle(self):
        while True:
            self.feed(data := self.client.data_to_send())
            if not (self.hear() or data):
                return

    def pass_time(self, seconds):
        for _ in range(round(seconds / _TICK_S)):
            self.port._tick()
            if self.port._timer:
                self.port._timer.cancel()
        self.feed(b"")

    # The transport

    def write(self, data):
        assert not self.is_closed
        assert not self.has_eof
        self.written += data
        self.writes += bool(data)

    def get_write_buffer_size(self):
        return len(self.written) if self.is_full else 0

    def can_write_eof(self):
        return True

    def write_eof(self):
        self.has_eof = True

    def is_closing(self):
        return self.is_closed

    def close(self):
        if not self.is_closed:
            self.is_closed = True
            self.loop.call_soon(self.connection.connection_lost, None)

    abort = close

    def pause_reading(self):
        self.is_paused = True

    def resume_reading(self):
        self.is_paused = False


@pytest.fixture(scope="module")
def loop():
    loop, faults = uvloop.new_event_loop(), []
    loop.set_exception_handler(lambda _, context: faults.append(context))
    yield loop
    loop.close()
    assert faults == []


@pytest.fixture
def wire(loop):
    wire = Wire(loop)
    wire.settle()
    yield wire
    wire.close()
