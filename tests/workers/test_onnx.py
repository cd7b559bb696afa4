import pytest
from onnx import TensorProto, helper, save

import batchline
from support import says
from support.models import model, tensor, write_model

INPUTS = [tensor("X", [2], "FP32"), tensor("TEXT", [1], "BYTES")]
OUTPUTS = [tensor("Y", [2], "FP32"), tensor("SAME", [1], "BYTES")]


def write_onnx(root, rows="rows", **fields):
    def value(name, kind, width):
        return helper.make_tensor_value_info(name, kind, [rows, width])

    graph = helper.make_graph(
        [
            helper.make_node("Add", ["X", "X"], ["Y"]),
            helper.make_node("Identity", ["TEXT"], ["SAME"]),
        ],
        "double",
        [value("X", TensorProto.FLOAT, 2), value("TEXT", TensorProto.STRING, 1)],
        [value("Y", TensorProto.FLOAT, 2), value("SAME", TensorProto.STRING, 1)],
    )
    config = {"inputs": INPUTS, "outputs": OUTPUTS, "backend": "", "platform": "onnxruntime_onnx"}
    write_model(root, "m", model(**config | fields), versions=())
    (root / "m" / "1").mkdir()
    opsets = [helper.make_opsetid("", 17)]
    save(helper.make_model(graph, opset_imports=opsets, ir_version=8), root / "m/1/model.onnx")


def test_a_batch_of_numbers_and_text_is_split_back_to_its_callers(site):
    write_onnx(
        site.repository,
        dynamic_batching={"preferred_batch_size": [4], "max_queue_delay_microseconds": 600_000_000},
        parameters={"intra_op_thread_count": 1},
    )
    site.worker().ready()
    first = site.client.submit("m", {"X": [[1, 2]], "TEXT": ["é"]})
    bad = site.client.submit("m", {"X": [[0, 0]], "TEXT": [b"\xff"]})
    last = site.client.submit("m", {"X": [[3, 4], [5, 6]], "TEXT": ["a", "b"]}, outputs=["Y"])
    assert first.result()["Y"].tolist() == [[2, 4]]
    assert first.result()["SAME"].tolist() == [["é".encode()]]
    assert {n: a.tolist() for n, a in last.result().items()} == {"Y": [[6, 8], [10, 12]]}
    with pytest.raises(batchline.InvalidRequest, match="input 'TEXT' is not UTF-8"):
        bad.result()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"inputs": INPUTS[:1]}, ["needs input 'TEXT'"]),
        ({"outputs": [tensor("y", [2], "FP32")]}, ["no output 'y'", "did you mean 'Y'"]),
        ({"outputs": [tensor("Y", [2], "FP16")]}, ["output 'Y' is FP32", "FP16"]),
        ({"outputs": [tensor("Y", [3], "FP32")]}, ["output 'Y' has shape [-1, 2]", "[-1, 3]"]),
        ({"rows": 1}, ["fixed first dimension"]),
    ],
)
def test_a_configuration_that_disagrees_with_the_graph_fails_at_load(site, fields, words):
    write_onnx(site.repository, **fields)
    worker = site.worker()
    assert worker.wait() == 1
    says(worker.output, "model 'm' version 1 failed to load", *words)
