import pytest

from support import eventually
from support.payloads import objects_in


@pytest.fixture
def folder(request, served):
    """Where the objects lie, once each of the test module's MODELS is offered the store."""

    def is_offered(name):
        return served.redis.exists(served.keys(name).store_offer)

    eventually(lambda: all(map(is_offered, request.module.MODELS)), "the store to be offered")
    return served.directory / "store" / served.namespace


@pytest.fixture
def added(folder):
    """Gives the objects of a model that have been written since the test began."""
    before = set(objects_in(folder))
    return lambda name: [path for path in objects_in(folder / name) if path not in before]
