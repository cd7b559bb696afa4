"""Format version 1, byte for byte.

Other people's programs and Redis's files hold messages like these. Add to golden/, and never
change what is there: a test here that fails means that the change needs a new format version.
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import batchline
from batchline.broker.fleet.registry import decode_record, encode_record
from batchline.broker.keys import ModelKeys, RegistryKeys, job_key
from batchline.core import wire
from batchline.core.datatypes import ITEM_SIZES
from batchline.core.messages import Cost, Request, Result, failure
from batchline.core.tensor import from_array, to_array

GOLDEN = Path(__file__).with_name("golden")
STORED = {
    name: bytes.fromhex(text)
    for name, text in json.loads((GOLDEN / "v1-messages.json").read_text()).items()
}

ARRAYS = {
    "BOOL": np.array([True, False]),
    **{f"UINT{bits}": np.array([1, 2**bits - 2], f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.array([1, -2], f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.array([[1.5], [-np.inf]], f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.array([1.5, -2], ml_dtypes.bfloat16),
    "BYTES": np.array([[b"", "é".encode()], [b"\xff\0", b"a"]], object),
}
TENSORS = {name: from_array(array) for name, array in ARRAYS.items()}
X = {"X": from_array(np.array([[7]], np.int32))}

REQUESTS = {
    "request: the least": Request("k", "inbox:i", X),
    "request: every datatype": Request("k", "job", TENSORS),
    "request: a numbered sequence": Request("k", "job", X, sequence_id=2**64 - 1),
    "request: traced": Request(
        "k", "job", X, traceparent=f"00-{'a' * 32}-{'b' * 16}-01", trace_tensors=True
    ),
    "request: every field": Request(
        key="k",
        reply="stream:s",
        inputs=X,
        id="é",
        outputs=("Y", "Z"),
        version=3,
        priority=2,
        parameters={"text": "a", "truth": True, "whole": -1, "real": 0.5},
        timeout=1.5,
        sequence_id="talk",
        sequence_start=True,
        sequence_end=True,
        untyped=("X",),
        queue_timeout=0.25,
        window=4,
        callers=("outer", "inner"),
    ),
}
ERRORS = {
    "INVALID_REQUEST": batchline.InvalidRequest,
    "NOT_FOUND": batchline.NotFound,
    "MODEL_ERROR": batchline.ModelError,
    "OVERLOADED": batchline.Overloaded,
    "DEADLINE_EXCEEDED": batchline.DeadlineExceeded,
    "CANCELLED": batchline.Cancelled,
    "UNAVAILABLE": batchline.Unavailable,
    "UNSUPPORTED": batchline.Unsupported,
}
RESPONSES = {
    "response: the least": Result(X),
    "response: every field": Result(
        TENSORS,
        parameters={"text": "a", "truth": False, "whole": 1},
        cost=Cost(0.5, 0.75, 1.0, 0.125, 0.25),
        version=3,
        index=2,
        final=False,
    ),
    "response: the end of a stream": Result({}, version=3, index=3),
    **{f"error: {code}": failure(kind("a café's fault")) for code, kind in ERRORS.items()},
}
ASKER = Request("k", "job", {}, id="é")


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_is_read_and_written_as_it_always_was(name):
    assert wire.decode_request(STORED[name]) == REQUESTS[name]
    assert wire.encode_request(REQUESTS[name]) == STORED[name]


@pytest.mark.parametrize("name", RESPONSES)
def test_a_response_is_read_and_written_as_it_always_was(name):
    key, request_id, result = wire.decode_response(STORED[name])
    assert (key, request_id, repr(result)) == ("k", "é", repr(RESPONSES[name]))
    assert wire.encode_response(ASKER, RESPONSES[name]) == STORED[name]


def test_an_error_as_a_script_writes_it_is_read():
    key, request_id, result = wire.decode_response(STORED["error: from a script"])
    expected = Result({}, batchline.Cancelled("withdrawn"), index=2)
    assert (key, request_id, repr(result)) == ("k", "", repr(expected))


def test_every_datatype_gives_the_array_that_it_always_did():
    tensors = wire.decode_request(STORED["request: every datatype"]).inputs
    assert tensors.keys() == ITEM_SIZES.keys()
    for datatype, tensor in tensors.items():
        array, expected = to_array(tensor), ARRAYS[datatype]
        assert (tensor.datatype, array.dtype) == (datatype, expected.dtype)
        assert array.tolist() == expected.tolist()


def test_a_registry_record_is_read_and_written_as_it_always_was():
    model, ensemble = records = (GOLDEN / "v1-registry.jsonl").read_text().splitlines()
    assert [encode_record(decode_record(record)) for record in records] == records

    config = decode_record(model)
    assert (config.name, config.versions, config.max_batch_size) == ("m", (1, 3), 8)
    assert [(s.name, s.datatype, s.dims, s.optional) for s in config.inputs.values()] == [
        ("X", "INT32", (-1,), False),
        ("NOTE", "BYTES", (1,), True),
    ]
    assert (config.batching.max_delay_s, config.batching.allowed_rows) == (0.001, (4, 8))
    assert (config.queueing.levels, config.queueing.default_policy.max_size) == (2, 100)
    assert (config.pad, config.result_ttl_s) == ({"X": 0}, 60)
    [step] = decode_record(ensemble).steps
    assert (step.model, step.version, step.input_map) == ("m", 3, {"X": "X"})


def test_the_keys_that_producers_use_have_the_names_that_they_always_had():
    keys = ModelKeys("ns", "m")
    assert [keys.intake, keys.inbox("inbox:i"), keys.job("k"), RegistryKeys("ns").models] == [
        "{ns:m:0}:queue",
        "{ns:m:0}:inbox:i",
        "{ns:m:0}:job:k",
        "{ns}:models",
    ]
    assert job_key("abc") == "ba7816bf8f01cfea414140de5dae2223"
