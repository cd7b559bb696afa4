"""Ensembles through real workers and coordinators."""

import signal

import pytest

import batchline
from support import eventually, says
from support.models import ensemble, model, native, step, tensor, triton
from support.probe import RAISE, REFUSE, probe

ALL = {"version_policy": {"all": {}}}

MODELS = {
    "double": probe(dynamic_batching={}),
    "add": (
        model(["X", tensor("Z", optional=True)]),
        native('return {"Y": inputs["X"] + inputs.get("Z", 0)}'),
    ),
    "stamp": (
        model(**ALL),
        native('return {"Y": inputs["X"] * 10 + int(self.directory.name)}'),
        (1, 2),
    ),
    "running": (
        model([tensor("X", [-1, -1])], [tensor("Y", [-1, -1])], max_batch_size=0),
        native('return {"Y": inputs["X"].cumsum(0, np.int32)}'),
    ),
    "mute": (model(), native("return {}")),
    "mute_triton": (model(), triton("def execute(self, rs): return [pb.InferenceResponse([])]")),
    "chain": ensemble(step("double", "X", "MID"), step("double", "MID", "Y"), outputs=["MID", "Y"]),
    "diamond": ensemble(
        step("double", "X", "a"), step("stamp", "X", "b"), step("add", {"X": "a", "Z": "b"}, "Y")
    ),
    "nested": ensemble(step("chain", "X", "a"), step("chain", "a", {"MID": "Y"})),
    "pinned": ensemble(step("stamp", "X", "a", model_version=1), step("stamp", "a", "Y")),
    "optional": ensemble(
        step("add", {"X": "X", "Z": "Z"}, "Y"), inputs=["X", tensor("Z", optional=True)]
    ),
    "whole": ensemble(
        step("double", "X", "a"), step("running", "a", "b"), step("double", "b", "Y")
    ),
    "switched": ensemble(
        step("double", "X", "Z"),
        step("add", {"X": "X", "Z": "Z"}, "Y"),
        inputs=["X", tensor("ON", [1], "BOOL")],
        batchline={"when": {"double": "ON"}},
    ),
    "echoing": ensemble(
        step("add", {"X": "X", "Z": "Z"}, "Y"),
        inputs=["X", tensor("Z", optional=True)],
        outputs=["Y", "X", "Z"],
    ),
    "over_echoing": ensemble(step("echoing", "X", {"X": "a"}), step("double", "a", "Y")),
    "optional_over_echoing": ensemble(
        step("echoing", {"X": "X", "Z": "Z"}, {"Z": "z"}),
        step("add", {"X": "X", "Z": "z"}, "Y"),
        inputs=["X", tensor("Z", optional=True)],
    ),
    "once": (
        model(model_transaction_policy={"decoupled": True}),
        native('yield {"Y": inputs["X"]}', "stream(self, inputs, request)"),
    ),
    "stream_over_echoing": ensemble(
        step("once", "X", "a"),
        step("echoing", "a", {"Z": "z"}),
        step("add", {"X": "a", "Z": "z"}, "Y"),
    ),
    "starved": ensemble(step("mute", "X", "a"), step("double", "a", "Y")),
    "unwritten": ensemble(step("mute_triton", "X", "Y")),
}


@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        ("chain", {"X": [[1, 2]]}, [[4, 8]]),
        ("diamond", {"X": [[1], [2]]}, [[14], [26]]),
        ("nested", {"X": [[1]]}, [[8]]),
        ("pinned", {"X": [[7]]}, [[712]]),
        ("optional", {"X": [[1]]}, [[1]]),
        ("optional", {"X": [[1]], "Z": [[5]]}, [[6]]),
        ("over_echoing", {"X": [[3]]}, [[6]]),
        ("optional_over_echoing", {"X": [[1]]}, [[1]]),
        ("optional_over_echoing", {"X": [[1]], "Z": [[5]]}, [[6]]),
        ("switched", {"X": [[1]], "ON": [[True]]}, [[3]]),
        ("switched", {"X": [[1]], "ON": [[False]]}, [[1]]),
        ("whole", {"X": [[1], [2], [3]]}, [[4], [12], [24]]),
    ],
)
def test_graphs_compute_what_they_say(client, name, inputs, expected):
    assert client.infer(name, inputs)["Y"].tolist() == expected


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        ({"X": 1, "Z": 5}, [], {"Y": 6, "X": 1, "Z": 5}),
        ({"X": 1}, [], {"Y": 1, "X": 1}),
        ({"X": 1, "Z": 5}, ["Z"], {"Z": 5}),
    ],
)
def test_an_output_with_the_name_of_an_input_is_that_input(client, inputs, outputs, expected):
    response = client.infer("echoing", {n: [[v]] for n, v in inputs.items()}, outputs=outputs)
    assert {name: array.item() for name, array in response.items()} == expected


