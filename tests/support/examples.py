"""Fetches an example's weights, and serves it."""

import contextlib
import runpy
import subprocess
import sys

from . import ROOT, lacking
from .processes import Role, clean_environment


def download(example):
    try:
        runpy.run_path(str(example / "download.py"))["download"]()
    except OSError as error:
        lacking(f"the model cannot be downloaded from Hugging Face: {error}")


@contextlib.contextmanager
def serving(example, directory):
    """Gives the server's URL, and expects it to stop cleanly."""
    server = Role(["serve", example / "models", "--gateway=0"], directory, forked=True)
    try:
        yield server.ready().url
        assert server.stop() == 0
    finally:
        server.kill()
        print(server.output)  # Shown if a test has failed.


def check_gpu_example(*flags, **environment):
    run = subprocess.run(
        [sys.executable, ROOT / "examples/gpu/demo.py", *flags],
        env=clean_environment(**environment),
        capture_output=True,
        text=True,
    )
    assert run.stdout.splitlines() == [
        "fence: 100% vertical, 0% horizontal",
        "blinds: 0% vertical, 100% horizontal",
        "disc: 50% vertical, 50% horizontal",
    ], run.stderr
