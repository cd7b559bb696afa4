"""A light model with no batching runs a cohort's members one by one, and answers them together."""

import pytest

from batchline import InvalidRequest, ModelError
from batchline.client.entries import SharingPolicy
from batchline.core.messages import Cost, Result
from support import eventually
from support.models import ensemble, model, native, step, tensor, triton
from support.moved import counters
from support.probe import CALL, CRASH, INFO, RAISE, REFUSE, ROWS, info, probe
from support.processes import WAIT_AT_GATE
from support.together import outcomes, values

from .test_served import rows, settle, take_dead_letter

_SLEEPY = native(f"""
parameters = requests[0].parameters
if parameters:
    time.sleep(parameters.get("sleep", 0))
    exec({WAIT_AT_GATE!r})
return {{"Y": inputs["X"]}}
""")
MODELS = {
    "alone": probe(batchline={"max_attempts": 2}),
    "counted": probe(),
    "once": probe(batchline={"max_attempts": 1}),
    "chain": ensemble(
        step("alone", "X", "M"), step("alone", "M", {"Y": "Y", "INFO": "INFO"}), outputs=["Y", INFO]
    ),
    "flat": (
        model([tensor("X", [-1])], [tensor("Y", [-1])], max_batch_size=0),
        triton("""
        def execute(self, requests):
            [request] = requests
            return [pb.InferenceResponse([pb.Tensor("Y", request.inputs()[0].as_numpy()[::-1])])]
        """),
    ),
    "sleepy": (model(), _SLEEPY),
    "several": (model(instance_group=[{"kind": "CPU", "count": 2}]), _SLEEPY),
}
FACTORS = {"alone": 2, "chain": 4}


@pytest.fixture(autouse=True)
def _nothing_is_left(request):
    yield
    if "served" in request.fixturenames:
        settle(request.getfixturevalue("served"))


def in_one_series(together, inbox, name, xs):
    """The responses, once the model has been quick enough for that."""

    def ask():
        inbox.sizes()
        found = together.ask(name, xs)
        return inbox.sizes() == [len(xs)] and found

    return eventually(ask, "one response for all")


@pytest.mark.parametrize("name", FACTORS)
def test_the_model_gets_one_request_at_a_time_in_order(together, inbox, name):
    found = in_one_series(together, inbox, name, rows(5, 6, 7))
    assert values(found) == [n * FACTORS[name] for n in (5, 6, 7)]
    assert [info(each, ROWS) for each in found] == [1, 1, 1]
    assert [info(each, CALL) - info(found[0], CALL) for each in found] == [0, 1, 2]
    assert all(each.cost.compute_seconds > 0 for each in found)


def test_tensors_with_no_batch_dimension(together, inbox):
    found = in_one_series(together, inbox, "flat", [[1, 2, 3], [4, 5, 6]])
    assert [each["Y"].tolist() for each in found] == [[3, 2, 1], [6, 5, 4]]


def test_each_member_counts_as_an_execution(served, together, inbox):
    last = in_one_series(together, inbox, "counted", rows(1, 2, 3))[-1]

    def counted():
        found = counters(served, "counted")
        return found["successes"], found["batches:1"]

    eventually(lambda: counted() == (info(last, CALL),) * 2, "a count for each call")


@pytest.mark.parametrize("name", FACTORS)
def test_bad_members_fail_alone(served, together, inbox, name):
    in_one_series(together, inbox, name, rows(1, 2))
    k = FACTORS[name]
    found = together.ask(name, rows(1, RAISE, 3, REFUSE, 5, CRASH, 7))
    assert values(found) == [k, ModelError, 3 * k, InvalidRequest, 5 * k, ModelError, 7 * k]
    assert take_dead_letter(served, name).count == 1


def test_a_slow_member_ends_its_series_and_keeps_its_own_cost(together, inbox, gate):
    in_one_series(together, inbox, "sleepy", rows(1, 2))
    options = {1: {"parameters": {"sleep": 0.2}}, 2: {"parameters": gate.parameters}}
    futures = together.send("sleepy", rows(0, 1, 2, 3), options)
    assert together.sizes() == [4]
    gate.entered()
    _, slow = outcomes(futures[:2])
    assert slow.cost.compute_seconds >= 0.2
    gate.open()
    assert values(outcomes(futures)) == [0, 1, 2, 3]


def test_members_that_turn_out_slow_go_to_other_instances(together, inbox, gate):
    in_one_series(together, inbox, "several", rows(1, 2))
    options = {0: {"parameters": {"sleep": 0.05}}, 1: {"parameters": gate.parameters}}
    first, held, *others = together.send("several", rows(0, 1, 2, 3), options)
    assert together.sizes() == [4]
    gate.entered()
    assert values(outcomes([first, *others])) == [0, 2, 3]
    gate.open()
    assert values(outcomes([held])) == [1]


def test_a_model_with_one_attempt_shares_nothing(together):
    together.begin_sharing("alone")
    for _ in range(5):
        assert values(together.ask("once", rows(1, 2, 3))) == [2, 4, 6]
        assert together.sizes() == [1, 1, 1]


@pytest.mark.parametrize(("compute_s", "size"), [(0, 16), (0.00005, 16), (0.00045, 4)])
def test_a_client_puts_no_more_in_an_entry_than_a_series_has_time_for(compute_s, size):
    policy = SharingPolicy()
    policy.hear(Result({}, cost=Cost(compute_s)), 0)
    assert policy.series_size() == size
