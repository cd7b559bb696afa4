import gc
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

import batchline
from batchline.broker.connection.address import Address
from batchline.broker.connection.client import RedisClient
from batchline.processes.scratch import private_directory
from support import PATIENCE_S
from support.models import write_repository
from support.probe import CallLog
from support.processes import Gate, RedisServer, Role

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
gc.set_threshold(10_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server go to the same process. The slowest files start first."""
    items.sort(
        key=lambda item: item.path.stem not in ("test_pytorch", "test_chaos", "test_install")
    )
    for item in items:
        shared = item.path.parent if item.path.parent.name == "conformance" else item.path
        item.add_marker(pytest.mark.xdist_group(shared.name))


def pytest_collection_finish():
    """The tests and their imports live to the end, so the collector need not visit them again."""
    gc.freeze()


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.stop()


@pytest.fixture
def own_redis(tmp_path):
    """Starts a Redis that the test is free to break."""
    servers = []

    def start(*options):
        servers.append(RedisServer(tmp_path, *options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


class Deployment:
    """Roles that share a namespace of their own.

    `start` runs a command as a user does. The methods that are named for a role fork it from a
    template, which is quicker: support/template.py says what differs.
    """

    def __init__(self, server, directory):
        self.redis, self.directory = server.connection, directory
        self.namespace = f"test-{os.urandom(4).hex()}"
        self.url = f"{server.url}?namespace={self.namespace}"
        self.broker = RedisClient(Address.parse(self.url))
        self.client = batchline.Client(self.url)
        self.repository = directory / "models"
        self.scratch = private_directory()
        self._roles = []

    def write(self, **models):
        return write_repository(self.repository, models)

    def start(self, *arguments, **options):
        options["env"] = {"TMPDIR": str(self.scratch)} | options.get("env", {})
        self._roles.append(Role(arguments, self.directory, **options))
        return self._roles[-1]

    def worker(self, *flags, repository=None):
        repository = repository or self.repository
        return self.start("worker", repository, "--redis", self.url, *flags, forked=True)

    def coordinator(self, *flags):
        return self.start("coordinator", "--redis", self.url, *flags, forked=True)

    def gateway(self, *flags, **options):
        return self.start("gateway", "--redis", self.url, *flags, forked=not options, **options)

    def serve(self, *flags, **models):
        """With no gateway unless the flags ask for one, since it takes a second to start."""
        arguments = ("serve", self.write(**models), "--redis", self.url, "--gateway=0", *flags)
        return self.start(*arguments, forked=True).ready(PATIENCE_S + 3 * len(models))

    def keys(self, model):
        return self.broker.model_keys(model)

    def close(self):
        self.client.close()
        for role in self._roles:
            role.kill()
            print(role.output)  # Shown if the test has failed.
        self.broker.close()
        shutil.rmtree(self.scratch)


@pytest.fixture
def deploy(tmp_path):
    """Makes a deployment on a given Redis."""
    made = []

    def make(server):
        made.append(Deployment(server, tmp_path))
        return made[-1]

    yield make
    for deployment in made:
        deployment.close()


@pytest.fixture
def site(deploy, redis_server):
    return deploy(redis_server)


@pytest.fixture(scope="module")
def served(request, redis_server, tmp_path_factory):
    """The test module's MODELS, served with its FLAGS, once for all of its tests."""
    deployment = Deployment(redis_server, tmp_path_factory.mktemp("served"))
    try:
        deployment.role = deployment.serve(
            *getattr(request.module, "FLAGS", ()), **request.module.MODELS
        )
        yield deployment
    finally:
        deployment.close()


@pytest.fixture
def client(served):
    return served.client


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture
def calls(tmp_path):
    return CallLog(tmp_path / "calls")
