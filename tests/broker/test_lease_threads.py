"""Nothing that a role does about the fleet holds up its lease, or the rest of that work."""

import json
import threading

import pytest

from batchline.broker.fleet.control import Order, give_orders, read_orders
from batchline.broker.fleet.membership import Lease, Member, read_fleet
from batchline.broker.fleet.registry import register
from batchline.broker.queue import recovery
from support import eventually
from support.models import load, model


@pytest.mark.parametrize("stuck", ["on_change", "on_renewal"])
def test_a_callback_that_does_not_return_stops_neither_renewals_nor_the_other(site, stuck):
    calls, release = {"on_change": [], "on_renewal": []}, threading.Event()

    def callback(name):
        def call(*arguments):
            calls[name].append(arguments)
            if name == stuck:
                release.wait()

        return call

    def lease_end():
        return site.redis.zscore(site.broker.registry_keys.leases, "a")

    lease = Lease(site.broker, Member("a"), 0.4, *map(callback, calls))
    lease.start()
    try:
        eventually(lambda: calls[stuck])
        [other] = calls.keys() - {stuck}
        first_end, count = lease_end(), len(calls[other])
        eventually(lambda: lease_end() > first_end + 300, "renewals")
        Lease(site.broker, Member("b"), 60, print, print).update(Member("b"))
        eventually(lambda: len(calls[other]) > count, other)
        assert len(calls[stuck]) == 1
    finally:
        release.set()
        lease.end()


def test_a_change_whose_callback_fails_is_given_to_it_again(site):
    fleets = []

    def on_change(fleet):
        fleets.append(fleet)
        assert len(fleets) > 1, "the first call fails"

    lease = Lease(site.broker, Member("a"), 60, on_change, lambda: None)
    lease.start()
    eventually(lambda: len(fleets) == 2)
    lease.end()
    assert fleets[1].members == (Member("a"),)


def test_a_backlog_of_overdue_jobs_ends_in_turns_that_reach_every_model(site, monkeypatch):
    configs = load(many=model(), few=model())
    register(site.broker, configs.values(), replace=True)
    for name, count in {"many": 300, "few": 2}.items():
        items = ((None, {"X": [[1]]}) for _ in range(count))
        site.client.submit_many(name, items, timeout=600)
        deadlines = site.keys(name).deadlines
        site.redis.zadd(deadlines, dict.fromkeys(site.redis.zrange(deadlines, 0, -1), 1))

    def unexpired():
        return [site.redis.zcard(site.keys(name).deadlines) for name in ("many", "few")]

    monkeypatch.setattr(recovery, "_TURN_S", 0)
    recovery.expire_jobs(site.broker, [configs["many"], configs["few"]])
    assert unexpired() == [300 - 64, 0]
    monkeypatch.setattr(recovery, "_TURN_S", 600)
    recovery.expire_jobs(site.broker, configs.values())
    assert unexpired() == [0, 0]


def test_orders_and_members_may_have_fields_that_this_release_does_not_know(site):
    order, member = Order(True, "{}"), Member("w", index={"caf\udce9": [1]})
    give_orders(site.broker, {"m": order})
    Lease(site.broker, member, 60, print, print).update(member)
    for key in (f"{{{site.namespace}}}:wanted", site.broker.registry_keys.members):
        [(name, record)] = site.redis.hgetall(key).items()
        site.redis.hset(key, name, json.dumps(json.loads(record) | {"newer": {"a": 1}}))
    assert read_orders(site.broker) == {"m": order}
    assert read_fleet(site.broker).members == (member,)
