"""A model with a backlog holds up only the requests that need it."""

import numpy as np
import pytest

from batchline.broker.fleet.registry import register
from batchline.coordinator.scheduling.backpressure import MAX_BACKLOG, Backpressure
from batchline.coordinator.scheduling.plan import Ensemble
from batchline.coordinator.scheduling.router import Routed, Router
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


def congested(name, steps, width=1):
    router, request = Router(), request_of({"X": np.zeros((1, width), np.int32)})
    for _ in range(steps):
        router.add(Routed(None, "slow", None, request, 1, 0.0))
    backpressure = Backpressure(Ensemble(CONFIGS[name], CONFIGS), router)
    backpressure.read_up_to_s = 0.0
    return backpressure


def test_requests_that_all_need_the_busy_model_are_left_where_they_are():
    backpressure = congested("chain", MAX_BACKLOG)
    assert (backpressure.branches, backpressure.room(0, 9.0)) == ({}, 0)


def test_only_a_queue_that_is_stuck_is_read_past_the_backlog():
    backpressure = congested("both", MAX_BACKLOG)
    assert (backpressure.room(0, 0.01), backpressure.room(0, 9.0)) == (0, MAX_BACKLOG)


def test_a_request_waits_in_the_smallest_branch_that_has_its_models():
    backpressure = congested("both", MAX_BACKLOG)

    def waits_for(*outputs, **fields):
        branch = backpressure.branch_to_wait_in(request_of({}, outputs=outputs, **fields), 0)
        return backpressure.branches.get(branch)

    assert (waits_for("Q"), waits_for("S"), waits_for()) == (None, {"slow"}, {"slow", "quick"})
    assert waits_for("S", callers=("a model",)) is None


def test_a_branch_keeps_a_share_while_another_fills_the_backlog():
    backpressure = congested("both", 2 * MAX_BACKLOG)
    whole = list(backpressure.branches)[-1]
    assert [backpressure.room_in(whole, 0, in_flight) for in_flight in (0, 8)] == [8, 0]


def test_a_nested_ensemble_needs_the_models_of_the_outputs_that_are_mapped():
    outer = Ensemble(CONFIGS["outer"], CONFIGS)
    assert outer.needs(["Q"]) == outer.needs(["no such output"]) == {"slow", "quick"}


@pytest.mark.parametrize(
    ("steps", "width", "has_room"), [(2047, 1, True), (2048, 1, False), (256, 2**18, False)]
)
def test_a_model_behind_a_when_has_a_larger_backlog_within_a_bound(steps, width, has_room):
    assert (congested("gated", steps, width).room(0, 0.0) > 0) == has_room


def test_a_request_passes_a_backlog_that_it_has_no_part_in_and_none_is_lost(site):
    site.write(**MODELS)
    site.worker("--model", "quick").ready()
    site.coordinator().ready()
    client, keys = site.client, site.keys("both")
    items = ((f"j{n}", {"X": [[n]]}) for n in range(1000))
    jobs = client.submit_many("both", items, outputs=["S"])
    assert client.infer("both", {"X": [[4]]}, outputs=["Q"], timeout=PATIENCE_S)["Q"].item() == 8
    assert sum(job.status() == "running" for job in jobs[::10]) <= 30
    assert jobs[-1].cancel()

    site.worker("--model", "slow").ready()
    assert [job.result(PATIENCE_S)["S"].item() for job in jobs[:-1]] == list(range(0, 1998, 2))
    eventually(lambda: not site.redis.exists(keys.load), "the queues to empty")


def test_what_was_set_aside_still_runs_after_the_ensemble_has_lost_its_branches(site):
    site.write(**MODELS)
    site.worker("--model", "quick").ready()
    site.coordinator("--lease", "2").ready()
    client = site.client
    jobs = client.submit_many("both", ((f"j{n}", {"X": [[n]]}) for n in range(400)), outputs=["S"])
    client.infer("both", {"X": [[4]]}, outputs=["Q"], timeout=PATIENCE_S)
    steps = step("quick", "X", "S"), step("quick", "X", "Q")
    changed = load(quick=model(), both=ensemble(*steps, outputs=["S", "Q"]))
    register(site.broker, [changed["both"]], replace=True)
    assert jobs[-1].result(PATIENCE_S)["S"].item() == 798
