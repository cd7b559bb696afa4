import pytest

from batchline.core.errors import ConfigError
from batchline.core.graph import needed_steps
from support import says
from support.models import ensemble, load, model, step, tensor

MODELS = {
    "same": model(),
    "add": model(inputs=["X", "Z"]),
    "floats": model(inputs=[tensor("X", data_type="FP32")]),
    "pairs": model(inputs=[tensor("X", [2])], outputs=[tensor("Y", [2])]),
    "triples": model(inputs=[tensor("X", [3])]),
    "table": model([tensor("X", [-1, 2])], [tensor("Y", [-1, 2])], max_batch_size=0),
    "single": model([tensor("X", [2])], [tensor("Y", [2])], max_batch_size=0),
    "small": model(max_batch_size=2),
}

FAULTS = {
    "no steps": ([], ["no steps"]),
    "unknown model": ([step("sane", "X", "Y")], ["step 1", "unknown model", "did you mean 'same'"]),
    "unknown version": ([step("same", "X", "Y", model_version=4)], ["version 4 is not served"]),
    "unknown input": ([step("same", {"Q": "X"}, "Y")], ["step 1 ('same')", "no input 'Q'"]),
    "unknown output": ([step("same", "X", {"Q": "Y"})], ["no output 'Q'"]),
    "unmapped input": ([step("add", "X", "Y")], ["needs its input 'Z'"]),
    "no producer": ([step("same", "ghost", "Y")], ["'ghost'", "no producer"]),
    "unwritten output": ([step("same", "X", "other")], ["'Y'", "no producer"]),
    "two producers": ([step("same", "X", "Y")] * 2, ["'Y'", "two producers", "step 1", "step 2"]),
    "overwritten input": ([step("same", "X", "X")], ["'X'", "two producers"]),
    "cycle": (
        [step("add", {"X": "X", "Z": "Y"}, "a"), step("same", "a", "Y")],
        ["cycle", "step 1 ('add')", "step 2 ('same')"],
    ),
    "self loop": ([step("add", {"X": "X", "Z": "Y"}, "Y")], ["cycle"]),
    "contains itself": ([step("e", "X", "Y")], ["cycle", "e -> e"]),
    "datatype": ([step("floats", "X", "Y")], ["'X'", "datatype", "INT32", "FP32"]),
    "shape": (
        [step("pairs", "X", "a"), step("triples", "a", "Y")],
        ["'a'", "shape", "[-1, 2]", "[-1, 3]"],
    ),
    "batch size": ([step("small", "X", "Y")], ["max_batch_size is 8", "only 2"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_graph_is_refused_at_load(fault):
    steps, words = FAULTS[fault]
    with pytest.raises(ConfigError) as caught:
        load(e=ensemble(*steps), **MODELS)
    says(caught, "ensemble 'e'", *words)


def test_ensembles_that_contain_each_other_are_refused():
    with pytest.raises(ConfigError, match="a -> b -> a"):
        load(a=ensemble(step("b", "X", "Y")), b=ensemble(step("a", "X", "Y")))


@pytest.mark.parametrize("middle", ["table", "single"])
def test_a_step_that_does_not_batch_may_take_the_whole_batch_or_one_row(middle):
    steps = step("pairs", "X", "a"), step(middle, "a", "b"), step("pairs", "b", "Y")
    assert len(load(e=ensemble(*steps), **MODELS)["e"].steps) == 3


@pytest.mark.parametrize(
    ("outputs", "numbers"),
    [(["MID"], [1]), (["Y"], [1, 2]), (["SIDE"], [3]), (["SIDE", "Y"], [1, 2, 3])],
)
def test_pruning_keeps_a_step_whose_unrequested_output_feeds_a_requested_one(outputs, numbers):
    steps = step("same", "X", "MID"), step("same", "MID", "Y"), step("same", "X", "SIDE")
    config = load(e=ensemble(*steps, outputs=["MID", "Y", "SIDE"]), **MODELS)["e"]
    assert sorted(s.number for s in needed_steps(config, outputs)) == numbers


@pytest.mark.parametrize("source", ["stream", "inner"])
def test_an_ensemble_that_streams_cannot_return_an_input(source):
    models = {
        "stream": model(model_transaction_policy={"decoupled": True}),
        "inner": ensemble(step("stream", "X", "Y")),
    }
    with pytest.raises(ConfigError, match="output 'X' has the name of an input"):
        load(e=ensemble(step(source, "X", "Y"), outputs=["Y", "X"]), **models)
