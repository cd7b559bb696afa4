"""How long a client's calls wait, with a Redis that refuses them for a while."""

import asyncio
from contextlib import closing

import pytest

from batchline import Unavailable
from batchline.broker.connection.address import Address
from batchline.broker.connection.async_client import AsyncRedisClient
from batchline.broker.connection.client import RedisClient, RedisError
from batchline.broker.keys import ModelKeys
from batchline.broker.queue.producer import QueueProducer
from batchline.broker.queue.routing import Admission, admit_arguments
from batchline.client.pending import PendingRequests
from support import PATIENCE_S, eventually
from support.models import config_of, request_of
from support.proxy import Proxy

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


async def leave_two_requests(server, broker):
    """Writes are refused while one is cancelled and the other's queue timeout passes. Returns once
    the second has failed.
    """
    broker.expect_outages(2 * PATIENCE_S)
    producer, ended = QueueProducer(broker, "m"), asyncio.Event()
    requests = PendingRequests(producer, lambda _: None)
    cancelled, late = both = [requests.add(key, lambda _: ended.set(), None) for key in "ab"]
    server.connection.config_set("min-replicas-to-write", 0)
    for pending in both:
        request = request_of({"X": [[1]]}, key=pending.key)
        pending.admission = item = Admission.of(producer.keys, config_of(), request, 1)
        [item.entry], _ = await producer.admit([item], admit_arguments([item]))
    server.connection.config_set("min-replicas-to-write", 1)
    cancelled.cancel()
    requests._on_queue_timeout(late.admission)
    await ended.wait()
    return requests


def test_requests_that_are_left_during_an_outage_are_withdrawn_after_it(server):
    def refusals():
        return server.connection.info("errorstats")["errorstat_NOREPLICAS"]["count"]

    async def scenario(broker):
        requests = await leave_two_requests(server, broker)
        await asyncio.to_thread(eventually, lambda: refusals() >= 2, "a second refusal")
        server.connection.config_set("min-replicas-to-write", 0)
        await requests.withdrawals.flush()

    run(server, scenario)
    keys = ModelKeys("batchline", "m")
    assert (server.connection.xlen(keys.intake), server.connection.exists(keys.load)) == (0, 0)


def test_a_client_that_closes_does_not_wait_out_an_outage_to_withdraw(server):
    async def scenario(broker):
        requests = await leave_two_requests(server, broker)
        broker.refuse_calls()
        await requests.withdrawals.flush()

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


def hand_over(proxy, old, new):
    """The old master becomes a replica, and its name leads to the new one."""
    old.call("REPLICAOF", "127.0.0.1", new.port)
    proxy.server_port = new.port


def test_one_refusal_ends_a_clients_idle_connections_to_a_former_master(servers):
    old, new = servers.plain(), servers.plain()

    async def scenario(broker):
        await asyncio.gather(*(broker.call(("PING",)) for _ in range(3)))
        hand_over(proxy, old, new)
        with pytest.raises(Unavailable, match="read only"):
            await broker.call(("SET", KEY, 1))
        await asyncio.gather(*(broker.call(("INCR", KEY)) for _ in range(3)))

    with Proxy(old.port) as proxy:
        run(proxy, scenario)
    assert new.connection.get(KEY) == b"3"


def test_one_refusal_ends_a_roles_idle_connections_to_a_former_master(servers):
    old, new = servers.plain(), servers.plain()

    def side_by_side(*command):
        sent = [broker.pool.send(broker.address.nodes[0], command) for _ in range(3)]
        return list(map(broker.pool.receive, sent))

    with Proxy(old.port) as proxy, closing(RedisClient(Address.parse(proxy.url))) as broker:
        side_by_side("PING")
        hand_over(proxy, old, new)
        with pytest.raises(RedisError, match="read only"):
            broker.call("SET", KEY, 1)
        assert sorted(side_by_side("INCR", KEY)) == [1, 2, 3]
