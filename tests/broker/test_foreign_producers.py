"""Any Redis client may write to a queue, so workers and coordinators trust nothing in it."""

import os

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import eventually, says
from support.models import ensemble, model, step
from support.probe import probe

MODELS = {
    "m": probe((1, 2), version_policy={"all": {}}, dynamic_batching={}),
    "plain": model(),
    "s": model(max_batch_size=1, sequence_batching={}),
    "e": ensemble(step("plain", "X", "Y")),
}
SEVEN = ["INT32", [1, 1], b"\x07\0\0\0"]


def call(served, name, entry=(), **fields):
    """As docs/wire-format.md describes it, with none of our own code."""
    tag, inbox = f"{{{served.namespace}:{name}:0}}", os.urandom(4).hex()
    request = {"v": 1, "key": inbox, "reply": f"inbox:{inbox}", "inputs": {"X": SEVEN}} | fields
    served.redis.xadd(f"{tag}:queue", {"request": msgpack.packb(request)} | dict(entry))
    [(_, entry)] = eventually(lambda: served.redis.xrange(f"{tag}:inbox:{inbox}"))
    return msgpack.unpackb(entry[b"0"])


@pytest.mark.parametrize("name", ["m", "e"])
def test_a_stock_redis_client_gets_an_answer(served, name):
    response = call(served, name, id="mine", outputs=["Y"])
    assert response["outputs"] == {"Y": ["INT32", [1, 1], b"\x0e\0\0\0"]}
    assert (response["v"], response["id"], response["index"], response["final"]) == (
        1,
        "mine",
        0,
        True,
    )


def test_a_pinned_request_in_the_intake_is_moved_to_its_version(served):
    assert [call(served, "m", version=version)["version"] for version in (1, 2)] == [1, 2]


@pytest.mark.parametrize("name", ["m", "e"])
@pytest.mark.parametrize(
    ("fields", "code", "word"),
    [
        ({"inputs": {"Q": SEVEN}}, "INVALID_REQUEST", "'Q'"),
        ({"inputs": {"X": ["FP32", *SEVEN[1:]]}}, "INVALID_REQUEST", "'X' is FP32"),
        ({"inputs": {"X": ["INT32", [1], SEVEN[2]]}}, "INVALID_REQUEST", "'X' has shape"),
        ({"inputs": {"X": ["INT32", [1, 2**40], b""]}}, "INVALID_REQUEST", "'X' has 0 bytes"),
        ({"inputs": {"X": ["INT32", [9, 1], bytes(36)]}}, "INVALID_REQUEST", "'X' has 9 rows"),
        ({"version": 9}, "NOT_FOUND", "version 9"),
        ({"v": 2}, "UNSUPPORTED", "format version 2"),
    ],
)
def test_what_the_client_would_have_caught_is_caught_again(served, name, fields, code, word):
    found, message = call(served, name, **fields)["error"]
    assert found == code
    says(message, repr(name), word)


@pytest.mark.parametrize("name", ["m", "e"])
def test_bytes_that_are_no_request_become_dead_letters_and_harm_nobody(served, name):
    keys = served.keys(name)
    garbage = [{"request": b"\xc1junk"}, {"other": "field"}, {"request": "", "origin": "x"}]
    with served.redis.pipeline() as pipeline:
        for fields in garbage:
            pipeline.xadd(keys.intake, fields)
        pipeline.execute()
    assert served.client.infer(name, {"X": [[1]]})["Y"].item() == 2
    letters = [fields for _, fields in served.redis.xrange(keys.dead)]
    assert [letter[b"request"] for letter in letters] == [b"\xc1junk", b"", b""]
    says(letters[0][b"error"].decode(), repr(name), "not a request")
    assert served.redis.xlen(keys.intake) == 0


FIELDS = ["admitted", "origin", "retried", "sequence", "starts", "lost", "replayed", "other"]
ODD = st.binary(max_size=8) | st.sampled_from(
    [b"1", b"-1-0", b"9" * 30, b"9" * 5000, b"1-1!", b"a b", b"{other}:queue", b"1e999-0", b"1_0"]
)


@settings(max_examples=60)
@given(st.sampled_from(["m", "e", "s"]), st.dictionaries(st.sampled_from(FIELDS), ODD, min_size=1))
def test_an_entry_with_odd_fields_is_answered_and_stays_in_its_place(served, name, entry):
    start = {"sequence_id": 1, "sequence_start": True, "sequence_end": True} if name == "s" else {}
    response = call(served, name, entry, outputs=["Y"], **start)
    assert response["outputs"] == {"Y": ["INT32", [1, 1], b"\x0e\0\0\0"]}
    assert not served.redis.exists("{other}:queue")
