"""Runs a `batchline` command in the test's own process, since a new one takes half a second."""

import contextlib
import os
import subprocess

from click.testing import CliRunner

from batchline.cli.main import main


def cli_runner():
    """Keeps stderr apart from stdout, which click does by itself only from 8.2."""
    runner = CliRunner()
    runner.mix_stderr = False
    return runner


def call_cli(*arguments, cwd, env=None):
    """Like `run_cli`, for a command that is no role. What would print a traceback is raised."""
    words = list(map(str, arguments))
    unset = {name: None for name in os.environ if name.startswith("BATCHLINE_")}
    with contextlib.chdir(cwd):
        result = cli_runner().invoke(main, words, env=unset | (env or {}), catch_exceptions=False)
    return subprocess.CompletedProcess(words, result.exit_code, result.stdout, result.stderr)
