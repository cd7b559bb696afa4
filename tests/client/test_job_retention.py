"""How long finished jobs stay, and that nothing of them is left afterwards."""

import logging

import numpy as np
import pytest

import batchline
from batchline import SetProgress
from batchline.broker import lua
from batchline.broker.callbacks.undelivered import count_undelivered
from batchline.broker.keys import job_key
from batchline.broker.queue.recovery import expire_unregistered
from batchline.broker.queue.retention import MAX_KEPT_REQUEST_BYTES, retention_of
from support import PATIENCE_S, eventually, says
from support.probe import RAISE, block, probe

ONE, BAD = {"X": [[1]]}, {"X": [[RAISE]]}
BRIEF = {"result_ttl_seconds": 0.3}
BATCHING = {"max_batch_size": 128, "dynamic_batching": {}}
MODELS = {
    "forgetful": probe(batchline=BRIEF | {"failed_ttl_seconds": 0.6}, **BATCHING),
    "brief": probe(batchline=BRIEF, max_batch_size=1),
    "capped": probe(batchline={"failed_max_bytes": 350_000}),
    "m": probe(),
}
FLAGS = ("--lease=2",)
#: What a model has in Redis with no jobs, or what expires within minutes whatever they do.
USUAL = ("queue", "statistics", "abilities", "sender", "job-events", "notices", "metrics", "lanes")


