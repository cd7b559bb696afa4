"""Fetches an example's weights, and serves it."""

import contextlib
import runpy

from . import lacking
from .processes import Role


def download(example):
    try:
        runpy.run_path(str(example / "download.py"))["download"]()
    except OSError as error:
        lacking(f"the model cannot be downloaded from Hugging Face: {error}")


@contextlib.contextmanager
def serving(example, directory):
    """Gives the server's URL, and expects it to stop cleanly."""
    server = Role(["serve", example / "models"], directory)
    try:
        yield server.ready().url
        assert server.stop() == 0
    finally:
        server.kill()
        print(server.output)  # Shown if a test has failed.
