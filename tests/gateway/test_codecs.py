"""Seeded fuzzing of what parses a caller's bytes, and the corners of classification."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from prometheus_client.parser import text_string_to_metric_families

from batchline import InvalidRequest, Unsupported
from batchline.broker.telemetry.model_metrics import Family
from batchline.core.datatypes import ITEM_SIZES
from batchline.core.tensor import from_array, to_array
from batchline.gateway.calls import Call
from batchline.gateway.classification import classify
from batchline.gateway.http import generate_codec, infer_codec
from batchline.gateway.http.bodies import BodyForm
from batchline.gateway.http.json_tensors import data_from_json
from batchline.monitoring.scraper import render
from support.models import config_of, tensor

CONFIGS = [
    config_of(inputs=[tensor("X", dims, kind)], max_batch_size=rows)
    for dims, kind, rows in (([-1], "INT32", 4), ([1], "STRING", 0), ([-1, 2, -1], "FP16", 0))
]
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=5,
)
SIZES = st.integers(-1, 9) | st.sampled_from([2**31, 2**63, 10**30])


def mostly(strategy):
    return st.integers(0, 7).flatmap(lambda roll: strategy if roll else ANYTHING)


def objects(**members):
    return mostly(st.fixed_dictionaries({name: mostly(value) for name, value in members.items()}))


def parameters(*names):
    return st.dictionaries(st.sampled_from(names), mostly(SIZES), max_size=2)


ABOUT = {
    "name": st.just("X"),
    "datatype": st.sampled_from(list(ITEM_SIZES)),
    "shape": st.lists(SIZES, max_size=3),
}
HEADERS = objects(
    inputs=st.lists(
        objects(**ABOUT, data=st.lists(mostly(SIZES), max_size=4))
        | objects(**ABOUT, parameters=objects(binary_data_size=SIZES)),
        max_size=2,
    ),
    outputs=st.lists(
        objects(name=st.just("Y"), parameters=parameters("classification", "binary_data"))
    ),
    parameters=parameters("timeout", "priority", "binary_data_output", "sequence_id"),
)


@st.composite
def sound_inputs(draw):
    """A model and an X that fits it: as a header describes it, as nested lists, and as bytes."""
    config = draw(st.sampled_from(CONFIGS))
    spec = config.inputs["X"]
    shape = [draw(st.integers(1, 3)) if size == -1 else size for size in spec.full_dims]
    if spec.datatype == "BYTES":
        values = [draw(st.text(max_size=4))]
        data = text_bytes(values[0].encode())
    else:
        dtype = {"INT32": "<i4", "FP16": "<f2"}[spec.datatype]
        finite = {"allow_nan": False, "allow_infinity": False}  # JSON has no others.
        array = draw(arrays(dtype, shape, elements=finite))
        values, data = array.tolist(), array.tobytes()
    return config, {"name": "X", "datatype": spec.datatype, "shape": shape}, values, data


def text_bytes(text):
    return len(text).to_bytes(4, "little") + text


def decoded(decode, config, *arguments):
    """Each input's datatype, shape and bytes, or None if it is refused as the caller's fault."""
    call, inputs = Call(config, {}), None
    with contextlib.suppress(InvalidRequest, Unsupported):
        decode(call, *arguments)
        inputs = {n: (t.datatype, list(t.shape), bytes(t.data)) for n, t in call.inputs.items()}
    for found in call.inputs.values():
        assert to_array(found).shape == found.shape
    return inputs


def decode_body(call, body, json_size):
    text, binary = BodyForm(json_size, None, len(body), "").split([body[:7], body[7:]])
    if json_size == 0:
        infer_codec.decode_raw(call, binary)
    else:
        infer_codec.decode(call, text, binary)


def decoded_infer(config, header, tail=b"", slip=0):
    text = json.dumps(header).encode()
    return decoded(decode_body, config, text + tail, len(text) + slip)


@settings(max_examples=400)
@given(sound_inputs(), HEADERS, st.binary(max_size=12), st.sampled_from([0, 0, 0, -1, 1, 99]))
def test_any_header_with_any_bytes_after_it(sound, header, tail, slip):
    config, about, values, data = sound
    expected = {"X": (about["datatype"], about["shape"], data)}
    as_json = {"inputs": [about | {"data": values}]}
    as_binary = {"inputs": [about | {"parameters": {"binary_data_size": len(data)}}]}
    assert decoded_infer(config, as_json, tail) == (None if tail else expected)
    assert decoded_infer(config, as_binary, data, slip) == (None if slip else expected)

    # A header of 1 byte, less a slip of 1, would make the body a raw request.
    if (inputs := decoded_infer(config, header, tail, slip)) and isinstance(header, dict):
        claimed = {item["name"]: (item["datatype"], item["shape"]) for item in header["inputs"]}
        assert {name: found[:2] for name, found in inputs.items()} == claimed


@settings(max_examples=200)
@given(st.binary(max_size=40), st.none() | st.integers(1, 40))
def test_any_bytes(body, json_size):
    """With a JSON size of 0 they are the one input, if their length can give its shape."""
    numbers = {"X": ("INT32", [1, len(body) // 4], body)} if len(body) % 4 == 0 else None
    text = {"X": ("BYTES", [1], text_bytes(body))}
    for config, raw in zip(CONFIGS, [numbers, text, None], strict=True):
        assert decoded(decode_body, config, body, 0) == raw
        assert not decoded(decode_body, config, body, json_size)


@settings(max_examples=200)
@given(sound_inputs(), objects(X=ANYTHING, parameters=objects(X=ANYTHING), id=st.just("i")))
def test_any_body_for_generate(sound, body):
    config, about, values, data = sound
    expected = {"X": (about["datatype"], about["shape"], data)}
    assert decoded(generate_codec.decode, config, json.dumps({"X": values}).encode()) == expected

    if inputs := decoded(generate_codec.decode, config, json.dumps(body).encode()):
        assert {name: found[0] for name, found in inputs.items()} == {"X": about["datatype"]}


@pytest.mark.parametrize("decode", [decode_body, lambda c, body, _: generate_codec.decode(c, body)])
def test_millions_of_arrays_are_refused_unparsed_but_brackets_in_text_do_not_count(decode):
    with pytest.raises(InvalidRequest, match="more than 2097152 arrays and objects"):
        decode(Call(CONFIGS[0], {}), b'{"inputs": [{"data": [' + b"[]," * 2**21, None)
    text = '"\\' + "[" * 2**22
    item = {"name": "X", "datatype": "BYTES", "shape": [1], "data": [text]}
    body = {"inputs": [item]} if decode is decode_body else {"X": text}
    inputs = decoded(decode, CONFIGS[1], json.dumps(body).encode(), None)
    assert inputs["X"][2] == text_bytes(text.encode())


@pytest.mark.parametrize(
    ("datatype", "data", "words"),
    [
        ("INT32", [[1, 2], [3]], "rows differ in length"),
        ("INT32", [[1], 2], "rows differ in length"),
        ("INT32", [1, [2]], "rows differ in length"),
        ("INT32", [[1], {"a": 2}], "rows differ in length"),
        ("INT32", json.loads("[" * 33 + "1" + "]" * 33), "nest too deeply"),
        ("INT32", [[1], [2.5]], "holds 2.5, but INT32 takes integers"),
        ("INT32", [[1], [2**31]], "holds 2147483648, outside INT32"),
        ("FP32", [["NaN"], ["one"]], "holds 'one', but FP32 takes numbers"),
        ("FP32", [[1], [1e39]], "too large for FP32"),
        ("FP16", [[1], [65520]], "too large for FP16"),
        ("BOOL", [[True], [2]], "holds 2, outside BOOL"),
        ("BOOL", [[True], ["false"]], "holds 'false', but BOOL takes"),
        ("BYTES", [["a"], [1]], "holds 1, but BYTES elements are bytes or str"),
    ],
)
def test_nested_data_that_is_no_tensor_is_refused_by_its_cause(datatype, data, words):
    item = {"name": "X", "datatype": datatype, "shape": [2, 1], "data": data}
    with pytest.raises(InvalidRequest, match=f"input 'X' .*{words}"):
        decode_body(Call(CONFIGS[0], {}), json.dumps({"inputs": [item]}).encode(), None)


@given(st.lists(st.floats(-65519, 65519) | st.integers(-65519, 65519)), st.lists(st.booleans()))
def test_fp16_and_bool_are_read_as_numpy_would_read_them(numbers, flags):
    assert data_from_json(numbers, "FP16") == np.array(numbers, np.float16).tobytes()
    assert data_from_json([*flags, 0, 1], "BOOL") == np.array([*flags, False, True]).tobytes()


def test_the_numbers_that_python_writes_and_json_lacks_are_taken():
    item = {"name": "X", "datatype": "FP16", "shape": [1, 2, 1], "data": [np.inf, np.nan]}
    expected = np.array([np.inf, np.nan], np.float16).tobytes()
    assert decoded_infer(CONFIGS[2], {"inputs": [item]})["X"][2] == expected


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        (np.array([[0, 2**64 - 1, 7]], np.uint64), [f"{2**64 - 1}:1", "7:2"]),
        (np.array([[-128, 5, 5]], np.int8), ["5:1", "5:2"]),
        (np.array([[np.nan, -1, 0.5]], np.float16), ["0.500000:2", "-1.000000:1"]),
        (np.array([[[1, 2], [4, 3]]], np.int32), ["4:2", "3:3"]),
        (np.zeros((1, 0), np.float32), []),
    ],
)
def test_classes_are_best_first_with_ties_in_order(scores, expected):
    [row] = to_array(classify(CONFIGS[0], "Y", from_array(scores), 2))
    assert [text.decode() for text in row] == expected


@given(
    st.sampled_from(["?", "u1", "i1", "<f2"]).flatmap(
        lambda dtype: arrays(dtype, st.tuples(st.integers(0, 3), st.integers(0, 8)))
    ),
    st.integers(1, 10),
)
def test_classes_are_the_first_of_a_whole_sort(scores, count):
    def worst_last(row):
        return sorted(
            range(len(row)), key=lambda at: (1, 0) if np.isnan(row[at]) else (0, -row[at])
        )

    classes = to_array(classify(CONFIGS[0], "Y", from_array(scores), count))
    assert classes.shape == (len(scores), min(count, scores.shape[1]))
    for row, texts in zip(scores.tolist(), classes, strict=True):
        found = [text.decode().split(":") for text in texts]
        assert [int(index) for _, index in found] == worst_last(row)[:count]
        np.testing.assert_allclose(
            [float(score) for score, _ in found], [row[int(at)] for _, at in found], atol=1e-6
        )


def test_any_label_stays_plain_text_in_metrics():
    text = 'a"} 1\nforged{b="\\'
    [family] = text_string_to_metric_families(
        render([Family("g", text, "gauge", [("g", {"l": text}, 0.5)])])
    )
    assert [(s.name, s.labels, s.value) for s in family.samples] == [("g", {"l": text}, 0.5)]
