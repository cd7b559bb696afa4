"""The gRPC service, beyond what the conformance suite has."""

import queue

import grpc
import numpy as np
import pytest
from tritonclient.grpc import InferResult, service_pb2_grpc
from tritonclient.grpc import service_pb2 as pb

from batchline.repository.schema import ModelConfigProto
from support import PATIENCE_S, eventually, says
from support.gateway import FLAGS  # noqa: F401
from support.models import ensemble, model, native, step, tensor, triton
from support.probe import block, probe
from support.streams import FLAGGING, counter

CODES = grpc.StatusCode
SILENT = """
def execute(self, requests):
    requests[0].get_response_sender().send(pb.InferenceResponse([]), flags=1)
"""
MODELS = {
    "flagging": FLAGGING,
    "flagged": ensemble(step("flagging", "X", "Y")),
    "flagged_twice": ensemble(step("flagged", "X", "Y")),
    "flagged_doubled": ensemble(step("flagging", "X", "N"), step("m", "N", "Y")),
    "m": probe(),
    "count": counter("thread"),
    "doubled": ensemble(step("count", "X", "N"), step("m", "N", "Y"), max_batch_size=0),
    "paced": ensemble(step("count", "X", "N"), step("m", "N", "Y"), max_batch_size=0),
    "silent": (model(model_transaction_policy={"decoupled": True}), triton(SILENT)),
    "wordy": (model([tensor("X", data_type="INT8")]), native('raise ValueError("é" * 100_000)')),
}

MODELS["paced"]["ensemble_scheduling"]["max_inflight_requests"] = 3


@pytest.fixture
def stub(served):
    with grpc.insecure_channel(served.role.listens("grpc")) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def request_of(name, values, datatype="INT32", **parameters):
    shape = [len(values)] if name in ("count", "doubled") else [1, len(values)]
    request = pb.ModelInferRequest(model_name=name)
    request.inputs.add(name="X", datatype=datatype, shape=shape).contents.int_contents.extend(
        values
    )
    for key, value in parameters.items():
        request.parameters[key].string_param = str(value)
    return request