def failing(size):
    return {"X": np.full((1, size // 4), RAISE, np.int32)}


def job_keys(site, model):
    """The model's keys that are there because of its jobs."""
    names = (key.decode() for key in site.redis.scan_iter(f"{{{site.namespace}:{model}:*", 10_000))
    return [name for name in names if not name.partition("}:")[2].startswith(USUAL)]


def is_gone(job):
    try:
        job.status()
    except batchline.NotFound:
        return True
    return False


def test_nothing_is_left_once_every_job_has_expired(served, client, gate):
    block(client, gate, "forgetful")
    for options in ({}, {"tenant": "t"}, {"job_set": "a"}, {"job_set": "b", "tenant": "t"}):
        client.submit("forgetful", ONE, **options).cancel()
        client.submit("forgetful", ONE, timeout=0.01, **options)
        client.submit_many("forgetful", [(None, ONE)] * 300 + [(None, BAD)] * 3, **options)
    assert len(job_keys(served, "forgetful")) > 1200
    gate.open()
    eventually(lambda: not job_keys(served, "forgetful"), "every key to go")
    with pytest.raises(batchline.NotFound):
        client.job_set("forgetful", "a").progress()


def test_indexes_expire_even_if_no_role_runs(site):
    job = site.client.submit("absent", ONE, tenant="t")
    job.cancel()
    late = site.client.submit("absent", ONE, timeout=0.01)
    with pytest.raises(batchline.DeadlineExceeded):
        late.result()
    keys = job_keys(site, "absent")
    assert len(keys) > 5
    assert [key for key in keys if site.redis.pttl(key) < 0] == []


def test_a_sets_results_stay_while_it_runs_and_its_failures_long_after(client, gate):
    items = [("good", ONE), ("bad", BAD)]

    def night():
        yield from items
        eventually(lambda: len(list(client.jobs("brief", "failed", "night"))) == 1)
        loose = client.submit("brief", ONE)
        eventually(lambda: is_gone(loose))

    good, bad = client.submit_many("brief", night(), job_set="night")
    job_set = client.job_set("brief", "night")
    block(client, gate, "brief", job_set="night")
    assert good.result()["Y"].item() == 2
    gate.open()

    eventually(lambda: is_gone(good))
    assert job_set.progress() == SetProgress(0, 0, 2, 1, 0, ended=True)
    assert [result.id for result in job_set.results()] == ["bad"]
    assert job_set.retry_failed() == 1
    assert job_set.wait(PATIENCE_S) == SetProgress(0, 0, 2, 1, 0, ended=True)

    # The same work on another night does not add to the counts of jobs that are gone.
    eventually(lambda: len(list(client.jobs("brief", job_set="night"))) == 1)
    client.submit_many("brief", items, job_set="night")
    assert job_set.wait(PATIENCE_S) == SetProgress(0, 0, 1, 1, 0, ended=True)
    assert bad.info().attempts == 2


@pytest.mark.parametrize("is_retried", [False, True])
def test_a_name_that_is_used_again_has_none_of_the_expired_sets_options(site, is_retried):
    """No role runs, so no callback is sent."""
    tag, job_set = f"{{{site.namespace}:absent:0}}", site.client.job_set("absent", "s")

    def callbacks_once_ended():
        job_set.wait(PATIENCE_S)
        return count_undelivered(site.broker, "absent")["waiting"]

    def submit(**options):
        site.client.submit("absent", ONE, job_set="s", timeout=0.01, **options)

    submit(callback="http://127.0.0.1/first")
    site.redis.hset(f"{tag}:set:s", "keep", 10**9)  # As an OpenAI batch's set has it.
    assert callbacks_once_ended() == 1
    submit()
    assert callbacks_once_ended() == 2

    site.redis.zadd(f"{tag}:sets", {"s": 0})
    expire_unregistered(site.broker)
    if is_retried:
        assert job_set.retry_failed() == 2
    assert callbacks_once_ended() == 2 + is_retried
    submit()
    assert callbacks_once_ended() == 2 + is_retried
    assert not site.redis.hexists(f"{tag}:set:s", "keep")

    submit(callback="http://127.0.0.1/second")
    assert callbacks_once_ended() == 3 + is_retried
    submit()
    assert callbacks_once_ended() == 4 + is_retried


def test_by_default_a_sets_results_are_there_in_the_morning(served, client):
    client.submit("m", ONE, job_set="evening").result()
    due_ms = served.redis.zscore(f"{{{served.namespace}:m:0}}:sets", "evening")
    assert due_ms / 1000 - served.redis.time()[0] == pytest.approx(12 * 3600, abs=600)


def test_the_oldest_failures_lose_their_inputs_first(client, caplog):
    jobs = []
    for size in [100_000] * 5 + [400_000]:
        jobs.append(client.submit("capped", failing(size), job_set="s"))
        client.job_set("capped", "s").wait(PATIENCE_S)
    kept = [job.details().inputs is not None for job in jobs]
    assert kept == [False, False, True, True, True, False]
    says(jobs[0].info().error, "blew up")
    with pytest.raises(batchline.InvalidRequest, match="failed_max_bytes"):
        jobs[0].retry()
    with caplog.at_level(logging.WARNING, "batchline"):
        assert client.job_set("capped", "s").retry_failed() == 3
    says(caplog.text, "3 of its 6 failed jobs cannot be retried")


def test_a_failure_that_is_pushed_out_lasts_as_long_as_a_result(served, client):
    first = client.submit("capped", failing(300_000))
    eventually(lambda: first.status() == "failed")
    record = served.keys("capped").job(job_key(first.id))
    assert served.redis.ttl(record) > 6 * 24 * 3600
    second = client.submit("capped", failing(300_000))
    eventually(lambda: second.status() == "failed")
    assert 0 < served.redis.ttl(record) <= 3600


def test_very_large_inputs_are_not_kept_but_the_traceback_is(client):
    job = client.submit("m", failing(MAX_KEPT_REQUEST_BYTES + 4))
    eventually(lambda: job.status() == "failed")
    assert job.details().inputs is None
    says(job.details().traceback, "ZeroDivisionError")


def test_failures_take_only_a_share_of_a_small_redis(deploy, own_redis):
    site = deploy(own_redis("--maxmemory", "16mb"))
    site.serve("--lease=1", m=probe())
    # Three times what Redis can hold, so this would wait for ever if all were kept.
    site.client.submit_many("m", [(None, failing(2**20))] * 48, job_set="s")
    assert site.client.job_set("m", "s").wait(PATIENCE_S).failed == 48


def test_a_model_that_always_has_a_set_forgets_the_tenants_that_it_had(served, client):
    client.submit("brief", BAD, job_set="lasts-a-week")
    client.submit("brief", ONE, tenant="passing").result()
    lasting = f"{{{served.namespace}:brief:0}}:lasting"
    eventually(lambda: b"passing" not in b"".join(served.redis.zrange(lasting, 0, -1)))
    assert served.redis.exists(lasting)


def test_a_sets_long_streams_are_deleted_a_few_at_a_time(site):
    jobs = site.client.submit_many("absent", [(None, ONE)] * 20, job_set="s")
    site.client.job_set("absent", "s").cancel()
    keys = site.keys("absent")
    records = [keys.job(job_key(job.id)) for job in jobs]
    for record in records:
        site.redis.hset(record, "count", 5000)
    site.redis.zadd(f"{{{site.namespace}:absent:0}}:sets", {"s": 0})
    site.broker.run(lua.EXPIRE, keys.anchor, ("absent", retention_of(None)))
    assert site.redis.exists(*records) == 14
    eventually(lambda: expire_unregistered(site.broker) or not job_keys(site, "absent"))


def test_with_no_role_a_waiter_ends_many_overdue_jobs_between_two_looks(site, monkeypatch):
    monkeypatch.setattr("batchline.client.job_sets._RECHECK_S", 0.3)
    site.client.submit_many("absent", [(None, ONE)] * 8000, job_set="s", timeout=0.01)
    assert site.client.job_set("absent", "s").wait(PATIENCE_S).failed == 8000


def test_a_sets_large_requests_are_freed_a_few_at_a_time(site):
    jobs = site.client.submit_many("absent", [(None, ONE)] * 10, job_set="s")
    keys = site.keys("absent")
    for job in jobs:
        site.redis.hset(keys.job(job_key(job.id)), "size", 16 * 2**20)
    arguments = (retention_of(None), "s", "cancelled", "token", "")
    count, _, has_more = site.broker.run(lua.Script("cancel_set"), keys.anchor, arguments)
    assert (count, has_more) == (4, 1)
    assert site.client.job_set("absent", "s").cancel() == 6
