"""Conditional steps, run in this process. test_ensembles.py has one through a real coordinator."""

import contextlib

import pytest

import batchline
from batchline import testing
from batchline.core.errors import ConfigError
from support.models import ensemble, load, model, native, step, tensor, write_repository
from support.probe import probe
from support.streams import counter

FLAG = tensor("Y", [-1], "BOOL")
OPTIONAL = model(["X", tensor("Z", optional=True)])


def guarded(*steps, **more):
    return ensemble(
        step("odd", "X", "is_odd"), *steps, batchline={"when": {"double": "is_odd"}}, **more
    )


MODELS = {
    "odd": (model(outputs=[FLAG]), native('return {"Y": inputs["X"] % 2 == 1}')),
    "double": probe(),
    "again": probe(),
    "add": (OPTIONAL, native('return {"Y": inputs["X"] + inputs.get("Z", 0)}')),
    "count": counter("generator"),
    "branch": guarded(
        step("double", "X", "TWICE"),
        step("again", "TWICE", "FOUR"),
        step("add", {"X": "X", "Z": "FOUR"}, "Y"),
        outputs=["TWICE", "FOUR", "Y"],
    ),
    "state": model(sequence_batching={"max_sequence_idle_microseconds": 600_000_000}),
    "sometimes": ensemble(
        step("odd", "X", "is_odd"), step("state", "X", "Y"), batchline={"when": {"state": "is_odd"}}
    ),
    "switched": ensemble(
        step("count", "X", "n"),
        step("double", "n", "Y"),
        inputs=["X", tensor("ON", [1], "BOOL")],
        max_batch_size=0,
        batchline={"when": {"double": "ON"}},
    ),
    "recount": counter("generator"),
    "paired": ensemble(
        step("count", "X", "Y"),
        step("recount", "X", "n"),
        step("double", "n", "TWICE"),
        inputs=["X", tensor("ON", [1], "BOOL")],
        outputs=["Y", "TWICE"],
        max_batch_size=0,
        batchline={"when": {"recount": "ON"}},
    ),
    "outer": ensemble(step("branch", "X", {"TWICE": "t"}), step("add", {"X": "X", "Z": "t"}, "Y")),
    "filter": ensemble(
        step("count", "X", "n"), step("branch", "n", {"TWICE": "Y"}), max_batch_size=0
    ),
}


@pytest.fixture
def opened(tmp_path):
    """Loads one of MODELS, with its steps."""
    root = write_repository(tmp_path / "models", MODELS)
    with contextlib.ExitStack() as stack:
        yield lambda name: stack.enter_context(testing.load(root / name))


def plain(response):
    return {name: array.item() for name, array in response.items()}


def test_a_step_runs_only_if_its_condition_is_true(opened):
    assert plain(opened("branch").infer({"X": [[3]]})) == {"TWICE": 6, "FOUR": 12, "Y": 15}


def test_a_skipped_step_skips_what_needs_it_but_not_an_optional_input(opened, calls):
    branch = opened("branch")
    response = branch.infer({"X": [[2]]}, request_id="even", parameters=calls.parameters)
    assert (plain(response), calls.ids()) == ({"Y": 2}, [])
    assert plain(branch.infer({"X": [[2]]}, outputs=["FOUR"])) == {}


def test_skips_pass_out_of_a_nested_ensemble(opened):
    assert [opened("outer").infer({"X": [[n]]})["Y"].item() for n in (2, 3)] == [2, 9]


def test_in_a_stream_each_iteration_has_its_own_condition(opened):
    assert [r["Y"].item() for r in opened("filter").stream({"X": [0, 8]})] == [2, 6, 10, 14]


def test_a_single_condition_holds_for_a_whole_stream(opened):
    for on, expected in ((True, [0, 2, 4]), (False, [])):
        assert [
            r["Y"].item() for r in opened("switched").stream({"X": [0, 3], "ON": [on]})
        ] == expected


def test_a_stream_that_is_skipped_does_not_cut_short_the_one_beside_it(opened):
    for on, twice in ((True, [0, 2, 4]), (False, [])):
        found = list(map(plain, opened("paired").stream({"X": [0, 3], "ON": [on]})))
        assert [each["Y"] for each in found] == [0, 1, 2]
        assert [each["TWICE"] for each in found if "TWICE" in each] == twice


def test_a_stateful_step_may_be_skipped_only_in_the_middle_of_a_sequence(opened):
    sometimes = opened("sometimes")
    assert sometimes.infer({"X": [[1]]}, sequence_id=1, sequence_start=True)["Y"] == 2
    assert plain(sometimes.infer({"X": [[2]]}, sequence_id=1)) == {}
    with pytest.raises(batchline.InvalidRequest, match="cannot be skipped"):
        sometimes.infer({"X": [[2]]}, sequence_id=1, sequence_end=True)


def test_a_condition_must_be_one_element(opened):
    with pytest.raises(batchline.InvalidRequest, match=r"'is_odd'.*step 2.*one BOOL"):
        opened("branch").infer({"X": [[1], [2]]})


@pytest.mark.parametrize(
    ("when", "problem"),
    [
        ({"ghost": "X"}, "no step"),
        ({"a": "X"}, "more than one step"),
        ({"b": "ghost"}, "no producer"),
        ({"b": "X"}, "differs in datatype"),
    ],
)
def test_conditions_are_checked_at_load(when, problem):
    steps = step("a", "X", "t"), step("a", "t", "u"), step("b", "u", "Y")
    with pytest.raises(ConfigError, match=problem):
        load(a=model(), b=model(), e=ensemble(*steps, batchline={"when": when}))
