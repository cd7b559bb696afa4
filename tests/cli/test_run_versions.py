"""`batchline run` keeps two versions of a model out of one output."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from batchline.broker.fleet.registry import register, registered_config
from batchline.cli.bulk import watch
from batchline.core.config import ModelConfig
from support import says
from support.bulk import run_file, save
from support.models import model, native
from support.processes import WAIT_AT_GATE

DECOUPLED = {"model_transaction_policy": {"decoupled": True}}


@pytest.fixture(autouse=True)
def _no_periodic_checks(monkeypatch):
    monkeypatch.setattr(watch, "CHECK_INTERVAL_S", 3600)


def register_version(site, version):
    document = registered_config(site.broker, "m").document
    register(site.broker, [ModelConfig(document, (version,))], replace=True)


@pytest.mark.parametrize(
    "served_model",
    [model(), (model(**DECOUPLED), native('yield {"Y": inputs["X"]}', "stream(self, inputs, r)"))],
    ids=["plain", "decoupled"],
)
def test_an_answer_of_another_version_is_not_written(site, tmp_path, served_model):
    site.write(m=served_model)
    site.worker().ready()
    register_version(site, 2)  # As in a rolling update, an old worker still reads the queue.
    done = run_file(site, "m", save(tmp_path / "in.txt", "1\n2\n"))
    assert (done.status, done.lines) == (4, [])
    says(done.said, "answered with version 1", "version 2")


def test_a_change_just_before_the_end_is_noticed(site, tmp_path, gate):
    source = f"""
    parameters = {gate.parameters!r}
    exec({WAIT_AT_GATE!r})
    return {{"Y": inputs["X"]}}
    """
    site.write(m=(model(), native(source)))
    site.worker().ready()

    def change():
        try:
            gate.entered()
            register_version(site, 2)
        finally:
            gate.open()

    with ThreadPoolExecutor() as pool:
        changed = pool.submit(change)
        done = run_file(site, "m", save(tmp_path / "in.txt", "1\n"), out="out.npz")
        changed.result()
    assert (done.status, done.out.exists()) == (4, False)
    says(done.said, "new version")
