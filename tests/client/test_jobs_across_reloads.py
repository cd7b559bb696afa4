"""Jobs that wait, or are kept, while their model is unloaded or its configuration changes."""

import numpy as np
import pytest

import batchline
from batchline.broker.fleet.registry import register, unregister
from batchline.broker.keys import job_key
from batchline.broker.queue.recovery import expire_jobs, expire_unregistered, recover
from support import PATIENCE_S, eventually
from support.models import config_of
from support.payloads import large, store_flags
from support.probe import RAISE, block, probe

ONE = {"X": [[1]]}
ONE_ATTEMPT = {"batchline": {"max_attempts": 1}}
LEVELS = {"dynamic_batching": {"priority_levels": 3, "default_priority_level": 1}}
FEWER = {"dynamic_batching": {"priority_levels": 2, "default_priority_level": 1}}


@pytest.mark.parametrize(
    ("before", "after", "options"),
    [
        (LEVELS, FEWER, {"priority": 3}),
        (LEVELS, {}, {"priority": 2, "tenant": "t"}),
        (LEVELS, {}, {"version": 1}),
        ({"sequence_batching": {}}, {}, {"sequence_id": 7, "sequence_start": True}),
    ],
)
def test_jobs_outlast_their_queue_and_lose_no_attempt(site, before, after, options):
    register(site.broker, [config_of(**before)], replace=True)
    site.client.submit_many("m", [(None, ONE)] * 3, job_set="s", **options)
    site.write(m=probe(**after, **ONE_ATTEMPT))
    site.worker("--lease", 1).ready()
    assert site.client.job_set("m", "s").wait(PATIENCE_S).succeeded == 3


def test_a_queue_that_is_still_read_is_left_alone(site):
    register(site.broker, [config_of(**LEVELS)], replace=True)
    for options in ({}, {"priority": 3}, {"priority": 3, "version": 1}):
        site.client.submit("m", ONE, **options)
    recover(site.broker, ["m"])
    keys = site.keys("m")
    queues = keys.queue(None, 1), keys.queue(None, 3), keys.queue(1, 3)
    assert list(map(site.redis.xlen, queues)) == [1, 1, 1]


def test_a_queue_that_a_live_instance_reads_is_left_alone(site, gate):
    site.write(m=probe(max_batch_size=1, **LEVELS))
    site.worker().ready()
    block(site.client, gate, "m")
    site.client.submit_many("m", [(None, ONE)] * 5, priority=3)
    register(site.broker, [config_of()], replace=True)
    recover(site.broker, ["m"])
    assert site.redis.xlen(site.keys("m").queue(None, 3)) == 5
    gate.open()


def test_a_job_for_one_version_waits_out_an_unload(site):
    register(site.broker, [config_of()], replace=True)
    job = site.client.submit("m", ONE, version=1)
    unregister(site.broker, ["m"])
    expire_unregistered(site.broker)
    site.write(m=probe(**ONE_ATTEMPT))
    site.worker().ready()
    assert job.result(PATIENCE_S)["Y"].item() == 2


def keep_a_failure(site, limit):
    """It is kept under this `failed_max_bytes`, and no role is left running."""
    site.write(m=probe(batchline={"failed_max_bytes": limit}))
    worker = site.worker().ready()
    job = site.client.submit("m", {"X": np.full((1, 1000), RAISE, np.int32)})
    eventually(lambda: job.status() == "failed")
    worker.stop()
    return job


def recorded_limit(site):
    [key] = [key for key in site.redis.keys(f"*{site.namespace}*") if key.endswith(b":bytes")]
    return int(site.redis.hget(key, "limit"))


def test_a_consumer_ends_overdue_jobs_by_the_models_own_retention(site):
    site.write(m=probe(batchline={"failed_max_bytes": 0}))
    site.worker().ready().stop()
    job = site.client.submit("m", ONE, timeout=0.01, reply_to="r")
    with batchline.Client(site.url) as consumer:
        next(consumer.consume("m", "r", group="g")).ack()
    assert job.details().inputs is None


def test_the_default_limit_does_not_replace_that_of_an_unloaded_model(site):
    keep_a_failure(site, 2**31)
    late = site.client.submit("m", ONE, timeout=0.01)
    unregister(site.broker, ["m"])
    record = site.keys("m").job(job_key(late.id))
    eventually(lambda: expire_unregistered(site.broker) or site.redis.hexists(record, "kept"))
    assert recorded_limit(site) == 2**31


def test_a_lower_limit_that_has_served_no_job_evicts_nothing(site):
    """A worker also goes by a configuration that is still loading, and may fail to."""
    job = keep_a_failure(site, 2**20)
    expire_jobs(site.broker, [config_of(batchline={"failed_max_bytes": 0})])
    assert job.details().inputs is not None


def queue_in_a_store(site, count):
    """Jobs whose inputs are in the folder that is returned, with no role running."""
    site.write(m=probe())
    worker = site.worker(*store_flags("store"), "--lease", 1).ready()
    eventually(lambda: site.redis.exists(site.keys("m").store_offer))
    worker.stop()
    site.client.submit_many("m", [(None, {"X": large(n)}) for n in range(count)], job_set="s")
    return site.directory / "store" / site.namespace


def test_a_store_that_is_away_is_not_made_anew_while_an_unloaded_model_needs_it(site):
    folder = queue_in_a_store(site, 1)
    unregister(site.broker, ["m"])
    folder.rename(folder.with_name("away"))
    site.worker(*store_flags("store"), "--model-control-mode", "explicit").ready()
    assert not folder.exists()


def test_a_job_whose_object_is_lost_holds_up_no_other_retry(site):
    [lost] = (queue_in_a_store(site, 1) / "m").iterdir()
    lost.unlink()
    site.client.submit("m", {"X": [[RAISE]]}, job_set="s")
    site.worker("--lease", 1).ready()
    eventually(lambda: not site.redis.exists(site.keys("m").store_offer))
    with batchline.Client(site.url) as client:
        assert client.job_set("m", "s").wait(PATIENCE_S).failed == 2
        assert client.job_set("m", "s").retry_failed() == 1
