"""Real Sentinels and a real cluster, with all roles and every kind of traffic."""

import logging
import time

import pytest
import redis

import batchline
from batchline.broker import lua
from batchline.broker.connection.address import Address
from batchline.broker.connection.client import RedisClient
from batchline.broker.connection.topology import slot_of
from batchline.broker.queue.reader import QueueReader
from batchline.broker.queue.routing import Admission, admit_arguments
from batchline.broker.queue.session import QueueSession
from batchline.core.messages import Result
from support import eventually, says
from support.models import config_of, request_of
from support.topologies import Cluster, Sentinels, Servers
from support.traffic import LOSSES, MODELS, Load, one_of_each


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("cluster")) as servers:
        yield Cluster(servers)


def test_traffic_leaves_a_silent_master_for_the_one_that_sentinel_promotes(servers, deploy_on):
    group = Sentinels(servers)
    site = deploy_on(group, group.options)
    role = site.serve(**MODELS)
    with Load(site.client, LOSSES) as load:
        load.flows()
        group.master.freeze()  # Its connections stay open, and it never answers again.
        eventually(group.has_promoted, "the failover")
        load.flows()
    one_of_each(site.client)
    assert "secret" not in role.output


def test_a_sentinel_that_refuses_says_why(servers):
    group = Sentinels(servers)
    for url, word in [
        (f"{group.url}?sentinel_password=wrong-secret", "password"),
        (f"{group.url}-other?sentinel_password=watch-secret", "No such master"),
    ]:
        with batchline.Client(url) as client, pytest.raises(batchline.Unavailable) as caught:
            client.infer("m", {})
        says(caught, word)
        assert "secret" not in str(caught.value)


def test_the_eviction_warning_covers_every_master(cluster, caplog):
    broker, careless = RedisClient(Address.parse(cluster.url)), cluster.masters[2]
    with caplog.at_level(logging.WARNING):
        broker.check_server()
        assert not caplog.messages
        careless.connection.config_set("maxmemory-policy", "allkeys-lru")
        broker.check_server()
    careless.connection.config_set("maxmemory-policy", "noeviction")
    broker.close()
    [warning] = caplog.messages
    says(warning, careless.place, "allkeys-lru", "noeviction")


def test_slots_are_counted_as_the_cluster_does(cluster):
    for tag in ("batchline", "batchline:m:0", "a.b:c-d_e:0"):
        assert slot_of(tag) == cluster.slot(f"{{{tag}}}:queue")


def test_a_plain_url_for_a_cluster_says_which_to_use(cluster):
    other = next(n for n in cluster.masters if n is not cluster.owner("{batchline}:models"))
    with batchline.Client(other.url) as client, pytest.raises(batchline.Unavailable) as caught:
        client.infer("m", {})
    says(caught, "redis+cluster://")


def test_a_commit_does_not_begin_while_its_slot_is_being_moved(cluster, monkeypatch):
    monkeypatch.setattr("batchline.broker.connection.topology._MAX_REDIRECTS", 2)
    broker, config = RedisClient(Address.parse(cluster.url)), config_of()
    consumer = QueueSession(broker, "c", config, give_up=lambda: True)
    keys = consumer.keys
    admission = Admission.of(keys, config, request_of({"X": [[1]]}), 1)
    broker.run(lua.ADMIT, keys.anchor, admit_arguments([admission]))
    consumer.take_in(QueueReader(broker, [keys.intake], "c").take([keys.intake], 1))
    [delivery] = consumer.take()

    def commit_is_refused():
        with pytest.raises((redis.exceptions.TryAgainError, redis.exceptions.AskError)):
            consumer.commit([(delivery, Result({}))])

    cluster.migrate(keys.load, before_each=commit_is_refused)
    assert consumer.commit([(delivery, Result({}))]) == set()
    assert broker.call("XLEN", keys.inbox("i")) == 1
    broker.close()


def test_traffic_on_a_cluster_survives_moving_slots_and_failovers(cluster, deploy_on):
    """Last in this file, since it leaves the cluster with a dead node."""
    site = deploy_on(cluster)
    site.serve(**MODELS)
    anchors = [site.broker.registry_keys.models, *(site.keys(name).load for name in MODELS)]
    with Load(site.client) as load:  # No error at all: a migration loses nothing.
        load.flows()
        for key in anchors:
            cluster.migrate(key, before_each=pause_a_few_times())
        load.flows()

    first = cluster.owner(site.keys("sum").load)
    second = cluster.add_replica(first)
    with Load(site.client, LOSSES) as load:
        load.flows()
        # Not TAKEOVER: a new replica can pick an epoch below its master's, and then gets no slots.
        second.call("CLUSTER", "FAILOVER")  # The first stays up, as a replica.
        eventually(lambda: cluster.agrees_on(second, first), "the handover")
        load.flows()
        second.kill()
        eventually(lambda: first.call("ROLE")[0] == b"master", "the failover")
        load.flows()
    one_of_each(site.client)


def pause_a_few_times():
    """So that traffic meets a slot whose keys are on two nodes."""
    pauses = [0.02] * 5
    return lambda: pauses and time.sleep(pauses.pop())
