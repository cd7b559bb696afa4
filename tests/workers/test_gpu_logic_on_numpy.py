"""The logic around a GPU, with numpy standing in for CuPy. None of this is a test of CUDA."""

import json
import os

import pytest

import batchline
from support import ROOT, eventually, gpu_cases, says
from support.models import model, native, triton, write_repository
from support.processes import run_cli

MODELS, FLAGS = gpu_cases.MODELS, gpu_cases.FLAGS

WHERE = triton(
    """
    def initialize(self, args):
        with open(os.environ["PLACES"], "a") as file:
            place = ("model_name", "model_instance_kind", "model_instance_device_id")
            print(*map(args.get, place), file=file)

    def execute(self, requests): ...
    """
)


@pytest.fixture(scope="module", autouse=True)
def _stand_in():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests/support/numpy_as_cupy"), os.pathsep)
        yield


class TestOnNumpy(gpu_cases.Cases):
    pass


def test_a_gpu_that_hangs_or_fails_out_of_sight_ends_its_instance(site):
    on_gpu = {"instance_group": [{"kind": "GPU"}]}
    endless = 'self.xp.RawKernel("", "endless")()\nreturn {"Y": inputs["X"]}'
    limits = {"execution_timeout_seconds": 0.5, "max_attempts": 1}
    quiet = """
        def execute(self, requests):
            import contextlib, cupy
            cupy.RawKernel("", "wild")()
            with contextlib.suppress(Exception):
                cupy.cuda.get_current_stream().synchronize()
            with contextlib.suppress(Exception):
                requests[0].get_response_sender().send(flags=1)
        """
    streams = {"model_transaction_policy": {"decoupled": True}}
    site.write(
        endless=(model(**on_gpu, batchline=limits), native(endless)),
        quiet=(model(**on_gpu, **streams, batchline={"max_attempts": 1}), triton(quiet)),
    )
    worker = site.worker().ready()
    site.client.submit("quiet", {"X": [[1]]})
    with pytest.raises(batchline.ModelError) as caught:
        site.client.infer("endless", {"X": [[1]]}, timeout=20)
    says(caught, "execution_timeout_seconds")
    eventually(lambda: "the GPU has failed" in worker.output, "the instance to end")


def placed(**group):
    return model(instance_group=[group] if group else []), WHERE


def test_instances_are_placed_by_tritons_rules(site, tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_GPUS", "2")
    monkeypatch.setenv("PLACES", str(tmp_path / "places"))
    site.write(
        unsaid=placed(),
        named=placed(kind="GPU", gpus=[1], count=2),
        absent=placed(kind="AUTO", gpus=[5]),
        own=placed(kind="MODEL"),
    )
    site.worker().ready()
    assert sorted((tmp_path / "places").read_text().splitlines()) == [
        *["absent CPU 0", "named GPU 1", "named GPU 1"],
        *["own MODEL 0", "unsaid GPU 0", "unsaid GPU 1"],
    ]


def test_check_says_what_this_machine_lacks(tmp_path):
    onnx = model(backend="onnxruntime")
    write_repository(tmp_path, {"far": placed(kind="GPU", gpus=[3]), "graph": onnx})
    (tmp_path / "graph/1/model.onnx").touch()
    run = run_cli("check", tmp_path, "--json", cwd=tmp_path)
    far, graph = json.loads(run.stdout)["models"]
    says(far["warnings"][0]["message"], "no GPU 3", "[0]", "--cpu-fallback")
    if graph["warnings"]:
        says(graph["warnings"][0]["message"], "runs on the CPU", "onnx-gpu")
    else:
        assert "CUDAExecutionProvider" in __import__("onnxruntime").get_available_providers()


_NEEDS_THE_CACHE = """
def free(pool):
    self.is_freed = True

self.xp.get_default_memory_pool.free_all_blocks = free
if not hasattr(self, "is_freed"):
    self.xp.empty(2**50, np.uint8)
"""


def test_caches_are_emptied_even_for_work_that_cannot_run_again(site):
    on_gpu, answer = {"instance_group": [{"kind": "GPU"}]}, '{"Y": inputs["X"]}'
    stream = "stream(self, inputs, request)"
    site.write(
        stateful=(
            model(**on_gpu, sequence_batching={}),
            native(f"{_NEEDS_THE_CACHE}return {answer}"),
        ),
        streaming=(model(**on_gpu), native(f"{_NEEDS_THE_CACHE}yield {answer}", stream)),
    )
    site.worker().ready()
    whole = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
    for name, options in (("stateful", whole), ("streaming", {})):
        with pytest.raises(batchline.ModelError, match="Out of memory"):
            list(site.client.stream(name, {"X": [[1]]}, **options))
        [response] = site.client.stream(name, {"X": [[1]]}, **options)
        assert response["Y"].item() == 1
