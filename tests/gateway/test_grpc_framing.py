"""gRPC's own layer, with methods that need no model: any bytes get an answer or a clean close."""

import asyncio
import gzip
import struct
import tracemalloc
import zlib
from collections import defaultdict
from functools import partial

import ngh2
import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline.gateway.grpc import http2, rpc, uploads
from batchline.gateway.grpc.framing import Code, status_headers
from batchline.gateway.grpc.http2 import IDLE_S, STALL_S, WINDOW_BYTES, Http2Connection
from batchline.gateway.grpc.rpc import Peer, Rpc, UnaryRpc
from batchline.gateway.port import _TICK_S, Port
from batchline.processes.open_files import MAX_SILENCE_S
from support import says

LIMIT = 2**23


class Echo(UnaryRpc):
    def on_request(self, message):
        self.send([bytes(message)], is_last=True)


class EchoEach(Rpc):
    def on_message(self, message):
        self.send([bytes(message)])
        if not self.has_room():
            self.pause()

    def drained(self):
        self.resume()

    def on_last_message(self):
        self.finish()


class Never(UnaryRpc):
    def on_request(self, message):
        self.peer.waiting.add(self)

    def on_over(self):
        self.peer.waiting.discard(self)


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
        self.peer = Peer(connection, LIMIT)
        self.peer.waiting = set()
        return self._open

    def _open(self, stream_id, headers):
        metadata = dict(headers)
        call = METHODS.get(metadata.get(b":path"), Echo)(self.peer, stream_id)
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

    def feed(self, data):
        """Give the server these bytes, and let it do all that it can."""

        async def deliver():
            size = len(buffer := self.connection.get_buffer(-1))
            for start in range(0, len(data), size):
                if not self.is_closed:
                    piece = data[start : start + size]
                    buffer[: len(piece)] = piece
                    self.connection.buffer_updated(len(piece))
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


MESSAGES = st.lists(st.binary(max_size=30) | st.just(bytes(range(256)) * 9), max_size=4)
CUTS = st.lists(st.integers(0, 400) | st.integers(0, 9000), max_size=6).map(sorted)


def pieces(data, cuts):
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def conversation(wire, messages, cuts, is_compressed):
    """A stream of the messages in frames that end at the cuts, with a call for each beside it."""
    bodies = [
        framed(gzip.compress(m, mtime=0), 1) if is_compressed else framed(m) for m in messages
    ]
    ids = [wire.call("/each", is_last=False, grpc_encoding="gzip", grpc_timeout="9H")]
    ids += [wire.call("/echo", body, grpc_encoding="gzip") for body in bodies]
    sent = b""
    for piece in pieces(b"".join(bodies), cuts):
        wire.client.send_data(ids[0], piece)
        sent += wire.client.data_to_send()
    wire.client.end_stream(ids[0])
    return ids, sent + wire.client.data_to_send()


@settings(max_examples=150)
@given(MESSAGES, CUTS, CUTS, st.booleans())
def test_answers_do_not_depend_on_how_frames_and_reads_are_split(
    loop, messages, frame_cuts, read_cuts, is_compressed
):
    wire = Wire(loop)
    ids, sent = conversation(wire, messages, frame_cuts, is_compressed)
    for piece in pieces(sent, read_cuts):
        wire.feed(piece)
    wire.settle()
    expected = list(map(framed, messages))
    assert [wire.replies[each].data for each in ids] == [b"".join(expected), *expected]
    assert {(wire.replies[each].code, wire.replies[each].is_closed) for each in ids} == {(0, True)}
    assert wire.peer.uploads.total == 0
    wire.close()


@settings(max_examples=300)
@given(MESSAGES, CUTS, st.booleans(), st.data())
def test_a_connection_that_is_cut_or_altered_ends_cleanly(
    loop, messages, cuts, is_compressed, data
):
    wire = Wire(loop)
    sent = bytearray(conversation(wire, messages, cuts, is_compressed)[1])
    places = st.integers(0, min(len(sent), 400) - 1)
    for place, byte in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=3)):
        sent[place] = byte
    wire.feed(sent[: data.draw(st.none() | places)])
    assert b"its log has the cause" not in wire.written
    calls = list(wire.connection._streams.values())
    wire.close()
    wire.feed(b"")
    assert all(call.is_over for call in calls)
    assert (wire.peer.uploads.total, wire.port._connections) == (0, set())


@settings(max_examples=300)
@given(MESSAGES, st.sampled_from(["identity", "gzip", "deflate"]), st.data())
def test_messages_that_are_cut_or_altered_get_a_status(loop, messages, coding, data):
    squeeze = {"identity": bytes, "gzip": partial(gzip.compress, mtime=0), "deflate": zlib.compress}
    whole = b"".join(framed(squeeze[coding](m), coding != "identity") for m in [b"1", *messages])
    body, places = bytearray(whole), st.integers(0, len(whole) - 1)
    for place, byte in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=2)):
        body[place] = byte
    body = body[: data.draw(st.none() | places)]
    wire = Wire(loop)
    reply = wire.ask("/each", body, grpc_encoding=coding)
    if reply.code != Code.OK:
        assert body != whole
        assert "its log" not in reply.details
    elif coding == "identity":
        assert reply.data == body
    assert wire.ask("/echo", framed(b"next")).data == framed(b"next")
    wire.close()


