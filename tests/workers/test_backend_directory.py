"""Python-based backends: one `model.py` in `--backend-directory` that runs many models."""

import json
import subprocess
import sys

import pytest

from batchline import testing
from batchline.core.errors import ConfigError
from batchline.repository.backends import DIRECTORY_VARIABLE
from batchline.repository.loading import load_repository
from batchline.repository.report import check_repository
from support import says
from support.models import DOUBLE, model, triton, write_model

#: Made as vLLM's is: named after a library that it imports, with a package of its own beside it,
#: and completing a decoupled configuration for models that have only a JSON file.
BACKEND = "import statistics\nfrom utils.settings import read\n" + triton("""
    @classmethod
    def auto_complete_config(cls, config):
        config.add_input({"name": "X", "data_type": "TYPE_FP64", "dims": [-1]})
        config.add_output({"name": "Y", "data_type": "TYPE_FP64", "dims": [1]})
        config.set_model_transaction_policy({"decoupled": True})
        return config

    def initialize(self, args):
        self.functions = [getattr(statistics, name) for name in read(pb.get_model_dir())]
        self.prefix = {"prefix": __import__("sys").prefix}

    def execute(self, requests):
        for request in requests:
            sender, x = request.get_response_sender(), request.inputs()[0].as_numpy().tolist()
            for function in self.functions:
                y = pb.Tensor("Y", np.array([function(x)]))
                sender.send(pb.InferenceResponse([y], parameters=self.prefix))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """)
SETTINGS = "import json\ndef read(folder): return json.load(open(folder + '/model.json'))"
X = [1.0, 2.0, 9.0]


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture
def backends(tmp_path):
    files = {"statistics/model.py": BACKEND, "statistics/utils/settings.py": SETTINGS}
    return write_files(tmp_path / "backends", files)


@pytest.fixture
def in_use(backends, monkeypatch):
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(backends))
    return backends


def write(root, name, functions=("mean",), more=""):
    config = f'backend: "statistics"\ninstance_group [{{ kind: KIND_MODEL }}]\n{more}'
    write_files(root / name, {"config.pbtxt": config, "1/model.json": json.dumps(functions)})
    return root / name


def test_one_backend_serves_two_models_each_from_its_own_folder(site, backends, tmp_path):
    environment = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    own = f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{environment}" }} }}'
    write(site.repository, "both", ["mean", "median"])
    write(site.repository, "middle", ["median"], own)
    site.worker("--backend-directory", backends.relative_to(site.directory)).ready()
    both, middle = (list(site.client.stream(name, {"X": X})) for name in ("both", "middle"))
    assert [[each["Y"].item() for each in found] for found in (both, middle)] == [[4, 2], [2]]
    assert middle[0].parameters["prefix"] == str(environment) != both[0].parameters["prefix"]


def test_check_needs_the_flag_as_a_worker_does(site, backends):
    write(site.repository, "m")
    with pytest.raises(ConfigError, match="'statistics' is not supported"):
        load_repository(site.repository)
    check = site.start("check", site.repository, "--backend-directory", backends, forked=True)
    assert check.wait() == 0
    says(check.output, "m (statistics): ready", "statistics/model.py", "auto_complete_config")


def test_two_backends_take_turns_in_a_unit_test(in_use, tmp_path):
    source = "from utils.settings import FACTOR\n" + DOUBLE.replace("* 2", "* FACTOR")
    write_files(in_use, {"times/model.py": source, "times/utils/settings.py": "FACTOR = 5"})
    write_model(tmp_path, "other", model(backend="times"), "not the code that runs")
    with testing.load(write(tmp_path, "m")) as first, testing.load(tmp_path / "other") as second:
        assert second.infer({"X": [[2]]})["Y"].item() == 10
        assert [each["Y"].item() for each in first.stream({"X": X})] == [4]


def test_a_folder_does_not_replace_a_built_in_backend(in_use, tmp_path):
    write_files(in_use, {"python/model.py": "raise SystemExit"})
    with testing.load(write_model(tmp_path, "m", model()) / "m") as loaded:
        assert loaded.infer({"X": [[2]]})["Y"].item() == 4


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"backend": "statistic"}, ["did you mean 'statistics'"]),
        ({"backend": "../models/m/1"}, ["is not supported"]),
        ({"backend": "absent", "runtime": "model.py"}, ["--backend-directory", "absent/model.py"]),
        ({"backend": "statistics", "runtime": "other.py"}, ["does not support runtime"]),
        ({"backend": "broken"}, ["never closed"]),
    ],
)
def test_check_names_what_is_wrong(in_use, tmp_path, fields, words):
    write_files(in_use, {"broken/model.py": "print("})
    [report] = check_repository(write_model(tmp_path / "models", "m", model(**fields)))
    says(report.faults[0].message, *words)