def refusal(call, request, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(request, **{"timeout": PATIENCE_S} | options)
    return caught.value.code(), caught.value.details()


def y_of(response):
    return InferResult(response).as_numpy("Y").ravel().tolist()


def flags_and_sizes(stub, request):
    messages = stub.ModelStreamInfer(iter([request]), timeout=PATIENCE_S)
    responses = [message.infer_response for message in messages]
    return [(r.parameters["triton_final_response"].bool_param, len(r.outputs)) for r in responses]


@pytest.mark.parametrize("name", ["flagging", "flagged", "flagged_twice", "flagged_doubled"])
def test_a_last_response_says_that_it_is_final_if_no_empty_one_is_to_follow(stub, name):
    assert flags_and_sizes(stub, request_of(name, [1])) == [(False, 1), (True, 1)]


@pytest.mark.parametrize("name", ["flagging", "flagged", "flagged_twice"])
def test_an_empty_final_response_that_a_model_sends_is_passed_on(stub, name):
    assert flags_and_sizes(stub, request_of(name, [0])) == [(False, 1), (True, 0)]


def test_an_ensembles_final_flag_comes_alone_to_a_client_that_asks_for_that(stub):
    request = request_of("flagged", [1])
    request.parameters["triton_enable_empty_final_response"].bool_param = True
    assert flags_and_sizes(stub, request) == [(False, 1), (False, 1), (True, 0)]


def test_bad_requests_are_told_their_fault(stub):
    both, too_many, version = (request_of("m", [1]) for _ in range(3))
    both.raw_input_contents.append(bytes(4))
    too_many.raw_input_contents.extend([bytes(4)] * 2)
    version.model_version = "one"
    huge = request_of("m", [1])
    huge.inputs[0].shape[1] = 10**12
    for request, words in (
        (both, "both contents and raw"),
        (too_many, "1 inputs but 2"),
        (version, "'one'"),
        (huge, "needs 4000000000000"),
        (request_of("wordy", [300], "INT8"), "holds 300"),
        (request_of("m", [1], "FP32"), "goes in fp32_contents"),
    ):
        code, details = refusal(stub.ModelInfer, request)
        assert code == CODES.INVALID_ARGUMENT
        says(details, words)


def test_a_long_error_keeps_its_status(stub):
    code, details = refusal(stub.ModelInfer, request_of("wordy", [1], "INT8"))
    assert code == CODES.INTERNAL
    says(details, "ValueError: éé")


def test_what_is_not_offered_is_unimplemented(stub):
    for call, request in (
        (stub.SystemSharedMemoryStatus, pb.SystemSharedMemoryStatusRequest()),
        (stub.CudaSharedMemoryRegister, pb.CudaSharedMemoryRegisterRequest()),
    ):
        assert refusal(call, request)[0] == CODES.UNIMPLEMENTED


def test_a_calls_deadline_is_its_requests(served, stub, gate, calls):
    blocker = block(served.client, gate, "m")
    late = request_of("m", [1], **calls.parameters)
    late.id = "late"

    def unfinished():
        return int(served.redis.hget(served.keys("m").load, "requests"))

    call = stub.ModelInfer.future(late, timeout=1)
    eventually(lambda: unfinished() == 2 or call.done())
    assert call.code() == CODES.DEADLINE_EXCEEDED
    eventually(lambda: unfinished() == 1)  # The caller's own timer is ahead of the gateway's.
    gate.open()
    blocker.result()
    assert y_of(stub.ModelInfer(request_of("m", [2]))) == [4]
    assert calls.ids() == []


def test_a_stream_is_answered_whole_after_its_client_has_stopped_sending(stub):
    requests = [request_of("m", [n]) for n in range(500)]
    requests[7].model_name, requests[7].id = "none", "seventh"
    replies = list(stub.ModelStreamInfer(iter(requests), timeout=PATIENCE_S))
    failed = replies.pop(7)
    says(failed.error_message, "'none'")
    assert failed.infer_response.id == "seventh"
    assert [y_of(r.infer_response) for r in replies] == [[2 * n] for n in range(500) if n != 7]


def test_a_client_may_ask_for_an_error_to_end_its_stream(stub):
    requests = iter([request_of("m", [1]), request_of("none", [1])])
    replies = stub.ModelStreamInfer(requests, metadata=[("triton_grpc_error", "true")])
    assert y_of(next(replies).infer_response) == [2]
    with pytest.raises(grpc.RpcError) as caught:
        next(replies)
    assert caught.value.code() == CODES.NOT_FOUND


def test_cancelling_reaches_a_decoupled_step_that_is_running_inside_an_ensemble(stub, tmp_path):
    requests, closed = queue.Queue(), tmp_path / "closed"
    requests.put(request_of("doubled", [2000, 10**8], closed=closed))
    replies = stub.ModelStreamInfer(iter(requests.get, None))
    assert y_of(next(replies).infer_response) == [4000]
    replies.cancel()
    requests.put(None)
    eventually(closed.exists)


def test_statistics_and_the_index_cover_every_model(stub):
    stub.ModelInfer(request_of("m", np.arange(3)))
    stats = stub.ModelStatistics(pb.ModelStatisticsRequest()).model_stats
    index = stub.RepositoryIndex(pb.RepositoryIndexRequest(ready=True)).models
    assert [s.name for s in stats] == [m.name for m in index] == sorted(MODELS)


def test_an_empty_response_that_the_model_sent_with_its_final_flag_is_delivered(stub):
    request = request_of("silent", [1])
    [reply] = stub.ModelStreamInfer(iter([request]), timeout=PATIENCE_S)
    assert reply.infer_response.parameters["triton_final_response"].bool_param


def test_a_crowd_of_calls_is_kept_apart_while_some_are_cancelled(stub):
    calls = [stub.ModelInfer.future(request_of("m", [n]), timeout=PATIENCE_S) for n in range(300)]
    for call in calls[::3]:
        call.cancel()
    kept = [n for n in range(300) if n % 3]
    assert [y_of(calls[n].result()) for n in kept] == [[2 * n] for n in kept]


def test_a_configuration_is_sent_with_fields_that_the_gateways_tritonclient_may_lack(stub):
    response = stub.ModelConfig(pb.ModelConfigRequest(name="paced"), timeout=PATIENCE_S)
    config = ModelConfigProto.FromString(response.config.SerializeToString())
    assert config.ensemble_scheduling.max_inflight_requests == 3
