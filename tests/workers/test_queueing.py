"""Priorities, queue policies, deadlines and cancellation."""

import asyncio

import pytest

import batchline
from support import eventually
from support.models import ensemble, model, step
from support.probe import block, probe

LEVELS = {"priority_levels": 3, "default_priority_level": 2}
OVERRIDE = {"default_timeout_microseconds": 60_000_000, "allow_timeout_override": True}


def one_at_a_time(**batching):
    return probe(max_batch_size=1, dynamic_batching=batching)


def via(name):
    return ensemble(step(name, "X", "Y"), max_batch_size=1)


MODELS = {
    "plain": probe(),
    "after": probe(),
    "ranked": one_at_a_time(**LEVELS),
    "limited": one_at_a_time(**LEVELS, priority_queue_policy={3: {"max_queue_size": 2}}),
    "rows": probe(max_batch_size=4, dynamic_batching={}, batchline={"max_enqueued_batches": 2}),
    "rejecting": one_at_a_time(default_queue_policy=OVERRIDE),
    "strict": one_at_a_time(default_queue_policy={"default_timeout_microseconds": 60_000_000}),
    "delaying": one_at_a_time(default_queue_policy=OVERRIDE | {"timeout_action": "DELAY"}),
    "waiting": probe(
        dynamic_batching={
            "max_queue_delay_microseconds": 600_000_000,
            "default_queue_policy": {"max_queue_size": 2},
        }
    ),
    "chain": ensemble(step("plain", "X", "t"), step("after", "t", "Y")),
    **{f"via_{name}": via(name) for name in ("ranked", "limited", "rejecting")},
}
X = {"X": [[1]]}


def test_higher_levels_run_first_and_each_level_keeps_its_order(client, gate, calls):
    block(client, gate, "ranked")
    priorities = {"low": 3, "default": 0, "high": 1, "odd": 9, "high2": 1}
    jobs = [
        client.submit("ranked", X, request_id=name, priority=level, parameters=calls.parameters)
        for name, level in priorities.items()
    ]
    gate.open()
    assert all(job.result() for job in jobs)
    assert calls.ids() == ["high", "high2", "default", "odd", "low"]


def test_a_priority_overtakes_an_ensembles_whole_backlog(client, gate, calls):
    block(client, gate, "via_ranked")
    options = {"parameters": calls.parameters}
    jobs = client.submit_many(
        "via_ranked", ((f"n{n}", X) for n in range(300)), priority=3, **options
    )
    urgent = client.submit("via_ranked", X, request_id="urgent", priority=1, **options)
    eventually(lambda: urgent.status() == "running")
    gate.open()
    assert jobs[-1].result()
    assert calls.ids().index("urgent") <= 2  # The instance had one other step in hand.


def test_priorities_hold_for_jobs_that_came_before_the_model_did(site, calls):
    for name, level in {"low": 3, "default": 0, "high": 1}.items():
        job = site.client.submit(
            "m", X, request_id=name, priority=level, parameters=calls.parameters
        )
    site.write(m=one_at_a_time(**LEVELS))
    site.worker().ready()
    assert job.result()
    assert eventually(lambda: calls.ids()[2:] and calls.ids()) == ["high", "default", "low"]


def test_max_queue_size_counts_what_waits_at_its_level_from_any_client(served, gate):
    client = served.client
    block(client, gate, "limited", priority=3)
    jobs = [client.submit("limited", X, priority=3) for _ in range(2)]
    with batchline.Client(served.url) as other, pytest.raises(batchline.Overloaded, match="queue"):
        other.infer("limited", X, priority=3)
    jobs.append(client.submit("limited", X))
    assert jobs.pop(0).cancel()
    jobs.append(client.submit("limited", X, priority=3))
    gate.open()
    assert all(job.result() for job in jobs)
    assert not served.redis.exists(served.keys("limited").load)


def test_a_request_that_is_fetched_but_not_started_still_waits(served):
    jobs = [served.client.submit("waiting", X) for _ in range(2)]
    eventually(
        lambda: served.redis.xpending(served.keys("waiting").intake, "consumers")["pending"] == 2
    )
    with pytest.raises(batchline.Overloaded):
        served.client.submit("waiting", X)
    assert [(job.status(), job.cancel()) for job in jobs] == [("queued", True)] * 2
    eventually(lambda: not served.redis.exists(served.keys("waiting").load))


def test_steps_count_towards_a_models_limit_and_are_held_to_it(served, gate):
    client = served.client
    block(client, gate, "via_limited", priority=3)
    jobs = [client.submit("via_limited", X, priority=3) for _ in range(2)]
    with pytest.raises(batchline.Overloaded, match="step 1"):
        client.infer("via_limited", X, priority=3)

    def is_refused():
        try:
            client.submit("limited", X, priority=3).cancel()
        except batchline.Overloaded:
            return True
        return False

    eventually(is_refused)
    gate.open()
    assert all(job.result() for job in jobs)
    eventually(lambda: not is_refused())