def test_a_stream_goes_on_without_an_input_that_a_nested_ensemble_would_have_returned(client):
    responses = client.stream("stream_over_echoing", {"X": [[3]]})
    assert [response["Y"].item() for response in responses] == [3]


def test_a_thousand_concurrent_requests_are_kept_apart(client):
    jobs = client.submit_many("diamond", ((None, {"X": [[n]]}) for n in range(1000)))
    assert [job.result()["Y"].item() for job in jobs] == [12 * n + 2 for n in range(1000)]


@pytest.mark.parametrize(("output", "value", "runs"), [("MID", 2, 1), ("Y", 4, 2)])
def test_only_the_needed_steps_run(client, tmp_path, output, value, runs):
    log = tmp_path / "calls"
    options = {"outputs": [output], "request_id": "mine", "parameters": {"log": str(log)}}
    response = client.infer("chain", {"X": [[1]]}, **options)
    assert {name: array.item() for name, array in response.items()} == {output: value}
    assert log.read_text().split() == ["mine"] * runs


@pytest.mark.parametrize(
    ("value", "kind"), [(RAISE, batchline.ModelError), (REFUSE, batchline.InvalidRequest)]
)
def test_an_error_names_each_ensemble_and_step_around_it(client, value, kind):
    with pytest.raises(kind) as caught:
        client.infer("nested", {"X": [[value]]})
    says(
        caught,
        "ensemble 'nested', step 1 ('chain'): ensemble 'chain', step 1 ('double'): ",
        "probe",
    )


@pytest.mark.parametrize(
    ("name", "model_name", "lost"), [("starved", "mute", "a"), ("unwritten", "mute_triton", "Y")]
)
def test_a_tensor_that_no_step_wrote_is_reported_as_a_deadlock(client, name, model_name, lost):
    with pytest.raises(batchline.InvalidRequest) as caught:
        client.infer(name, {"X": [[1]]})
    says(caught, "deadlock", f"ensemble {name!r}", f"step 1 ({model_name!r})", f"tensor {lost!r}")


def test_a_step_waits_for_a_worker_and_a_request_for_a_coordinator(site):
    site.write(a=model(), b=model(), e=ensemble(step("a", "X", "t"), step("b", "t", "Y")))
    site.worker("--model", "a").ready()
    job = site.client.submit("e", {"X": [[1]]})
    assert job.status() == "queued"
    site.coordinator().ready()
    eventually(lambda: job.status() == "running")
    site.worker("--model", "b").ready()
    assert job.result()["Y"].item() == 4


def test_a_request_whose_step_has_no_worker_leaves_redis_at_its_deadline(site):
    site.write(a=model(), b=model(), e=ensemble(step("b", "X", "Y")))
    site.worker("--model", "a").ready()
    site.coordinator().ready()
    with pytest.raises(batchline.DeadlineExceeded):
        site.client.infer("e", {"X": [[1]]}, timeout=0.3)
    eventually(lambda: not site.redis.exists(site.keys("e").load))


def test_a_killed_coordinators_requests_are_run_again_by_another(site, gate):
    site.write(m=probe(), e=ensemble(step("m", "X", "t"), step("m", "t", "Y")))
    site.worker().ready()
    first = site.coordinator("--lease", 1).ready()
    job = site.client.submit("e", {"X": [[1]]}, parameters=gate.parameters)
    gate.entered()
    first.kill()
    site.coordinator("--lease", 1).ready()
    gate.open()
    assert job.result()["Y"].item() == 4


def test_a_worker_that_was_presumed_dead_gets_steps_again(site):
    site.write(m=model(), e=ensemble(step("m", "X", "Y")))
    worker = site.worker("--lease", 1).ready()
    site.coordinator("--lease", 1).ready()
    assert site.client.infer("e", {"X": [[1]]})["Y"].item() == 2
    worker.signal_all(signal.SIGSTOP)
    job = site.client.submit("e", {"X": [[2]]})
    eventually(
        lambda: b"instance-" not in b"".join(site.redis.hvals(site.broker.registry_keys.members))
    )
    worker.signal_all(signal.SIGCONT)
    assert job.result()["Y"].item() == 4
