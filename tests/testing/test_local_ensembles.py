"""`batchline.testing` on an ensemble."""

import numpy as np
import pytest

import batchline
from batchline import testing
from support import eventually, says
from support.counting import COUNT
from support.models import ensemble, model, native, step, tensor, write_repository
from support.probe import INFO, RAISE, ROWS, VERSION, info, probe

DECOUPLED = {"model_transaction_policy": {"decoupled": True}}
RUNNING_SUM = native("""
    state = requests[0].state
    state["sum"] = state.get("sum", 0) + inputs["X"]
    return {"Y": state["sum"]}
""")
DIGITS = RUNNING_SUM.replace("0) +", "0) * 10 +")
SEQUENCES = {"sequence_batching": {}}
SQUARE = {"reshape": {"shape": [2, 2]}}
PROBED = {"Y": "Y", "INFO": "INFO"}
MODELS = {
    "double": model(),
    "probe": probe((1, 2), dynamic_batching={}, version_policy={"all": {}}),
    "count": (model(**DECOUPLED), COUNT),
    "sum": (model(max_batch_size=1, sequence_batching={}), RUNNING_SUM),
    "chain": ensemble(step("double", "X", "T"), step("probe", "T", PROBED), outputs=["Y", INFO]),
    "pinned": ensemble(step("probe", "X", PROBED, model_version=1), outputs=["Y", INFO]),
    "nested": ensemble(step("chain", "X", "T"), step("double", "T", "Y")),
    "streams": ensemble(step("count", "X", "T"), step("double", "T", "Y")),
    "stateful": ensemble(step("double", "X", "T"), step("sum", "T", "Y"), max_batch_size=1),
    "digits": (model(["X", tensor("T", optional=True)], max_batch_size=1, **SEQUENCES), DIGITS),
    "detour": ensemble(
        step("double", "X", "T"),
        step("digits", {"X": "X", "T": "T"}, "Y"),
        inputs=["X", tensor("GO", [1], "BOOL")],
        max_batch_size=1,
        batchline={"when": {"double": "GO"}},
    ),
    "counts_in_turn": (model(max_batch_size=2, **SEQUENCES, **DECOUPLED), COUNT),
    "turns": ensemble(step("counts_in_turn", "X", "Y"), max_batch_size=1),
    "square": model([tensor("X", [4], **SQUARE)], [tensor("Y", [4], **SQUARE)]),
    "reshapes": ensemble(step("square", "X", "Y")),
    "gated": ensemble(
        step("double", "X", "Y"),
        inputs=["X", tensor("GO", [1], "BOOL")],
        batchline={"when": {"double": "GO"}},
    ),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_repository(tmp_path_factory.mktemp("models"), MODELS)


@pytest.mark.parametrize(("name", "expected"), [("chain", 12), ("nested", 24), ("pinned", 6)])
def test_steps_are_loaded_from_the_folders_beside_it(root, name, expected):
    with testing.load(root / name) as loaded:
        assert loaded.infer({"X": [[3]]})["Y"].tolist() == [[expected]]
    with pytest.raises(batchline.Unavailable, match="unloaded"):
        loaded.infer({"X": [[3]]})


@pytest.mark.parametrize(("name", "version"), [("chain", 2), ("pinned", 1)])
def test_a_step_runs_on_the_version_that_it_names(root, name, version):
    with testing.load(root / name) as loaded:
        assert info(loaded.infer({"X": [[1]]}), VERSION) == version


def test_requests_share_the_steps_batches_and_a_bad_one_fails_alone(root):
    with testing.load(root / "chain") as chain:
        assert [info(r, ROWS) for r in chain.infer_batch([{"X": [[1]]}] * 3)] == [3, 3, 3]
    with testing.load(root / "pinned") as pinned:
        good, bad = pinned.infer_batch([{"X": [[1]]}, {"X": [[RAISE]]}])
    assert good["Y"].tolist() == [[2]]
    says(bad, "'pinned'", "step 1", "the probe blew up")


def test_a_function_or_a_loaded_model_stands_in_for_a_step(root):
    def refuse(inputs):
        raise batchline.InvalidRequest("not today")

    with testing.load(root / "chain", models={"double": lambda inputs: {"Y": [[7]]}}) as chain:
        assert chain.infer({"X": [[1]]})["Y"].tolist() == [[14]]
    with testing.load(root / "chain", models={"double": refuse}) as chain:
        says(chain.infer_batch([{"X": [[1]]}])[0], "step 1", "not today")
    with testing.load(root / "probe", version=1) as older:
        with testing.load(root / "chain", models={"probe": older}) as chain:
            assert info(chain.infer({"X": [[1]]}), VERSION) == 1
        assert older.infer({"X": [[1]]})["Y"].tolist() == [[2]]


def test_a_stream_passes_through_in_order_and_leaving_it_cancels_its_step(root, tmp_path):
    with testing.load(root / "streams") as streams:
        assert [r["Y"].item() for r in streams.stream({"X": [[600]]})] == list(range(0, 1200, 2))
        ended = tmp_path / "ended"
        with streams.stream({"X": [[10**9]]}, parameters={"mark": str(ended)}) as responses:
            assert next(responses)["Y"].item() == 0
        eventually(ended.exists, "the generator to be closed")


def test_a_stateful_step_keeps_its_sequence(root):
    with testing.load(root / "stateful") as stateful:
        stateful.infer({"X": [[1]]}, sequence_id=5, sequence_start=True)
        assert stateful.infer({"X": [[2]]}, sequence_id=5, sequence_end=True)["Y"].item() == 6


def turn(sequence, x, go=False, start=False, end=False):
    options = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
    return {"X": [[x]], "GO": [[go]]}, options


def test_a_sequences_request_does_not_overtake_one_that_has_more_steps(root):
    with testing.load(root / "detour") as detour:
        responses = detour.infer_batch([turn(1, 1, start=True), turn(1, 2, go=True), turn(1, 3)])
    assert [response["Y"].item() for response in responses] == [1, 12, 123]


def test_a_sequence_gets_the_slot_of_one_that_ends_before_it(root):
    turns = [turn(1, 1, start=True), turn(1, 2, end=True), turn(2, 3, start=True)]
    with testing.load(root / "detour") as detour:
        assert [response["Y"].item() for response in detour.infer_batch(turns)] == [
            1,
            12,
            3,
        ]


def test_an_unread_stream_holds_up_only_its_own_sequence(root):
    with (
        testing.load(root / "turns") as turns,
        turns.stream({"X": [[10**9]]}, sequence_id=1, sequence_start=True),
    ):
        left = turns.stream({"X": [[1]]}, sequence_id=1)
        late = turns.stream({"X": [[1]]}, sequence_id=1, timeout=0.05)
        other = turns.stream({"X": [[2]]}, sequence_id=2, sequence_start=True)
        assert [response["Y"].item() for response in other] == [0, 1]
        left.close()
        with pytest.raises(batchline.DeadlineExceeded):
            next(late)


def test_a_when_skips_its_step(root):
    with testing.load(root / "gated") as gated:
        ran, skipped = gated.infer_batch([{"X": [[1]], "GO": [[go]]} for go in (True, False)])
    assert (list(ran), list(skipped)) == (["Y"], [])


@pytest.mark.parametrize("kind", [KeyError, pytest.fail.Exception])
def test_a_stand_in_that_raises_something_else_spoils_no_later_call(root, kind):
    def picky(inputs):
        if inputs["X"].item() < 0:
            raise kind("below zero")
        return {"Y": inputs["X"] * 2}

    with testing.load(root / "nested", models={"double": picky}) as nested:
        with pytest.raises(kind, match="below zero"):
            nested.infer_batch([{"X": [[-1]]}] * 2)
        assert nested.infer({"X": [[3]]})["Y"].tolist() == [[24]]


def test_a_stand_in_for_a_nested_ensemble_is_refused(root):
    with pytest.raises(testing.ConfigError) as refusal:
        testing.load(root / "nested", models={"chain": lambda inputs: {"Y": [[7]]}})
    says(refusal.value, "'chain'", "is an ensemble", "double, probe")


def test_a_stand_in_that_returns_no_outputs_is_named(root):
    with (
        testing.load(root / "chain", models={"double": lambda inputs: None}) as chain,
        pytest.raises(TypeError, match="'double' must return a dict"),
    ):
        chain.infer({"X": [[1]]})


@pytest.mark.parametrize("returned", [list, iter])
def test_only_a_decoupled_steps_stand_in_may_give_several_responses(root, returned):
    def twice(inputs):
        return returned([{"Y": [[1]]}, {"Y": [[2]]}])

    with testing.load(root / "streams", models={"count": twice}) as streams:
        assert [response["Y"].item() for response in streams.stream({"X": [[1]]})] == [2, 4]
    with (
        testing.load(root / "chain", models={"double": twice}) as chain,
        pytest.raises(TypeError, match=r"'double' must return a dict.*not decoupled"),
    ):
        chain.infer({"X": [[1]]})


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        ({"Y": np.zeros((1, 7), np.int32)}, "has shape [1, 7]"),
        ({"Y": np.zeros((1, 2, 2), np.int64)}, "is INT64 but is configured as INT32"),
        ({"Y": [[[0.5] * 2] * 2]}, "INT32 takes integers"),
        ({"Z": [[1]]}, "'Z' is not configured"),
    ],
)
def test_a_stand_ins_outputs_are_checked_as_its_models_are(root, outputs, words):
    with testing.load(root / "reshapes", models={"square": lambda inputs: outputs}) as reshapes:
        [error] = reshapes.infer_batch([{"X": [[1, 2, 3, 4]]}])
    assert isinstance(error, batchline.ModelError)
    says(error, "step 1", words)


def test_a_stand_ins_inputs_are_checked_and_reshaped_as_its_models_are(root):
    def transpose(inputs):
        return {"Y": inputs["X"].transpose(0, 2, 1)}

    with testing.load(root / "reshapes", models={"square": transpose}) as reshapes:
        assert reshapes.infer({"X": [[1, 2, 3, 4]]})["Y"].tolist() == [[1, 3, 2, 4]]
        with pytest.raises(batchline.InvalidRequest, match=r"step 1.*has shape \[1, 3\]"):
            reshapes.infer({"X": [[1, 2, 3]]})


def test_a_stand_in_is_not_called_for_no_rows(root):
    models = {"double": lambda inputs: {"Y": inputs["X"][:0]}, "probe": pytest.fail}
    with testing.load(root / "chain", models=models) as chain:
        assert len(chain.infer({"X": [[1]]})["Y"]) == 0


def test_a_version_that_is_not_a_number_is_refused_as_a_client_would(root):
    with pytest.raises(batchline.InvalidRequest, match="version number, not '1'"):
        testing.load(root / "probe", version="1")
