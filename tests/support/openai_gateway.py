"""A gateway with an operator and two tenants, for the tests of OpenAI's files and batches."""

import pytest

from .models import DOUBLE, model
from .openai_api import client_of

TOKENS = "operator: of-the-operator\ntenants: {acme: of-acme, other: of-other}\n"
FLAGS = ["--gateway=1", "--token-file=models/double/tokens", "--max-json-bytes=100000"]
#: For a module's MODELS. The token file that FLAGS names is written with this model.
TOKEN_HOLDER = {"double": (model(), DOUBLE, (1,), {"tokens": TOKENS})}


@pytest.fixture(scope="module")
def api(served):
    with client_of(served.role, "of-the-operator") as client:
        yield client
