"""Heads that differ only in tags and length are parsed once, and each keeps its own values."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline.gateway.access import Access
from batchline.gateway.forwarding import Forwarding
from batchline.gateway.http.bodies import Limits
from batchline.gateway.http.common_heads import common_head
from batchline.gateway.http.heads import MAX_HEADERS, HttpRefusal, parse_head
from batchline.gateway.http.routes import Route, RouteTable

LINES = st.sampled_from(
    [
        b"X-Request-Id: 7",
        b"x-empty:",
        b"CF-Ray: caf\xe9",
        b"traceparent: 00-a-b-01",
        b"Content-Length: 12",
        b"content-length: 0",
        b"Content-Length:3 ",
        b"Transfer-Encoding: chunked",
        b"Connection: close",
        b"Expect: 100-continue",
        b" folded",
    ]
)
ADDED = st.sampled_from([b"\r", b"\n", b"\r\n", b" ", b"\t", b":", b"\0", b"9"]) | st.binary(
    max_size=1
)
CHANGES = st.lists(st.tuples(st.integers(0, 200), st.integers(0, 2), ADDED), max_size=2)


def head_of(*lines):
    return b"\r\n".join([b"POST /m?a=b HTTP/1.1", *lines, b"", b""])


def table(forwarding=None):
    return RouteTable([Route("POST", "/m", print)], Access(), Limits(100, 100), forwarding)


def reading(parse, text):
    """What a connection goes by, or the status of the refusal."""
    try:
        head = parse(text)
    except HttpRefusal as refusal:
        return refusal.status
    return head.method, head.path, head.query, head.body_size, head.keeps_alive, head.is_http_10


@settings(max_examples=1000)
@given(st.lists(LINES, max_size=4), CHANGES)
def test_a_head_is_read_or_refused_as_it_would_be_whole(lines, changes):
    text = head_of(*lines)
    for place, removed, added in changes:
        place %= len(text)
        text = text[:place] + added + text[place + removed :]
    text = (text + b"\r\n\r\n").partition(b"\r\n\r\n")[0] + b"\r\n\r\n"
    assert reading(lambda text: table().target_of(text).head, text) == reading(parse_head, text)


@pytest.mark.parametrize("count", [MAX_HEADERS - 1, MAX_HEADERS, MAX_HEADERS + 1])
def test_tags_count_among_the_headers(count):
    text = head_of(*[b"X-A: a"] * count)
    is_refused = reading(lambda text: table().target_of(text).head, text) == 431
    assert is_refused == (count > MAX_HEADERS)


def test_requests_through_a_proxy_share_a_head_and_keep_their_own_values():
    def tagged(n):
        return head_of(b"X-Request-Id: %d" % n, b"Content-Length: %d" % n, b"TraceParent:t%d " % n)

    assert common_head(tagged(2))[0] == common_head(tagged(30))[0]
    targets = map(table(Forwarding("x-|length")).target_of, [tagged(2), tagged(30), head_of()])
    assert [(t.head.body_size, t.traceparent, t.forwarded) for t in targets] == [
        (2, "t2", {"X-Request-Id": "2", "Content-Length": "2"}),
        (30, "t30", {"X-Request-Id": "30", "Content-Length": "30"}),
        (0, None, {}),
    ]


@pytest.mark.parametrize(("second", "expected"), [(b"a", "a"), (b"b", None)])
def test_a_repeated_traceparent_counts_only_if_it_is_the_same(second, expected):
    text = head_of(b"traceparent: a", b"traceparent: " + second)
    assert table().target_of(text).traceparent == expected
