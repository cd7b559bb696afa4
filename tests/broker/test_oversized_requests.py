"""A request that is over the server's `proto-max-bulk-len`."""

import asyncio
import contextlib
import signal

import numpy as np
import pytest

import batchline
from batchline.broker.connection import async_client, resp
from batchline.broker.connection.address import Address
from batchline.broker.connection.client import Oversized, RedisClient
from batchline.broker.fleet.registry import register
from batchline.core import wire
from support import PATIENCE_S, says
from support.models import config_of
from support.proxy import Proxy

MIB = 2**20


def sized(size):
    return {"X": np.zeros((1, int(size) // 4), np.int32)}


@pytest.fixture
def site(deploy, own_redis):
    site = deploy(own_redis("--proto-max-bulk-len", "2mb"))
    register(site.broker, [config_of()], replace=True)
    return site


@pytest.mark.parametrize(
    "sizes",
    [(4, 3 * MIB, 4), (1.5 * MIB, 2 * MIB, 1.5 * MIB), (MIB / 2, 32 * MIB, 3 * MIB, MIB / 2)],
    ids=["among small ones", "among large ones", "two of them"],
)
def test_it_fails_alone_and_its_neighbours_keep_their_order(site, sizes):
    async def main():
        async with batchline.AsyncClient(site.url) as client:
            calls = (client.submit("m", sized(s), request_id=str(n)) for n, s in enumerate(sizes))
            return await asyncio.gather(*calls, return_exceptions=True)

    first, *refusals, last = asyncio.run(main())
    for refusal in refusals:
        assert isinstance(refusal, batchline.InvalidRequest)
        says(str(refusal), "model 'm'", "bytes", "proto-max-bulk-len")
    entries = site.redis.xrange(site.keys("m").intake)
    assert [wire.decode_request(f[b"request"]).id for _, f in entries] == [first.id, last.id]


def test_infer_is_refused_too_and_the_limit_can_be_raised_without_a_restart(site):
    with pytest.raises(batchline.InvalidRequest, match="proto-max-bulk-len"):
        site.client.infer("m", sized(3 * MIB))
    site.redis.config_set("proto-max-bulk-len", "4mb")
    assert site.client.submit("m", sized(3 * MIB)).status() == "queued"


class SilentProxy(Proxy):
    """Redis 8.8 objects only to a size that comes in the first read of its command. To any other it
    says nothing, and stays connected.
    """

    def _forward(self, client, server, last):
        with contextlib.suppress(OSError):
            while data := client.recv(2**20):
                last[0] = data
                with contextlib.suppress(OSError):
                    server.sendall(data)

    def _answer(self, client, server, last):
        with contextlib.suppress(OSError):
            while data := server.recv(2**20):
                if b"Protocol error" not in data or last[0].startswith(b"*1\r\n"):
                    client.sendall(data)


def test_a_server_that_falls_silent_is_asked_whether_the_size_was_the_cause(site, monkeypatch):
    monkeypatch.setattr(resp, "REPLY_TIMEOUT_S", 3.0)
    with SilentProxy(site.broker.address.nodes[0].port) as proxy:
        url = f"{proxy.url}?namespace={site.broker.address.namespace}"
        with batchline.Client(url) as client, pytest.raises(batchline.InvalidRequest) as caught:
            client.submit("m", sized(3 * MIB))
        says(caught, "proto-max-bulk-len")
        with contextlib.closing(RedisClient(Address.parse(url))) as role, pytest.raises(Oversized):
            role.call("SET", "key", bytes(3 * MIB))


def test_a_frozen_server_is_given_up_on_though_asking_it_outlasts_the_outage_timeout(
    deploy, own_redis, monkeypatch
):
    site = deploy(server := own_redis())
    register(site.broker, [config_of()], replace=True)
    for module in (resp, async_client):
        monkeypatch.setattr(module, "REPLY_TIMEOUT_S", 2.0)

    async def submit_to_frozen():
        async with batchline.AsyncClient(f"{site.url}&outage_timeout=0.1") as client:
            await client.submit("m", sized(4))
            server.process.send_signal(signal.SIGSTOP)
            try:
                await asyncio.wait_for(client.submit("m", sized(3 * MIB)), PATIENCE_S)
            finally:
                server.process.send_signal(signal.SIGCONT)

    with pytest.raises(batchline.Unavailable, match="did not answer"):
        asyncio.run(submit_to_frozen())
