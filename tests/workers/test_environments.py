"""`EXECUTION_ENV_PATH`: each model runs in the environment that it names."""

import subprocess
import sys
import sysconfig
import tarfile

import pytest

from batchline.core.errors import ConfigError
from batchline.workers.environments.lending import Interpreter, packages_to_lend
from batchline.workers.environments.preparation import prepare
from batchline.workers.supervisor.autoconfig import open_repository
from support import PATIENCE_S, says
from support.models import ensemble, model, step, triton, write_model

SOURCE = "import importlib.util, multiprocessing, gadget\n" + triton("""
    @staticmethod
    def auto_complete_config(config):
        return config

    def initialize(self, args):
        assert importlib.util.find_spec("click") is None, "the worker's packages can be seen"
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            self.digit = pool.apply(gadget.digit)

    def execute(self, requests):
        arrays = (request.inputs()[0].as_numpy() * 10 + self.digit for request in requests)
        return [pb.InferenceResponse([pb.Tensor("Y", array)]) for array in arrays]
    """)


def within(path):
    return model(parameters={"EXECUTION_ENV_PATH": {"string_value": str(path)}})


def make_environment(folder, **files):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    for name, text in files.items():
        (packages / name).parent.mkdir(exist_ok=True)
        (packages / name).write_text(text)
    return folder


def test_models_with_conflicting_packages_serve_in_one_ensemble(site, tmp_path):
    first = make_environment(tmp_path / "first", **{"gadget.py": "def digit(): return 1"})
    second = make_environment(tmp_path / "second", **{"gadget.py": "def digit(): return 2"})
    (site.repository / "two").mkdir(parents=True)
    with tarfile.open(site.repository / "two" / "my env.tar.gz", "w:gz") as archive:
        archive.add(second, ".")
    server = site.serve(
        one=(within(first), SOURCE),
        two=(within("$$TRITON_MODEL_DIRECTORY/my env.tar.gz"), SOURCE),
        both=ensemble(step("one", "X", "t"), step("two", "t", "Y")),
    )
    assert site.client.infer("both", {"X": [[7]]})["Y"].item() == 712
    assert list(site.scratch.glob("*/*/pyvenv.cfg"))
    assert server.stop() == 0
    assert not list(site.scratch.glob("*/*/pyvenv.cfg"))


@pytest.mark.parametrize("version", ["4.0", "99.0"])
def test_an_environment_with_too_old_or_new_a_package_says_what_to_install(tmp_path, version):
    metadata = {f"redis-{version}.dist-info/METADATA": f"Name: redis\nVersion: {version}"}
    config = within(make_environment(tmp_path / "old", **metadata))
    with pytest.raises(ConfigError, match=r"EXECUTION_ENV_PATH: .* pip install 'redis[<>=]"):
        open_repository(write_model(tmp_path / "models", "m", config, SOURCE))


def test_compiled_packages_are_lent_only_to_the_same_python():
    same = Interpreter((3, 11, 9), {"NumPy": "1.26.4"}, {}, sysconfig.get_config_var("SOABI"))
    lent = packages_to_lend(same, "env")
    assert ("pyzmq" in lent, "numpy" in lent) == (True, False)
    with pytest.raises(ConfigError, match="pip install") as caught:
        packages_to_lend(Interpreter((3, 99, 0), {"numpy": "2.1"}, {}, "other"), "env")
    says(caught, "Python 3.99", "pyzmq", "msgspec")
    assert "numpy" not in str(caught.value)
    with pytest.raises(ConfigError, match=r"has Python 3\.10; build it again"):
        packages_to_lend(Interpreter((3, 10, 4), {}, {}), "env")


def test_an_environment_like_condas_is_activated(tmp_path):
    (folder := tmp_path / "env" / "bin").mkdir(parents=True)
    (folder / "python").symlink_to(sys.executable)
    (folder / "activate").write_text("echo activating; export GADGET_HOME=here")
    python, variables = prepare(folder.parent, tmp_path)
    assert (python, variables["GADGET_HOME"]) == (folder / "python", "here")
    assert variables["LD_LIBRARY_PATH"].startswith(str(folder.parent / "lib"))


def test_a_large_configuration_holds_nobody_up_while_its_environment_is_prepared(tmp_path):
    (folder := tmp_path / "env" / "bin").mkdir(parents=True)
    (folder / "python").symlink_to(sys.executable)
    began, ended = tmp_path / "began", tmp_path / "ended"
    (folder / "activate").write_text(f"touch {began}; sleep {PATIENCE_S}; touch {ended}")
    config = within(folder.parent)
    config["parameters"]["more than a socket holds"] = {"string_value": "x" * 400_000}
    with pytest.raises(ConfigError, match="it was stopped"):
        open_repository(write_model(tmp_path / "models", "m", config, SOURCE), give_up=began.exists)
    assert not ended.exists()


def test_what_is_no_environment_is_named(tmp_path):
    (tmp_path / "text.tar.gz").write_text("not an archive")
    with tarfile.open(tmp_path / "other.tar", "w") as archive:
        archive.add(tmp_path / "text.tar.gz", "file")
    cases = {
        "absent": "is missing",
        ".": "has no bin/python",
        "text.tar.gz": "cannot be unpacked",
        "other.tar": "has no bin/python at its top",
    }
    for name, words in cases.items():
        with pytest.raises(ConfigError, match=words):
            prepare(tmp_path / name, tmp_path)
