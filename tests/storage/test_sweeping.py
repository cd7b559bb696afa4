"""An object stays in its store while anything needs it, and is swept once nothing does."""

import json
import subprocess
import sys

import numpy as np
import pytest

import batchline
from batchline.broker.fleet.registry import unregister, unregistered_models
from batchline.broker.keys import job_key
from batchline.broker.queue import object_ledger
from batchline.core.stored import StoredData
from batchline.storage import payloads
from support import eventually
from support.payloads import THRESHOLD, large, objects_in, outcome, store_flags, swept_until
from support.probe import CRASH, RAISE, block, probe
from support.processes import run_cli

MODELS = {
    "double": probe(dynamic_batching={}, batchline={"max_attempts": 1}),
    "brief": probe(batchline={"result_ttl_seconds": 2}),
    "narrow": probe(dynamic_batching={"default_queue_policy": {"max_queue_size": 1}}),
}
#: Relative to the deployment's folder.
FLAGS = [*store_flags("store"), "--lease", 2]


def swept_again(served, name):
    """Waits until every object of the model has had the two looks that it takes to doom one."""
    key = served.keys(name).objects
    for _ in range(2):
        swept_until(served, name, lambda: True)
        eventually(lambda: not served.redis.zcount(key, 1, 1), "a sweep")


def test_a_result_is_deleted_when_its_job_expires(served, client, folder):
    job = client.submit("brief", {"X": large()})
    eventually(lambda: served.redis.exists(served.keys("brief").job(job_key(job.id))) == 0)
    swept_until(served, "brief", lambda: not objects_in(folder / "brief"))
    eventually(lambda: not served.redis.keys(f"{served.keys('brief').objects}*"), "no records")


def test_a_result_in_a_stream_stays_until_every_group_has_acknowledged_it(served, client, added):
    for group in ("one", "two"):
        assert list(client.consume("brief", "out", group=group, idle_timeout=0)) == []
    job = client.submit("brief", {"X": large()}, reply_to="out")
    for group in ("one", "two"):
        with client.consume("brief", "out", group=group) as deliveries:
            delivery = next(deliveries)
            np.testing.assert_array_equal(delivery.response["Y"], large() * 2)
            delivery.ack()
        eventually(lambda: not served.redis.exists(served.keys("brief").job(job_key(job.id))))
    swept_until(served, "brief", lambda: not added("brief"))
    assert not served.redis.exists(served.keys("brief").load)


def test_a_failed_job_keeps_its_input_until_it_is_deleted(served, client, added):
    job = client.submit("double", {"X": large(RAISE)})
    for _ in range(2):
        with pytest.raises(batchline.ModelError, match="blew up"):
            outcome(job)
        swept_again(served, "double")
        np.testing.assert_array_equal(job.details().inputs["X"], large(RAISE))
        job.retry()
    eventually(lambda: job.status() == "failed")
    job.delete()
    swept_until(served, "double", lambda: not added("double"))


def test_a_dead_letter_keeps_its_input_until_it_is_gone(served, client, added):
    job = client.submit("double", {"X": large(CRASH)}, request_id="lethal")
    with pytest.raises(batchline.ModelError):
        outcome(job)
    job.delete()
    swept_again(served, "double")
    shown = run_cli(
        "dead-letters", "show", "double", "lethal", "--redis", served.url, cwd=served.directory
    )
    assert json.loads(shown.stdout)["inputs"]["X"]["first"][:2] == [CRASH, CRASH + 1]
    served.redis.delete(served.keys("double").dead)
    swept_until(served, "double", lambda: not added("double"))


def test_a_job_that_fails_while_its_entry_is_elsewhere_keeps_its_input(served, client, added, gate):
    block(client, gate, "double")
    job, keys = client.submit("double", {"X": large()}, timeout=3), served.keys("double")
    served.redis.xreadgroup("consumers", "gone", {keys.stored(keys.intake): ">"})
    eventually(lambda: served.redis.xlen(keys.stored(keys.retry)), "it to be taken back")
    eventually(lambda: job.status() == "failed", "its deadline")
    swept_again(served, "double")
    gate.open()
    eventually(lambda: served.redis.hexists(keys.job(job_key(job.id)), "request"))
    np.testing.assert_array_equal(job.details().inputs["X"], large())


def test_an_input_outlasts_an_ending_that_a_failover_undoes(site):
    keys, reference = site.keys("m"), StoredData("file:///nowhere", "m", "0" * 32, THRESHOLD, 0)
    note = object_ledger.ObjectNote(reference, "key", object_ledger.INPUT)
    object_ledger.note_objects(site.broker, keys, [note], 0.0)

    def is_doomed_once(state):
        site.redis.hset(keys.job("key"), "state", state)
        site.redis.zadd(keys.objects, {reference.id: 1})
        return bool(object_ledger.find_unneeded(site.broker, keys, 1)[1])

    states = "succeeded", "running", "succeeded", "succeeded"
    assert list(map(is_doomed_once, states)) == [False, False, False, True]


_PRODUCER = f"""
import sys, batchline, numpy as np
items = [(None, {{"X": np.full((1, {THRESHOLD}), n, np.int32)}}) for n in range(4)]
batchline.Client(sys.argv[1]).submit_many("narrow", items)
"""


def test_what_a_killed_producer_has_written_is_swept_after_its_grace(served, client, added, gate):
    block(client, gate, "narrow")
    waiting, ledger = client.submit("narrow", {"X": large()}), served.keys("narrow").objects
    [needed] = added("narrow")
    with subprocess.Popen([sys.executable, "-c", _PRODUCER, served.url]) as producer:
        try:
            eventually(lambda: len(added("narrow")) > 1, "objects that the queue has no room for")
        finally:
            producer.kill()
    scores = dict(served.redis.zrange(ledger, 0, -1, withscores=True))
    del scores[needed.name.encode()]
    assert min(scores.values()) / 1000 > served.broker.now() + object_ledger.GRACE_S / 2
    swept_until(served, "narrow", lambda: added("narrow") == [needed])
    gate.open()
    np.testing.assert_array_equal(outcome(waiting), large() * 2)


def test_a_writer_that_outlasts_its_grace_writes_again(served, client, added, monkeypatch):
    written = []

    def write_slowly(parcel):
        payloads.write_parcel(parcel)
        written.append(parcel.reference.id)
        if len(written) == 1:
            swept_until(served, "double", lambda: not added("double"))

    monkeypatch.setattr("batchline.client.payloads.write_parcel", write_slowly)
    np.testing.assert_array_equal(outcome(client.submit("double", {"X": large()})), large() * 2)
    assert len(written) == 2


def test_the_objects_of_a_model_that_was_unloaded_are_swept(site):
    site.write(goes=probe())
    folder, flags = site.directory / "store" / site.namespace / "goes", store_flags("store")
    first = site.worker(*flags, "--lease", 1).ready()
    eventually(lambda: site.redis.exists(site.keys("goes").store_offer))
    outcome(job := site.client.submit("goes", {"X": large()}))
    first.stop()
    unregister(site.broker, ["goes"])
    site.redis.delete(site.broker.registry_keys.just_unloaded("goes"))
    site.coordinator("--lease", 1)
    swept_until(site, "goes", lambda: len(objects_in(folder)) == 1)
    site.redis.delete(site.keys("goes").job(job_key(job.id)))  # As when it expires.
    swept_until(site, "goes", lambda: not objects_in(folder))
    eventually(lambda: not unregistered_models(site.broker), "the model to be forgotten")
