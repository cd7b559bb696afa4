"""What a model or its environment has started does not outlive a worker that is killed."""

import contextlib
import os

import psutil
import pytest

from support import eventually
from support.models import DOUBLE, model
from support.processes import is_gone

pytestmark = pytest.mark.unforked

SOURCE = f'import subprocess\nprogram = subprocess.Popen(["sleep", "600"])\n{DOUBLE}'


@pytest.mark.parametrize("killed", [1, 2], ids=["worker", "worker and instance"])
def test_a_models_subprocess_ends_with_a_worker_that_is_killed(site, killed):
    site.write(m=(model(), SOURCE))
    family = site.worker().ready().family()
    assert len(family) == 3
    try:
        family[0].suspend()  # Or it could see its instance die, and end the subprocess itself.
        for process in reversed(family[:killed]):
            process.kill()
        eventually(lambda: all(map(is_gone, family)), "the model's subprocess to end")
    finally:
        if not is_gone(family[-1]):
            family[-1].kill()


def test_the_unpacking_of_an_environment_ends_with_a_worker_that_is_killed(site, tmp_path):
    os.mkfifo(archive := tmp_path / "env.tar")  # Nothing writes to it, so `tar` waits for good.
    site.write(m=(model(parameters={"EXECUTION_ENV_PATH": str(archive)}), DOUBLE))
    worker = site.worker()

    def unpackers():
        with contextlib.suppress(psutil.NoSuchProcess):
            return [process for process in worker.family() if process.name() == "tar"]

    [tar] = eventually(unpackers, "tar to start")
    try:
        worker.process.kill()
        eventually(lambda: is_gone(tar), "tar to end")
    finally:
        if not is_gone(tar):
            tar.kill()
