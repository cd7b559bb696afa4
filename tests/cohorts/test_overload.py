"""Under overload most members end early. That must stay cheap, and the rest be served."""

import pytest

from batchline import Cancelled, DeadlineExceeded
from batchline.coordinator.scheduling.plan import Ensemble
from batchline.coordinator.scheduling.root import Root
from batchline.coordinator.scheduling.scheduler import EnsembleScheduler
from batchline.core import cohorts
from batchline.core.messages import CohortMember, Result
from batchline.transport.steps import LinkSession, StepRequest
from batchline.workers.scheduling.scheduler import InstanceScheduler
from support.models import ensemble, load, model, request_of, step


@pytest.fixture(scope="module")
def models():
    chain = ensemble(step("m", "X", "t"), step("m", "t", "Y"))
    return load(m=model(dynamic_batching={}), chain=chain)


def cohort(*deadlines_s):
    """Its members were sent at time 0, and have the keys "0", "1" and so on."""
    members = [CohortMember(str(n), timeout=s, deadline_s=s) for n, s in enumerate(deadlines_s)]
    return cohorts.join_requests([request_of({"X": [[1]]}) for _ in members], tuple(members))


def admit(scheduler, models, request, now_s):
    root = Root(None, models["chain"], cohorts.deadline_s(request.members), 0.0)
    scheduler.admit(root, Ensemble(models["chain"], models), request, now_s)
    return root


def ended(actions):
    return [(root.first, root.count, type(result.error)) for root, result in actions.responses]


def test_a_coordinator_ends_neighbours_together(models):
    scheduler = EnsembleScheduler()
    root = admit(scheduler, models, cohort(1, 1, 1, 9, 9, 9, 9, 1), now_s=2.0)
    assert ended(scheduler.decide(2.0)) == [(0, 3, DeadlineExceeded), (7, 1, DeadlineExceeded)]

    scheduler.abort(root, Cancelled(), {2, 3, 4})
    assert ended(scheduler.decide(2.0)) == [(3, 2, Cancelled)]
    assert [(part.first, part.count) for part in root.unfinished()] == [(5, 2)]


def test_an_instance_ends_neighbours_together_if_their_reason_is_the_same(models):
    scheduler = InstanceScheduler(models["m"], 1, {}, {"2", "3"}, lambda task: None)
    steps = [StepRequest(100, 0, 0.0, 1.0, 0.0, None, cohort(1, 1, 9, 9, 9, 9, 9, 1))]
    scheduler.enqueue(scheduler.accept_steps(LinkSession("c"), steps, 0.0))
    scheduler.sweep(2.0)
    outcomes = scheduler.take_actions().outcomes
    assert [(at.step_id, result.count, type(result.error)) for at, result, _ in outcomes] == [
        (100, 2, DeadlineExceeded),
        (102, 2, Cancelled),
        (107, 1, DeadlineExceeded),
    ]
    [left] = scheduler.schedule(2.1).items
    assert [member.key for member in left.request.members] == ["4", "5", "6"]


def test_the_time_after_a_step_is_learnt_in_full_from_a_cohort_that_is_answered_in_parts(models):
    """With too short a time, the first step passes on only what the second then has to shed."""
    scheduler = EnsembleScheduler()
    scheduler.set_alive(["peer"])
    scheduler.router.offer("peer", "m", 1, True, 8, 16, takes_cohorts=True)

    def answer(step_id, count, now_s):
        result = Result({"Y": cohort(*[9] * count).inputs["X"]}, count=count)
        scheduler.step_result("peer", step_id, result, now_s)

    admit(scheduler, models, cohort(9, 9, 9), 0.0)
    [first] = scheduler.decide(0.0).steps["peer"]
    answer(first.id, 3, 1.0)
    [second] = scheduler.decide(1.0).steps["peer"]
    for member in range(3):
        answer(second.id + member, 1, 3.0)
    assert len(scheduler.decide(3.0).responses) == 3

    admit(scheduler, models, cohort(9, 9), 3.0)
    [first] = scheduler.decide(3.0).steps["peer"]
    assert scheduler.reserve_s(first.run) == pytest.approx(2.0)
