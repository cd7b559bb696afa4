"""`triton_python_backend_utils`, as a model in the test's own process sees it."""

import gc
import json
import logging
import sys
import threading

import ml_dtypes
import numpy as np
import pytest

import batchline
from support import lacking, says
from support.loading import loaded as loaded
from support.models import i32, model, tensor, triton

X = {"X": [[1]]}
DECOUPLED = {"model_transaction_policy": {"decoupled": True}}
# As `dir` lists them inside Triton 2.51.
TRITONS_NAMES = """
    InferenceRequest InferenceResponse Logger MetricFamily ModelConfig PreferredMemory Tensor
    TritonError TritonModelException TRITONSERVER_MEMORY_CPU TRITONSERVER_MEMORY_GPU
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_END TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
    TRITONSERVER_REQUEST_RELEASE_ALL TRITONSERVER_REQUEST_RELEASE_RESCHEDULE
    TRITONSERVER_RESPONSE_COMPLETE_FINAL TRITON_STRING_TO_NUMPY deserialize_bytes_tensor
    get_input_config_by_name get_input_tensor_by_name get_model_dir get_output_config_by_name
    get_output_tensor_by_name is_model_ready json load_model np numpy_to_triton_type
    serialize_byte_tensor struct triton_string_to_numpy triton_to_numpy_type unload_model
    using_decoupled_model_transaction_policy
"""


@pytest.fixture
def pb(loaded):
    loaded(model(), triton("def execute(self, requests): pass"), "idle")
    return sys.modules["triton_python_backend_utils"]


@pytest.fixture
def running(loaded, monkeypatch):
    """Loads a model whose `execute` is this function of the module and the requests."""

    def load(execute, **fields):
        source = triton("def execute(self, requests): return pb.hook(pb, requests)")
        m = loaded(model(**fields), source)
        sys.modules["triton_python_backend_utils"].hook = execute
        return m

    return load


@pytest.fixture
def torch():
    try:
        import torch
    except ImportError:
        lacking("PyTorch is not installed; the dependency group test-torch has it")
    return torch


def answer(pb, y, **more):
    return pb.InferenceResponse([pb.Tensor("Y", i32([[y]]))], **more)


def test_it_has_every_name_that_tritons_has(pb):
    assert set(TRITONS_NAMES.split()) <= set(dir(pb))


def test_all_of_it_exists_while_the_model_is_being_imported(loaded):
    source = triton("""
        REFUSAL = pb.TritonError("no", pb.TritonError.INVALID_ARG)
        def execute(self, requests) -> list[pb.InferenceResponse]:
            assert isinstance(requests[0], pb.InferenceRequest)
            return [pb.InferenceResponse(error=self.REFUSAL)]
    """)
    with pytest.raises(batchline.InvalidRequest, match="'m': no"):
        loaded(model(), source).infer(X)


def test_a_raised_exception_is_an_internal_error_whatever_it_holds_as_in_triton(running):
    def execute(pb, requests):
        raise pb.TritonModelException(pb.TritonError("no", pb.TritonError.INVALID_ARG))

    with pytest.raises(batchline.ModelError, match="TritonModelException: no"):
        running(execute).infer(X)


@pytest.mark.parametrize("parameters", [{"n": 1, "s": "é"}, '{"n": 1, "s": "é"}'])
def test_a_response_takes_parameters(running, parameters):
    def execute(pb, requests):
        response = answer(pb, 1, parameters=parameters)
        assert json.loads(response.parameters()) == {"n": 1, "s": "é"}
        return [response]

    assert running(execute).infer(X).parameters == {"n": 1, "s": "é"}


@pytest.mark.parametrize(
    ("execute", "words"),
    [
        (lambda pb, _: [answer(pb, 1, parameters="[1]")], "a dict or a JSON object"),
        (lambda pb, _: [answer(pb, 1, parameters={"p": []})], "parameter 'p'"),
        (lambda pb, _: [pb.InferenceResponse([None])], "holds NoneType, not a Tensor"),
        (lambda pb, _: [np.ones(2)], "ndarray, not an InferenceResponse"),
        (
            lambda pb, r: r[0].set_release_flags(2),
            "rescheduling a request needs .* iterative_sequence",
        ),
        (lambda pb, r: r[0].exec(), "make a new InferenceRequest"),
        (lambda pb, _: pb.load_model("other"), "cannot be loaded from here"),
        (lambda pb, _: pb.unload_model("other"), "cannot be unloaded from here"),
    ],
)
def test_a_mistake_is_named(running, execute, words):
    with pytest.raises(batchline.ModelError, match=words):
        running(execute).infer(X)


