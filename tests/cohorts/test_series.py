"""A light model runs a cohort's members, or small batches, in a row, and answers them together."""

import itertools
import time

import pytest

from batchline import InvalidRequest, ModelError
from batchline.client.entries import SharingPolicy
from batchline.core.messages import Cost, Result
from batchline.core.tensor import to_array
from support import eventually
from support.models import ensemble, model, native, step, tensor, triton
from support.moved import counters
from support.probe import CALL, CRASH, INFO, RAISE, REFUSE, ROWS, info, probe
from support.processes import WAIT_AT_GATE
from support.together import outcomes, values

from .probes import rows, take_dead_letter

pytestmark = pytest.mark.usefixtures("nothing_is_left")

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
    "batching": probe(dynamic_batching={}, batchline={"max_attempts": 2}),
    "batching_chain": ensemble(step("batching", "X", "M"), step("batching", "M", "Y")),
    "patient": (model(dynamic_batching={"max_queue_delay_microseconds": 1_000_000}), _SLEEPY),
    "sleepy_batching": (model(dynamic_batching={}), _SLEEPY),
    "sleepy": (model(), _SLEEPY),
    "several": (model(instance_group=[{"kind": "CPU", "count": 2}]), _SLEEPY),
}
FACTORS = {"alone": 2, "chain": 4}


def in_one_series(together, inbox, name, xs):
    """The responses, once the model has been quick enough for that."""

    def ask():
        inbox.sizes()
        found = together.ask(name, xs)
        return inbox.sizes() == [len(xs)] and found

    return eventually(ask, "one response for all")


def unequal(*numbers):
    """Inputs of which no two can share a batch."""
    return [[[number] * length] for length, number in enumerate(numbers, 1)]


def in_one_commit(together, inbox, name, xs):
    """The responses, once the model has been quick enough for that."""

    def ask():
        inbox.commits.clear()
        found = together.ask(name, xs)
        return inbox.commits == [len(xs)] and found

    return eventually(ask, "one commit for all")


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


def test_batches_of_unequal_shapes_share_a_commit(together, inbox):
    found = in_one_commit(together, inbox, "batching", unequal(5, 6, 7))
    assert [each["Y"].tolist() for each in found] == unequal(10, 12, 14)
    assert [info(each, CALL) - info(found[0], CALL) for each in found] == [0, 1, 2]


@pytest.mark.parametrize(("name", "k"), [("batching", 2), ("batching_chain", 4)])
def test_a_bad_batch_of_a_series_fails_alone(served, together, inbox, name, k):
    in_one_commit(together, inbox, "batching", unequal(1, 2))
    found = together.ask(name, unequal(1, 2, CRASH, RAISE, 5))
    assert values(found) == [k, 2 * k, ModelError, ModelError, 5 * k]
    assert to_array(take_dead_letter(served, name).inputs["X"]).tolist() == [[CRASH] * 3]


def full(*numbers):
    """Inputs that each fill a batch."""
    return [[[number]] * 8 for number in numbers]


def in_series_of_four(together, inbox, name, xs):
    """The responses, once the model has been quick and busy enough for that."""

    def ask():
        inbox.commits.clear()
        found = together.ask(name, xs)
        return 4 in inbox.commits and found

    return eventually(ask, "one commit for four batches")


def test_full_batches_of_a_busy_model_share_a_commit(together, inbox):
    found = in_series_of_four(together, inbox, "batching", full(*range(12)))
    assert [each["Y"].tolist() for each in found] == full(*range(0, 24, 2))
    assert [info(each, CALL) - info(found[0], CALL) for each in found] == list(range(12))


@pytest.mark.parametrize(("name", "k"), [("batching", 2), ("batching_chain", 4)])
def test_a_bad_one_among_full_batches_fails_alone(served, together, inbox, name, k):
    in_series_of_four(together, inbox, "batching", full(*range(12)))
    found = together.ask(name, full(1, 2, 3, RAISE, 5, CRASH, 7, 8))
    assert values(found) == [k, 2 * k, 3 * k, ModelError, 5 * k, ModelError, 7 * k, 8 * k]
    assert to_array(take_dead_letter(served, name).inputs["X"]).tolist() == [[CRASH]] * 8


def test_batches_that_were_taken_with_a_slow_one_go_back_and_run_once(served, together):
    name, retry = "sleepy_batching", served.keys("sleepy_batching").retry

    # Nothing goes back if the slow batch is the last of its four.
    slow, places = {"parameters": {"sleep": 0.06}}, itertools.cycle([40, 41, 43])

    def last_given_back():
        return served.redis.xinfo_stream(retry)["last-generated-id"]

    def gives_back():
        before = last_given_back()
        found = together.ask(name, full(*range(48)), {next(places): slow})
        assert values(found) == list(range(48))
        return last_given_back() != before

    eventually(gives_back, "batches to go back to the queue")


def test_answers_wait_for_one_slow_batch_at_most(together, inbox, gate):
    in_one_commit(together, inbox, "sleepy_batching", unequal(1, 2))
    options = {1: {"parameters": {"sleep": 0.01}}, 2: {"parameters": gate.parameters}}
    futures = together.send("sleepy_batching", unequal(0, 1, 2), options)
    gate.entered()
    assert values(outcomes(futures[:2])) == [0, 1]
    gate.open()
    assert values(outcomes(futures)) == [0, 1, 2]


def test_answers_do_not_wait_for_a_batch_that_is_not_due(together, gate):
    for _ in range(30):  # Full batches, after a few of which the model counts as light.
        together.ask("patient", [[[0]] * 8])
    first = together.start("patient", [[1]])
    time.sleep(0.5)  # So the second is waiting, but is not due, when the first has run.
    [second] = together.send("patient", [[[2, 2]]], {0: {"parameters": gate.parameters}})
    assert values(outcomes([first])) == [1]
    gate.open()
    assert values(outcomes([second])) == [2]


def test_a_model_with_one_attempt_shares_nothing(together):
    together.begin_sharing("alone")
    for _ in range(5):
        assert values(together.ask("once", rows(1, 2, 3))) == [2, 4, 6]
        assert together.sizes() == [1, 1, 1]


@pytest.mark.parametrize(("compute_s", "size"), [(0, 16), (0.00005, 16), (0.00045, 4)])
def test_a_client_puts_no_more_in_an_entry_than_a_series_has_time_for(compute_s, size):
    policy = SharingPolicy()
    policy.note_response(Result({}, cost=Cost(compute_s)), 0)
    assert policy.series_size() == size
