import importlib.util
import os
import runpy
import shutil

import ml_dtypes
import numpy as np
import pytest

import batchline
from batchline import testing
from batchline.core.errors import ConfigError
from batchline.repository.report import check_repository
from batchline.workers.backends.torch_names import match_names, names_at
from support import lacking, says
from support.backends import backend_of, run_batch
from support.models import model, tensor, write_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module")
def torch():
    if importlib.util.find_spec("torch") is None:
        lacking("PyTorch is not installed: run `make .venv/.has-test-torch`")
    return importlib.import_module("torch")


def write_config(root, inputs, outputs, filename="model.pt", **fields):
    """Returns where the model's file belongs."""
    write_model(root, "m", model(inputs, outputs, **{"backend": "pytorch"} | fields), versions=())
    (root / "m" / "1").mkdir()
    return root / "m" / "1" / filename


@pytest.fixture
def script(torch, tmp_path):
    """Writes a TorchScript model with this `forward`, and returns its repository."""

    def write(forward, inputs=("X",), outputs=("Y",), root=tmp_path, **fields):
        class Script(torch.jit.ScriptModule):  # A class takes only one definition.
            pass

        module = Script()
        module.define(f"def forward(self, {forward}\n")
        module.save(write_config(root, inputs, outputs, **fields))
        return root

    return write


def test_a_stateful_script_is_served_with_its_controls(script, site):
    sequencing = {
        "max_sequence_idle_microseconds": 600_000_000,
        "control_input": [{"name": "KEEP__1", "control": [{"int32_false_true": [1, 0]}]}],
        "state": [
            {"input_name": "OLD__2", "output_name": "NEW__0", "data_type": "INT32", "dims": [1]}
        ],
    }
    script(
        "x, keep, old): return old * keep + x, -(old * keep + x)",
        [tensor("X__0", [1])],
        ["Y__1"],
        root=site.repository,
        filename="net.torchscript",
        default_model_filename="net.torchscript",
        backend="",
        platform="pytorch_libtorch",
        sequence_batching=sequencing,
        parameters={"INTRA_OP_THREAD_COUNT": 1, "INTER_OP_THREAD_COUNT": 1},
    )
    site.worker().ready()
    totals = [
        site.client.infer("m", {"X__0": [x]}, sequence_id=s, sequence_start=x < 3)["Y__1"].item()
        for s, x in (("a", 1), ("b", 2), ("a", 10), ("b", 20))
    ]
    assert totals == [-1, -2, -11, -22]


@pytest.mark.parametrize(
    ("forward", "a", "b", "inputs", "outputs"),
    [
        ("a, b): return a - b, a + b", "IN__0", "IN__1", ["IN__1", "IN__0"], ["SUM__1", "LESS__0"]),
        ("a, b): return a + b, a - b", "a", "b", ["b", "a"], ["SUM", "LESS"]),
        ("a, b): return [a + b, a - b]", "P", "Q", ["P", "Q"], ["SUM", "LESS"]),
        (
            "d: Dict[str, Tensor]): return {'less': d['P'] - d['Q'], 'sum': d['P'] + d['Q']}",
            *("P", "Q", ["Q", "P"], ["sum", "less"]),
        ),
    ],
    ids=["indices", "arguments", "order", "dicts"],
)
def test_tensors_reach_the_right_arguments_and_rows_their_callers(
    script, forward, a, b, inputs, outputs
):
    backend = backend_of(script(forward, inputs, outputs))
    total, less = outputs
    assert run_batch(backend, {a: [[5]], b: [[3]]}, {a: [[10], [20]], b: [[1], [2]]}) == [
        {total: [[8]], less: [[2]]},
        {total: [[11], [22]], less: [[9], [18]]},
    ]


def test_a_traced_module_runs_in_evaluation_mode(torch, tmp_path):
    layers = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False), torch.nn.Dropout(0.999))
    torch.nn.init.constant_(layers[0].weight, 2)
    inputs, outputs = [tensor("INPUT__0", [2], "FP32")], [tensor("OUTPUT__0", [1], "FP32")]
    layers[1] = torch.jit.script(layers[1])  # So that it is saved in training mode.
    traced = torch.jit.trace(layers, torch.ones(1, 2), check_trace=False)
    traced.save(write_config(tmp_path, inputs, outputs, backend=""))
    rows = np.array([[1, 2], [3, 4]], np.float32)
    assert run_batch(backend_of(tmp_path), {"INPUT__0": rows}) == [{"OUTPUT__0": [[6], [14]]}]


