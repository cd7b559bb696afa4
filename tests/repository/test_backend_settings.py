"""What `batchline check` and a worker say of each backend's settings, with no model loaded."""

import importlib.util

import pytest

from batchline.core.errors import ConfigError
from batchline.repository.loading import load_repository
from batchline.repository.report import check_repository
from batchline.workers.supervisor.placement import place_instances
from support import says
from support.backends import backend_of
from support.models import model, tensor, write_model

#: Each backend that runs only on the CPU, with its usual file, its module and its extra.
BACKENDS = [
    ("openvino", "model.xml", "openvino", "openvino"),
    ("fil", "xgboost.json", "treelite", "fil"),
    ("tensorflow", "model.savedmodel", "tensorflow", "tensorflow"),
]


def checked(root, backend, **fields):
    tensors = {"inputs": [tensor("X", [2], "FP32")], "outputs": [tensor("Y", [1], "FP32")]}
    write_model(root, "m", model(**tensors | fields, backend=backend))
    for name in (row[1] for row in BACKENDS if row[0] == backend):
        (root / "m" / "1" / name).touch()
    return check_repository(root)[0]


@pytest.mark.parametrize(
    ("backend", "fields", "words"),
    [
        ("openvino", {"parameters": {"CPU_EXTENSION_PATH": "a.so"}}, ["CPU_EXTENSION_PATH is not"]),
        ("openvino", {"parameters": {"TARGET_DEVICE": "NPU"}}, ["TARGET_DEVICE must be CPU"]),
        ("openvino", {"parameters": {"NUM_STREAMS": "-3"}}, ["AUTO, NUMA or a number"]),
        ("fil", {"parameters": {"model_type": "catboost"}}, ["model_type must be", "lightgbm"]),
        ("fil", {"parameters": {"threshold": "nan"}}, ["threshold must be a number"]),
        ("fil", {"inputs": [tensor("X", [2], "FP64")]}, ["input 'X'", "one FP32 input"]),
        ("fil", {"outputs": [tensor(n, [1], "FP32") for n in "YZ"]}, ["output 'Z'", "one FP32"]),
        ("fil", {"outputs": [tensor("treeshap_output", [3], "FP32")]}, ["treeshap_output is not"]),
        ("tensorflow", {"parameters": {"TF_INIT_OPS_FILE": "a.json"}}, ["TF_INIT_OPS_FILE is not"]),
        ("tensorflow", {"platform": "tensorflow_graphdef"}, ["GraphDef to a SavedModel"]),
        ("tensorflow", {"default_model_filename": "a.graphdef"}, ["GraphDef to a SavedModel"]),
        ("tensorrt", {}, ["'tensorrt' is not supported", "'onnxruntime'", "a Python model"]),
        ("", {"platform": "tensorrt_plan"}, ["'tensorrt_plan' is not supported", "'onnxruntime'"]),
        ("vllm", {}, ["'vllm' is not supported", "--backend-directory"]),
        ("pytorch", {"runtime": "other.py"}, ["does not support runtime"]),
        (
            "pytorch",
            {"runtime": "model.py", "parameters": {"EXECUTION_ENV_PATH": "env"}},
            ["EXECUTION_ENV_PATH is not"],
        ),
    ],
)
def test_check_and_a_worker_refuse_the_same(tmp_path, backend, fields, words):
    says(checked(tmp_path, backend, **fields).faults[0].message, *words)
    with pytest.raises(ConfigError) as caught:
        load_repository(tmp_path)
    says(caught, *words)


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        ("openvino", "COMPILATION_NUM_THREADS"),
        ("fil", "threads_per_tree"),
        ("tensorflow", "MAX_SESSION_SHARE_COUNT"),
    ],
)
def test_a_parameter_that_only_tunes_gets_a_warning(tmp_path, backend, name):
    report = checked(tmp_path, backend, parameters={name: 2})
    assert report.faults == []
    assert f"parameter {name!r} is ignored" in [warning.message for warning in report.warnings]


@pytest.mark.parametrize(("backend", "module", "extra"), [(b, m, e) for b, _, m, e in BACKENDS])
def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch, backend, module, extra):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == module else find(n))
    says(checked(tmp_path, backend).warnings[0].message, module, f"`{extra}` extra")
    with pytest.raises(ConfigError, match=f"needs {module}.*`{extra}` extra"):
        backend_of(tmp_path)


@pytest.mark.parametrize("backend", [row[0] for row in BACKENDS])
def test_a_gpu_group_needs_the_fallback_to_the_cpu(tmp_path, backend):
    report = checked(tmp_path, backend, instance_group=[{"kind": "GPU"}])
    says(report.warnings[-1].message, "--cpu-fallback", f"{backend!r} has no GPU support")
    config = load_repository(tmp_path).models["m"]
    with pytest.raises(ConfigError, match="no GPU support"):
        list(place_instances(tmp_path / "m", config, cpu_fallback=False))
    assert [spec.gpu for spec in place_instances(tmp_path, config, cpu_fallback=True)] == [None]


@pytest.mark.parametrize(
    ("filename", "advice"), [("model.plan", "'onnxruntime'"), ("model.graphdef", "SavedModel")]
)
def test_a_file_that_cannot_be_run_is_recognised_with_no_configuration(tmp_path, filename, advice):
    (tmp_path / "m" / "1").mkdir(parents=True)
    (tmp_path / "m" / "1" / filename).touch()
    says(check_repository(tmp_path)[0].faults[0].message, "is not supported", advice)