@pytest.mark.parametrize(
    ("body", "metadata", "code", "words"),
    [
        (b"", {}, Code.INTERNAL, "none came"),
        (framed(b"") * 2, {}, Code.INTERNAL, "a second came"),
        (framed(b"abc")[:-1], {}, Code.INTERNAL, "middle of a message"),
        (framed(b"abc", 7), {}, Code.INTERNAL, "not 7"),
        (framed(b"abc", 1), {}, Code.INTERNAL, "no grpc-encoding"),
        (framed(b"abc", 1), {"grpc_encoding": "gzip"}, Code.INVALID_ARGUMENT, "not valid gzip"),
        (framed(b"abc", 1), {"grpc_encoding": "zstd"}, Code.UNIMPLEMENTED, "zstd"),
        (framed(b""), {"grpc_timeout": "5"}, Code.INTERNAL, "grpc-timeout"),
        (framed(b""), {"grpc_timeout": "-5S"}, Code.INTERNAL, "grpc-timeout"),
    ],
)
def test_a_malformed_call_is_told_its_fault(wire, body, metadata, code, words):
    reply = wire.ask("/never", body, **metadata)
    assert (reply.code, wire.peer.waiting) == (code, set())
    says(reply.details, words)


def test_a_bug_ends_only_its_own_call(wire, caplog):
    says(wire.ask("/broken", framed(b"")).details, "its log has the cause")
    says(caplog.text, "a bug")
    assert wire.ask("/echo", framed(b"")).code == Code.OK


def test_any_text_stays_text_in_a_status():
    [_, (_, value)] = status_headers(Code.INTERNAL, " 5%\r\nx: é\ud800 ")
    assert value == b"5%25%0D%0Ax: %C3%A9?"


def test_a_deadline_ends_a_call_whose_client_does_not(wire):
    stream_id = wire.call("/never", framed(b""), grpc_timeout="1m")
    while not wire.replies[stream_id].is_closed:
        wire.settle()
    assert (wire.replies[stream_id].code, wire.peer.waiting) == (Code.DEADLINE_EXCEEDED, set())


def test_a_message_over_the_limit_is_refused_by_its_prefix_and_a_bomb_gets_no_memory(wire):
    reply = wire.ask("/echo", struct.pack(">BI", 0, LIMIT + 1), is_last=False)
    assert reply.code == Code.RESOURCE_EXHAUSTED
    bomb = framed(gzip.compress(bytes(2 * LIMIT), 1), 1)
    tracemalloc.start()
    reply = wire.ask("/echo", bomb, grpc_encoding="gzip")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    says(reply.details, "expands to", "--max-request-bytes")
    assert peak < LIMIT / 2
    assert len(wire.ask("/echo", framed(bytes(LIMIT))).data) == LIMIT + 5


def test_the_answers_of_one_turn_are_one_write(wire):
    ids, wire.writes = [wire.call("/echo", framed(b"x")) for _ in range(64)], 0
    wire.settle()
    assert ({wire.replies[each].code for each in ids}, wire.writes) == ({Code.OK}, 1)


def test_any_number_of_resets_cancel_their_calls_and_leave_the_connection_open(wire):
    for _ in range(3):
        ids = [wire.call("/never", framed(b"")) for _ in range(1000)]
        wire.settle()
        assert len(wire.peer.waiting) == 1000
        for each in ids:
            wire.client.reset_stream(each)
        wire.settle()
        assert not wire.peer.waiting
    assert wire.ask("/echo", framed(b"")).code == Code.OK
    assert not wire.goaways


def test_metadata_is_taken_up_to_its_limit(wire):
    assert wire.ask("/echo", framed(b""), note="x" * 60_000).code == Code.OK
    wire.ask("/echo", framed(b""), **{f"n{number}": "x" * 20 for number in range(1200)})
    assert wire.is_closed


def test_a_stream_whose_answers_are_not_read_is_held_back_and_its_neighbours_are_not(wire):
    body = framed(bytes(2**16)) * 100
    wire.unread.add(stream_id := wire.call("/each", body))
    wire.settle()
    assert wire.connection.unsent() + wire.peer.uploads.total < 3 * WINDOW_BYTES
    assert wire.ask("/echo", framed(b"")).code == Code.OK
    wire.pass_time(3 * STALL_S)

    wire.unread.clear()
    wire.client.acknowledge_received_data(len(wire.replies[stream_id].data), stream_id)
    wire.settle()
    assert (wire.replies[stream_id].code, wire.replies[stream_id].data == body) == (Code.OK, True)