def test_an_optional_input_that_is_left_out_is_none(script):
    inputs = ["x", tensor("bias", optional=True)]
    forward = "x, bias: Optional[Tensor], k: int = 2): return x * k if bias is None else x + bias"
    backend = backend_of(script(forward, inputs))
    assert run_batch(backend, {"x": [[4]]}) == [{"Y": [[8]]}]
    assert run_batch(backend, {"x": [[4]], "bias": [[1]]}) == [{"Y": [[5]]}]


def test_text_travels_as_a_flat_list_and_bad_text_fails_alone(script):
    forward = "texts: List[str]): return [text + '!' for text in texts]"
    backend = backend_of(script(forward, [tensor("X", [2], "BYTES")], [tensor("Y", [-1], "BYTES")]))
    rows = ([["é", "b"]], [[b"\xff", b""]], [["c", "d"], ["e", "f"]])
    first, bad, last = run_batch(backend, *({"X": np.array(row, object)} for row in rows))
    assert first == {"Y": [["é!".encode(), b"b!"]]}
    assert last == {"Y": [[b"c!", b"d!"], [b"e!", b"f!"]]}
    says(bad, "input 'X' is not UTF-8")


def test_bf16_keeps_its_values(script):
    root = script("x): return x * 2", [tensor("X", [2], "BF16")], [tensor("Y", [2], "BF16")])
    inputs = {"X": np.array([[1.5, -(2.0**100)]], ml_dtypes.bfloat16)}
    assert run_batch(backend_of(root), inputs) == [{"Y": [[3.0, -(2.0**101)]]}]


def test_a_wrong_output_shape_is_one_warning_but_a_wrong_datatype_is_an_error(script, caplog):
    forward = "x): return x[:, 0], x.float()"
    backend = backend_of(script(forward, outputs=[tensor("Y", [1])]))
    for _ in range(2):
        assert run_batch(backend, {"X": [[1]]}, {"X": [[2]]}) == [{"Y": [1]}, {"Y": [2]}]
    assert caplog.text.count("output 'Y' has shape [2] but is configured as [-1, 1]") == 1
    root = script(forward, outputs=["Y__1"], root=backend.spec.model_directory.parent / "other")
    says(run_batch(backend_of(root), {"X": [[1]]})[0], "'Y__1' is FP32")


@pytest.mark.parametrize(("value", "expected"), [(None, 1), ("True", 1), ("false", 0)])
def test_inference_mode_is_on_unless_it_is_switched_off(script, value, expected):
    parameters = {"INFERENCE_MODE": value, "DISABLE_OPTIMIZED_EXECUTION": "on"} if value else {}
    forward = "x): return x * int(torch.is_inference(x + 1))"
    backend = backend_of(script(forward, parameters=parameters))
    assert run_batch(backend, {"X": [[1]]}) == [{"Y": [[expected]]}]


@pytest.mark.parametrize(
    ("forward", "fields", "words"),
    [
        ("a, b): return a", {}, ["forward needs 'b'"]),
        ("a): return a", {"inputs": ["A__1"]}, ["input 'A__1'", "the model has 1"]),
        ("a): return a, a", {"outputs": ["Y__2"]}, ["output 'Y__2'", "the model has 2"]),
        ("a: int): return torch.ones(a)", {}, ["argument 'a'", "takes int"]),
        ("a): return a", {"inputs": [tensor("X", [1], "BYTES")]}, ["List[str]", "takes Tensor"]),
        ("a): return a", {"inputs": [tensor("a", optional=True)]}, ["no required input"]),
        ("a): return a", {"parameters": {"INFERENCE_MODE": "maybe"}}, ["true or false"]),
        ("a): return a", {"model_transaction_policy": {"decoupled": True}}, ["decoupled"]),
    ],
)
def test_a_configuration_that_does_not_fit_the_script_fails_at_load(script, forward, fields, words):
    with pytest.raises(ConfigError) as caught:
        backend_of(script(forward, **fields))
    says(caught, *words)


