"""The spans of traced requests, on their way to `batchline trace` and to OpenTelemetry."""

import contextlib
import socket
from collections.abc import Iterator, Sequence

import redis

from ...core import wire
from ...core.tracing import Span
from .. import lua
from ..connection.client import RedisClient, as_dict

HOST = socket.gethostname()

_RECORD = lua.Script("record_spans")
#: The consumer group of the processes that export spans to OpenTelemetry.
_EXPORTERS = "exporters"
_SPANS_PER_READ = 1000


def record_spans(broker: RedisClient, spans: Sequence[Span], *, with_tensors: bool = False) -> None:
    """The spans are dropped if Redis fails or is full: tracing must never hold work up."""
    key = broker.registry_keys.spans(spans[0].trace_id if with_tensors else None)
    payloads = [p for p in map(wire.pack, spans) if len(p) <= wire.MAX_MESSAGE_BYTES]
    with contextlib.suppress(redis.RedisError):
        broker.run(_RECORD, (key,), payloads)


def read_trace(broker: RedisClient, trace_id: str, *, with_tensors: bool) -> Iterator[Span]:
    key = broker.registry_keys.spans(trace_id if with_tensors else None)
    count = 1 if with_tensors else _SPANS_PER_READ  # A span with tensors may be very large.
    position = b"-"
    while entries := broker.call("XRANGE", key, position, "+", "COUNT", count):
        position = b"(" + entries[-1][0]  # XRANGE's way to say "after this id".
        yield from (span for span in _spans(entries) if span.trace_id == trace_id)


def forget_tensors(broker: RedisClient, trace_id: str) -> None:
    broker.call("DEL", broker.registry_keys.spans(trace_id))


def has_exporter(broker: RedisClient) -> bool:
    """Whether any process has taken spans since their stream last expired."""
    key = broker.registry_keys.spans()
    return bool(broker.call("EXISTS", key) and broker.call("XINFO", "GROUPS", key))


def take_spans(broker: RedisClient, block_ms: int) -> list[Span]:
    """Each span goes to one of the processes that export, at most once."""
    key = broker.registry_keys.spans()
    read = ("GROUP", _EXPORTERS, "any", "COUNT", _SPANS_PER_READ, "BLOCK", block_ms, "NOACK")
    try:
        reply = broker.call("XREADGROUP", *read, "STREAMS", key, ">")
    except redis.ResponseError:  # The stream is new, or has expired.
        with contextlib.suppress(redis.ResponseError):
            broker.call("XGROUP", "CREATE", key, _EXPORTERS, "0", "MKSTREAM")
        reply = broker.call("XREADGROUP", *read, "STREAMS", key, ">")
    return _spans(reply[0][1]) if reply else []


def _spans(entries: list[tuple[bytes, list[bytes]]]) -> list[Span]:
    # A later release may add fields.
    records = (wire.unpack(as_dict(fields)[b"span"]) for _, fields in entries)
    return [Span(*record[: len(Span._fields)]) for record in records]
