"""Judges a run from the callers' notes and from Redis's own log of every write.

The log is what shows a second answer, which a client would drop in silence.
"""

import re
from collections import Counter, defaultdict

import hiredis
import msgpack

_DESTINATION = re.compile(rb"\{\w+:(\w+):0\}:(inbox|stream|job):")
_JOB = re.compile(rb"\{\w+:(\w+):0\}:job:(\w+)")
KINDS = ("lost", "answered twice", "wrong", "forbidden error")


def check(calls, redis_directory, fault_times):
    """The calls that broke a promise, by how; and how many ended as promise 2 allows."""
    published, finals_by_key = _published(redis_directory)
    found, excused = {kind: [] for kind in KINDS}, 0
    totals, broken = Counter(), set()
    for call in calls:
        responses = published[call.model, call.id]
        finals = sum(final for _, final, _ in responses)
        indexes = [index for index, _, _ in responses]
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
            # The error must be the one that was published, and right after the last value.
            is_stream = call.model in ("count", "counted") or len(expected) > 1
            is_stream_cut = is_stream and 0 < len(call.values) == len(responses) - 1
            is_sequence_lost = call.sequence in broken or (
                call.sequence and _meets(call, fault_times)
            )
            is_published = responses and responses[-1][2] == "UNAVAILABLE"
            if (
                is_published
                and call.ending.startswith("UNAVAILABLE")
                and (is_stream_cut or is_sequence_lost)
            ):
                excused += 1
            else:
                found["forbidden error"].append(call)
        if call.sequence and not is_whole:
            broken.add(call.sequence)
    # Also the requests that coordinators and models made, which no caller knows of.
    found["answered twice"] = found["answered twice"] or [
        k for k, n in finals_by_key.items() if n > 1
    ]
    return found, excused


def count_forms(redis_directory):
    """How often a run has met each form of entry that is not one request with its bytes."""
    keys = defaultdict(set)
    for command, key, *rest in (c for c in _commands(redis_directory) if len(c) > 3):
        if command.upper() == b"HSET" and key.endswith(b":settled"):
            keys["shared entries settled in parts"].add(rest[0])
        elif command.upper() == b"XADD" and b":queue" in key and b"request" in rest:
            request = msgpack.unpackb(rest[rest.index(b"request") + 1])
            again = " taken back" if b"retried" in rest else ""
            is_lent = any(type(data) is msgpack.ExtType for *_, data in request["inputs"].values())
            if members := request.get("members"):
                keys["shared entries" + " by reference" * is_lent + again].add(request["key"])
                keys["requests in shared entries"].update(member[0] for member in members)
            elif is_lent:
                keys["requests by reference" + again].add(request["key"])
            if "receipt" in request:
                keys["requests with a receipt" + again].add(request["key"])
    return Counter({form: len(found) for form, found in keys.items()})


def _meets(call, fault_times):
    return any(call.sent_s < end and call.ended_s > start for start, end in fault_times)


def _expected(call, totals):
    def affine(value):
        return 3 * value + 1

    if call.expected is not None:
        return call.expected
    x = call.x[0]
    if call.sequence:
        x = affine(x) if call.model == "folded" else x
        totals[call.sequence] = (totals[call.sequence] * 31 + x) % 1_000_003
        return [totals[call.sequence]]
    if call.model in ("count", "counted"):
        values = range(x, x + call.x[1])
        return list(map(affine, values) if call.model == "counted" else values)
    return [affine(affine(x)) if call.model in ("twice", "lightly") else affine(x)]


def _published(directory):
    """For each model and request id, each response's index, final flag and error code."""
    published, finals_by_key, ids, failed = defaultdict(list), Counter(), {}, set()
    for command, key, *rest in (c for c in _commands(directory) if len(c) > 1):
        deleted = command.upper() == b"DEL" and _JOB.fullmatch(key)
        if deleted and (job := (deleted[1], deleted[2].decode())) in failed:
            failed.remove(job)  # A failed job that is retried may end once more.
            finals_by_key[job] -= 1
        if command.upper() not in (b"XADD", b"HSET"):
            continue
        place, fields = _DESTINATION.match(key), rest[len(rest) % 2 :]
        for name, value in zip(fields[::2], fields[1::2], strict=True):
            if name == b"request" and b"members" in value:
                members = msgpack.unpackb(value).get("members", ())
                ids |= {member[0]: (*member, "")[1] for member in members}
            elif place and (name.isdigit() or name == b"response"):
                response = msgpack.unpackb(value)
                error = response.get("error", [None])[0]
                # One response may be for several requests that shared an entry.
                shared = {each: ids[each] for each in response.get("keys", ())}
                for its_key, its_id in (shared or {response["key"]: response["id"]}).items():
                    sent = response["index"], response["final"], error
                    published[place[1].decode(), its_id].append(sent)
                    finals_by_key[place[1], its_key] += response["final"]
                    if error:
                        failed.add((place[1], its_key))
    return published, finals_by_key


def _commands(directory):
    for path in sorted(directory.glob("appendonlydir/*.incr.aof")):
        reader = hiredis.Reader()
        with path.open("rb") as log:
            while piece := log.read(2**20):
                reader.feed(piece)
                yield from iter(reader.gets, False)