def test_large_messages_take_turns_once_they_crowd_their_connection(wire, monkeypatch):
    monkeypatch.setattr(uploads, "CROWDED_BYTES", WINDOW_BYTES)
    body = framed(bytes(LIMIT))
    first = wire.call("/never", body[: 2 * WINDOW_BYTES], is_last=False)
    wire.settle()
    for _ in range(3):
        wire.call("/never", body)
    wire.settle()
    assert wire.client.queued_body_size() > 3 * (LIMIT - 2 * WINDOW_BYTES)
    assert wire.ask("/echo", framed(b"")).code == Code.OK
    wire.client.send_data(first, body[2 * WINDOW_BYTES :], end_stream=True)
    wire.settle()
    assert (len(wire.peer.waiting), wire.peer.uploads.total) == (4, 0)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3), st.booleans()), max_size=20))
def test_however_crowded_a_connection_is_some_message_can_go_on(changes):
    held, states = set(), {}
    crowd = uploads.Uploads(lambda each, is_held: (held.add if is_held else held.remove)(each))
    for stream_id, halves, is_busy in changes:
        states[stream_id] = size, _ = halves * uploads.CROWDED_BYTES // 2, is_busy
        crowd.update(stream_id, size, is_busy)
        busy = {each for each, (size, is_busy) in states.items() if size and is_busy}
        wanting = {each for each, (size, _) in states.items() if size} - busy
        assert crowd.total == sum(size for size, _ in states.values())
        if crowd.total <= uploads.CROWDED_BYTES:
            assert held == busy
        elif wanting:
            assert busy <= held < busy | wanting


def test_a_connection_has_a_bounded_backlog_in_each_direction(wire, monkeypatch):
    monkeypatch.setattr(rpc, "MAX_BACKLOG_BYTES", 2**20)
    body = framed(bytes(2**18))
    wire.unread.update(ids := [wire.call("/echo", body) for _ in range(9)])
    wire.settle()
    says(wire.replies[ids[-1]].details, "answers that its client has not read")
    assert wire.connection.unsent() < 2**20 + len(body)
    replies = [wire.ask("/never", body[:-1], is_last=False) for _ in range(9)]
    assert (replies[0].code, replies[-1].code) == (None, Code.RESOURCE_EXHAUSTED)
    says(replies[-1].details, "unfinished messages")


def test_a_request_may_come_slowly_and_a_stream_may_rest_but_neither_may_stop_halfway(wire):
    body = framed(b"slow")
    slow = wire.call("/echo", is_last=False)
    resting = wire.ask("/each", body, is_last=False)
    waiting = wire.ask("/never", body)
    stalled = [wire.ask(*call, is_last=False) for call in (["/echo"], ["/each", body[:-1]])]
    for byte in body:
        wire.pass_time(STALL_S - 1)
        wire.client.send_data(slow, bytes([byte]))
        wire.settle()
    assert (wire.replies[slow].data, resting.code, waiting.code) == (body, None, None)
    assert [(reply.code, reply.is_closed) for reply in stalled] == [(Code.CANCELLED, True)] * 2


def test_a_request_may_wait_for_its_turn_while_others_fill_the_link(wire):
    last = wire.ask("/echo", is_last=False)
    for _ in range(4):
        wire.ask("/never", framed(bytes(2**17)))
        wire.pass_time(STALL_S)
    wire.settle()
    assert last.code is None
    for _ in range(3):
        wire.client.ping()
        wire.pass_time(STALL_S)
        wire.settle()
    assert last.code == Code.CANCELLED


def test_a_peer_that_reads_nothing_is_read_no_further_and_then_closed(wire):
    wire.call("/echo", framed(b""))
    wire.feed(wire.client.data_to_send())
    wire.is_full = True
    wire.connection.pause_writing()
    for _ in range(3):
        wire.call("/never", framed(bytes(WINDOW_BYTES // 2)))
    wire.feed(wire.client.data_to_send())
    assert (wire.is_paused, wire.is_closed, len(wire.peer.waiting)) == (True, False, 3)
    wire.pass_time(2 * STALL_S + 2)
    assert (wire.is_closed, wire.peer.waiting) == (True, set())


def test_a_connection_that_never_greets_and_one_that_is_idle_are_closed(loop, wire):
    silent = Wire(loop)
    silent.feed(silent.client.data_to_send()[:20])
    silent.pass_time(MAX_SILENCE_S + 1)
    assert silent.is_closed

    wire.pass_time(IDLE_S - 1)
    assert wire.ask("/echo", framed(b"")).code == Code.OK
    wire.pass_time(IDLE_S - 1)
    wire.settle()
    assert not wire.goaways
    for _ in range(3):
        wire.pass_time(STALL_S)
    assert wire.is_closed
    assert wire.hear()
    assert wire.goaways


def test_a_stop_answers_a_call_that_crossed_its_goaway_and_waits_for_it(wire):
    stream_id = wire.call("/never", framed(b""))
    crossing = wire.client.data_to_send()
    wire.connection.wind_down()
    wire.feed(b"")
    wire.feed(crossing)
    wire.settle()
    wire.pass_time(5 * http2._FAREWELL_S)
    assert (wire.goaways, wire.has_eof) == ([2**31 - 1, stream_id], False)
    [call] = wire.peer.waiting
    call.send([b"late"], is_last=True)
    wire.settle()
    assert (wire.replies[stream_id].data, wire.has_eof) == (framed(b"late"), True)
    wire.pass_time(2 * http2._FAREWELL_S)
    assert wire.is_closed
