"""Runs the GPU benchmarks and tests. Other arguments go to pytest.

Each stage runs whatever became of the last, and its results are on disk before the next begins.
"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from environment import ROOT, for_stage, prepare

#: How long an interrupted stage gets to stop its servers and say what it has found.
GRACE_S = 15
NO_TEST_SELECTED = 5  # pytest's status.
PYTEST_RESULTS = r"(FAILED|ERROR|SKIPPED) |=+ .* in [\d.]+s"
TRY_CUPY = """
import cupy, numpy
cuda = cupy.cuda.runtime
print(cuda.getDeviceCount(), "x", cuda.getDeviceProperties(0)["name"].decode())
print("CuPy", cupy.__version__, "numpy", numpy.__version__, "driver", cuda.driverGetVersion())
assert cupy.arange(4).sum().item() == 6
"""


class Stage(NamedTuple):
    #: Python's arguments.
    arguments: list
    #: Short enough that a stage which hangs leaves time for the others.
    limit_s: float
    #: A pattern for the lines that the summary repeats.
    summary: str = ""


class Report:
    """Prints all output and keeps it in log.txt, with the lines that matter in summary.txt."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        for name in ("log.txt", "summary.txt"):
            (folder / name).write_text("")

    def say(self, line, *, matters=True):
        print(line, flush=True)
        for name in ("log.txt", "summary.txt") if matters else ("log.txt",):
            with (self.folder / name).open("a", encoding="utf-8") as file:
                print(line, file=file)


def plan(stand_in, pytest_arguments):
    """The benchmarks come before the tests, which include crashing a kernel."""
    benchmark = ["benchmarks/gpu.py", *(["--small", "--rounds=1"] if stand_in else [])]
    # It has pytest-timeout end a test that hangs, if that is installed.
    pytest = """import importlib.util, pytest, sys
timeout = ["-p", "pytest_timeout"] if importlib.util.find_spec("pytest_timeout") else []
sys.exit(pytest.main(timeout + sys.argv[1:]))"""
    pytest = ["-P", "-c", pytest, "-v", "--tb=short", "-p", "no:cacheprovider", *pytest_arguments]
    pytest += ["-W", "ignore::pytest.PytestUnknownMarkWarning"]
    stages = {
        "imports": Stage(["tests/gpu/runner/imports.py"], 120),
        "gpu": Stage(["-P", "-c", TRY_CUPY], 60, r"(?! |Traceback)"),
        "model": Stage([*benchmark, "model"], 90),
        "ensemble": Stage([*benchmark, "ensemble"], 90),
    }
    for path in sorted(ROOT.glob("tests/gpu/test_*.py")):
        stages[path.stem] = Stage([*pytest, str(path)], 180, PYTEST_RESULTS)
    return stages


def run(stage, limit_s, environment, report):
    """Returns what went wrong, if anything did."""
    process = subprocess.Popen(
        [sys.executable, *stage.arguments],
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,
    )

    def copy_output():
        for line in process.stdout:
            report.say(line.rstrip(), matters=bool(re.match(stage.summary, line)))

    copier = threading.Thread(target=copy_output, daemon=True)
    copier.start()
    try:
        status = process.wait(limit_s)
        return None if status in (0, NO_TEST_SELECTED) else f"it ended with status {status}"
    except subprocess.TimeoutExpired:
        return f"it was stopped after {limit_s:.0f} s"
    finally:
        for number in (signal.SIGINT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(GRACE_S)
        copier.join(2)  # A server that was left behind may hold the pipe open.


def run_all(stages, limit_s, environments, report):
    """Returns the names of the stages that failed."""
    has_card = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()
    failed, due_s = [], time.monotonic() + limit_s
    for name, stage in stages.items():
        report.say(f"\n--- {name}")
        if (left_s := due_s - time.monotonic()) > 0:
            problem = run(stage, min(stage.limit_s, left_s), environments[name], report)
        else:
            problem = f"no time was left; run it with --only {name}"
        if problem and name == "gpu" and not has_card:
            report.say("There is no GPU here, so the rest is skipped. --stand-in runs it on numpy.")
            break
        if problem:
            report.say(f"{name} FAILED: {problem}")
            failed.append(name)
    return failed


def main():
    parser = argparse.ArgumentParser("tests/gpu/run", description=__doc__, allow_abbrev=False)
    add, names = parser.add_argument, list(plan(False, []))
    add("--wheels", type=Path, help="the folder of wheels (default: .wheels)")
    add("--results", type=Path, help="where the log and summary go (default: build/gpu)")
    add("--minutes", type=float, default=9, help="when to stop the last stage (default: 9)")
    add("--only", action="append", choices=names, help="run just this stage; may be repeated")
    add("--stand-in", action="store_true", help="rehearse with numpy standing in for CuPy")
    options, pytest_arguments = parser.parse_known_args()
    if options.wheels and not options.wheels.is_dir():
        parser.error(f"--wheels: {options.wheels} is not a folder")
    stages = plan(options.stand_in, pytest_arguments)
    stages = {name: stages[name] for name in names if name in (options.only or names)}
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    try:
        report = Report(options.results or ROOT / "build/gpu")
    except OSError as error:
        report = Report(Path(tempfile.mkdtemp(prefix="batchline-gpu-")))
        report.say(f"The results go to {report.folder}, because of {error}")
    report.say(f"Python {sys.version.split()[0]} at {sys.executable}")
    if options.stand_in:
        report.say("Numpy stands in for CuPy, so this says nothing of a GPU.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        wheels = (options.wheels or ROOT / ".wheels").resolve()
        environment = prepare(Path(scratch), wheels, report.say, stand_in=options.stand_in)
        environments = {name: for_stage(name, environment, Path(scratch)) for name in stages}
        failed = run_all(stages, 60 * options.minutes, environments, report)
    report.say(f"\nFailed: {', '.join(failed)}" if failed else "\nNothing failed.")
    print(f"\n===== The summary. It and the log are in {report.folder}")
    print((report.folder / "summary.txt").read_text(encoding="utf-8"), end="")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
