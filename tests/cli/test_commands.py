import json

import numpy as np
import pytest

from support import says
from support.commands import call_cli
from support.models import model, native, tensor
from support.processes import free_port, run_cli
from support.streams import counter

MODELS = {
    "count": counter("generator"),
    "echo": (
        model(
            [
                tensor("TEXT", [1], "BYTES", optional=True),
                tensor("X", data_type="FP32", optional=True),
            ],
            [tensor("TEXT", [1], "BYTES"), tensor("X", data_type="FP32")],
        ),
        native("return inputs"),
    ),
}


def infer(served, word, *more, run=call_cli):
    output = "TEXT" if word.startswith("TEXT") else "X"
    arguments = ("infer", "echo", word, *more, "--output", output)
    return run(*arguments, cwd=served.directory, env={"BATCHLINE_URL": served.url})


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("X=[[0.1, 2], [3, NaN]]", [[0.1, 2.0], [3.0, "NaN"]]),
        ("X=[1, 2]", [[1.0, 2.0]]),
        ("X=@x.npy", [[0.5]]),
        ("TEXT=a = é", [["a = é"]]),
        ('TEXT=["a", "b"]', [["a"], ["b"]]),
        ("TEXT=@blob", [[{"base64": "/w=="}]]),
    ],
)
def test_infer_reads_json_text_and_files_and_prints_json(served, word, expected):
    np.save(served.directory / "x.npy", np.array([[0.5]], np.float32))
    (served.directory / "blob").write_bytes(b"\xff")
    assert list(json.loads(infer(served, word).stdout).values()) == [expected]


@pytest.mark.parametrize(
    ("words", "problem", "run"),
    [
        (["X"], "'X' is not NAME=VALUE", call_cli),
        (["x=1"], "did you mean 'X'", call_cli),
        (["X=[1,"], "input 'X' is not JSON", call_cli),
        (["X=@absent.npy"], "cannot be read from absent.npy", call_cli),
        (["X=1", "X=2"], "given twice", call_cli),
        (["X=[[[1]]]"], "input 'X' has shape [1, 1, 1]", run_cli),
    ],
)
def test_infer_explains_a_mistake_without_a_traceback(served, words, problem, run):
    done = infer(served, *words, run=run)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    says(done.stderr, "model 'echo'", problem)


def test_infer_prints_a_line_for_each_response_of_a_stream(served):
    done = run_cli("infer", "count", "X=[7, 2]", "--redis", served.url, cwd=served.directory)
    assert done.stdout == '{"Y": [7]}\n{"Y": [8]}\n'


def test_init_never_overwrites(tmp_path):
    assert call_cli("init", "m", cwd=tmp_path).returncode == 0
    (mine := tmp_path / "m" / "softmax" / "config.yaml").write_text("mine")
    again = call_cli("init", "m", cwd=tmp_path)
    assert (again.returncode, mine.read_text()) == (1, "mine")
    says(again.stderr, "m is not empty")


def test_roles_explain_why_they_cannot_start(served):
    absent = f"redis://127.0.0.1:{free_port()}"
    for arguments, problem in [
        (("coordinator", "--redis", absent), f"cannot use Redis at {absent}"),
        (("coordinator", "--redis", "localhost"), "a Redis URL looks like"),
        (("worker", "models", "--redis", served.url, "--model", "ecco"), "did you mean 'echo'"),
        (("infer", "echo", "--redis", absent), "cannot use Redis"),
    ]:
        done = run_cli(*arguments, cwd=served.directory)
        assert done.returncode
        assert "Traceback" not in done.stderr
        says(done.stderr, problem)
