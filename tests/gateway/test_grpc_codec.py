"""The fields that we cut out of a request, and join into a response, against protobuf's reading."""

import contextlib

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2 as pb

from batchline import InvalidRequest, Unsupported
from batchline.core.tensor import Tensor, to_array
from batchline.gateway.calls import Answer, Call
from batchline.gateway.grpc import codec
from batchline.gateway.statuses import TooLarge
from support.models import config_of

CONFIG = config_of()
TEXT = st.text(max_size=5) | st.just("long" * 40)
DATA = st.binary(max_size=8) | st.sampled_from([bytes(127), bytes(128), bytes(20_000)])
SHAPES = st.lists(st.integers(0, 3), max_size=3)
VALUES = st.booleans() | st.integers(-1, 1) | st.just(2**63) | st.just(1.0) | TEXT
#: One field of a request each, and fields of each wire type that a newer client might add.
FIELDS = st.one_of(
    st.one_of(
        st.builds(pb.ModelInferRequest, model_name=TEXT),
        st.builds(pb.ModelInferRequest, id=TEXT),
        st.builds(pb.ModelInferRequest, raw_input_contents=st.lists(DATA, max_size=2)),
        SHAPES.map(
            lambda shape: pb.ModelInferRequest(
                inputs=[{"name": "X", "datatype": "INT8", "shape": shape}]
            )
        ),
    ).map(lambda request: request.SerializeToString()),
    st.sampled_from(
        [b"\x78\x96\x01", b"\x79" + bytes(8), b"\x7d" + bytes(4), b"\xa2\x06\x01x", b"\x18\x01"]
    ),
)


def ours(data):
    request = codec.parse(memoryview(data))
    shapes = [list(item.shape) for item in request.outline.inputs]
    return request.outline.model, request.id, request.raw_contents, shapes


def protobufs(data):
    request = pb.ModelInferRequest.FromString(data)
    shapes = [list(item.shape)[:64] for item in request.inputs]
    return request.model_name, request.id, list(request.raw_input_contents), shapes


@settings(max_examples=200)
@given(st.lists(FIELDS, max_size=6).map(b"".join), st.data())
def test_a_request_is_read_as_protobuf_reads_it_whether_whole_or_cut_or_altered(whole, data):
    assert ours(whole) == protobufs(whole)

    altered, places = bytearray(whole + b"\x0a\x00"), st.integers(0, min(len(whole), 60))
    altered[data.draw(places)] = data.draw(st.integers(0, 255))
    altered = bytes(altered[: data.draw(st.none() | places)])
    try:
        expected = protobufs(altered)
    except DecodeError:
        with pytest.raises(DecodeError):
            ours(altered)
        return
    try:
        assert ours(altered) == expected
    except DecodeError as error:
        if "wire type 3" not in str(error):  # A group, which proto3 does not have.
            raise
        return
    call = Call(CONFIG, {})
    with contextlib.suppress(InvalidRequest, Unsupported):
        codec.decode(call, codec.parse(memoryview(altered)))
    assert all(to_array(tensor).shape == tensor.shape for tensor in call.inputs.values())


def decoded(datatype, field, values):
    tensor = {"name": "T", "datatype": datatype, "shape": [len(values)]}
    request = pb.ModelInferRequest(inputs=[tensor | {"contents": {field: values}}])
    request.inputs[0].contents.MergeFromString(b"\x78\x01")  # A field that we do not know.
    codec.decode(call := Call(CONFIG, {}), codec.parse(memoryview(request.SerializeToString())))
    return to_array(call.inputs["T"]).tolist()


@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool_contents", [True, False]),
        ("INT8", "int_contents", [-128, 127]),
        ("INT64", "int64_contents", [-(2**63), 2**63 - 1]),
        ("UINT64", "uint64_contents", [0, 2**64 - 1]),
        ("FP32", "fp32_contents", [0.5, 0.0, float("inf")]),
        ("FP64", "fp64_contents", [0.1, -1e300]),
        ("BYTES", "bytes_contents", [b"", b"a\0"]),
    ],
)
def test_typed_contents_keep_their_values(datatype, field, values):
    for count in (0, 1, 1000):
        assert decoded(datatype, field, values * count) == values * count


def test_typed_contents_that_do_not_fit_are_refused():
    with pytest.raises(InvalidRequest, match="holds 256, outside UINT8's 0 to 255"):
        decoded("UINT8", "uint_contents", [1, 256])
    with pytest.raises(InvalidRequest, match="holds -129, outside INT8's -128 to 127"):
        decoded("INT8", "int_contents", [-129])


def test_a_request_of_millions_of_fields_is_refused_before_they_are_parsed():
    request = codec.parse(memoryview(b"\x2a\x00" * 10**7))
    assert len(request.outline.inputs) < 10**5
    with pytest.raises(TooLarge):
        codec.decode(Call(CONFIG, {}), request)


@settings(max_examples=100)
@given(
    TEXT,
    st.dictionaries(TEXT, st.tuples(SHAPES, DATA), max_size=3),
    st.dictionaries(st.sampled_from("ab"), VALUES),
    st.booleans(),
)
def test_protobuf_reads_a_response_as_it_was_meant(request_id, outputs, parameters, final):
    tensors = {name: Tensor("INT8", tuple(shape), data) for name, (shape, data) in outputs.items()}
    parts = codec.encode_streamed(Answer(request_id, "m", "3", tensors, parameters, final))
    response = pb.ModelStreamInferResponse.FromString(b"".join(parts)).infer_response
    assert (response.id, response.model_name, response.model_version) == (request_id, "m", "3")
    assert {
        output.name: (list(output.shape), data)
        for output, data in zip(response.outputs, response.raw_output_contents, strict=True)
    } == outputs
    expected = parameters | {"triton_final_response": final}
    found = codec.plain_parameters(response.parameters)
    assert {k: repr(v) for k, v in found.items()} == {k: repr(v) for k, v in expected.items()}


def test_unsigned_numbers_that_came_as_negative_int64_are_unsigned_again():
    sent = {"sequence_id": -5, "timeout": -1, "own": -2}
    request = pb.ModelInferRequest(parameters={k: {"int64_param": v} for k, v in sent.items()})
    call = Call(CONFIG, {})
    codec.decode(call, codec.parse(memoryview(request.SerializeToString())))
    assert call.fields() == {"sequence_id": 2**64 - 5, "parameters": {"own": -2}}
