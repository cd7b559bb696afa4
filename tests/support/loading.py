"""Models that are written and then loaded into the test's own process."""

import contextlib

import pytest

from batchline import testing

from .models import DOUBLE, write_model


@pytest.fixture
def loaded(tmp_path):
    """`files` go into the version folder. Whatever is loaded is unloaded after the test."""
    with contextlib.ExitStack() as stack:

        def load(config, source=DOUBLE, name="m", files=None, **options):
            write_model(tmp_path, name, config, source)
            for relative, text in (files or {}).items():
                path = tmp_path / name / "1" / relative
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
            return stack.enter_context(testing.load(tmp_path / name, **options))

        yield load
