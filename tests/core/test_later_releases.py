"""A later release may add to what it writes, and this one reads the part that it knows."""

import msgpack
import pytest

from batchline import Overloaded
from batchline.core import wire
from batchline.core.messages import Cost
from batchline.core.tensor import Tensor
from batchline.transport import messages

RESPONSE = {"v": 1, "key": "k", "id": "mine", "index": 0, "final": True}


def test_a_response_with_a_longer_cost_keeps_its_outputs():
    fields = {"outputs": {"Y": ["INT8", [1], b"\x07"]}, "cost": [1, 2, 3, 4, 5, 6], "new": {1: 2}}
    key, caller_id, result = wire.decode_response(msgpack.packb(RESPONSE | fields))
    assert (key, caller_id, result.cost) == ("k", "mine", Cost(1, 2, 3, 4, 5))
    assert result.outputs == {"Y": Tensor("INT8", (1,), b"\x07")}


def test_a_response_with_a_longer_error_keeps_its_class_and_message():
    fields = {"error": ["OVERLOADED", "full", {"retry_after": 1}]}
    error = wire.decode_response(msgpack.packb(RESPONSE | fields))[2].error
    assert (type(error), str(error)) == (Overloaded, "full")


@pytest.mark.parametrize("fields", [{"cost": 5}, {"error": ["OVERLOADED"]}, {"index": "0"}])
def test_a_faulty_response_is_still_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        wire.decode_response(msgpack.packb(RESPONSE | fields))


def test_a_steps_result_may_have_a_longer_error_and_more_fields():
    error = ["OVERLOADED", "full", "Overloaded", "new"]
    result = [{}, error, None, [0.0] * 5, 1, 0, True, [], False, 1, False, False, "new"]
    frame = msgpack.packb([1, ["results", [[7, result]], "new"]])
    [(step, result)] = messages.decoder()(frame).results
    assert (step, type(result.error), str(result.error)) == (7, Overloaded, "full")
