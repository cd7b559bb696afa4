"""An HTTP/1.1 connection's limits on time and memory, and how it ends when the gateway stops."""

import asyncio
import gc
import tracemalloc

import pytest

from batchline.gateway.http import connection, reader
from support.http_wire import GET, LIMIT, connector, post
from support.http_wire import loop as loop
from support.http_wire import peer as peer


def test_a_head_has_its_time_in_all_and_a_body_its_time_for_each_piece(loop):
    connect = connector(loop)
    peer = connect().send(GET).wait(60)
    for byte in GET[:9]:
        assert not peer.send(bytes([byte])).wait(1).has_eof
    assert peer.send(b"H").wait(2).statuses() == [200, 408]

    peer = connect().send(post(b"", "Content-Length: 3"))
    for byte in (b"a", b"b", b"c"):
        peer.wait(connection.BODY_PAUSE_S - 1).send(byte)
    assert peer.answers()[0].body == b"abc"


@pytest.mark.parametrize(
    ("reads", "more", "statuses", "is_paused"),
    [
        (99, [b"0\r\n\r\n"], [200], False),
        (99, [], [408], False),
        (99, [b"nonsense\r\n"], [400], False),
        (99, [b"%x\r\n%s\r\n" % (LIMIT, bytes(LIMIT))] * 2, [413], False),
        (1, [b"%x\r\n" % LIMIT, bytes(LIMIT)], [], True),
    ],
    ids=["whole", "paused", "garbled", "too large", "held back by its route"],
)
def test_an_upload_is_read_at_its_routes_pace_and_within_the_limits(
    peer, reads, more, statuses, is_paused
):
    peer.room = LIMIT  # So that `send` does not wait for the route to end.
    head = b"POST /upload?%d HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" % reads
    peer.send(head, b"1\r\na\r\n").send(*more)
    if not peer.has_eof:
        peer.wait(connection.BODY_PAUSE_S + 1)
    assert (peer.statuses(), peer.has_eof, peer.is_paused) == (statuses, not is_paused, is_paused)
    peer.close()
    peer.room = float("inf")
    peer.send()


def test_a_connection_may_rest_for_an_hour_and_await_its_answer_for_ever(loop):
    connect = connector(loop)
    silent, used = connect(), connect().send(GET)
    waiting = connect().send(b"GET /never HTTP/1.1\r\n\r\n")
    assert (silent.wait(connection.HEAD_S + 1).is_closed, silent.received) == (True, b"")
    assert not used.wait(connection.IDLE_S - 60).has_eof
    assert (used.wait(60).is_closed, used.statuses(), waiting.has_eof) == (True, [200], False)


def test_a_connection_beyond_the_limit_is_told_so(loop, monkeypatch):
    monkeypatch.setattr("batchline.gateway.port.MAX_CONNECTIONS", 2)
    connect = connector(loop)
    first, _, third = connect(), connect(), connect()
    assert (first.send(GET).statuses(), third.send(GET).statuses()) == ([200], [503])
    first.close()
    third.close()
    first.send()
    assert connect().send(GET).statuses() == [200]


def test_a_client_that_does_not_read_is_not_read_from_and_loses_nothing(peer):
    peer.room, sent, request = 1000, 0, post(b"a" * 900)
    while not peer.is_paused:
        peer.send(request * 20)
        sent += 20
    assert sent * len(request) < 2**19
    assert len(peer.answers()) == 2
    peer.room = float("inf")
    peer.protocol.resume_writing()
    assert (len(peer.send().answers()), peer.is_paused) == (sent, False)


def test_events_wait_for_a_client_that_is_behind(peer):
    peer.room = 1000
    assert len(peer.send(b"GET /events?500 HTTP/1.1\r\n\r\n").received) < 1100
    peer.room = float("inf")
    peer.protocol.resume_writing()
    assert peer.send().answers()[0].body.count(b"data") == 500


def test_a_body_in_tiny_chunks_takes_little_more_memory_than_it_has_bytes(peer):
    chunks = b"2\r\nab\r\n" * 1000
    peer.send(post(b"", "Transfer-Encoding: chunked"))
    tracemalloc.start()
    try:
        peer.send(*[chunks] * 20)
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    # The process's other threads allocate too, so only what the HTTP code holds is counted.
    ours = snapshot.filter_traces([tracemalloc.Filter(True, "*/gateway/http/*")])
    assert 40_000 <= sum(trace.size for trace in ours.traces) < 2 * 40_000
    assert peer.send(b"0\r\n\r\n").answers()[0].body == b"ab" * 20_000


def test_a_chunk_of_line_feeds_is_parsed_in_a_few_steps(peer, monkeypatch):
    steps = []
    monkeypatch.setattr(reader, "feed_parser", lambda p, data: steps.append(p.feed_data(data)))
    body = b"\n" * 0x1000
    peer.send(post(b"1000\r\n", "Transfer-Encoding: chunked"), body + b"\r\n0\r\n\r\n")
    assert (peer.answers()[0].body, len(steps) < 10) == (body, True)


@pytest.mark.parametrize(
    ("start", "header", "path"),
    [
        (b"fffff\r\n", "Transfer-Encoding: chunked", "/now"),
        (b"", "Content-Encoding: gzip", "/now"),
        (b"", "Accept: */*", "/failing"),
    ],
)
def test_a_request_that_is_cut_or_fails_is_freed_with_no_collection(loop, start, header, path):
    connect, request = connector(loop), post(start + bytes(LIMIT // 2), header, path=path)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(8):
            peer = connect().send(request)
            peer.close()
            peer.send().protocol = None
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 2 * LIMIT


def test_a_port_that_drains_answers_the_requests_that_have_begun_and_no_others(loop):
    connect = connector(loop)
    idle, in_head, in_body = connect().send(GET).wait(1), connect().send(GET[:5]), connect()
    in_body.send(post(b"a", "Content-Length: 2"))

    async def drain():
        draining = asyncio.create_task(idle._port.drain())
        await asyncio.sleep(0)
        assert [peer.is_closed for peer in (idle, in_head, in_body)] == [True, False, False]
        in_head.protocol.data_received(GET[5:])
        in_body.protocol.data_received(b"b" + GET)
        in_body.close()
        await draining

    loop.run_until_complete(drain())
    for each in (in_head, in_body):
        assert [(a.status, a.headers["Connection"]) for a in each.answers()] == [(200, "close")]


def test_a_stop_waits_a_moment_for_a_connection_that_is_new_or_busy(loop):
    connect = connector(loop)
    new, busy, silent = connect(), connect().send(GET), connect()
    for each in (new, busy, silent):
        each.protocol.wind_down()
    for each in (new, busy):
        last = each.send(GET).answers()[-1]
        assert (last.status, last.headers["Connection"], each.is_closed) == (200, "close", True)
    assert silent.wait(2 * connection.LAST_CALL_S).is_closed
