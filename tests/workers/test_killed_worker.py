"""What a model has started does not outlive a worker that had no chance to clean up."""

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
