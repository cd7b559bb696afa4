"""Batches as they form in a real worker."""

import pytest

import batchline
from support import eventually, says
from support.models import ensemble, i32, model, native, step, tensor
from support.probe import CALL, INFO, PID, RAISE, REFUSE, ROWS, VERSION, block, info, probe

NEVER_US = 600_000_000

MODELS = {
    "eager": probe(max_batch_size=4, dynamic_batching={}),
    "wide": probe(max_batch_size=32, dynamic_batching={}),
    "single": probe(),
    "patient": probe(
        dynamic_batching={"preferred_batch_size": [4], "max_queue_delay_microseconds": NEVER_US}
    ),
    "delayed": probe(dynamic_batching={"max_queue_delay_microseconds": 200_000}),
    "twins": probe(instance_group=[{"count": 2}]),
    "versions": probe((1, 2, 3), version_policy={"latest": {"num_versions": 2}}),
    "ragged": (
        model(
            [tensor("X", allow_ragged_batch=True)],
            ["Y", "ALL"],
            max_batch_size=2,
            dynamic_batching={"max_queue_delay_microseconds": NEVER_US},
        ),
        native('return [{"Y": r.inputs["X"], "ALL": inputs["X"][None]} for r in requests]'),
    ),
    "via_patient": ensemble(step("patient", "X", {"Y": "Y", "INFO": "INFO"}), outputs=["Y", INFO]),
}


def behind_a_blocker(client, gate, name, inputs):
    block(client, gate, name)
    jobs = client.submit_many(name, ((None, {"X": x}) for x in inputs))
    gate.open()
    return jobs


def grouping(jobs, inputs):
    calls = {}
    for position, (job, x) in enumerate(zip(jobs, inputs, strict=True)):
        response = job.result()
        assert response["Y"].tolist() == (i32(x) * 2).tolist()
        calls.setdefault(info(response, CALL), []).append(position)
    return [calls[call] for call in sorted(calls)]


def test_a_backlog_is_batched_by_rows_and_in_order(client, gate):
    inputs = [[[n]] * rows for n, rows in enumerate([1, 2, 2, 1, 1, 3])]
    jobs = behind_a_blocker(client, gate, "eager", inputs)
    assert grouping(jobs, inputs) == [[0, 1], [2, 3, 4], [5]]


def test_interleaved_shapes_form_full_batches(client, gate):
    inputs = [[[n] * (1 + n % 2)] for n in range(8)]
    jobs = behind_a_blocker(client, gate, "eager", inputs)
    assert grouping(jobs, inputs) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_without_dynamic_batching_a_model_gets_one_request_at_a_time(client, gate):
    inputs = [[[1]], [[2], [3]], [[4]]]
    assert grouping(behind_a_blocker(client, gate, "single", inputs), inputs) == [[0], [1], [2]]


def test_steps_and_direct_requests_share_a_batch_of_the_preferred_size(client):
    jobs = [
        client.submit("via_patient", {"X": [[1]]}),
        client.submit("patient", {"X": [[2]]}),
        client.submit("via_patient", {"X": [[3], [4]]}),
    ]
    responses = [job.result() for job in jobs]
    assert [r["Y"].tolist() for r in responses] == [[[2]], [[4]], [[6], [8]]]
    assert {(info(r, CALL), info(r, ROWS)) for r in responses} == {(info(responses[0], CALL), 4)}


def test_a_lone_request_runs_once_the_queue_delay_is_over(client):
    response = client.infer("delayed", {"X": [[1]]})
    assert info(response, ROWS) == 1
    assert response.cost.queue_seconds >= 0.199


def test_ragged_inputs_share_a_batch_as_one_flat_array(client):
    short, long = client.submit_many("ragged", [(None, {"X": [[1]]}), (None, {"X": [[2, 3, 4]]})])
    assert (short.result()["Y"].tolist(), long.result()["Y"].tolist()) == ([[1]], [[2, 3, 4]])
    assert short.result()["ALL"].tolist() == [[1, 2, 3, 4]]


def test_bad_requests_fail_alone(client, gate):
    inputs = [[[{5: RAISE, 20: REFUSE}.get(n, n)]] for n in range(32)]
    jobs = behind_a_blocker(client, gate, "wide", inputs)
    with pytest.raises(batchline.InvalidRequest, match=r"^the probe says no$"):
        jobs.pop(20).result()
    with pytest.raises(batchline.ModelError) as caught:
        jobs.pop(5).result()
    says(caught, "model 'wide'", "ZeroDivisionError", "the probe blew up")
    expected = [2 * n for n in range(32) if n not in (5, 20)]
    assert [job.result()["Y"].item() for job in jobs] == expected


def test_a_busy_instance_takes_nothing_that_its_twin_could_run(client, gate):
    blocker = client.submit("twins", {"X": [[0]]}, parameters=gate.parameters)
    busy = gate.entered()
    pids = {info(client.infer("twins", {"X": [[n]]}, timeout=20), PID) for n in range(10)}
    gate.open()
    assert len(pids) == 1
    assert info(blocker.result(), PID) == busy != pids.pop()


def test_a_request_runs_on_the_newest_version_or_the_one_it_names(client):
    answered = [
        info(client.infer("versions", {"X": [[1]]}, version=v), VERSION) for v in (None, 2, 3)
    ]
    assert answered == [3, 2, 3]
    with pytest.raises(batchline.NotFound, match="version 1 is not served; it has 2, 3"):
        client.infer("versions", {"X": [[1]]}, version=1)


def test_zero_rows_are_answered_without_running_the_model(client):
    before = info(client.infer("single", {"X": [[1]]}), CALL)
    response = client.infer("single", {"X": i32([]).reshape(0, 3)})
    assert (response["Y"].shape, response["INFO"].shape) == ((0, 0), (0, 4))
    assert info(client.infer("single", {"X": [[1]]}), CALL) == before + 1


def test_batch_sizes_are_counted_in_redis(served):
    served.client.infer("versions", {"X": [[1]] * 7})
    key = served.keys("versions").statistics
    assert eventually(lambda: served.redis.hget(key, "v3:batches:7")) == b"1"