def test_implicit_state_is_updated(running):
    def execute(pb, requests):
        total = sum(tensor.as_numpy() for tensor in requests[0].inputs())
        return [pb.InferenceResponse([pb.Tensor("Y", total), pb.Tensor("AFTER", total)])]

    state = {"input_name": "BEFORE", "output_name": "AFTER", "data_type": "INT32", "dims": [1]}
    state["initial_state"] = [{"data_type": "INT32", "dims": [1], "zero_data": True}]
    m = running(execute, sequence_batching={"state": [state]})
    responses = [m.infer({"X": [[5]]}, sequence_id=1, sequence_start=not n) for n in range(3)]
    assert [dict(r)["Y"].item() for r in responses] == [5, 10, 15]


@pytest.mark.parametrize(
    ("datatype", "sequence", "seen"),
    [("STRING", "abc", b"abc"), ("STRING", 7, b"7"), ("UINT64", 7, 7), ("UINT64", "abc", None)],
)
def test_the_corrid_control_holds_the_id_or_the_request_is_refused(
    running, datatype, sequence, seen
):
    def execute(pb, requests):
        return [
            answer(pb, pb.get_input_tensor_by_name(requests[0], "ID").as_numpy().item() == seen)
        ]

    control = {
        "name": "ID",
        "control": [{"kind": "CONTROL_SEQUENCE_CORRID", "data_type": datatype}],
    }
    m = running(execute, sequence_batching={"control_input": [control]})
    [outcome] = m.infer_batch([(X, {"sequence_id": sequence, "sequence_start": True})])
    if seen is None:
        assert isinstance(outcome, batchline.InvalidRequest)
        says(outcome, "'ID'", "'abc'", "UINT64")
    else:
        assert outcome["Y"].item() == 1


def test_a_model_that_is_not_decoupled_may_answer_through_senders(running):
    def execute(pb, requests):
        now, later, _dropped, empty = (r.get_response_sender() for r in requests[1:])
        now.send(answer(pb, 2), pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        with pytest.raises(pb.TritonModelException, match="second response"):
            now.send(answer(pb, 0))
        threading.Timer(0.05, later.send, (answer(pb, 3), 1)).start()
        empty.send(flags=1)
        return [answer(pb, 1), None, None, None, None]

    *answered, dropped, empty = running(execute, dynamic_batching={}).infer_batch([X] * 5)
    assert [response["Y"].item() for response in answered] == [1, 2, 3]
    says(dropped, "dropped a request")
    says(empty, "final flag without a response")


def test_a_decoupled_models_coroutines_run_side_by_side(loaded):
    source = triton("""
        import asyncio
        both = asyncio.Barrier(2)
        async def execute(self, requests):
            [request] = requests
            x = request.inputs()[0].as_numpy()
            await self.both.wait()
            assert x > 0, "too small"
            request.get_response_sender().send(pb.InferenceResponse([pb.Tensor("Y", x)]), 1)
    """)
    m = loaded(model(**DECOUPLED), source)
    good, bad = m.stream({"X": [[4]]}), m.stream({"X": [[0]]})
    assert [response["Y"].item() for response in good] == [4]
    with pytest.raises(batchline.ModelError, match="too small"):
        next(bad)


def test_a_decoupled_coroutine_that_forgets_the_final_flag_fails_its_request(loaded):
    m = loaded(model(**DECOUPLED), triton("async def execute(self, requests): pass"))
    with pytest.raises(batchline.ModelError, match="final flag"):
        list(m.stream(X))


def test_the_logger_writes_at_each_level(pb, caplog):
    caplog.set_level(logging.DEBUG)
    pb.Logger.log_verbose("100%")
    pb.Logger.log("plain")
    pb.Logger.log("chosen", pb.Logger.WARNING)
    pb.Logger.log_error("bad")
    found = [(record.levelname, record.getMessage()) for record in caplog.records]
    assert found == [("DEBUG", "100%"), ("INFO", "plain"), ("WARNING", "chosen"), ("ERROR", "bad")]


def test_the_datatype_and_serialisation_helpers(pb):
    numbers = {1: np.bool_, 2: np.uint8, 6: np.int8, 9: np.int64, 11: np.float32, 13: np.object_}
    for number, kind in numbers.items():
        assert (pb.triton_to_numpy_type(number), pb.numpy_to_triton_type(kind)) == (kind, number)
    assert pb.triton_to_numpy_type(0) is pb.numpy_to_triton_type(np.complex64) is None
    assert pb.TRITON_STRING_TO_NUMPY["TYPE_STRING"] is np.object_
    encoded = pb.serialize_byte_tensor(np.array([[b"a\0", "é"], [7, b""]], object))
    assert encoded == b"\2\0\0\0a\0\2\0\0\0\xc3\xa9\1\0\0\0007\0\0\0\0"
    assert pb.deserialize_bytes_tensor(encoded).tolist() == [b"a\0", b"\xc3\xa9", b"7", b""]
    assert pb.serialize_byte_tensor(np.ones(1)) is None


@pytest.mark.parametrize("dtype", [bool, np.uint16, np.int64, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_dlpack_shares_memory_as_a_capsule_and_as_an_object(pb, dtype, shape):
    source = pb.Tensor("a", np.zeros(shape, dtype))
    copies = [pb.Tensor.from_dlpack("b", x) for x in (source, source.to_dlpack())]
    copies.append(pb.Tensor.from_dlpack("c", copies[1].to_dlpack()))
    copies[0].as_numpy()[...] = 1
    del source
    gc.collect()
    for copy in copies:
        np.testing.assert_array_equal(copy.as_numpy(), np.ones(shape, dtype), strict=True)


def test_dlpack_with_numpy_and_what_it_cannot_hold(pb):
    tensor = pb.Tensor("a", i32([1, 2]))
    assert (np.from_dlpack(tensor).tolist(), tensor.__dlpack_device__()) == ([1, 2], (1, 0))
    pb.Tensor.from_dlpack("b", capsule := tensor.to_dlpack())
    for used in (capsule, [1, 2]):
        with pytest.raises(pb.TritonModelException, match="not a capsule, or it has been used"):
            pb.Tensor.from_dlpack("b", used)
    with pytest.raises(pb.TritonModelException, match="BYTES"):
        pb.Tensor("a", np.array([b"a"], object)).to_dlpack()


@pytest.mark.parametrize("datatype", ["BOOL", "FP32", "BF16"])
def test_dlpack_with_pytorch(torch, running, datatype):
    def execute(pb, requests):
        [x] = requests[0].inputs()
        by_capsule, by_object = torch.utils.dlpack.from_dlpack(x.to_dlpack()), torch.from_dlpack(x)
        y = pb.Tensor.from_dlpack("Y", torch.utils.dlpack.to_dlpack(by_capsule.T))
        return [pb.InferenceResponse([y, pb.Tensor.from_dlpack("Z", by_object.flip(0))])]

    x, y, z = (tensor(name, [2, 2], datatype) for name in "XYZ")
    m = running(execute, inputs=[x], outputs=[y, z], max_batch_size=0)
    response = m.infer({"X": [[0, 1], [0, 0]]})
    assert (response["Y"].tolist(), response["Z"].tolist()) == ([[0, 0], [1, 0]], [[0, 0], [0, 1]])
    assert response["Y"].dtype.name == {"BOOL": "bool", "FP32": "float32"}.get(datatype, "bfloat16")


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda family: family("no good", "", family.GAUGE), "not a name"),
        (lambda family: family("m", "", 5), "kind must be"),
        (lambda family: [family("m", "", k) for k in (family.GAUGE, family.COUNTER)], "as a gauge"),
        (lambda family: family("m", "", family.GAUGE).Metric({"a-b": "c"}), "label's name"),
        (lambda family: family("m", "", family.HISTOGRAM).Metric(), "needs buckets"),
        (lambda family: family("m", "", family.HISTOGRAM).Metric({}, [2, 1]), "must rise"),
        (lambda family: family("m", "", family.HISTOGRAM).Metric({}, [1]).value(), "no value"),
        (lambda family: family("m", "", family.COUNTER).Metric().set(1), "no set"),
        (lambda family: family("m", "", family.COUNTER).Metric().increment(-1), "cannot grow"),
    ],
)
def test_a_metric_refuses_what_prometheus_would(pb, misuse, words):
    with pytest.raises(pb.TritonModelException, match=words):
        misuse(pb.MetricFamily)


