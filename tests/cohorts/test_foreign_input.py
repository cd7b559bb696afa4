"""Shared entries and references as anyone may have written them."""

import math

import msgpack
import numpy as np
import pytest

from batchline.core import wire
from batchline.core.cohorts import MAX_MEMBERS
from batchline.core.tensor import LARGE_BYTES, from_array
from batchline.transport.sharing import Memory
from support import says


def packed(members=(["a"], ["b"]), size=8, **fields):
    inputs = {"X": ["INT32", [1, 1], bytes(size)]}
    request = {"v": 1, "key": "k", "reply": "inbox:i", "inputs": inputs, "members": members}
    return msgpack.packb(request | fields)


def refusal(payload, resolve=None):
    with pytest.raises(wire.MalformedRequest) as caught:
        wire.decode_request(payload, resolve)
    assert caught.value.sender.key == "k"
    return caught.value.error


def test_a_member_needs_only_its_key():
    request = wire.decode_request(packed([["a"], ["b", "id", {"p": 1}, 2]]))
    own = [(each.key, each.id, each.parameters, each.timeout) for each in request.members]
    assert own == [("a", "", {}, None), ("b", "id", {"p": 1}, 2.0)]


@pytest.mark.parametrize(
    ("member", "word"),
    [
        *((["b", "", {}, seconds], "timeout") for seconds in (0, -1, math.nan, math.inf)),
        (["b", "", {}, None, math.nan], "deadline"),
        (["b", "", {"triton_x": 1}], "reserved"),
        (["b", "", {"p": [1]}], "members[1]"),
        (["b c"], "key"),
        ([""], "key"),
        (["a"], "key"),
        ([], "members[1]"),
    ],
)
def test_a_member_is_checked_as_a_request_is(member, word):
    says(refusal(packed([["a"], member])), word)


@pytest.mark.parametrize(
    "fields",
    [
        {"members": [["a"]], "size": 4},
        {"members": [[f"m{n}"] for n in range(MAX_MEMBERS + 1)], "size": 4 * (MAX_MEMBERS + 1)},
        {"reply": "job"},
        {"sequence_id": 1},
        {"sequence_start": True},
        {"window": 4},
        {"callers": ["i"]},
        {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"},
    ],
)
def test_what_must_travel_alone_cannot_share_an_entry(fields):
    says(refusal(packed(**fields)), "members")


def test_the_data_must_be_that_of_all_members():
    says(refusal(packed(size=4)), "'X'", "4 bytes", "needs 8")
    text = {"X": ["BYTES", [1, 1], bytes(4)]}
    says(refusal(packed(inputs=text)), "'X'", "1 elements", "needs 2")


def test_a_fault_of_a_shared_entry_is_not_blamed_on_its_tensors():
    says(refusal(packed(priority=-1)), "priority")


class TestReferences:
    @pytest.fixture
    def lent(self):
        """A block of this process's, which is in use for as long as the test has it."""
        return Memory().share(from_array(np.arange(LARGE_BYTES // 4, dtype=np.int32))).data

    def request(self, fields, code=wire.REFERENCE, datatype="INT32", length=None, **more):
        reference = msgpack.ExtType(code, wire.pack(fields))
        inputs = {"X": [datatype, [length or LARGE_BYTES // 4], reference]}
        return msgpack.packb({"v": 1, "key": "k", "reply": "inbox:i", "inputs": inputs} | more)

    def test_a_good_one_is_read_in_place(self, lent):
        request = wire.decode_request(self.request(lent.fields()), Memory().borrow)
        assert request.inputs["X"].data.read() == lent.read()

    @pytest.mark.parametrize(
        ("position", "value"),
        [
            *((at, value) for at in (1, 3, 4) for value in (-1, 2**62, "1", None)),
            (2, 0),
            (0, None),
            (4, LARGE_BYTES - 4),
        ],
    )
    def test_one_that_is_no_whole_block_asks_for_the_bytes(self, lent, position, value):
        fields = list(lent.fields())
        fields[position] = value
        says(refusal(self.request(fields), Memory().borrow), "'X'", wire.NEEDS_BYTES)

    def test_only_an_arena_of_that_name_is_opened(self, lent, tmp_path):
        address, *block = lent.fields()
        with (tmp_path / "other").open("wb") as other:
            for wrong in ({"name": address.name + "0"}, {"descriptor": other.fileno()}):
                payload = self.request([address._replace(**wrong), *block])
                says(refusal(payload, Memory().borrow), wire.NEEDS_BYTES)

    def test_a_cohorts_has_the_data_of_all_its_members(self, lent):
        members = [["a"], ["b"]]
        payload = self.request(lent.fields(), length=LARGE_BYTES // 8, members=members)
        assert wire.decode_request(payload, Memory().borrow).inputs["X"].data.read() == lent.read()
        payload = self.request(lent.fields(), members=members)
        says(refusal(payload, Memory().borrow), wire.NEEDS_BYTES)

    def test_text_is_copied_at_once_and_checked(self):
        text = Memory().keep(from_array(np.array([b"a" * LARGE_BYTES, b"b"], object))).data
        payload = self.request(text.fields(), datatype="BYTES", length=2)
        assert wire.decode_request(payload, Memory().borrow).inputs["X"].data == bytes(text)
        payload = self.request(text.fields(), datatype="BYTES", length=3)
        says(refusal(payload, Memory().borrow), "'X'", "2 elements", "needs 3")

    @pytest.mark.parametrize(
        "options",
        [
            {"code": 2},
            {"length": LARGE_BYTES},
            {"reply": "job"},
            {"sequence_id": 1},
        ],
    )
    def test_where_none_is_allowed(self, lent, options):
        says(refusal(self.request(lent.fields(), **options), Memory().borrow), wire.NEEDS_BYTES)
