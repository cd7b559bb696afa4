"""A model with a backlog holds up only the requests that need it."""

import numpy as np
import pytest

from batchline.broker.fleet.registry import register
from batchline.broker.queue.backlog import read_backlog
from batchline.broker.queue.delivery import QueueDelivery
from batchline.coordinator.scheduling.backpressure import MAX_BACKLOG, Backpressure
from batchline.coordinator.scheduling.plan import Ensemble
from batchline.coordinator.scheduling.router import RoutedStep, Router
from support import PATIENCE_S, eventually
from support.models import ensemble, load, model, request_of, step, tensor

GO = tensor("GO", [1], "BOOL")
MODELS = {
    "slow": model(),
    "quick": model(),
    "both": ensemble(step("slow", "X", "S"), step("quick", "X", "Q"), outputs=["S", "Q"]),
    "outer": ensemble(
        step("both", "X", {"S": "S", "Q": "T"}), step("quick", "T", "Q"), outputs="SQ"
    ),
    "chain": ensemble(step("quick", "X", "T"), step("slow", "T", "Y")),
    "gated": ensemble(
        step("quick", "X", "T"),
        step("slow", "T", "Y"),
        inputs=["X", GO],
        batchline={"when": {"quick": "GO"}},
    ),
}
CONFIGS = load(**MODELS)


def congested(name, steps, width=1, model="slow"):
    router, request = Router(), request_of({"X": np.zeros((1, width), np.int32)})
    for _ in range(steps):
        router.add(RoutedStep(None, model, None, request, 1, 0.0))
    return Backpressure(Ensemble(CONFIGS[name], CONFIGS), router), router


def asking(*outputs, **fields):
    """A delivery for each of these lists of outputs. Its token is its position."""
    requests = [request_of({}, outputs=tuple(names), **fields) for names in outputs]
    return [QueueDelivery(r, "", b"", 0, False, 0.0, str(n)) for n, r in enumerate(requests)]


def test_requests_that_all_need_the_busy_model_are_left_in_redis():
    assert congested("chain", MAX_BACKLOG)[0].room(0) == 0


def test_requests_pass_those_that_need_the_busy_model_which_then_begin_in_order():
    backpressure, router = congested("both", 2 * MAX_BACKLOG)
    arrived = asking("S", "SQ", "Q", "S", "", "Q")
    assert backpressure.room(0) == MAX_BACKLOG
    assert backpressure.let_begin(arrived) == [arrived[2], arrived[5]]
    assert backpressure.withdraw(["3", "not here"]) == [arrived[3]]
    router.extract(lambda step: True)
    assert backpressure.let_begin([]) == [arrived[0], arrived[1], arrived[4]]
    assert len(backpressure) == 0


def test_no_more_begin_than_the_models_have_room_for():
    backpressure, _ = congested("both", 2 * MAX_BACKLOG - 3)
    arrived = asking(*"S" * 10)
    assert backpressure.let_begin(arrived) == arrived[:3]
    assert backpressure.withdraw() == arrived[3:]


def test_the_oldest_request_is_not_starved_by_those_that_need_fewer_models():
    backpressure, _ = congested("both", MAX_BACKLOG, model="quick")
    arrived = asking("SQ", "S")
    assert backpressure.let_begin(arrived) == arrived


def test_a_models_call_is_never_set_aside():
    calls = asking("S", callers=("a model",))
    assert congested("both", 2 * MAX_BACKLOG)[0].let_begin(calls) == calls


def test_reading_on_ends_at_a_bound(monkeypatch):
    monkeypatch.setattr("batchline.coordinator.scheduling.backpressure.MAX_SET_ASIDE", 3)
    backpressure, _ = congested("both", 2 * MAX_BACKLOG)
    backpressure.let_begin(asking(*"SSS"))
    assert backpressure.room(0) <= 0


def test_a_nested_ensemble_needs_the_models_of_the_outputs_that_are_mapped():
    outer = Ensemble(CONFIGS["outer"], CONFIGS)
    assert outer.needs(["Q"]) == outer.needs(["no such output"]) == {"slow", "quick"}


@pytest.mark.parametrize(
    ("steps", "width", "has_room"), [(2047, 1, True), (2048, 1, False), (256, 2**18, False)]
)
def test_a_model_behind_a_when_has_a_larger_backlog_within_a_bound(steps, width, has_room):
    assert (congested("gated", steps, width)[0].room(0) > 0) == has_room


def test_a_request_passes_a_backlog_that_it_has_no_part_in_and_none_is_lost(site):
    site.write(**MODELS)
    site.worker("--model", "quick").ready()
    first, client, keys = (
        site.coordinator("--drain-timeout", "0").ready(),
        site.client,
        site.keys("both"),
    )
    rows = [np.full((1, 1 if n % 2 else 1000), n, np.int32) for n in range(600)]
    jobs = client.submit_many(
        "both", ((f"j{n}", {"X": x}) for n, x in enumerate(rows)), outputs=["S"]
    )
    assert client.infer("both", {"X": [[4]]}, outputs=["Q"], timeout=PATIENCE_S)["Q"].item() == 8
    assert [job.status() for job in (jobs[0], jobs[200])] == ["running", "queued"]
    eventually(
        lambda: read_backlog(site.broker, "both")[:2] == (472, 128), "them to show as waiting"
    )

    assert jobs.pop().cancel()
    eventually(lambda: site.redis.hget(keys.load, "requests") == b"599", "its place to be freed")
    first.stop()
    site.coordinator().ready()
    site.worker("--model", "slow").ready()
    for job, x in zip(jobs, rows[:-1], strict=True):
        assert np.array_equal(job.result(PATIENCE_S)["S"], 2 * x)
    eventually(lambda: not site.redis.exists(keys.load), "the queues to empty")


def test_what_was_set_aside_keeps_its_inputs_when_the_ensemble_changes(site):
    site.write(**MODELS)
    site.worker("--model", "quick").ready()
    site.coordinator().ready()
    items = ((f"j{n}", {"X": np.full((1, 1000), n, np.int32)}) for n in range(200))
    jobs = site.client.submit_many("both", items, outputs=["S"])
    site.client.infer("both", {"X": [[4]]}, outputs=["Q"], timeout=PATIENCE_S)
    changed = ensemble(step("quick", "X", "S"), step("quick", "X", "Q"), outputs=["S", "Q"])
    register(site.broker, [load(quick=model(), both=changed)["both"]], replace=True)
    assert jobs[-1].result(PATIENCE_S)["S"].tolist() == [[398] * 1000]
