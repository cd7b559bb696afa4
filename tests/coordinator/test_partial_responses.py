"""Streaming ensembles whose steps leave outputs out of some responses."""

import pytest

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
DECODER = native('return {"Y": inputs["X"] + 100 * len(inputs)}')
THIRD = triton("""
    def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()
        return [pb.InferenceResponse([pb.Tensor("Y", x)] if x.item() == 2 else [])]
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
ADD = step("add", {"X": "TOKEN", "Z": "WHY"}, "Y")
MODELS = {
    "generator": (STREAMING, GENERATOR),
    "stateful": (STREAMING | {"sequence_batching": {"oldest": {}}}, GENERATOR),
    "stepping": (STREAMING, native(STEPPING, "step(self, streams)")),
    "decoder": (model(["X", tensor("WHY", optional=True)]), DECODER),
    "third": (model(), THIRD),
    "add": (model(["X", "Z"]), native('return {"Y": inputs["X"] + inputs["Z"]}')),
    "joined": ensemble(GENERATE, ADD),
    "nested_joined": ensemble(step("bare", "X", BOTH), ADD),
    "filtered": ensemble(
        step("generator", "X", {"TOKEN": "TOKEN"}),
        step("third", "TOKEN", "L"),
        step("add", {"X": "L", "Z": "X"}, "Y"),
    ),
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


def test_a_later_step_runs_without_an_optional_input(client):
    expected = [{"Y": 100, "TOKEN": 0}, {"Y": 101, "TOKEN": 1}, {"Y": 202, "TOKEN": 2}]
    assert list(stream(client, "decoded", "ttb")) == expected


@pytest.mark.parametrize("name", ["joined", "nested_joined"])
def test_a_later_step_waits_for_a_required_input(client, name):
    assert list(stream(client, name, "twtw")) == [{"Y": 1}, {"Y": 5}]


def test_a_step_that_gives_nothing_filters_the_stream(client):
    assert list(stream(client, "filtered", "tttt")) == [{"Y": 2}]
