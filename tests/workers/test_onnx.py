import numpy as np
import pytest
from onnx import TensorProto, helper, save

import batchline
from batchline import testing
from batchline.core.errors import ConfigError
from batchline.repository.loading import load_repository
from support import says
from support.backends import backend_of, run_batch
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
    write_graph(root, graph, model(**config | fields))


def write_graph(root, graph, config):
    write_model(root, "m", config, versions=())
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


def test_a_worker_names_the_model_whose_configuration_disagrees_with_its_graph(site):
    write_onnx(site.repository, inputs=INPUTS[:1])
    worker = site.worker()
    assert worker.wait() == 1
    says(worker.output, "model 'm' version 1 failed to load", "needs input 'TEXT'")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"outputs": [tensor("y", [2], "FP32")]}, ["no output 'y'", "did you mean 'Y'"]),
        ({"outputs": [tensor("Y", [2], "FP16")]}, ["output 'Y' is FP32", "FP16"]),
        ({"outputs": [tensor("Y", [3], "FP32")]}, ["output 'Y' has shape [-1, 2]", "[-1, 3]"]),
        ({"rows": 1}, ["fixed first dimension"]),
    ],
)
def test_a_configuration_that_disagrees_with_the_graph_fails_at_load(tmp_path, fields, words):
    write_onnx(tmp_path, **fields)
    with pytest.raises(ConfigError) as caught:
        testing.load(tmp_path / "m")
    says(caught, *words)


def int_graph(nodes, inputs, outputs, rank):
    def values(names):
        return [helper.make_tensor_value_info(n, TensorProto.INT32, [None] * rank) for n in names]

    return helper.make_graph(
        [helper.make_node(*node) for node in nodes], "g", values(inputs), values(outputs)
    )


def test_implicit_state_and_controls_reach_a_graph(site):
    nodes = [
        ("Mul", ["OLD", "KEEP"], ["kept"]),
        ("Add", ["kept", "X"], ["NEW"]),
        ("Neg", ["NEW"], ["Y"]),
    ]
    sequencing = {
        "max_sequence_idle_microseconds": 600_000_000,
        "control_input": [{"name": "KEEP", "control": [{"int32_false_true": [1, 0]}]}],
        "state": [{"input_name": "OLD", "output_name": "NEW", "data_type": "INT32", "dims": [1]}],
    }
    config = model([tensor("X", [1])], backend="onnxruntime", sequence_batching=sequencing)
    write_graph(site.repository, int_graph(nodes, ["X", "OLD", "KEEP"], ["Y", "NEW"], 2), config)
    site.worker().ready()
    totals = [
        site.client.infer("m", {"X": [x]}, sequence_id=s, sequence_start=x < 3)["Y"].item()
        for s, x in (("a", 1), ("b", 2), ("a", 10), ("b", 20))
    ]
    assert totals == [-1, -2, -11, -22]


def test_a_graph_takes_a_flat_ragged_batch_with_its_batch_input(site):
    nodes = [("ReduceMax", ["COUNTS"], ["most"]), ("Mul", ["X", "most"], ["Y"])]
    config = model(
        [tensor("X", allow_ragged_batch=True)],
        max_batch_size=2,
        backend="onnxruntime",
        dynamic_batching={"max_queue_delay_microseconds": 600_000_000},
        batch_input=[{"target_name": ["COUNTS"], "data_type": "INT32", "source_input": ["X"]}],
        batch_output=[{"target_name": ["Y"], "source_input": ["X"]}],
    )
    write_graph(site.repository, int_graph(nodes, ["X", "COUNTS"], ["Y"], 1), config)
    site.worker().ready()
    jobs = site.client.submit_many("m", [(None, {"X": [[1]]}), (None, {"X": [[2, 3, 4]]})])
    assert [job.result()["Y"].tolist() for job in jobs] == [[[3]], [[6, 9, 12]]]


def test_a_graph_needs_no_configuration(tmp_path):
    write_onnx(tmp_path)
    (tmp_path / "m" / "config.yaml").unlink()
    backend = backend_of(tmp_path)
    write_onnx(tmp_path / "written", max_batch_size=4, dynamic_batching={})
    assert backend.config == load_repository(tmp_path / "written").models["m"]
    inputs = {"X": np.array([[1, 2]], np.float32), "TEXT": np.array([["a"]], object)}
    assert run_batch(backend, inputs) == [{"Y": [[2, 4]], "SAME": [[b"a"]]}]


def test_a_file_that_is_no_graph_is_named(tmp_path):
    write_model(tmp_path, "m", {"default_model_filename": "net.onnx"})
    (tmp_path / "m" / "1" / "net.onnx").write_text("version 1 of a pointer to a large file")
    with pytest.raises(ConfigError, match=r"could not be completed.*cannot load .*1/net\.onnx"):
        backend_of(tmp_path)


def test_a_scalar_output_may_be_declared_with_dims_of_one(tmp_path):
    graph = int_graph([("Size", ["X"], ["Y"])], ["X"], [], 1)
    graph.output.append(helper.make_tensor_value_info("Y", TensorProto.INT64, []))
    outputs = [tensor("Y", [1], "INT64")]
    write_graph(tmp_path, graph, model(outputs=outputs, max_batch_size=0, backend="onnxruntime"))
    assert run_batch(backend_of(tmp_path), {"X": [5, 6]}) == [{"Y": [2]}]
