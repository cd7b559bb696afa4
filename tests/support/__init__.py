"""Helpers that tests share."""

import importlib.util
import os
import time
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support.gpu_cases")

ROOT = Path(__file__).parents[2]

#: How long to wait for something that should be quick. Only a failing test waits this long.
PATIENCE_S = 30


def eventually(probe, what="the condition", patience_s=PATIENCE_S):
    """The first true value that `probe` returns."""
    start_s = time.monotonic()
    while not (value := probe()):
        waited_s = time.monotonic() - start_s
        assert waited_s < patience_s, f"gave up waiting for {what}"
        time.sleep(min(0.01 + waited_s / 50, 0.05))  # Probing takes CPU from what is waited for.
    return value


def lacking(reason):
    """CI installs everything, so there a test may not skip."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require(name):
    """For a library that only the tests of the backends need."""
    if importlib.util.find_spec(name) is None:
        lacking(f"{name} is not installed: run `make .venv/.has-test-backends`")


def says(caught, *words):
    message = str(getattr(caught, "value", caught))
    assert all(word in message for word in words), f"{message!r} lacks one of {words}"
