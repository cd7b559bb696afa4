import pytest

from batchline.repository.gpus import usable_gpus
from support.processes import Role


@pytest.fixture(scope="session", autouse=True)
def _needs_gpu():
    if not (gpus := usable_gpus()).number:
        pytest.skip(f"there is no GPU to use: {gpus.reason}")


@pytest.fixture(scope="session", autouse=True)
def _slow_starts():
    """Each instance loads CUDA's libraries and makes a context, perhaps from a cold disk."""
    ready = Role.ready
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Role, "ready", lambda role, patience_s=0: ready(role, max(patience_s, 90)))
        yield