def test_the_requested_output_names_read_as_a_set_and_as_a_list(running):
    seen = []

    def execute(pb, requests):
        seen.append(requests[0].requested_output_names())
        return [pb.InferenceResponse([pb.Tensor(name, i32([[1]])) for name in seen[0]])]

    running(execute, outputs=["Y", "Z"]).infer(X, outputs=["Y"])
    [names] = seen
    assert [names == other for other in ({"Y"}, ["Y"], {"Z"}, ["Z"])] == [True, True, False, False]
    assert (names != {"Y"}, names != ["Z"]) == (False, True)
    assert (names & {"Y", "Z"}, {"Y", "Z"} - names, names | {"Z"}) == ({"Y"}, {"Z"}, {"Y", "Z"})
    assert {"Y"} <= names < {"Y", "Z"}
    assert names.intersection(["Y", "Z"]) == {"Y"}
    assert (names[0], json.dumps(names)) == ("Y", '["Y"]')


@pytest.mark.parametrize(
    ("dims", "reshape", "returned", "sent"),
    [([1], [], (), (1,)), ([2, 3], [6], (1, 3, 2), (1, 2, 3)), ([2, 3], [6], (1, 5), None)],
)
def test_an_output_of_the_right_size_is_reshaped_whatever_its_shape(
    running, dims, reshape, returned, sent
):
    def execute(pb, requests):
        return [pb.InferenceResponse([pb.Tensor("Y", np.ones(returned, np.int32))])]

    m = running(execute, outputs=[tensor("Y", dims, reshape={"shape": reshape})])
    if sent:
        assert m.infer(X)["Y"].shape == sent
    else:
        with pytest.raises(batchline.ModelError, match=r"has shape \[1, 5\]"):
            m.infer(X)
