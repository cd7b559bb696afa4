import pytest

import batchline
from batchline.broker.connection.address import Address
from batchline.broker.connection.client import RedisClient
from support.topologies import Servers


@pytest.fixture
def servers(tmp_path):
    with Servers(tmp_path) as started:
        yield started


@pytest.fixture
def deploy_on(servers, deploy):
    """Like `deploy`, with more options in the URL. Its roles end before the servers do."""

    def make(server, options=""):
        site = deploy(server)
        site.client.close()
        site.url += options
        site.broker, site.client = RedisClient(Address.parse(site.url)), batchline.Client(site.url)
        return site

    return make
