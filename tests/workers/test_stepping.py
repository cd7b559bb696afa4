"""Continuous batching, served by real processes."""

import itertools
import os
import signal

import pytest

import batchline
from batchline.broker.telemetry.statistics import read_statistics
from batchline.core.window import DEFAULT_WINDOW
from batchline.monitoring.reports import model_statistics
from support import eventually
from support.models import ensemble, model, step
from support.stepping import StepLog, stepper
from support.streams import values

ENDLESS = [[2000, 10**9]]
#: A stream with these stays under way, and takes long to fill its window.
SLOW = {"sleep": 0.02}

MODELS = {
    "count": stepper(),
    "counted": stepper(),
    "single": stepper(1, dynamic_batching={"priority_levels": 2, "default_priority_level": 2}),
    "pair": stepper(2, instance_group=[{"count": 2}]),
    "double": model(),
    "doubled": ensemble(step("count", "X", "t"), step("double", "t", "Y"), max_batch_size=1),
    "twice": ensemble(step("single", "X", "t"), step("single", "t", "Y"), max_batch_size=1),
}


@pytest.fixture
def log(tmp_path):
    return StepLog(tmp_path / "steps")


def start(client, log, name, x, model="count", **parameters):
    return client.submit(model, {"X": x}, request_id=name, parameters=log.parameters | parameters)


def held_by_instances(served, name):
    groups = served.redis.xinfo_groups(served.keys(name).intake)
    return sum(group["pending"] for group in groups)


@pytest.mark.parametrize(("name", "factor"), [("count", 1), ("doubled", 2)])
def test_more_streams_than_places_each_get_their_own_responses(client, log, name, factor):
    ids = [f"{name}-{n}" for n in range(9)]
    streams = [
        client.stream(
            name, {"X": [[2000 * n, 300, *[0] * n]]}, request_id=i, parameters=log.parameters
        )
        for n, i in enumerate(ids)
    ]
    for n, stream in enumerate(streams):
        assert values(stream) == [factor * (2000 * n + k) for k in range(300)]
    assert max(map(len, log.steps())) <= 4
    assert log.released() == ids


def test_newcomers_join_while_there_are_places_and_the_rest_stay_in_redis(
    served, client, log, gate
):
    jobs = [start(client, log, "first", ENDLESS, **gate.parameters, **SLOW)]
    eventually(lambda: log.steps_with("first") == 2)
    jobs += [start(client, log, f"next-{n}", ENDLESS) for n in range(5)]
    eventually(lambda: jobs[3].status() == "running")
    assert held_by_instances(served, "count") == 4
    gate.open()
    assert next(jobs[3].stream()).parameters == {"width": 4}
    assert [job.status() for job in jobs[4:]] == ["queued", "queued"]

    jobs[1].cancel()
    assert values([next(jobs[4].stream())]) == [2000]
    assert (log.released(), jobs[5].status()) == (["next-0"], "queued")
    for job in reversed(jobs):
        job.cancel()
    eventually(lambda: log.released() == ["first", *(f"next-{n}" for n in range(4))])


def test_what_one_instance_has_no_place_for_goes_to_another(client, log):
    jobs = [start(client, log, f"wide-{n}", ENDLESS, "pair", **SLOW) for n in range(5)]
    eventually(lambda: len({ids[0] for ids in log.steps()[-4:] if len(ids) == 2}) == 2)
    running = {name for ids in log.steps() for name in ids}
    [waiting] = [job for job in jobs if job.id not in running]
    assert waiting.status() == "queued"

    next(job for job in jobs if job is not waiting).cancel()
    assert values([next(waiting.stream())]) == [2000]
    for job in jobs:
        job.cancel()
    eventually(lambda: log.released() == [f"wide-{n}" for n in range(5)])
    assert max(map(len, log.steps())) == 2


def test_a_free_place_goes_to_the_best_priority(client, log):
    first = start(client, log, "holder", ENDLESS, "single", **SLOW)
    eventually(log.steps)
    jobs = [
        client.submit(
            "single", {"X": [[0, 1]]}, request_id=n, priority=p, parameters=log.parameters
        )
        for n, p in (("low", 2), ("high", 1))
    ]
    first.cancel()
    assert [values(job.stream()) for job in jobs] == [[0], [0]]
    assert log.steps()[-2:] == [["high"], ["low"]]


def test_a_stalled_stream_sits_out_and_gives_up_its_place(client, log):
    options = {"request_id": "stalled", "parameters": log.parameters}
    with client.stream("single", {"X": [[2000, 900]]}, **options) as stalled:
        eventually(lambda: log.steps_with("stalled") == DEFAULT_WINDOW)
        assert values(client.stream("single", {"X": [[0, 600]]})) == list(range(600))
        assert log.steps_with("stalled") == DEFAULT_WINDOW
        assert values(stalled) == list(range(2000, 2900))


def test_two_stages_of_an_ensemble_may_share_one_place(client):
    with client.stream("twice", {"X": [[2, 10**6]]}, parameters={"width": 2}) as stream:
        assert values(itertools.islice(stream, 9)) == [2, 3, 3, 4, 5, 4, 5, 6, 7]


def test_a_deadline_ends_one_stream_and_releases_it(client, log):
    other = start(client, log, "lasting", ENDLESS, **SLOW)
    eventually(log.steps)
    options = {"request_id": "late", "parameters": log.parameters, "timeout": 1.5}
    with pytest.raises(batchline.DeadlineExceeded):
        list(client.stream("count", {"X": ENDLESS}, **options))
    eventually(lambda: log.released() == ["late"])
    assert other.cancel()
    eventually(lambda: log.released() == ["lasting", "late"])


def test_a_steps_time_is_shared_and_each_step_counts_as_a_batch(served, client, log):
    items = [(f"cost-{n}", {"X": [[0, 4]]}) for n in range(4)]
    jobs = client.submit_many("counted", items, parameters=log.parameters | SLOW | {"silent": 1})
    costs = [r.cost.compute_seconds for job in jobs for r in job.stream()]

    def counts():
        found = read_statistics(served.broker, "counted")[1]
        return found["successes"] == 4 and found

    found, sizes = eventually(counts), [len(ids) for ids in log.steps()]
    assert {n: found[f"batches:{n}"] for n in sizes} == {n: sizes.count(n) for n in sizes}
    assert max(sizes) > 1
    steps_s = sum(found[f"batch_compute_ns:{n}"] for n in set(sizes)) / 1e9
    assert sum(costs) == pytest.approx(steps_s, rel=1e-3)
    assert steps_s >= SLOW["sleep"] * len(sizes)
    # Each stream has one row, and counts the whole of every step that it was in.
    computed = model_statistics("counted", 1, found)["inference_stats"]["compute_infer"]
    whole_ns = sum(n * found[f"batch_compute_ns:{n}"] for n in set(sizes))
    assert computed["ns"] == pytest.approx(whole_ns, rel=1e-3)


def test_a_step_that_hangs_ends_its_instance_and_a_drain_lets_streams_finish(site, log, gate):
    server = site.serve(m=stepper(batchline={"execution_timeout_seconds": 1.5}))
    with site.client.stream("m", {"X": [[0, 5]]}, parameters=gate.parameters) as stream:
        assert values([next(stream)]) == [0]
        with pytest.raises(batchline.Unavailable, match="went away"):
            next(stream)

    job = start(site.client, log, "drained", [[0, 40]], "m", **SLOW)
    eventually(log.steps)
    os.kill(server.process.pid, signal.SIGTERM)
    assert server.wait() == 0
    assert (values(job.stream()), log.released()) == (list(range(40)), ["drained"])
