"""Callbacks from their submission to their receiver, through real roles."""

import contextlib

import pytest

import batchline
from batchline.broker.callbacks.keys import CallbackKeys
from batchline.broker.callbacks.undelivered import count_undelivered
from batchline.broker.connection.address import Address
from batchline.broker.connection.client import RedisClient
from support import eventually, says
from support.access import documented_rules
from support.commands import call_cli
from support.models import ensemble, model, native, step
from support.receivers import Receiver, callback_flags, new_secret
from support.topologies import Cluster, Servers

SECRET, X = new_secret(), {"X": [[1]]}
PICKY = native('assert (inputs["X"] >= 0).all(), "é" * 1000\nreturn {"Y": inputs["X"]}')


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


def events(receiver, count):
    found = [post.verified(SECRET) for post in receiver.wait(count)]
    return {each["data"].get("id") or each["data"]["job_set"]: each for each in found}


def test_every_way_to_end_is_told_and_other_hosts_are_refused(site, receiver):
    flags = callback_flags(site.directory, SECRET, receiver.place)
    site.serve(*flags, m=(model(), PICKY), e=ensemble(step("m", "X", "Y")))
    client, told = site.client, {"callback": receiver.url}
    client.submit("e", X, request_id='well "/é\n', tenant="acme", **told)
    client.submit("m", {"X": [[-1]]}, request_id="bad", **told)
    client.submit("idle", X, request_id="late", timeout=0.05, **told)
    client.submit("idle", X, request_id="dropped", **told).cancel()
    items = [(f"item-{n}", {"X": [[n]]}) for n in range(-2, 300)]
    client.submit_many("m", items, job_set="nightly", **told)

    found = events(receiver, 5)
    assert {name: (each["type"], each["data"]["model"]) for name, each in found.items()} == {
        'well "/é\n': ("job.succeeded", "e"),
        "bad": ("job.failed", "m"),
        "late": ("job.failed", "idle"),
        "dropped": ("job.cancelled", "idle"),
        "nightly": ("job_set.finished", "m"),
    }
    assert found['well "/é\n']["data"]["tenant"] == "acme"
    says(found["bad"]["data"]["error"]["message"], "AssertionError: éé")
    assert found["late"]["data"]["error"]["code"] == "DEADLINE_EXCEEDED"
    counts = {"succeeded": 300, "failed": 2, "cancelled": 0}
    assert found["nightly"]["data"] == {"model": "m", "job_set": "nightly", **counts}

    with Receiver() as other, pytest.raises(batchline.InvalidRequest) as caught:
        client.submit("m", X, request_id="refused", callback=other.url)
    says(caught, other.place, "not listed")
    with pytest.raises(batchline.NotFound):
        client.job("m", "refused").status()


def test_no_host_is_listed_by_default(site, receiver):
    site.write(m=model())
    site.worker().ready()
    with pytest.raises(batchline.InvalidRequest, match="no hosts are listed"):
        site.client.submit_many("m", [("a", X)], job_set="s", callback=receiver.url)


def test_a_callback_outlasts_its_worker_and_a_restart_of_redis(deploy, own_redis, receiver):
    server = own_redis("--appendonly", "yes", "--appendfsync", "always")
    site = deploy(server)
    site.write(m=model())
    flags, receiver.answer = callback_flags(site.directory, SECRET), lambda *_: 503
    worker = site.worker(*flags).ready()
    site.client.submit("m", X, callback=receiver.url)
    record = CallbackKeys(site.namespace, "m").callback(receiver.wait()[0].id)
    eventually(lambda: site.redis.hget(record, "error"), "the failure to be recorded")
    worker.kill()
    server.process.kill()
    server.process.wait()
    assert server.start()
    receiver.answer = lambda *_: 204
    site.worker(*flags).ready()
    eventually(lambda: not server.connection.exists(record), "its delivery")
    assert len(receiver.posts) > 1
    assert len({(post.id, post.body) for post in receiver.posts}) == 1


def test_all_of_it_works_on_a_cluster_under_the_documented_rules(deploy, tmp_path, receiver):
    with Servers(tmp_path) as servers:
        site, urls = deploy(cluster := Cluster(servers)), {}
        for role in ("producer", "worker", "gateway"):
            rules = [*documented_rules(role, site.namespace), "+cluster|slots"]
            for node in cluster.nodes:
                node.call("ACL", "SETUSER", role, "on", ">s3cret", *rules)
            urls[role] = site.url.replace("://", f"://{role}:s3cret@")
        flags, receiver.answer = callback_flags(tmp_path, SECRET), lambda *_: 410
        repository = site.write(a=model(), b=model())
        site.start("worker", repository, "--redis", urls["worker"], *flags, forked=True).ready()
        with batchline.Client(urls["producer"]) as client:
            client.submit("a", X, request_id="alone", callback=receiver.url)
            client.submit_many("b", [("one", X)], job_set="together", callback=receiver.url)

        def jobs(*arguments):
            return call_cli("jobs", *arguments, "--redis", urls["worker"], cwd=tmp_path).stdout

        eventually(lambda: jobs("callbacks", "--status=failed").count("answered 410") == 2)
        with contextlib.closing(RedisClient(Address.parse(urls["gateway"]))) as broker:
            assert count_undelivered(broker, "a") == {"waiting": 0, "failed": 1}
        receiver.answer = lambda *_: 204
        assert [jobs("resend", name, "--all") for name in "ab"] == ["resent 1\n"] * 2
        assert events(receiver, 4).keys() == {"alone", "together"}
        eventually(lambda: not jobs("callbacks"))
        assert [entry for node in cluster.nodes for entry in node.connection.acl_log()] == []


def test_a_coordinator_delivers_under_the_documented_rules(deploy, own_redis, receiver):
    site = deploy(server := own_redis())
    rules = documented_rules("coordinator", site.namespace)
    site.redis.execute_command("ACL", "SETUSER", "coordinator", "on", ">s3cret", *rules)
    url = site.url.replace("://", "://coordinator:s3cret@")
    flags = callback_flags(site.directory, SECRET)
    site.client.submit("idle", X, request_id="dropped", callback=receiver.url).cancel()
    site.start("coordinator", "--redis", url, *flags, forked=True).ready()
    record = CallbackKeys(site.namespace, "idle").callbacks("waiting")
    eventually(lambda: site.redis.acl_log() or not site.redis.exists(record), "its delivery")
    assert server.connection.acl_log() == []
    assert events(receiver, 1).keys() == {"dropped"}
