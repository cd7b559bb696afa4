import contextlib

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchline import InvalidRequest, Overloaded, Unsupported
from batchline.core import wire
from batchline.core.messages import Cost, Result, failure
from support import says
from support.models import request_of

PLAIN = {"v": 1, "key": "k", "reply": "inbox:i", "inputs": {"X": ["INT32", [1], b"\x07\0\0\0"]}}

FULL = request_of(
    {"X": [[1, 2]]},
    id="é",
    outputs=("Y",),
    version=0,
    priority=2,
    parameters={"a": True, "b": -1, "c": 0.5, "d": "text"},
    timeout=1.5,
    sequence_id="s",
    sequence_start=True,
    sequence_end=True,
    untyped=("X",),
    queue_timeout=0.5,
    window=4,
)


def refusal(fields):
    with pytest.raises(wire.MalformedRequest) as caught:
        wire.decode_request(fields if isinstance(fields, bytes) else msgpack.packb(fields))
    return caught.value


def test_a_request_is_written_as_the_format_says():
    assert msgpack.unpackb(wire.encode_request(request_of({"X": [7]}))) == PLAIN


def test_every_field_of_a_request_survives():
    assert wire.decode_request(wire.encode_request(FULL)) == FULL


def test_unknown_fields_and_nils_are_ignored():
    fields = PLAIN | {"from_the_future": [1], "timeout": None}
    assert wire.decode_request(msgpack.packb(fields)) == request_of({"X": [7]})


def test_every_field_of_a_response_survives():
    result = Result(FULL.inputs, None, {"p": 1}, Cost(1, 2, 3, 4, 5), 3, index=9, final=False)
    assert wire.decode_response(wire.encode_response(FULL, result)) == ("k", "é", result)


def test_an_error_keeps_its_class_even_if_its_message_is_not_text():
    _, _, result = wire.decode_response(wire.encode_response(FULL, failure(Overloaded("a\udc80"))))
    assert (type(result.error), str(result.error)) == (Overloaded, "a\\udc80")


@pytest.mark.parametrize(
    "payload",
    [b"", b"\xc1", b"hello", b"\x91" * 5000, b"\xdd\xff\xff\xff\xff", msgpack.packb({1: 2})],
    ids=range(6),
)
def test_garbage_has_nobody_to_answer(payload):
    malformed = refusal(payload)
    assert malformed.sender is None
    says(malformed.error, "not a request")


@pytest.mark.parametrize(
    "fields",
    [{"key": "a}:b"}, {"key": "k\n"}, {"key": 1}, {"reply": "inbox:{x}"}, {"reply": "queue"}],
)
def test_a_key_or_reply_cannot_name_another_place(fields):
    assert refusal(PLAIN | fields).sender is None


@pytest.mark.parametrize(
    ("fields", "kind", "word"),
    [
        ({"v": 2}, Unsupported, "format version 2"),
        ({"inputs": []}, InvalidRequest, "inputs must be a map"),
        ({"inputs": {"X": ["INT32", [2], b""]}}, InvalidRequest, "input 'X' has 0 bytes"),
        ({"inputs": {"X": 5}}, InvalidRequest, "input 'X' must be"),
        ({"timeout": float("nan")}, InvalidRequest, "timeout"),
        ({"priority": -1}, InvalidRequest, "priority"),
        ({"outputs": "Y"}, InvalidRequest, "outputs"),
        ({"parameters": {"a": [1]}}, InvalidRequest, "parameter 'a'"),
        ({"parameters": {"triton_x": 1}}, InvalidRequest, "reserved"),
    ],
)
def test_a_faulty_request_that_says_where_to_answer_is_answered(fields, kind, word):
    malformed = refusal(PLAIN | {"id": "mine"} | fields)
    assert (malformed.sender.key, malformed.sender.id) == ("k", "mine")
    assert type(malformed.error) is kind
    says(malformed.error, word)


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.binary()
    | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=3),
)


@given(st.sampled_from(sorted(msgpack.unpackb(wire.encode_request(FULL)))), VALUES)
def test_any_value_in_any_field_is_read_faithfully_or_refused(name, value):
    with contextlib.suppress(wire.MalformedRequest):
        payload = wire.encode_request(wire.decode_request(msgpack.packb(PLAIN | {name: value})))
        assert wire.encode_request(wire.decode_request(payload)) == payload


@given(st.data())
def test_damaged_bytes_are_read_whole_or_refused(data):
    payload = bytearray(wire.encode_request(FULL))
    for _ in range(data.draw(st.integers(1, 3))):
        payload[data.draw(st.integers(0, len(payload) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(wire.MalformedRequest):
        assert all(t.data or 0 in t.shape for t in wire.decode_request(payload).inputs.values())


def test_parameters_may_be_of_numpys_own_string_and_float():
    parameters = {np.str_("a"): np.str_("b"), "c": np.float64(0.5)}
    request = request_of({"X": [7]}, parameters=parameters)
    assert wire.decode_request(wire.encode_request(request)).parameters == {"a": "b", "c": 0.5}


@pytest.mark.parametrize("rest", [{}, {"id": "a", "index": 0, "final": True}, {"outputs": 5}])
def test_a_response_of_a_later_format_reaches_its_caller_as_an_error(rest):
    key, _, result = wire.decode_response(msgpack.packb({"v": 2, "key": "k"} | rest))
    assert (key, type(result.error)) == ("k", Unsupported)
    says(result.error, "format version 2")


@pytest.mark.parametrize(("is_binary", "parameters"), [(False, {}), (True, {1: "a"})])
def test_a_request_that_names_its_sender_is_answered_though_it_cannot_be_unpacked(
    is_binary, parameters
):
    fields = {"v": 1, "key": "k", "reply": "inbox:i", "id": "mine", "parameters": parameters}
    fields["inputs"] = {"X": ["INT32", [1], b"\x80\0\0\0"]}
    with pytest.raises(wire.MalformedRequest) as caught:
        wire.decode_request(msgpack.packb(fields, use_bin_type=is_binary))
    sender = caught.value.sender
    assert (sender.key, sender.reply, sender.id) == ("k", "inbox:i", "mine")
    assert "send data as bin, and keys as str" in str(caught.value.error)
