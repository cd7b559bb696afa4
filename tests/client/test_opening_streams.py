"""What a caller does to a stream, or to a submission, before Redis has its request."""

import asyncio
import contextlib
import gc
import weakref

import numpy as np
import pytest

import batchline
from batchline.broker.fleet.registry import register
from batchline.broker.queue.producer import QueueProducer
from batchline.client.loop import LoopThread
from batchline.core import wire
from batchline.core.tensor import to_array
from support import eventually
from support.models import config_of

X = {"X": [[1]]}


@pytest.fixture
def queued(site):
    """Counts the requests for a model that is registered, and that nobody serves."""
    register(site.broker, [config_of()], replace=True)
    return lambda: site.redis.xlen(site.keys("m").intake)


def run(site, scenario):
    async def main():
        async with batchline.AsyncClient(site.url) as client:
            await scenario(client)

    asyncio.run(main())


async def settle(client):
    """Requests keep their order, so any earlier one is in Redis once this job is."""
    await (await client.submit("m", X)).cancel()


@pytest.mark.parametrize("turns", range(5))
def test_a_stream_that_is_closed_before_it_is_open_sends_nothing(site, queued, turns):
    async def scenario(client):
        stream = client.stream("m", X)
        reader = asyncio.ensure_future(anext(stream))
        for _ in range(turns):
            await asyncio.sleep(0)
        await stream.aclose()
        with pytest.raises(batchline.Cancelled):
            await reader
        await settle(client)
        await asyncio.to_thread(eventually, lambda: queued() == 0, "the withdrawal")

    run(site, scenario)


def test_a_stream_that_has_failed_holds_no_cycle_that_would_keep_its_inputs(site):
    async def scenario(client):
        stream = client.stream("no-such-model", X)
        with contextlib.suppress(batchline.NotFound):
            await anext(stream)
        watched = weakref.ref(stream._reader)
        del stream
        await asyncio.sleep(0)
        assert watched() is None

    gc.disable()
    try:
        run(site, scenario)
    finally:
        gc.enable()


def test_a_stream_has_the_inputs_and_options_that_it_was_made_with(site, queued):
    async def scenario(client):
        inputs = {"X": [[1]]}
        stream = client.stream("m", inputs, parameters={"first": np.int64(0) == 0})
        inputs["X"] = [[2]]
        async with stream:
            await settle(client)
            [(_, fields)] = site.redis.xrange(site.keys("m").intake)
        request = wire.decode_request(fields[b"request"])
        assert (to_array(request.inputs["X"]).item(), request.parameters) == (1, {"first": True})

    run(site, scenario)


def test_two_readers_of_a_stream_that_is_opening_send_one_request(site, queued):
    async def scenario(client):
        stream = client.stream("m", X)
        await asyncio.gather(stream.__aenter__(), stream.__aenter__())
        await settle(client)
        assert queued() == 1

    run(site, scenario)


def test_a_blocking_stream_that_is_interrupted_as_it_opens_is_withdrawn(site, queued, monkeypatch):
    run_on_loop = LoopThread.run

    def interrupted(loop, coroutine):
        run_on_loop(loop, coroutine)
        eventually(queued)
        raise KeyboardInterrupt

    monkeypatch.setattr(LoopThread, "run", interrupted)
    with pytest.raises(KeyboardInterrupt) as kept:  # Its traceback keeps the stream alive.
        site.client.stream("m", X)
    eventually(lambda: queued() == 0, "the withdrawal")
    assert kept.traceback


def test_a_job_for_an_unknown_model_can_expire_though_its_submit_was_cancelled(site, monkeypatch):
    admit = QueueProducer.admit

    async def scenario(client):
        async def cancel_and_admit(*arguments):
            submitting.cancel()
            return await admit(*arguments)

        monkeypatch.setattr(QueueProducer, "admit", cancel_and_admit)
        submitting = asyncio.ensure_future(client.submit("typo", X, request_id="j"))
        await asyncio.wait([submitting])
        assert submitting.cancelled()
        unregistered = site.broker.registry_keys.unregistered
        await asyncio.to_thread(eventually, lambda: site.redis.sismember(unregistered, "typo"))

    run(site, scenario)
