import pytest

from .releases import RELEASES, Release


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    return Release(request.param, tmp_path_factory.mktemp("release"))
