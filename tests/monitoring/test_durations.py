"""The times that are reported, from what a process counts through Redis to the statistics."""

import pytest

from batchline.broker.telemetry.statistics import Statistics, read_statistics
from batchline.core.errors import ModelError
from batchline.core.messages import Cost, Result
from batchline.monitoring.reports import model_statistics


@pytest.fixture
def statistics(site):
    return Statistics(site.broker, site.keys("m"), 1)


def reported_ms(site, *names):
    report = model_statistics("m", 1, read_statistics(site.broker, "m")[1])["inference_stats"]
    return [(report[name]["count"], round(report[name]["ns"] / 1e6)) for name in names]


@pytest.mark.parametrize("failures", [0, 9, 10])
def test_only_the_successes_of_a_batch_have_times(site, statistics, failures):
    successes, cost = 10 - failures, Cost(0.01, 0.01, 0.1, 0.002, 0.003)
    statistics.add_batch(10, 10, 10, (0.02, 0.1, 0.03))
    statistics.add_result(Result({}, cost=cost, count=successes), 1)
    statistics.add_result(Result({}, ModelError("no"), cost=cost, count=failures), 1)
    statistics.flush()
    each_ms = {
        "success": 250,
        "queue": 100,
        "compute_input": 20,
        "compute_infer": 100,
        "compute_output": 30,
    }
    assert reported_ms(site, *each_ms) == [(successes, successes * ms) for ms in each_ms.values()]
    assert reported_ms(site, "fail") == [(failures, 0)]


def test_the_request_time_does_not_fall_when_a_stream_succeeds_after_a_failure(site, statistics):
    statistics.add_result(Result({}, cost=Cost(5.0, 5.0), final=False), 1)
    statistics.add_result(Result({}, ModelError("no"), index=1), 1)
    statistics.flush()
    assert reported_ms(site, "success") == [(0, 0)]
    statistics.add_result(Result({}, cost=Cost(0.1, 0.1)), 1)
    statistics.add("request_ns", 200_000_000)
    statistics.flush()
    assert reported_ms(site, "success") == [(1, 200)]
