import subprocess
import sys

import pytest

from batchline import testing
from batchline.core.errors import ConfigError
from batchline.repository.loading import load_repository
from support import says
from support.backends import backend_of
from support.models import model, write_model

REPLACEABLE = ("fil", "openvino", "tensorflow")
PACKAGE = """
import batchline

class Factor(batchline.Model):
    def load(self):
        path = self.directory / (self.config["default_model_filename"] or "factor.txt")
        self.factor = int(path.read_text())

    def predict(self, inputs, requests):
        return {"Y": inputs["X"] * self.factor}

not_a_model = 3
"""


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """A folder like site-packages, in which a distribution offers backends."""
    root = tmp_path / "packages"
    (info := root / "factor_backend-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: factor-backend\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[batchline.backends]\nodd = factor_backend:not_a_model\n"
        + "".join(f"{name} = factor_backend:Factor\n" for name in ("factor", *REPLACEABLE))
    )
    (root / "factor_backend.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(root)
    return root


def test_another_packages_backend_serves_a_model(site, packages):
    write_model(site.repository, "m", model(backend="factor", default_model_filename="by.txt"))
    (site.repository / "m" / "1" / "by.txt").write_text("7")
    arguments = ("worker", site.repository, "--redis", site.url)
    site.start(*arguments, env={"PYTHONPATH": str(packages)}).ready()
    assert site.client.infer("m", {"X": [[1, 2]]})["Y"].tolist() == [[7, 14]]


@pytest.mark.parametrize("name", REPLACEABLE)
def test_a_package_that_has_the_name_of_a_newer_built_in_backend_still_serves(
    tmp_path, packages, name
):
    its_own = {"model_type": "linear", "TF_INIT_OPS_FILE": "a", "CPU_EXTENSION_PATH": "b"}
    write_model(tmp_path / "models", "m", model(backend=name, parameters=its_own))
    (tmp_path / "models" / "m" / "1" / "factor.txt").write_text("7")
    with testing.load(tmp_path / "models" / "m") as served:
        assert served.infer({"X": [[1, 2]]})["Y"].tolist() == [[7, 14]]


def test_the_backend_can_follow_from_the_models_name(tmp_path, packages):
    write_model(tmp_path / "models", "m.factor", model(backend=""), versions=())
    (tmp_path / "models" / "m.factor" / "1").mkdir()
    assert load_repository(tmp_path / "models").models["m.factor"].backend == "factor"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"backend": "factr"}, ["not supported", "did you mean 'factor'"]),
        ({"backend": "odd"}, ["subclass of batchline.Model", "factor_backend:not_a_model"]),
        (
            {"backend": "factor", "model_transaction_policy": {"decoupled": True}},
            ["does not define stream"],
        ),
    ],
)
def test_a_backend_that_cannot_run_the_model_says_why(tmp_path, packages, fields, words):
    with pytest.raises(ConfigError) as caught:
        backend_of(write_model(tmp_path / "models", "m", model(**fields)))
    says(caught, *words)


def test_choosing_a_backend_loads_no_protobuf_and_no_other_backend():
    code = "import sys, batchline.workers.backends.installed; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert {"google.protobuf", "onnxruntime", "torch", "yaml"}.isdisjoint(loaded)
