"""gRPC's own layer, with methods that need no model: any bytes get an answer or a clean close."""

import gzip
import struct
import tracemalloc
import zlib
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline.gateway.grpc.framing import Code, status_headers
from support import says
from support.grpc_wire import LIMIT, Wire, framed
from support.grpc_wire import loop as loop
from support.grpc_wire import wire as wire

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
    assert wire.calls.receive_budget.total == 0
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
    assert (wire.calls.receive_budget.total, wire.port._connections) == (0, set())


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
    assert (reply.code, wire.calls.waiting) == (code, set())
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
    assert (wire.replies[stream_id].code, wire.calls.waiting) == (Code.DEADLINE_EXCEEDED, set())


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
