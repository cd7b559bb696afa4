"""How long a client's calls wait, with a Redis that refuses them for a while."""

import asyncio

import pytest

from batchline import Unavailable
from batchline.broker.connection.address import Address
from batchline.broker.connection.async_client import AsyncRedisClient
from support import PATIENCE_S

KEY, OTHER = "{a}:key", "{b}:key"


@pytest.fixture
def server(servers):
    return servers.plain("min-replicas-to-write 1")


def run(server, scenario):
    async def main():
        broker = AsyncRedisClient(Address.parse(server.url))
        broker.expect_outages(0.1)
        try:
            async with asyncio.timeout(PATIENCE_S):
                await scenario(broker)
        finally:
            await broker.close()

    asyncio.run(main())


@pytest.mark.parametrize("retry_key", ["", OTHER])
def test_a_second_outage_is_waited_for_once_any_call_has_succeeded(server, retry_key):
    async def scenario(broker):
        async def write(again):
            server.connection.config_set("min-replicas-to-write", 0 if again else 1)
            return await broker.exchange([("SET", KEY, 1)])

        with pytest.raises(Unavailable):
            await broker.call(("SET", KEY, 1), retry_key=KEY)
        with pytest.raises(Unavailable):  # The same outage, whose time has run out.
            await broker.attempt(write, KEY)
        server.connection.config_set("min-replicas-to-write", 0)
        await broker.call(("SET", OTHER, 1), retry_key=retry_key)
        await broker.attempt(write, KEY)

    run(server, scenario)
    assert server.connection.get(KEY) == b"1"


def test_reads_that_succeed_do_not_keep_a_refused_write_waiting(server):
    async def scenario(broker):
        async def read_and_write(_):
            await broker.call(("GET", OTHER))
            return await broker.exchange([("SET", KEY, 1)])

        with pytest.raises(Unavailable):
            await broker.attempt(read_and_write, KEY)

    run(server, scenario)


def test_a_clusters_node_that_has_too_many_clients_is_waited_for(servers):
    server = servers.plain("cluster-enabled yes", "cluster-port $FREE")

    async def scenario(broker):
        async def ping(again):
            server.connection.config_set("maxclients", 10 if again else 1)
            return await broker.exchange([("PING",)])

        assert await broker.attempt(ping, KEY) == [b"PONG"]

    run(server, scenario)
    assert server.connection.info("stats")["rejected_connections"] == 1
