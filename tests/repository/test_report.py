import json

import pytest

from batchline.repository.report import check_repository
from support import says
from support.commands import call_cli
from support.models import ensemble, model, step, triton, write_model, write_repository
from support.processes import run_cli

FAULTY = """\
# Caf\xe9: "{ input [
name: 'other'
backend: "python"
input [
  { name: "A" data_type: TYPE_FP32 dims: [ 1 ] },
  { name: "B" data_type: TYPE_FP32 dims: [ 0 ] }
]
output < name: "Y"; data_type: TYPE_FP32; dims: 1; dims: 2 >
output {
  name: "Z" data_type: TYPE_FP32 dims: -1
  label_filename: "absent.txt"
}
instance_group [ { count: 1 }, {
  passive: true } ]
parameters { key: "a" value { string_value: "x" "y" } }
parameters { key: "EXECUTION_ENV_PATH" value { string_value: "env.tar.gz" } }
model_warmup { inputs { key: "A" value { input_data_file: "sample" } } }
metric_tags { key: "a" value: "b" }
"""


def check(root):
    return {report.name: report for report in check_repository(root)}


def write_pbtxt(root, text, encoding="utf-8", newline="\n"):
    (root / "m" / "1").mkdir(parents=True)
    (root / "m" / "config.pbtxt").write_text(text, encoding, newline=newline)
    return root


def places(remarks):
    return [remark.place and (remark.place.file.name, remark.place.line) for remark in remarks]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("latin-1", "\n")]
)
def test_all_of_a_models_problems_are_reported_with_their_lines(tmp_path, encoding, newline):
    write_pbtxt(tmp_path, FAULTY, encoding, newline)
    (tmp_path / "m" / "config.yaml").write_text("batchline:\n  max_attempts: 2\n  pads: {}\n")
    report = check(tmp_path)["m"]
    expected = [
        ("unlike its folder's", ("config.pbtxt", 2)),
        ("did you mean 'pad'", ("config.yaml", 3)),
        ("passive", ("config.pbtxt", 14)),
        ("absent.txt is missing", ("config.pbtxt", 11)),
        ("input 'B' has [0]", ("config.pbtxt", 6)),
        ("env.tar.gz is missing", ("config.pbtxt", 16)),
        ("warmup/sample is missing", ("config.pbtxt", 17)),
        ("1/model.py is missing", None),
    ]
    assert places(report.faults) == [place for _, place in expected]
    for fault, (words, _) in zip(report.faults, expected, strict=True):
        says(fault.message, words)
    assert places(report.warnings) == [("config.pbtxt", 18)]


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ('name: "m"\nmax_batch_size: ${size}', 2, "${size} is an unfilled placeholder"),
        ("input { dims: [ {{ width }} ] }", 1, "{{ width }} is an unfilled placeholder"),
        ("max_batch_size: # Yours.\n\ninput [ ]", 1, "max_batch_size has no value"),
        ("input {\n data_type: TYPE_BYTES }", 2, "did you mean 'TYPE_STRING'"),
        ('name: "${m}" dynamic_bathing {}', 1, "did you mean 'dynamic_batching'"),
        ('name: "m"\nname: "m"', 2, 'multiple "name" fields'),
        ('input {\n name: "X"', 2, 'Expected "}"'),
    ],
)
def test_a_file_that_does_not_parse_gets_its_cause(tmp_path, text, line, message):
    [fault] = check(write_pbtxt(tmp_path, text))["m"].faults
    says(fault.message, message)
    assert places([fault]) == [("config.pbtxt", line)]


def test_a_bad_value_in_yaml_has_its_line(tmp_path):
    write_model(tmp_path, "m", {})
    (tmp_path / "m" / "config.yaml").write_text("input:\n- name: A\n- name: B\n  dims: [1, two]\n")
    assert places(check(tmp_path)["m"].faults) == [("config.yaml", 4)]


def test_a_syntax_error_in_any_served_version_is_found(tmp_path):
    write_model(tmp_path, "m", model(version_policy={"all": {}}), versions=(1, 2))
    (tmp_path / "m" / "1" / "model.py").write_text("import os\ndef broken(:\n")
    assert places(check(tmp_path)["m"].faults) == [("model.py", 2)]


def test_nothing_is_run_and_what_is_completed_at_load_is_no_fault(tmp_path):
    source = f"open({str(tmp_path / 'ran')!r}, 'w')\n" + triton("auto_complete_config = None")
    models = {"m": ({}, source), "e": ensemble(step("m", "X", "Y")), "graph": {}}
    write_repository(tmp_path, models)
    (tmp_path / "graph" / "1" / "model.py").rename(tmp_path / "graph" / "1" / "model.onnx")
    reports = check(tmp_path)
    assert [report.status for report in reports.values()] == ["ready"] * 3
    says(reports["m"].notes[0].message, "auto_complete_config", "at load")
    says(reports["graph"].notes[0].message, "the graph", "at load")
    says(reports["e"].notes[0].message, "'m'", "at load")
    assert not (tmp_path / "ran").exists()


def test_an_ensemble_is_not_ready_without_its_steps(tmp_path):
    models = {
        "gpu": model(instance_group=[{"passive": True}]),
        "inner": ensemble(step("gpu", "X", "Y")),
        "outer": ensemble(step("inner", "X", "half"), step("gpu", "hal", "Y")),
        "lost": ensemble(step("gpus", "X", "Y")),
    }
    reports = check(write_repository(tmp_path, models))
    assert [fault.message for fault in reports["outer"].faults] == [
        "tensor 'hal', read as input 'X' of step 2 ('gpu'), has no producer; did you mean 'half'?",
        "step 1 ('inner') is not supported",
        "step 2 ('gpu') is not supported",
    ]
    lines = (tmp_path / "outer" / "config.yaml").read_text().splitlines()
    assert lines[reports["outer"].faults[0].place.line - 1].endswith("model_name: gpu")
    says(reports["lost"].faults[0].message, "unknown model", "did you mean 'gpu'")


def test_a_parameter_that_a_backend_does_not_read_gets_a_warning(tmp_path):
    parameters = {"intra_op_thread_count": "few", "enable_mem_arena": 1}
    write_model(tmp_path, "m", model(backend="onnxruntime", parameters=parameters))
    (tmp_path / "m" / "1" / "model.onnx").touch()
    report = check(tmp_path)["m"]
    assert [remark.message for remark in report.faults + report.warnings] == [
        "parameter intra_op_thread_count must be a number of threads, not 'few'",
        "parameter 'enable_mem_arena' is ignored",
    ]


def test_the_command_prints_text_or_json_and_fails_only_on_a_fault(tmp_path):
    root = write_repository(tmp_path / "models", {"a": model(), "b": model(metric_tags={"k": "v"})})
    done = run_cli("check", "models", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "a (python): ready",
        "b (python): ready with warnings",
        "  models/b/config.yaml:13: warning: metric_tags is ignored in this release",
        "",
        "1 ready, 1 ready with warnings, 0 not supported",
    ]
    write_pbtxt(root, "max_batch_size: $size")
    done = call_cli("check", "models", "--json", cwd=tmp_path)
    assert done.returncode == 1
    a, b, m = json.loads(done.stdout)["models"]
    assert (a["status"], b["status"]) == ("ready", "ready with warnings")
    assert m == {
        "name": "m",
        "backend": "",
        "status": "not supported",
        "faults": [
            {
                "message": "$size is an unfilled placeholder; this file is a template",
                "file": "models/m/config.pbtxt",
                "line": 1,
                "column": 17,
            }
        ],
        "warnings": [],
        "notes": [],
    }
