"""The metrics ports of a fleet, read as Prometheus would read them."""

from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

import batchline
from batchline.broker.fleet.registry import unregister
from support import eventually
from support.gateway import Http
from support.models import ensemble, model, step
from support.probe import CRASH, probe


def scrape(role):
    """Each sample's value, by its name and its labels' values."""
    reply = Http(role, "metrics").get("/metrics")
    assert reply.status == 200
    samples = (s for f in text_string_to_metric_families(reply.body.decode()) for s in f.samples)
    return Counter({(s.name.removesuffix("_total"), *s.labels.values()): s.value for s in samples})


def test_a_sum_over_every_port_counts_each_request_once_whichever_port_dies(site):
    site.write(m=probe(), e=ensemble(step("m", "X", "Y")))
    roles = [site.worker(), site.worker(), site.coordinator(), site.gateway()]
    for role in roles:
        role.ready()
    for n in range(5):
        site.client.infer("e", {"X": [[n], [n]]})

    def sums():
        total = sum(map(scrape, roles), Counter())
        names = ("nv_inference_request_success", "nv_inference_count")
        return [total[name, which, "1"] for name in names for which in "me"]

    eventually(lambda: sums() == [5, 5, 10, 10])
    assert [scrape(role)["batchline_serves_counters",] for role in roles] == [1, 0, 0, 0]
    assert [scrape(role)["batchline_ready_instances", "m"] for role in roles] == [2] * 4
    assert Http(roles[0], "metrics").get("/v2/health/ready").status == 200
    roles.pop(0).kill()
    eventually(lambda: sums() == [5, 5, 10, 10])


def test_batches_settings_retries_and_dead_letters(site):
    ours = {"allowed_batch_sizes": [4, 8], "max_enqueued_batches": 9, "max_attempts": 2}
    batching = {"max_queue_delay_microseconds": 20_000}
    server = site.serve("--gateway=1", m=probe(dynamic_batching=batching, batchline=ours))
    for rows in (1, 3, 5):
        site.client.infer("m", {"X": [[1]] * rows})
    eventually(lambda: scrape(server)["batchline_input_batch_size_count", "m", "1"] == 3)
    found = scrape(server)

    def histogram(name):
        buckets = [found[f"batchline_{name}_bucket", f"{n}.0", "m", "1"] for n in (1, 2, 4, 8)]
        return buckets, found[f"batchline_{name}_sum", "m", "1"]

    assert histogram("input_batch_size") == histogram("processed_batch_size") == ([1, 1, 2, 3], 9)
    assert histogram("padded_batch_size") == ([0, 0, 2, 3], 16)
    delays = [
        found["batchline_batch_delay_seconds_bucket", le, "m", "1"] for le in ("0.016384", "+Inf")
    ]
    assert delays == [0, 3]  # Each waited out the 20 ms.
    settings = ("max_batch_size", "max_queue_delay_seconds", "max_enqueued_batches")
    assert [found[f"batchline_{name}", "m"] for name in settings] == [8, 0.02, 9]
    assert [found["batchline_allowed_batch_size", "m", size] for size in "458"] == [1, 0, 1]

    with pytest.raises(batchline.ModelError):
        site.client.infer("m", {"X": [[CRASH]]})
    found = scrape(server)
    assert (found["batchline_retries", "m"], found["batchline_dead_letters", "m"]) == (2, 1)


def test_with_no_worker_alive_the_backlog_shows_even_for_a_model_that_is_only_a_step(site):
    chain = ensemble(step("first", "X", "M"), step("second", "M", "Y"))
    site.write(first=model(), second=model(), idle=model(), e=chain)
    assert site.worker().ready().stop() == 0
    coordinator = site.coordinator().ready()
    site.client.submit_many("e", [(None, {"X": [[n]]}) for n in range(200)])
    site.client.submit("unheard_of", {"X": [[1]]})

    def gauge(name):
        found = scrape(coordinator)
        return [
            found[f"batchline_{name}", m] for m in ("e", "first", "second", "idle", "unheard_of")
        ]

    eventually(lambda: gauge("demand") == [200, 200, 1, 0, 1])
    assert gauge("unfinished_requests") == [200, 64, 0, 0, 1]
    assert [age > 0 for age in gauge("oldest_request_age_seconds")] == [
        True,
        False,
        False,
        False,
        True,
    ]
    assert gauge("ready_instances") == [1, 0, 0, 0, 0]


def test_an_idle_model_that_is_not_registered_has_no_demand_so_that_its_pool_wakes(site):
    site.write(idle=model(), gone=model())
    assert site.worker().ready().stop() == 0
    site.redis.xadd(site.keys("gone").dead, {"x": "y"})
    unregister(site.broker, ["gone"])
    found = scrape(site.coordinator().ready())
    assert ("batchline_unfinished_requests", "gone") in found
    assert [("batchline_demand", name) in found for name in ("idle", "gone")] == [True, False]


def test_a_cache_hit_is_in_no_histogram_of_rows(site):
    site.write(m=model(response_cache={"enable": True}))
    worker = site.worker().ready()
    for _ in range(3):
        site.client.infer("m", {"X": [[1]] * 4})
    eventually(lambda: scrape(worker)["nv_inference_request_success", "m", "1"] == 3)
    found = scrape(worker)
    assert found["nv_cache_num_hits_per_model", "m", "1"] == 2
    sizes = [found[f"batchline_input_batch_size_{part}", "m", "1"] for part in ("count", "sum")]
    assert sizes == [1, 4]


def test_a_reload_with_other_allowed_sizes_leaves_past_batches_in_their_buckets(site):
    def padding_to(*sizes):
        return probe(dynamic_batching={}, batchline={"allowed_batch_sizes": list(sizes)})

    def buckets():
        found = scrape(server)
        return [found["batchline_padded_batch_size_bucket", f"{n}.0", "m", "1"] for n in (2, 4, 8)]

    flags = ("--gateway=1", "--model-control-mode=poll", "--repository-poll-secs=0.2")
    server = site.serve(*flags, m=padding_to(2, 8))
    site.client.infer("m", {"X": [[1]]})
    eventually(lambda: buckets() == [1, 1, 1])
    site.write(m=padding_to(4, 8))
    eventually(lambda: scrape(server)["batchline_allowed_batch_size", "m", "4"], "the reload")
    assert buckets() == [1, 1, 1]
