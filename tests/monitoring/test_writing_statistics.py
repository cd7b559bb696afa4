"""How often a process writes its counts to Redis. Its model stands idle during each write."""

import itertools

import pytest

from batchline.broker.telemetry.statistics import Statistics, read_statistics
from batchline.core.messages import Result


@pytest.mark.parametrize("batch_s", [0.005, 0.02, 0.06, 0.1])
def test_a_slow_busy_model_writes_seldom_and_within_a_quarter_of_a_second(
    site, monkeypatch, batch_s
):
    statistics, now_s, written = Statistics(site.broker, site.keys("m"), 1), 0.0, []
    monkeypatch.setattr(site.broker, "now", lambda: now_s)
    for _ in range(round(3 / batch_s)):
        statistics.flush_before_blocking(batch_s)
        written.append(read_statistics(site.broker, "m")[1]["successes"])
        now_s += batch_s
        statistics.add_result(Result({}), 1)
        statistics.tend(now_s)
    gaps_s = [batch_s * len(list(run)) for _, run in itertools.groupby(written)]
    assert max(gaps_s) <= 0.25
    assert min(gaps_s[4:-1]) >= 0.18
