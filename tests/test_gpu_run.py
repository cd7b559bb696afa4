"""`tests/gpu/run`, on a machine that lacks things."""

import importlib.metadata
import os
import runpy
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT, says


@pytest.fixture
def run(tmp_path):
    """Takes each wheel's modules by its file's name. Returns the status and the summary."""

    def run(wheels, *options):
        for name, modules in wheels.items():
            with zipfile.ZipFile(tmp_path / name, "w") as wheel:
                for path, source in modules.items():
                    wheel.writestr(path, source)
        command = ["bash", ROOT / "tests/gpu/run", "--wheels", tmp_path, "--results", tmp_path]
        environment = os.environ | {"VENV": sys.prefix, "PYTHON": sys.executable}
        ended = subprocess.run(
            [*command, *options], env=environment, capture_output=True, text=True
        )
        summary = (tmp_path / "summary.txt").read_text()
        assert ended.stdout.endswith(summary), ended.stderr
        return ended.returncode, summary

    return run


def test_it_names_every_missing_import_and_goes_on(run):
    modules = {
        "uvloop.py": "import first_absent.part\nimport second_absent",
        "fakes-1.data/purelib/hypothesis.py": "import third_absent",
        "torch.py": "raise OSError('no libcuda')",
    }
    never = {"numpy.py": "raise SystemExit('it was replaced')"}
    wheels = {
        "fakes-1-py3-none-any.whl": modules,
        "numpy-9-py3-none-any.whl": never,
        "older-1-cp38-cp38-manylinux_2_28_x86_64.whl": never,
    }
    status, summary = run(wheels, "--stand-in", "--only=imports", "--only=gpu")
    assert [line for line in summary.splitlines() if line.startswith("MISSING")] == [
        "MISSING third_absent: not installed, and hypothesis needs it",
        "MISSING first_absent: not installed, and uvloop needs it",
        "MISSING second_absent: not installed, and uvloop needs it",
    ]
    says(summary, "the PyTorch tests must be left out: no libcuda", "1 x numpy standing in")
    says(summary, "numpy-9-py3-none-any.whl is left out", "x86_64.whl is left out")
    assert (status, summary.splitlines()[-1]) == (1, "Failed: imports")


def installed_with(requirements, extras=("",)):
    for wanted in map(Requirement, requirements):
        if not wanted.marker or any(wanted.marker.evaluate({"extra": each}) for each in extras):
            yield canonicalize_name(wanted.name)
            for installed in importlib.metadata.distributions(name=wanted.name):
                yield from installed_with(installed.requires or [], ("", *wanted.extras))


def test_it_demands_only_what_is_fetched_for_it(monkeypatch):
    monkeypatch.syspath_prepend(runner := ROOT / "tests/gpu/runner")
    stage = runpy.run_path(str(runner / "imports.py"))
    project = stage["PROJECT"]
    wanted = project["project"]["dependencies"] + project["dependency-groups"]["test-gpu"]
    fetched = set(installed_with(wanted))
    providers = importlib.metadata.packages_distributions()
    demanded = {name.partition(".")[0] for name in stage["imported_modules"]()}
    lacking = [
        name
        for name in sorted(demanded - stage["OPTIONAL"].keys())
        if fetched.isdisjoint(map(canonicalize_name, providers.get(name, [])))
    ]
    assert lacking == []


def test_a_stage_that_hangs_is_stopped_within_the_limit(run):
    wheels = {"fakes-1-py3-none-any.whl": {"sitecustomize.py": "import time; time.sleep(100)"}}
    status, summary = run(wheels, "--minutes=0.02", "--only=imports", "--only=model")
    says(summary, "imports FAILED: it was stopped", "no time was left; run it with --only model")
    assert status == 1


def test_a_rehearsal_runs_the_gpu_tests_on_the_stand_in(run):
    status, summary = run({}, "--stand-in", "--only=test_cupy", "-k", "every_datatype")
    says(summary, "says nothing of a GPU", "1 passed")
    assert status == 0