@pytest.mark.parametrize("is_weights", [True, False])
def test_a_file_that_is_no_program_is_explained(torch, tmp_path, is_weights):
    path = write_config(tmp_path, ["X"], ["Y"])
    path.write_text("version 1 of a pointer to a large file")
    if is_weights:
        torch.save({"weight": torch.ones(1)}, path)
    with pytest.raises(ConfigError, match=r"not written by torch\.jit\.save"):
        backend_of(tmp_path)


@pytest.fixture(scope="module")
def exported(torch):
    class Nested(torch.nn.Module):
        def forward(self, x, more, *, bias):
            return {"sum": x + more["y"] + bias, "pair": (x - more["y"], x * 2)}

    x, y, bias = (torch.ones(2, 1, dtype=torch.int32) for _ in range(3))
    rows = {0: torch.export.Dim("rows", max=8)}
    shapes = {"x": rows, "more": {"y": rows}, "bias": rows}
    return torch.export.export(Nested(), (x, {"y": y}), {"bias": bias}, dynamic_shapes=shapes)


def check_nested(root, inputs, outputs):
    x, y, bias = inputs
    requests = [
        {x: [[5]], y: [[3]], bias: [[100]]},
        {x: [[7], [9]], y: [[1], [1]], bias: [[0], [0]]},
    ]
    total, less = outputs
    assert run_batch(backend_of(root), *requests) == [
        {total: [[108]], less: [[2]]},
        {total: [[8], [10]], less: [[6], [8]]},
    ]


TRITONS_NAMES = ["ARGS[0]", "ARGS[1][y]", "KWARGS[bias]"], ["RESULT[sum]", "RESULT[pair][0]"]


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        TRITONS_NAMES,
        (["INPUT__0", "INPUT__1", "INPUT__2"], ["OUTPUT__0", "OUTPUT__1"]),
        (["x", "y", "bias"], ["sum", "RESULT[pair][0]"]),
    ],
)
def test_an_exported_program_takes_each_kind_of_name(torch, exported, tmp_path, inputs, outputs):
    path = write_config(tmp_path, inputs[::-1], outputs[::-1], "model.pt2", backend="")
    torch.export.save(exported, path)
    check_nested(tmp_path, inputs, outputs)


def test_an_exported_program_keeps_the_constants_that_it_was_exported_with(torch, tmp_path):
    class Scale(torch.nn.Module):
        def forward(self, factor, x):
            return x * factor

    program = torch.export.export(Scale(), (3, torch.ones(2, dtype=torch.int32)))
    torch.export.save(program, write_config(tmp_path, ["X"], ["Y"], "model.pt2", max_batch_size=0))
    assert run_batch(backend_of(tmp_path), {"X": [1, 2]}) == [{"Y": [3, 6]}]


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["x", "y"], ["sum"], "needs 'bias'"),
        (["x", "y", "bias"], ["sun"], "no output 'sun'"),
    ],
)
def test_a_misfit_with_an_exported_program_fails_at_load(
    torch, exported, tmp_path, inputs, outputs, message
):
    torch.export.save(exported, write_config(tmp_path, inputs, outputs, "model.pt2"))
    with pytest.raises(ConfigError, match=message):
        backend_of(tmp_path)


@pytest.mark.skipif(
    not (os.environ.get("TEST_AOTI") or os.environ.get("CI")),
    reason="compiles C++; set TEST_AOTI=1",
)
def test_a_compiled_package_runs_and_checks_its_inputs(torch, exported, tmp_path, monkeypatch):
    if not shutil.which("g++"):
        lacking("AOTInductor needs g++")
    monkeypatch.setenv("AOTI_RUNTIME_CHECK_INPUTS", "")
    monkeypatch.delenv("AOTI_RUNTIME_CHECK_INPUTS")  # So that it is unset again afterwards.
    inputs, outputs = TRITONS_NAMES
    path = write_config(tmp_path, inputs, outputs, "model.pt2", platform="torch_aoti")
    inductor = importlib.import_module("torch._inductor")
    # Or it would compile and run a probe for each set of vector instructions, here and at load.
    monkeypatch.setattr(inductor.config.cpp, "vec_isa_ok", False)
    quickly = {
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.precompile_headers": False,
    }
    inductor.aoti_compile_and_package(exported, package_path=str(path), inductor_configs=quickly)
    check_nested(tmp_path, inputs, outputs)
    [error] = run_batch(backend_of(tmp_path), {name: [[1, 2]] for name in inputs})
    says(error, "RuntimeError")


