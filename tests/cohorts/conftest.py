import pytest

from support.together import Together


@pytest.fixture
def together(served):
    with Together(served.url) as together:
        yield together
