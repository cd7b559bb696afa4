"""A request that is over the server's `proto-max-bulk-len`."""

import asyncio

import numpy as np
import pytest

import batchline
from batchline.broker.fleet.registry import register
from batchline.core import wire
from support import says
from support.models import config_of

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
