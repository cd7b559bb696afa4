"""A repository for GPUs, on a machine that has none."""

import pytest

from batchline.core.errors import ConfigError
from support import says
from support.models import load, model, native, write_repository
from support.processes import run_cli

NONE = {"CUDA_VISIBLE_DEVICES": ""}
ON_GPUS = model(instance_group=[{"kind": "GPU", "gpus": [0, 1]}])
WHERE = native(
    """
    import sys
    requests[0].response_parameters.update(device=self.device, cupy="cupy" in sys.modules)
    return {"Y": self.xp.asarray(inputs["X"]) * 2}
    """
)


def test_it_fails_to_load_and_says_what_to_do(site):
    run = run_cli(
        "worker", site.write(m=ON_GPUS), "--redis", site.url, cwd=site.directory, env=NONE
    )
    assert run.returncode == 1
    says(run.stderr, "model 'm'", "KIND_GPU", "--cpu-fallback")
    assert "Traceback" not in run.stderr


def test_cpu_fallback_runs_it_with_a_warning(site):
    site.write(m=(ON_GPUS, WHERE))
    worker = site.start("worker", site.repository, "--redis", site.url, "--cpu-fallback", env=NONE)
    response = worker.ready() and site.client.infer("m", {"X": [[2]]})
    assert (response["Y"].item(), response.parameters) == (4, {"device": "cpu", "cupy": False})
    assert len(worker.family()) == 2
    says(worker.output, "model 'm' is KIND_GPU but runs on the CPU")


def test_check_calls_it_ready_with_a_warning(tmp_path):
    run = run_cli("check", write_repository(tmp_path, {"m": ON_GPUS}), cwd=tmp_path, env=NONE)
    assert run.returncode == 0
    says(run.stdout, "m (python): ready with warnings", "--cpu-fallback")


@pytest.mark.parametrize("kind", ["CPU", "MODEL"])
def test_only_a_group_that_may_be_on_gpus_names_them(kind):
    with pytest.raises(ConfigError) as caught:
        load(m=model(instance_group=[{"kind": kind, "gpus": [0]}]))
    says(caught, f"KIND_{kind}", "cannot name gpus")
