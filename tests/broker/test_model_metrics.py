import math

import pytest
import redis

from batchline.broker.fleet.membership import Lease, Member
from batchline.broker.telemetry.model_metrics import Family, Meter, Reporter, Series, read_families
from support import eventually

RED = (("colour", "red"),)


def report(broker, model, instance, kind, amounts):
    meter = Meter()
    meter.declare("m", "what it is", kind)
    meter.add(amounts)
    Reporter(broker, model, instance, meter).close()


def test_counters_add_up_over_instances_and_models_and_outlive_them(site):
    for model, instance, amount in [("a", "i1", 1.5), ("a", "i2", 2), ("b", "i3", 4)]:
        report(site.broker, model, instance, "counter", {Series("m", RED): amount})
    report(site.broker, "c", "i4", "histogram", {Series("m", RED, "_sum"): 100})
    assert read_families(site.broker, ["a", "b", "c", "silent"]) == [
        Family("m", "what it is", "counter", [("m", {"colour": "red"}, 7.5)])
    ]


def test_buckets_come_in_rising_order(site):
    amounts = {Series("m", (), "_bucket", bound): 1 for bound in (math.inf, 10.0, 2.0)}
    report(site.broker, "a", "i1", "histogram", amounts)
    [family] = read_families(site.broker, ["a"])
    assert [labels["le"] for _, labels, _ in family.samples] == ["2.0", "10.0", "+Inf"]


def test_a_gauge_counts_only_the_instances_that_are_alive(site):
    def member(*instances):
        return Member(
            "w", {name: {"model": "a", "version": 1, "ready": True} for name in instances}
        )

    lease = Lease(site.broker, member(), 60, lambda fleet: None, lambda: None)
    lease.update(member("i1", "i2"))
    report(site.broker, "a", "i1", "gauge", {Series("m", ()): 3})
    report(site.broker, "a", "i2", "gauge", {Series("m", ()): -1})
    assert read_families(site.broker, ["a"])[0].samples == [("m", {}, 2)]
    lease.update(member("i2"))
    assert read_families(site.broker, ["a"])[0].samples == [("m", {}, -1)]
    assert site.redis.ttl(site.keys("a").gauges("i1")) > 0


@pytest.mark.parametrize("arrived", [False, True])
def test_a_report_whose_reply_is_lost_counts_once(site, monkeypatch, arrived):
    run, faults = site.broker.run, []

    def fail_once(*arguments):
        if faults or arrived:
            run(*arguments)
        if not faults:
            faults.append(1)
            raise redis.ConnectionError

    monkeypatch.setattr(site.broker, "run", fail_once)
    meter = Meter()
    meter.declare("m", "", "counter")
    meter.add({Series("m", ()): 1})
    reporter = Reporter(site.broker, "a", "i1", meter)
    eventually(lambda: faults)
    meter.add({Series("m", ()): 10})
    reporter.close()
    assert read_families(site.broker, ["a"])[0].samples == [("m", {}, 11)]
