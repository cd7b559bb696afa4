import pytest

from batchline.repository.gpus import usable_gpus


@pytest.fixture(scope="session", autouse=True)
def _needs_gpu():
    if not (gpus := usable_gpus()).number:
        pytest.skip(f"there is no GPU to use: {gpus.reason}")