NET = """
import torch
from torch.nn import Dropout, Linear

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(Linear(3, 2), Dropout(0.5))

    def forward(self, a, b):
        return self.layers(a - b), a * b
"""


def write_class(root, source=NET, inputs=("IN__1", "IN__0"), outputs=("OUT__1", "OUT__0"), **more):
    """The names' numbers contradict the order, which is all that this runtime goes by."""
    tensors = ([tensor(name, data_type="FP32") for name in names] for names in (inputs, outputs))
    path = write_config(root, *tensors, "model.py", runtime="model.py", **more)
    path.write_text(source)
    return path


@pytest.mark.parametrize("form", ["class", "script"])
def test_the_python_runtime_runs_a_model_in_the_configurations_order(torch, tmp_path, form):
    parameters = {"NUM_THREADS": torch.get_num_threads(), "TORCH_COMPILE_OPTIONAL_PARAMETERS": "{}"}
    path = write_class(tmp_path, parameters=parameters)
    net = runpy.run_path(path, run_name="net")["Net"]().eval()
    a, b = torch.rand(2, 5, 3)
    if form == "class":
        torch.save(net.state_dict(), path.with_suffix(".pt"))
    else:
        torch.jit.trace(net, (a, b)).save(path.with_suffix(".pt"))
        path.unlink()
    [report] = check_repository(tmp_path)
    ignored = "parameter 'TORCH_COMPILE_OPTIONAL_PARAMETERS' is ignored"
    assert (report.faults, [warning.message for warning in report.warnings]) == ([], [ignored])
    with testing.load(tmp_path / "m") as loaded:
        answer = loaded.infer({"IN__1": a.numpy(), "IN__0": b.numpy()})
    for name, expected in zip(("OUT__1", "OUT__0"), net(a, b), strict=True):
        np.testing.assert_allclose(answer[name], expected.detach(), rtol=1e-5)


@pytest.mark.parametrize(
    ("fields", "weights", "message"),
    [
        ({"source": "from torch.nn import Linear"}, None, "no subclass of torch.nn.Module"),
        ({"source": NET.replace("(self):", "(self, n):")}, None, "Net .* needs arguments"),
        ({"inputs": ["X"]}, None, "Net.forward cannot take the 1 configured"),
        ({}, {"other": 1}, "(?s)model.pt is not a state_dict of Net.*layers.0.weight"),
    ],
)
def test_a_class_that_does_not_fit_fails_at_load(torch, tmp_path, fields, weights, message):
    path = write_class(tmp_path, **fields)
    if weights:
        torch.save(weights, path.with_suffix(".pt"))
    with pytest.raises(ConfigError, match=message):
        testing.load(tmp_path / "m")


def test_a_key_that_several_dicts_have_names_none_of_them(script):
    root = script("x): return [{'Y': row} for row in x.unbind(0)]", max_batch_size=0)
    with testing.load(root / "m") as m, pytest.raises(batchline.ModelError) as caught:
        m.infer({"X": [1, 2]})
    says(caught, "several outputs 'Y'", "'RESULT[0][Y]' or 'RESULT[1][Y]'")


def test_strings_of_any_number_are_not_dealt_evenly_among_requests(script):
    texts = [tensor("X", [1], "STRING")], [tensor("Y", [-1], "STRING")]
    root = script("x: List[str]): return ' '.join(x).split(' ')", *texts, dynamic_batching={})
    with testing.load(root / "m") as m:
        responses = m.infer_batch([{"X": [["a"]]}, {"X": [["b c d"]]}])
    assert [each["Y"].tolist() for each in responses] == [[[b"a"]], [[b"b", b"c", b"d"]]]


@pytest.mark.parametrize("order", [1, -1])
def test_a_key_of_the_result_wins_over_the_same_key_further_in(order):
    slots = [names_at("RESULT", route) for route in [("logits",), ("aux", "logits")][::order]]
    assert match_names("output", ["logits"], [], slots) == {"logits": 0 if order == 1 else 1}
