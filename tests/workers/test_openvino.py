"""OpenVINO models, held to what OpenVINO itself answers."""

import importlib
import sys

import numpy as np
import pytest

from batchline import testing
from batchline.repository.report import check_repository
from support import require, says
from support.models import model, tensor, write_model

WEIGHTS = np.random.default_rng(0).normal(size=(3, 2)).astype("f4")
X = np.random.default_rng(1).normal(size=(3, 3)).astype("f4")


@pytest.fixture(scope="module")
def ov():
    require("openvino")
    # Through the backend, which keeps the import from being reported to OpenVINO's maker.
    return importlib.import_module("batchline.workers.backends.openvino").openvino


def config(x=(3,), y=(2,), data_type="FP32", **fields):
    fields = {"backend": "openvino"} | fields
    return model([tensor("x", x, data_type)], [tensor("y", y, data_type)], **fields)


def write(ov, root, configuration, shape=(-1, 3), finish=lambda ops, y: y, name="m"):
    """Saves tanh(x @ WEIGHTS), and returns the model's folder."""
    ops = importlib.import_module("openvino.opset13")
    x = ops.parameter(list(shape), np.float32)
    y = finish(ops, ops.tanh(ops.matmul(x, WEIGHTS, False, False)))
    x.output(0).set_names({"x"})
    y.output(0).set_names({"y", "z"})
    (root / name / "1").mkdir(parents=True)
    if configuration:
        write_model(root, name, configuration, versions=())
    ov.save_model(ov.Model([y], [x]), root / name / "1" / "model.xml", compress_to_fp16=False)
    return root / name


def own_answer(ov, folder, x):
    """In FP32, which is not OpenVINO's default on a CPU that has BF16."""
    network = ov.Core().read_model(folder / "1" / "model.xml")
    network.reshape(list(x.shape))
    return ov.Core().compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]


def test_a_model_with_no_configuration_is_served(ov, site):
    folder = write(ov, site.repository, None)
    [report] = check_repository(site.repository)
    assert (report.backend, report.status) == ("openvino", "ready")
    site.worker().ready()
    answer = site.client.infer("m", {"x": X})["y"]
    np.testing.assert_allclose(answer, own_answer(ov, folder, X), rtol=1e-5)


def test_importing_it_loads_no_telemetry(ov):
    assert "openvino.tools.ovc" in sys.modules
    assert [name for name, m in sys.modules.copy().items() if m and "openvino_tele" in name] == []


@pytest.mark.parametrize("streams", ["2", "auto", "NUMA"])
def test_a_model_that_was_saved_for_one_row_takes_a_batch_in_another_datatype(
    ov, tmp_path, streams
):
    parameters = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": 1, "HINT_BF16": "NO"}
    configuration = config(data_type="FP64", parameters=parameters, dynamic_batching={})
    folder = write(ov, tmp_path, configuration, shape=(1, 3))
    with testing.load(folder) as loaded:
        x = X.astype("f8")
        answers = [each["y"] for each in loaded.infer_batch([{"x": x[:1]}, {"x": x[1:]}])]
    assert [(len(answer), answer.dtype) for answer in answers] == [(1, "f8"), (2, "f8")]
    expected = own_answer(ov, folder, X)
    np.testing.assert_allclose(np.concatenate(answers), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["ENABLE_BATCH_PADDING", "SKIP_OV_DYNAMIC_BATCHSIZE"])
def test_a_model_that_takes_only_full_batches_gets_them_padded(ov, tmp_path, name):
    def in_four_rows(ops, y):
        return ops.reshape(y, np.array([4, 2]), False)

    configuration = config(max_batch_size=4, parameters={name: "YES"})
    folder = write(ov, tmp_path, configuration, (4, 3), in_four_rows)
    with testing.load(folder) as loaded:
        answer = loaded.infer({"x": X})["y"]
    np.testing.assert_allclose(answer, own_answer(ov, folder, np.vstack([X, X[:1]]))[:3], rtol=1e-5)


def test_inputs_are_reshaped_to_the_configuration_only_on_request(ov, tmp_path):
    fields = {"x": (3, 3), "y": (3, 2), "max_batch_size": 0}
    with pytest.raises(testing.ConfigError, match=r"'x' has shape \[5, 3\]"):
        testing.load(write(ov, tmp_path, config(**fields), (5, 3), name="plain"))
    folder = write(ov, tmp_path, config(**fields, parameters={"RESHAPE_IO_LAYERS": "yes"}), (5, 3))
    with testing.load(folder) as loaded:
        np.testing.assert_allclose(loaded.infer({"x": X})["y"], own_answer(ov, folder, X), 1e-5)


@pytest.mark.parametrize(
    ("configuration", "words"),
    [
        (config() | {"output": [tensor("yy", [2], "FP32")]}, ["no output 'yy'", "choices are y"]),
        (config() | {"input": [tensor("xx", [3], "FP32")]}, ["no input 'xx'", "choices are x"]),
        (config(y=(5,)), ["output 'y' has shape [-1, 2]"]),
        (config(data_type="BYTES"), ["input 'x' is BYTES"]),
        (config(default_model_filename="model.bin"), ["OpenVINO cannot load", "model.bin"]),
    ],
)
def test_a_configuration_that_does_not_fit_is_named(ov, tmp_path, configuration, words):
    with pytest.raises(testing.ConfigError) as caught:
        testing.load(write(ov, tmp_path, configuration))
    says(caught, *words)


def write_graph(ov, root, configuration, inputs, y, sinks=()):
    for name, node in (*inputs.items(), ("y", y)):
        node.output(0).set_names({name})
    write_model(root, "m", configuration | {"backend": "openvino"}, versions=())
    (root / "m/1").mkdir()
    result = importlib.import_module("openvino.opset13").result(y)
    network = ov.Model(results=[result], sinks=list(sinks), parameters=list(inputs.values()))
    ov.save_model(network, root / "m/1/model.xml", compress_to_fp16=False)
    return root / "m"


def test_each_request_has_its_own_scalar(ov, tmp_path):
    ops = importlib.import_module("openvino.opset13")
    x, k = ops.parameter([-1, 1], np.float32), ops.parameter([], np.float32)
    tensors = [tensor(name, [1], "FP32") for name in "xky"]
    configuration = model(tensors[:2], tensors[2:], dynamic_batching={})
    folder = write_graph(ov, tmp_path, configuration, {"x": x, "k": k}, ops.multiply(x, k))
    with testing.load(folder) as m:
        responses = m.infer_batch([{"x": [[1.0]], "k": [[factor]]} for factor in (2.0, 3.0)])
    assert [each["y"].tolist() for each in responses] == [[[2]], [[3]]]


def test_a_graph_that_keeps_state_is_warned_of(ov, tmp_path, caplog):
    ops = importlib.import_module("openvino.opset13")
    x = ops.parameter([1], np.float32)
    y = ops.add(ops.read_value(ops.constant(np.zeros(1, "f4")), "sum", np.float32, [1]), x)
    configuration = config([1], [1], max_batch_size=0)
    with testing.load(
        write_graph(ov, tmp_path, configuration, {"x": x}, y, [ops.assign(y, "sum")])
    ):
        says(caplog.text, "its graph has state")
