"""What Triton 2.51 gets wrong, by the README's list. Unlike the other cases, these fail on it."""

import json

import numpy as np
import pytest
from harness import blobs, eventually, i32, same
from test_metrics import growth
from tritonclient.grpc import InferInput

pytestmark = pytest.mark.defects

X = i32([[1, 2, 3]])


def echo(server, datatype, data):
    tensor = {"name": f"IN_{datatype}", "datatype": datatype, "shape": [len(data)], "data": data}
    body = {"inputs": [tensor], "outputs": [{"name": f"OUT_{datatype}"}]}
    status, _, text = server.fetch("/v2/models/echo_all/infer", body)
    return status, json.loads(text.decode(), parse_constant=pytest.fail)


def test_classes_of_a_bytes_output_are_refused(server):
    inputs = {"IN_BYTES": blobs([b"a", b"b"])}
    server.refuses(400, ["OUT_BYTES", "BYTES"], "echo_all", inputs, ["OUT_BYTES"], classes=1)
    assert server.http_client.is_model_ready("echo_all")


def test_pruning_keeps_every_step_that_is_needed(server):
    for name, factor in (("MIDDLE", 2), ("Y", 4)):
        for reply in server.both("ens_open_chain", {"X": X}, [name]):
            same(reply[name], X * factor)


def test_an_output_that_no_step_wrote_is_an_error(server):
    server.refuses(400, ["ens_branches", "CHEAP"], "ens_branches", {"X": i32([[9003, 0, 0]])})


def test_an_optional_input_does_not_stand_in_for_a_required_one(server):
    server.refuses(400, ["BASE", "missing"], "inspector", {"BONUS": i32([1])})


def test_bad_json_is_the_callers_fault(server):
    too_few = {"inputs": [{"name": "IN", "datatype": "INT32", "shape": [1, 3], "data": [1, 2]}]}
    for body, words in ((b'{"inputs": [', "not valid JSON"), (too_few, "2 elements")):
        status, answer, _ = server.post("doubler", body)
        assert status == 400
        assert words in answer["error"]


@pytest.mark.parametrize(("datatype", "value"), [("UINT8", 300), ("UINT8", -1), ("INT32", 2**31)])
def test_integers_do_not_wrap(server, datatype, value):
    status, answer = echo(server, datatype, [value])
    assert status == 400
    assert f"holds {value}" in answer["error"]


def test_numbers_that_are_not_finite_travel_as_valid_json(server):
    values = ["NaN", "Infinity", "-Infinity", 1.5]
    assert echo(server, "FP32", values)[1]["outputs"][0]["data"] == values
    sent = np.array([np.nan, -np.inf, 1.5], np.float32)
    reply = server.http("echo_all", {"IN_FP32": sent}, ["OUT_FP32"], binary=False)
    np.testing.assert_array_equal(reply["OUT_FP32"], sent)


def test_bytes_that_are_not_text_are_never_written_into_json(server):
    tensor = {"name": "IN_BYTES", "datatype": "BYTES", "shape": [1]}
    header = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": 5}}]}).encode()
    length = {"Inference-Header-Content-Length": str(len(header))}
    status, answer, _ = server.post("echo_all", header + b"\x01\x00\x00\x00\xff", length)
    assert status == 400
    assert "OUT_BYTES" in answer["error"]
    assert "binary" in answer["error"]


def test_fp16_travels_as_json(server):
    assert echo(server, "FP16", [0.5, -65504])[1]["outputs"][0]["data"] == [0.5, -65504]


def test_an_empty_batch_gets_an_empty_answer(server):
    empty = np.zeros((0, 3), np.int32)
    for reply in server.both("pair_math", {"LEFT": empty, "RIGHT": empty}):
        same(reply["SUM"], empty)


def test_counters_count_each_request_once_and_for_what_it_was(server):
    names = ("request_success", "request_failure")
    model, ensemble = growth(server, "doubler", *names), growth(server, "ens_chain", *names)
    assert server.http("doubler", {"IN": i32([[9001]])}).error  # An error response.
    eventually(model, [0, 1])
    assert server.http("ens_chain", {"X": i32([[9001]])}).error
    eventually(lambda: model() + ensemble(), [0, 2, 0, 1])
    assert server.http("doubler", {"WRONG": X}).error  # Refused by the client's checks,
    assert server.post("doubler", b"{")[0] == 400  # and by the gateway's.
    eventually(model, [0, 4])
    assert server.settled(ensemble) == [0, 1]


def test_an_idle_model_with_priority_levels_wakes_for_every_request(server):
    for number in range(300):
        # One that woke nobody would lie there until its reader looked again, after 5 s.
        tensor = InferInput("IN", [1, 1], "INT32").set_data_from_numpy(i32([[number]]))
        options = {"priority": 1 + number % 3, "client_timeout": 4}
        reply = server.grpc_client.infer("queue_priority", [tensor], **options)
        assert reply.as_numpy("OUT").item() == number


def test_an_ensembles_stream_always_ends_with_an_empty_final(stream):
    for how_many in (1, 2, 7):
        inputs = {"FIRST": i32([1]), "COUNT": i32([how_many])}
        stream.send("ens_stream", inputs, enable_empty_final_response=True)
        *data, last = stream.until_final()
        assert (len(data), last.outputs, last.final) == (how_many, {}, True)


def test_a_streams_responses_are_counted_by_position(server, stream):
    def counts():
        by_index = server.statistics("count_up")["response_stats"]
        outcomes = enumerate(["success", "fail", "success", "empty_response"])
        found = [by_index.get(str(at), {}).get(name, {}).get("count", 0) for at, name in outcomes]
        return np.array([*found, server.statistics("count_up")["inference_stats"]["fail"]["count"]])

    before = server.settled(lambda: counts().tolist())
    stream.send("count_up", {"FIRST": i32([1312]), "COUNT": i32([3])}, parameters={"go_on": True})
    stream.take(3)
    eventually(lambda: (counts() - before).tolist(), [1, 1, 1, 1, 0])
    (entry,) = server.grpc_client.get_inference_statistics("count_up").model_stats
    assert entry.response_stats["0"].compute_infer.ns > 0
