"""Streaming ensembles whose steps leave outputs out of some responses."""

import pytest

import batchline
from support import says
from support.models import ensemble, model, native, step, tensor, triton

# It sends the position of each letter of `plan`: as TOKEN for "t", as WHY for "w", or both for "b".
GENERATOR = triton("""
    def execute(self, requests):
        [request] = requests
        sender = request.get_response_sender()
        for at, letter in enumerate(json.loads(request.parameters())["plan"]):
            names = {"t": ["TOKEN"], "w": ["WHY"], "b": ["TOKEN", "WHY"]}[letter]
            tensors = [pb.Tensor(name, np.array([[at]], np.int32)) for name in names]
            sender.send(pb.InferenceResponse(tensors))
        sender.send(flags=1)
""")
# Y is 100 + X, or 200 + X if it has WHY. It has no outputs for an X of 1.
DECODER = triton("""
    def execute(self, requests):
        [request] = requests
        x = pb.get_input_tensor_by_name(request, "X").as_numpy()
        y = pb.Tensor("Y", x + 100 * len(request.inputs()))
        return [pb.InferenceResponse([] if x.item() == 1 else [y])]
""")
STEPPING = """
for stream in streams:
    for at, letter in enumerate(stream.parameters["plan"]):
        names = {"t": ["TOKEN"], "w": ["WHY"], "b": ["TOKEN", "WHY"]}[letter]
        stream.send({name: [[at]] for name in names})
    stream.finish()
"""
STREAMING = model(outputs=["TOKEN", "WHY"], model_transaction_policy={"decoupled": True})
BOTH = {"TOKEN": "TOKEN", "WHY": "WHY"}
GENERATE = step("generator", "X", BOTH)
MODELS = {
    "generator": (STREAMING, GENERATOR),
    "stateful": (STREAMING | {"sequence_batching": {"oldest": {}}}, GENERATOR),
    "stepping": (STREAMING, native(STEPPING, "step(self, streams)")),
    "decoder": (model(["X", tensor("WHY", optional=True)]), DECODER),
    "bare": ensemble(GENERATE, outputs=["TOKEN", "WHY"]),
    **{
        f"of_{name}": ensemble(step(name, "X", BOTH), outputs=["TOKEN", "WHY"])
        for name in ("bare", "stateful", "stepping")
    },
    "decoded": ensemble(
        GENERATE, step("decoder", {"X": "TOKEN", "WHY": "WHY"}, "Y"), outputs=["Y", "TOKEN"]
    ),
}


def stream(client, name, plan):
    options = {"parameters": {"plan": plan}}
    if name == "of_stateful":
        options |= {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
    with client.stream(name, {"X": [[0]]}, **options) as responses:
        for response in responses:
            yield {output: array.item() for output, array in response.items()}


@pytest.mark.parametrize("name", ["bare", "of_bare", "of_stateful", "of_stepping"])
def test_a_responses_outputs_stay_together(client, name):
    expected = [{"TOKEN": 0}, {"WHY": 1}, {"TOKEN": 2}, {"TOKEN": 3, "WHY": 3}]
    assert list(stream(client, name, "twtb")) == expected


def test_an_output_that_never_comes_holds_up_no_other(client):
    assert list(stream(client, "bare", "t" * 300)) == [{"TOKEN": at} for at in range(300)]


def test_a_later_step_runs_without_an_optional_input_and_may_give_nothing(client):
    assert list(stream(client, "decoded", "ttbt")) == [
        {"Y": 100, "TOKEN": 0},
        {"TOKEN": 1},
        {"Y": 202, "TOKEN": 2},
        {"Y": 103, "TOKEN": 3},
    ]


def test_a_later_step_that_lacks_a_required_input_fails_after_the_earlier_responses(client):
    responses = stream(client, "decoded", "twt")
    assert next(responses) == {"Y": 100, "TOKEN": 0}
    with pytest.raises(batchline.InvalidRequest) as caught:
        next(responses)
    says(caught, "step 2 ('decoder')", "'X' is missing")
