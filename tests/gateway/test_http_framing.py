"""HTTP/1.1 itself, with routes that need no model: any bytes get an answer or a clean close."""

import gzip
import http.client

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline.gateway.http import connection
from batchline.gateway.http.bodies import would_shrink
from support import says
from support.http_wire import GET, LIMIT, connector, post
from support.http_wire import loop as loop
from support.http_wire import peer as peer


def cut_at(data, places):
    edges = sorted({0, len(data), *(place % (len(data) + 1) for place in places)})
    return [data[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


#: Bodies are made of what framing is made of, so that a reader that slips is misled.
TRAPS = st.sampled_from([b"\r\n", b"\r\n\r\n", b"0\r\n\r\n", b"\n", b"\r", GET, b"x"])
EXTRAS = [
    "Accept-Encoding: gzip, deflate",
    "Connection: keep-alive",
    "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk",
    "Content-Type: application/json",
    "Expect: 100-continue",
    "Inference-Header-Content-Length: 0",
    "X-Empty:",
]
PLACES = st.lists(st.integers(0, 2000), max_size=12) | st.just(range(2000))


@st.composite
def requests(draw):
    """A sound request, and its body."""
    body = b"".join(draw(st.lists(TRAPS | st.binary(max_size=5), max_size=5)))
    headers, framed = draw(st.lists(st.sampled_from(EXTRAS), max_size=3)), body
    if draw(st.booleans()):
        extension = draw(st.sampled_from([b"", b";a=b"]))
        chunks = cut_at(body, draw(st.lists(st.integers(0, 50), max_size=3)))
        framed = b"".join(b"%X%s\r\n%s\r\n" % (len(chunk), extension, chunk) for chunk in chunks)
        framed += b"0\r\n" + draw(st.sampled_from([b"", b"Trailing: t\r\n"])) + b"\r\n"
        headers.append("Transfer-Encoding: chunked")
    request = post(framed, *headers, path=draw(st.sampled_from(["/now", "/later"])))
    return draw(st.sampled_from([b"", b"", b"\r\n"])) + request, body


PIPELINES = st.lists(requests(), min_size=1, max_size=3)


@settings(max_examples=100)
@given(PIPELINES, PLACES)
def test_requests_are_answered_in_order_however_they_are_split(loop, pipeline, places):
    peer = connector(loop)().send(*cut_at(b"".join(sent for sent, _ in pipeline), places))
    assert [(a.status, a.body) for a in peer.answers()] == [(200, body) for _, body in pipeline]
    assert not peer.has_eof


@settings(max_examples=50)
@given(requests(), requests(), st.integers(3, 10**6))
def test_a_request_that_is_cut_short_is_never_run(loop, whole, cut, place):
    sent = whole[0] + cut[0][: 3 + place % (len(cut[0]) - 3)]
    peer = connector(loop)().send(sent)
    assert peer.statuses() == [200]
    assert peer.wait(connection.BODY_PAUSE_S + 1).statuses() == [200, 408]
    assert peer.has_eof


CHANGES = st.lists(
    st.tuples(st.integers(0, 2000), st.integers(0, 3), TRAPS | st.binary(max_size=3)),
    min_size=1,
    max_size=3,
)


@settings(max_examples=150)
@given(PIPELINES, CHANGES, PLACES)
def test_altered_bytes_get_the_same_answers_however_they_are_split(loop, pipeline, changes, places):
    sent, connect = b"".join(sent for sent, _ in pipeline), connector(loop)
    for place, removed, added in changes:
        place %= len(sent)
        sent = sent[:place] + added + sent[place + removed :]
    whole, split = connect().send(sent), connect().send(*cut_at(sent, places))
    assert set(whole.statuses()) <= {200, 400, 404, 405, 413, 417, 505}
    assert whole.statuses() == split.statuses()
    served = [[a.body for a in peer.answers() if a.status == 200] for peer in (whole, split)]
    assert served[0] == served[1]
    split.protocol.time_out()
    assert split.has_eof


FAULTY_HEADS = {
    "two lengths": (post(b"a", "Content-Length: 1", "Content-Length: 2"), 400, "Content-Length"),
    "signed length": (post(b"a", "Content-Length: +1"), 400, "Content-Length"),
    "endless length": (post(b"a", f"Content-Length: {'9' * 5000}"), 400, "Content-Length"),
    "length and chunks": (
        post(b"0\r\n\r\n", "Content-Length: 5", "Transfer-Encoding: chunked"),
        400,
        "Content-Length",
    ),
    "other framing": (post(b"", "Transfer-Encoding: gzip, chunked"), 400, "must be chunked"),
    "chunk size": (post(b"z\r\n", "Transfer-Encoding: chunked"), 400, "chunk size"),
    "folded": (post(b"", "A: b\r\n c"), 400, "not valid HTTP"),
    "bare line feeds": (b"GET /now HTTP/1.1\nHost: h\n\n", 400, "not valid HTTP"),
    "TLS": (b"\x16\x03\x01\x02\x00", 400, "not valid HTTP"),
    "HTTP/2": (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505, "HTTP/1.1"),
    "HTTP/0.9": (b"GET /now\r\n\r\n", 505, "HTTP/0.9"),
    "expectation": (post(b"", "Expect: more"), 417, "'more'"),
    "long": (post(b"", f"A: {'a' * 2**16}"), 431, "65536 bytes"),
    "many": (post(b"", *(f"A{n}: a" for n in range(256))), 431, "256 headers"),
}


@pytest.mark.parametrize("case", FAULTY_HEADS)
def test_what_cannot_be_framed_is_told_why_and_nothing_after_it_is_read(peer, case):
    sent, status, words = FAULTY_HEADS[case]
    [answer] = peer.send(sent).send(GET).answers()
    assert (answer.status, answer.headers["Connection"]) == (status, "close")
    says(answer.body.decode(), words)
    assert (peer.has_eof, peer.is_closed) == (True, False)  # The client may still be sending.
    assert peer.wait(connection.HEAD_S + 0.5).is_closed


@pytest.mark.parametrize(
    "sent",
    [
        post(b"a", f"A: {'a' * 65_000}"),
        post(b"a", f"Content-Length: {'0' * 5000}1"),
        post(b"a", *["Content-Type: text/plain", "Inference-Header-Content-Length: 1"] * 2),
        post(b"a", "Content-Length: 1 ", "Name: caf\xe9"),
        post(b"a", path="http://h:1/now?a=b"),
        post(gzip.compress(b"a"), "Content-Encoding: GZIP", path="/later"),
    ],
    ids=["long", "zeros", "repeated", "spaces", "whole URL", "compressed"],
)
def test_an_unusual_request_is_served(peer, sent):
    assert [answer.body for answer in peer.send(sent, sent).answers()] == [b"a", b"a"]


def test_a_client_that_expects_to_continue_is_told_to_unless_its_body_is_too_large(peer):
    peer.send(post(b"", "Expect: 100-Continue", "Content-Length: 2"))
    assert peer.received == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert peer.send(b"a", b"b").answers()[0].body == b"ab"
    peer.send(post(b"", "Expect: 100-continue", f"Content-Length: {LIMIT + 1}"))
    assert (peer.received.count(b"Continue"), peer.statuses()) == (1, [200, 413])
    assert peer.has_eof


def test_http_10_closes_unless_asked_not_to_and_gets_events_without_chunks(peer, loop):
    [kept] = peer.send(post(b"a", "Connection: keep-alive", version="1.0")).answers()
    assert (kept.headers["Connection"], peer.has_eof) == ("keep-alive", False)
    assert peer.send(post(b"a", version="1.0")).is_closed
    peer = connector(loop)().send(b"GET /events?2 HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    assert peer.received.endswith(b"Connection: close\r\n\r\ndata: 0\n\ndata: 1\n\n")
    assert peer.is_closed


@pytest.mark.parametrize(
    ("version", "options", "stays_open"),
    [("1.1", "close", False), ("1.1", "TE, Close", False), ("1.0", "Keep-Alive", True)],
)
def test_the_connection_header_counts_with_no_body_too(peer, version, options, stays_open):
    peer.send(f"GET /hello HTTP/{version}\r\nConnection: {options}\r\n\r\n".encode())
    assert (peer.statuses(), not peer.is_closed) == ([200], stays_open)


def test_a_connection_goes_on_after_events_but_a_stream_that_breaks_is_not_whole(peer, caplog):
    streamed, after = peer.send(b"GET /events?2 HTTP/1.1\r\n\r\n" + GET).answers()
    assert (streamed.body, after.status) == (b"data: 0\n\ndata: 1\n\n", 200)
    with pytest.raises(http.client.IncompleteRead):
        peer.send(b"GET /broken HTTP/1.1\r\n\r\n").answers()
    assert peer.is_closed
    assert "a bug" in caplog.text


def test_head_gets_no_body_and_a_wrong_method_gets_the_right_ones(peer):
    [answer] = peer.send(b"HEAD /hello HTTP/1.1\r\n\r\n").answers("HEAD")
    assert (answer.status, answer.headers["Allow"]) == (405, "GET")
    assert int(answer.headers["Content-Length"]) > 0


def test_a_caller_without_the_token_cannot_make_the_gateway_hold_a_large_body(loop):
    peer = connector(loop, token="t")()
    peer.send(post(b"small"), post(b"a", "Authorization: Bearer t"), post(b"a", path="/none"))
    assert (peer.statuses(), peer.has_eof) == ([401, 200, 401], False)
    peer.send(post(b"", f"Content-Length: {LIMIT}"))
    assert (peer.statuses()[3:], peer.has_eof) == ([401], True)
    peer = connector(loop, token="t")().send(post(b"", f"Content-Length: {LIMIT}", path="/probe"))
    assert (peer.statuses(), peer.has_eof) == ([200], True)


@pytest.mark.parametrize(("size", "coding"), [(1000, None), (2000, "gzip"), (LIMIT, "gzip")])
def test_only_an_answer_that_would_gain_is_compressed(peer, size, coding):
    [answer] = peer.send(post(b"a" * size, "Accept-Encoding: gzip, deflate")).answers()
    assert answer.headers["Content-Encoding"] == coding
    assert (gzip.decompress(answer.body) if coding else answer.body) == b"a" * size


@pytest.mark.parametrize(("zeros", "coding"), [(0, None), (25_000, "gzip")])
def test_a_large_answer_that_would_hardly_shrink_is_sent_as_it_is(peer, zeros, coding):
    floats = np.random.default_rng(0).random(50_000, np.float32)
    floats[len(floats) - zeros :] = 0
    [answer] = peer.send(post(floats.tobytes(), "Accept-Encoding: gzip")).answers()
    assert answer.headers["Content-Encoding"] == coding
    assert (gzip.decompress(answer.body) if coding else answer.body) == floats.tobytes()


def test_every_tensor_of_an_answer_counts_in_whether_it_would_shrink():
    floats = np.random.default_rng(0).random(25_000, np.float32).tobytes()
    assert would_shrink([floats, *[bytes(90_000)] * 10])
    assert not would_shrink([floats[at : at + 12_000] for at in range(0, 96_000, 12_000)])
