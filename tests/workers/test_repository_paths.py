"""A repository whose path is not UTF-8."""

import pytest

from batchline import testing
from support import says
from support.commands import call_cli
from support.models import DOUBLE, model, triton, write_model

COMPLETES = triton("""
    @staticmethod
    def auto_complete_config(config):
        return config
    """)
WORDS = "caf\\xe9/m", "not UTF-8"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "caf\udce9"


@pytest.mark.parametrize("source", [DOUBLE, COMPLETES], ids=["instance", "probe"])
def test_a_worker_names_the_path(site, root, source):
    write_model(root, "m", model(), source)
    worker = site.worker(repository=root)
    assert worker.wait() == 1
    says(worker.output, "model 'm'", *WORDS)
    assert "Traceback" not in worker.output


def test_check_warns_of_the_path_even_from_inside(root):
    write_model(root, "m", model(), DOUBLE)
    says(call_cli("check", ".", cwd=root).stdout, "ready with warnings", *WORDS)


def test_a_unit_test_can_load_the_model(root):
    write_model(root, "m", model(), DOUBLE)
    with testing.load(root / "m") as m:
        assert m.infer({"X": [[1]]})["Y"].item() == 2
