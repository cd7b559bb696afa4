"""Which GPU a thread is on, where inputs arrive, and which CUDA is needed, with no GPU at hand."""

import importlib.util
import os
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from support import ROOT, lacking, says
from support.models import model, triton, write_model

STAND_IN = ROOT / "tests/support/numpy_as_cupy"


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{STAND_IN}{os.pathsep}{ROOT / 'tests'}", os.pathsep)


def output_of(program, *arguments):
    """In a process of its own, so that the stand-in stays out of this one."""
    command = [sys.executable, "-P", "-c", program, *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_the_threads_of_an_instance_on_gpu_1_leave_gpu_0_alone(site, monkeypatch):
    monkeypatch.setenv("STAND_IN_GPUS", "2")
    source = triton("""
        def execute(self, requests):
            import cupy
            sender, y = requests[0].get_response_sender(), cupy.asarray(np.array([[7]], np.int32))
            threading.Thread(target=self.answer, args=[sender, y]).start()

        def answer(self, sender, y):
            import cupy
            sender.send(pb.InferenceResponse([pb.Tensor.from_dlpack("Y", y)]))
            contexts = np.array([sorted(cupy.cuda.contexts)], np.int32)
            sender.send(pb.InferenceResponse([pb.Tensor("Y", contexts)]), flags=1)
        """)
    config = model(
        instance_group=[{"kind": "GPU", "gpus": [1]}], model_transaction_policy={"decoupled": True}
    )
    site.write(m=(config, source))
    site.worker().ready()
    with site.client.stream("m", {"X": [[1]]}) as responses:
        assert [response["Y"].tolist() for response in responses] == [[[7]], [[1]]]


PLACES_ITSELF = """
import pathlib, sys, torch
from unittest import mock
from batchline.repository.loading import load_repository
from batchline.workers.backends import load_backend
from batchline.workers.spec import InstanceSpec
from support.backends import run_batch

folder = pathlib.Path(sys.argv[1])
torch.jit.trace(torch.nn.ReLU(), torch.zeros(1, 1)).save(folder / "1" / "model.pt")
config = load_repository(folder.parent).models["m"]
torch.cuda.set_device = torch.cuda.set_stream = torch.cuda.ExternalStream = mock.Mock()
backend = load_backend(InstanceSpec(config, 1, folder, "m", "KIND_MODEL", 0))
print(backend.takes_gpu_inputs, run_batch(backend, {"X": [[-1]]}, {"X": [[2]]}))
"""


def test_a_pytorch_model_that_places_itself_gets_its_inputs_on_the_cpu(tmp_path):
    if not importlib.util.find_spec("torch"):
        lacking("PyTorch is not installed")
    write_model(tmp_path, "m", model(backend="pytorch", instance_group=[{"kind": "MODEL"}]))
    assert output_of(PLACES_ITSELF, tmp_path / "m") == "False [{'Y': [[0]]}, {'Y': [[2]]}]\n"


STARTS_ONNX = """
import sys, onnxruntime
from unittest import mock
from batchline.core.errors import ConfigError
from batchline.workers.backends.onnx_cuda import require_cuda, session_settings
from batchline.workers.devices.gpu import Gpu

gpu, onnxruntime.cuda_version, onnxruntime.preload_dlls = Gpu(0, False), sys.argv[1], mock.Mock()
try:
    session_settings(gpu)
    require_cuda(mock.Mock(get_providers=lambda: ["CPUExecutionProvider"]))
except ConfigError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("built_for", "driver", "words"),
    [
        ("13.0", "12080", ["built for CUDA 13", "driver", "CUDA 12", "`onnx-gpu-cuda12`"]),
        ("13.0", "13000", ["CUDA 13 and cuDNN", "`onnx-gpu`"]),
        ("12.8", "12020", ["CUDA 12 and cuDNN", "`onnx-gpu-cuda12`"]),
    ],
)
def test_onnx_runtime_says_what_to_install(monkeypatch, built_for, driver, words):
    monkeypatch.setenv("STAND_IN_DRIVER", driver)
    says(output_of(STARTS_ONNX, built_for), *words)


def test_each_onnx_extra_for_gpus_brings_its_own_cuda_and_cudnn():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    [newest], [older] = (map(Requirement, extras[name]) for name in ("onnx-gpu", "onnx-gpu-cuda12"))
    assert newest.extras == older.extras == {"cuda", "cudnn"}
    last_for_12, first_for_13 = releases = ["1.26.0", "1.27.0"]
    assert list(older.specifier.filter(releases)) == [last_for_12]
    assert first_for_13 in newest.specifier