def test_max_enqueued_batches_counts_rows(client, gate):
    block(client, gate, "rows")
    jobs = [client.submit("rows", {"X": [[1]] * rows}) for rows in (4, 3)]
    with pytest.raises(batchline.Overloaded):
        client.submit("rows", {"X": [[1]] * 2})
    jobs.append(client.submit("rows", X))
    gate.open()
    assert all(job.result() for job in jobs)


def test_a_queue_timeout_rejects_while_the_instance_is_still_busy(client, gate, calls):
    running = block(client, gate, "rejecting", queue_timeout=5)
    hasty = {"queue_timeout": 0.05, "parameters": calls.parameters}
    with pytest.raises(batchline.DeadlineExceeded, match="queue timeout"):
        client.infer("rejecting", X, **hasty)
    with pytest.raises(batchline.DeadlineExceeded, match="queue timeout"):
        client.submit("rejecting", X, **hasty).result()
    held = client.submit_many("via_rejecting", [(None, X)] * 3, **hasty)
    with pytest.raises(batchline.DeadlineExceeded, match=r"step 1.*queue timeout"):
        held[-1].result()
    gate.open()
    assert running.result()
    client.infer("rejecting", X, request_id="next", parameters=calls.parameters)
    assert calls.ids() == ["next"]


def test_a_timeout_cannot_be_overridden_unless_the_policy_allows_it(client, gate):
    block(client, gate, "strict")
    job = client.submit("strict", X, queue_timeout=0.001)
    with pytest.raises(TimeoutError):
        job.result(timeout=0.1)
    gate.open()
    assert job.result()


def test_delay_puts_a_request_that_timed_out_behind_the_others(client, gate, calls):
    block(client, gate, "delaying")
    options = {"parameters": calls.parameters}
    hasty = client.submit("delaying", X, request_id="hasty", queue_timeout=0.01, **options)
    client.submit_many("delaying", ((name, X) for name in "ab"), **options)
    with pytest.raises(TimeoutError):
        hasty.result(timeout=0.05)
    gate.open()
    assert hasty.result()
    assert calls.ids() == ["a", "b", "hasty"]


@pytest.mark.parametrize("name", ["m", "e"])
def test_with_no_worker_at_all_a_deadline_is_reported_and_its_request_is_gone(site, name):
    site.write(m=model(), e=via("m"))
    site.worker().ready().stop()
    with pytest.raises(batchline.DeadlineExceeded):
        site.client.infer(name, X, timeout=0.2)
    with pytest.raises(batchline.DeadlineExceeded):
        site.client.submit(name, X, timeout=0.2).result()
    site.client.submit(name, X, timeout=0.2, reply_to="out", request_id="late")
    delivery = next(site.client.consume(name, "out", group="g"))
    assert (delivery.request_id, type(delivery.error)) == ("late", batchline.DeadlineExceeded)
    delivery.ack()
    assert site.redis.xlen(site.keys(name).intake) == site.redis.exists(site.keys(name).load) == 0


@pytest.mark.parametrize("name", ["plain", "chain"])
@pytest.mark.parametrize("how", ["job", "task", "deadline"])
def test_a_running_model_sees_a_cancellation_and_later_steps_never_run(
    served, gate, calls, name, how
):
    options = {
        "request_id": f"{name}-{how}",
        "parameters": gate.parameters | calls.parameters | {"watch": True},
    }

    async def main():
        async with batchline.AsyncClient(served.url) as client:
            if how == "job":
                job = await client.submit(name, X, **options)
            else:
                timeout = 1.5 if how == "deadline" else None
                task = asyncio.create_task(client.infer(name, X, timeout=timeout, **options))
            await asyncio.to_thread(gate.entered)
            if how == "job":
                assert await job.cancel()
            elif how == "task":
                task.cancel()
            await asyncio.to_thread(gate.saw_cancellation)
            if how == "deadline":
                with pytest.raises(batchline.DeadlineExceeded):
                    await task

    asyncio.run(main())
    served.client.infer("chain", X, request_id="next", parameters=calls.parameters)
    assert calls.ids() == [options["request_id"], "next", "next"]
    assert not served.redis.exists(served.keys(name).load)


def test_cancelled_steps_that_wait_at_a_coordinator_or_an_instance_never_run(served, gate, calls):
    client = served.client
    block(client, gate, "via_ranked")
    jobs = client.submit_many("via_ranked", [(None, X)] * 100, parameters=calls.parameters)
    eventually(lambda: jobs[10].status() == "running")
    assert all(job.cancel() for job in jobs)
    eventually(lambda: served.redis.hget(served.keys("via_ranked").load, "requests") == b"1")
    eventually(lambda: served.redis.exists(served.keys("ranked").notices))
    with pytest.raises(TimeoutError):  # Time for the instance to read that notice.
        client.submit("ranked", X).result(timeout=0.5)
    gate.open()
    client.infer("via_ranked", X, request_id="next", parameters=calls.parameters)
    assert calls.ids() == ["next"]
