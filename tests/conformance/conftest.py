import time
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import Server  # noqa: E402

from support.processes import Role  # noqa: E402

PROTOCOLS = ("http", "grpc", "metrics")
TOPICS = {
    "core": "datatypes, wire formats, request validation, model API, versions",
    "batching": "dynamic batching and queue policies",
    "ensemble": "ensemble scheduling",
    "decoupled": "zero or many responses per request",
    "sequence": "sequence batching",
    "bls": "models that call other models",
    "admin": "health, metadata, configuration, statistics, repository index",
    "metrics": "Prometheus counters",
    "defects": "what Triton gets wrong; leave these out when the server is Triton",
}


def pytest_addoption(parser):
    group = parser.getgroup("conformance", "addresses of a running server")
    for name in PROTOCOLS:
        group.addoption(f"--{name}", metavar="HOST:PORT", help=f"the server's {name} endpoint")


def pytest_configure(config):
    for name, meaning in TOPICS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


@pytest.fixture(scope="package")
def addresses(pytestconfig, tmp_path_factory):
    """Those on the command line, which may be Triton's, or else a `batchline serve` of our own."""
    given = [pytestconfig.getoption(name, None) for name in PROTOCOLS]
    if any(given):
        yield given
        return
    role = Role(["serve", Path(__file__).parent / "models"], tmp_path_factory.mktemp("conformance"))
    try:
        yield [role.ready(patience_s=100).listens(name) for name in PROTOCOLS]
    finally:
        role.kill()
        print(role.output)  # Shown if a test has failed.


@pytest.fixture(scope="package")
def server(addresses):
    server = Server(*addresses)
    yield server
    server.close()


@pytest.fixture
def stream(server):
    with server.stream() as stream:
        yield stream


@pytest.fixture
def fresh_id():
    """A number no earlier test or run has used, so one server can be tested repeatedly."""
    return time.time_ns() // 1000
