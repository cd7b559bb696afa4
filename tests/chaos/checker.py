"""Judges a run from the callers' notes and from Redis's own log of every write.

The log is what shows a second answer, which a client would drop in silence.
"""

import re
from collections import Counter, defaultdict

import hiredis
import msgpack

_DESTINATION = re.compile(rb"\{\w+:(\w+):0\}:(inbox|stream|job):")
KINDS = ("lost", "answered twice", "wrong", "forbidden error")


def check(calls, redis_directory):
    """The calls that broke a promise, by how; and how many ended as promise 2 allows."""
    published = _published(redis_directory)
    found, excused = {kind: [] for kind in KINDS}, 0
    totals, broken = Counter(), set()
    for call in calls:
        responses = published[call.model, call.id]
        finals = sum(final for _, final in responses)
        indexes = [index for index, _ in responses]
        expected = _expected(call, totals)
        is_whole = call.ending == "ok"
        if finals > 1 or len(set(indexes)) < len(indexes):
            found["answered twice"].append(call)
        elif call.ending is None or (is_whole and not finals):
            found["lost"].append(call)
        elif (
            indexes != list(range(len(indexes)))
            or call.values != (expected if is_whole else expected[: len(call.values)])
            or (is_whole and call.sequence in broken)
        ):
            found["wrong"].append(call)
        elif not is_whole:
            is_stream_cut = call.model in ("count", "counted") and call.values
            if (
                finals
                and call.ending.startswith("UNAVAILABLE")
                and (is_stream_cut or call.sequence)
            ):
                excused += 1
            else:
                found["forbidden error"].append(call)
        if call.sequence and not is_whole:
            broken.add(call.sequence)
    return found, excused


def _expected(call, totals):
    def affine(value):
        return 3 * value + 1

    x = call.x[0]
    if call.sequence:
        x = affine(x) if call.model == "folded" else x
        totals[call.sequence] = (totals[call.sequence] * 31 + x) % 1_000_003
        return [totals[call.sequence]]
    if call.model in ("count", "counted"):
        values = range(x, x + call.x[1])
        return list(map(affine, values) if call.model == "counted" else values)
    return [affine(affine(x)) if call.model == "twice" else affine(x)]


def _published(directory):
    """For each model and request id, the index and final flag of every response, in order."""
    published = defaultdict(list)
    for command, key, *rest in (c for c in _commands(directory) if len(c) > 3):
        if command.upper() in (b"XADD", b"HSET") and (place := _DESTINATION.match(key)):
            fields = rest[len(rest) % 2 :]
            for name, value in zip(fields[::2], fields[1::2], strict=True):
                if name.isdigit() or name == b"response":
                    response = msgpack.unpackb(value)
                    published[place[1].decode(), response["id"]].append(
                        (response["index"], response["final"])
                    )
    return published


def _commands(directory):
    for path in sorted(directory.glob("appendonlydir/*.incr.aof")):
        reader = hiredis.Reader()
        with path.open("rb") as log:
            while piece := log.read(2**20):
                reader.feed(piece)
                yield from iter(reader.gets, False)
