"""What a request comes to when it is taken back, cancelled, cached or too large, and its counts."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import batchline
from batchline.broker import lua
from batchline.broker.keys import job_key
from batchline.broker.telemetry.statistics import read_statistics
from batchline.core import wire
from batchline.monitoring.reports import model_statistics
from support import PATIENCE_S, eventually, says
from support.models import ensemble, model, native, step
from support.probe import block, probe
from support.processes import WAIT_AT_GATE

DECOUPLED = {"model_transaction_policy": {"decoupled": True}}
PACED = native(
    f"""
    parameters = request.parameters
    exec({WAIT_AT_GATE!r})
    for n in range(inputs["X"].item()):
        time.sleep(0.01)
        yield {{"Y": [[n]]}}
    """,
    "stream(self, inputs, request)",
)
MODELS = {
    "probe": probe(),
    "paced": (model(**DECOUPLED), PACED),
    "around": ensemble(step("paced", "X", "Y")),
}


def counts(site, name):
    return read_statistics(site.broker, name)[1]


@pytest.mark.parametrize("name", ["paced", "around"])
def test_a_stream_that_comes_back_to_its_consumer_is_not_ended_by_its_first_run(served, gate, name):
    keys, redis = served.keys(name), served.redis
    job = served.client.submit(name, {"X": [[5]]}, parameters=gate.parameters)
    gate.entered()
    [(entry, _)] = redis.xrange(keys.intake)
    served.broker.run(lua.MOVE, (keys.intake, keys.retry), ("retry", entry))
    eventually(lambda: redis.xpending(keys.retry, "consumers")["pending"], "the second delivery")
    time.sleep(0.1)
    gate.open()
    assert [response["Y"].item() for response in job.stream()] == list(range(5))


@pytest.mark.parametrize(("timeout", "reason"), [(None, "CANCELED"), (2.0, "REJECTED")])
def test_a_job_that_ends_while_it_runs_is_not_counted_as_a_success(served, gate, timeout, reason):
    before = counts(served, "probe")
    job = block(served.client, gate, "probe", timeout=timeout)
    if timeout is None:
        job.cancel()
    with pytest.raises((batchline.Cancelled, batchline.DeadlineExceeded)):
        job.result(PATIENCE_S)
    gate.open()
    eventually(lambda: (counts(served, "probe") - before)["batches:1"], "the batch's counts")
    added = counts(served, "probe") - before
    assert (added["successes"], added["rows"], added[f"failures:{reason}"]) == (0, 0, 1)


def test_a_streams_duration_includes_its_waits_for_a_turn(served):
    def total():
        success = model_statistics("paced", 1, counts(served, "paced"))["inference_stats"][
            "success"
        ]
        return success["count"], success["ns"] / 1e9

    def read(_):
        with served.client.stream("paced", {"X": [[20]]}) as responses:
            next(responses)
            began = time.monotonic()
            assert len(list(responses)) == 19
        return time.monotonic() - began

    count, before_s = total()
    with ThreadPoolExecutor(6) as pool:
        waited_s = sum(pool.map(read, range(6)))
    eventually(lambda: total()[0] >= count + 6, "the streams to be counted")
    assert total()[1] - before_s > 0.5 * waited_s


def test_a_cached_response_of_an_ensemble_names_the_version_that_was_asked_for(site):
    cached = {"response_cache": {"enable": True}, "version_policy": {"all": {}}}
    for version in "12":
        (site.repository / "e" / version).mkdir(parents=True)
    site.serve(m=model(), e=ensemble(step("m", "X", "Y"), **cached))

    def answered_by(version):
        job = site.client.submit("e", {"X": [[1]]}, version=version)
        job.result(PATIENCE_S)
        stored = site.redis.hget(site.keys("e").job(job_key(job.id)), "0")
        return wire.decode_response(stored)[2].version

    assert [answered_by(version) for version in (1, 1, 2, None)] == [1, 1, 2, 2]
    eventually(lambda: read_statistics(site.broker, "e")[2]["cache_hits"] == 3, "the hits")


@pytest.mark.timeout(330)  # Redis 8.8 lets each of the three wait out two replies' timeouts.
def test_a_response_that_redis_will_not_take_fails_alone(deploy, own_redis):
    site = deploy(own_redis("--proto-max-bulk-len", "1mb"))
    wide = 'np.zeros((1, inputs["X"].item()), np.int32)'
    streamed = native(
        f'yield {{"Y": [[1]]}}; yield {{"Y": {wide}}}', "stream(self, inputs, request)"
    )
    site.serve(
        m=(model(), native(f'return {{"Y": {wide}}}')),
        s=(model(**DECOUPLED), streamed),
        e=ensemble(step("m", "X", "Y")),
    )
    for name in "mes":
        with pytest.raises(batchline.ModelError) as caught:
            list(site.client.stream(name, {"X": [[2**19]]}, timeout=3 * PATIENCE_S))
        says(caught, f"'{name}'", "bytes", "proto-max-bulk-len")
        assert list(site.client.stream(name, {"X": [[3]]}))[-1]["Y"].shape == (1, 3)
    eventually(lambda: counts(site, "m")["failures:BACKEND"] == 1, "the failure to be counted")
