"""Padding, splitting, ragged batches and cost, in real workers and in this process."""

import json

import numpy as np
import pytest

import batchline
from batchline import testing
from support import eventually
from support.loading import loaded as loaded
from support.models import ensemble, model, native, step, tensor, triton, write_model
from support.probe import CALL, RAISE, ROWS, block, info, probe

NEVER = {"max_queue_delay_microseconds": 600_000_000}
SEEN = tensor("SEEN", [1], "BYTES")
SHOW = native("""
seen = repr({name: array.tolist() for name, array in inputs.items()})
return {"Y": inputs["X"] * 2, "SEEN": [[seen]] * len(inputs["X"])}
""")
SHOW_TRITON = triton("""
def execute(self, requests):
    xs = [pb.get_input_tensor_by_name(r, "X").as_numpy() for r in requests]
    seen = np.array([[repr({"X": np.concatenate(xs).tolist()})]], object)
    return [pb.InferenceResponse([pb.Tensor("Y", x * 2), pb.Tensor("SEEN", seen)]) for x in xs]
""")
ALLOWED = model(outputs=["Y", SEEN], dynamic_batching={}, batchline={"allowed_batch_sizes": [4, 8]})
PADDED = model(
    outputs=["Y", SEEN],
    max_batch_size=3,
    dynamic_batching=NEVER,
    batchline={"pad": {"X": -1}, "trim": {"Y": "X"}},
)
SPLIT = {"split_large_requests": True}
KINDS = [
    "ELEMENT_COUNT",
    "ACCUMULATED_ELEMENT_COUNT",
    "ACCUMULATED_ELEMENT_COUNT_WITH_ZERO",
    "MAX_ELEMENT_COUNT_AS_SHAPE",
    "ITEM_SHAPE",
    "ITEM_SHAPE_FLATTEN",
]
RAGGED = model(
    [tensor("X", allow_ragged_batch=True)],
    ["Y", SEEN],
    max_batch_size=3,
    dynamic_batching=NEVER,
    batch_input=[
        {"kind": f"BATCH_{k}", "target_name": [k], "data_type": "INT32", "source_input": ["X"]}
        for k in KINDS
    ],
    batch_output=[{"target_name": ["Y"], "source_input": ["X"]}],
)

MODELS = {
    "allowed": (ALLOWED, SHOW),
    "lengths": probe(dynamic_batching={}, batchline={"pad": {"X": 0}, "trim": {"Y": "X"}}),
    "split": probe(dynamic_batching={}, batchline=SPLIT),
    "detector": (model(), native('return [{"Y": np.arange(50, dtype=np.int32)[:, None]}]')),
    "crops": ensemble(step("detector", "X", "crops"), step("split", "crops", "Y")),
    "adaptive": probe(max_batch_size=32, batchline={"adaptive_batching": True}),
    "sleepy": (
        model(
            dynamic_batching=NEVER | {"preferred_batch_size": [3]},
            batchline={"allowed_batch_sizes": [8]},
        ),
        native('time.sleep(0.08); return {"Y": inputs["X"]}'),
    ),
    "sleepy_twice": ensemble(step("sleepy", "X", "t"), step("sleepy", "t", "Y")),
}


def together(client, name, *xs):
    return [job.result() for job in client.submit_many(name, ((None, {"X": x}) for x in xs))]


def seen(response):
    return json.loads(response["SEEN"][0, 0].replace(b"'", b'"'))


@pytest.mark.parametrize("where", ["served", "triton"])
@pytest.mark.parametrize(("rows", "size"), [(1, 4), (4, 4), (5, 8)])
def test_a_batch_is_padded_with_its_first_row_and_the_padding_is_stripped(
    client, loaded, where, rows, size
):
    x = [[n, n + 1] for n in range(1, rows + 1)]
    if where == "served":
        response = client.infer("allowed", {"X": x})
    else:
        response = loaded(ALLOWED, SHOW_TRITON).infer({"X": x})
    assert seen(response)["X"] == x + [x[0]] * (size - rows)
    assert response["Y"].tolist() == (np.array(x) * 2).tolist()


def test_an_output_without_the_padded_rows_is_refused(loaded):
    m = loaded(ALLOWED, native('return {"Y": inputs["X"][: requests[-1].rows.stop]}'))
    with pytest.raises(batchline.ModelError, match="'Y' has 1 rows but the batch has 4"):
        m.infer({"X": [[1]]}, outputs=["Y"])


@pytest.mark.parametrize("source", [SHOW, SHOW_TRITON], ids=["native", "triton"])
def test_unequal_lengths_are_padded_to_share_a_batch_and_trimmed_back(loaded, source):
    short, long = loaded(PADDED, source).infer_batch([{"X": [[1], [2]]}, {"X": [[3, 4, 5]]}])
    assert seen(short)["X"] == [[1, -1, -1], [2, -1, -1], [3, 4, 5]]
    assert (short["Y"].tolist(), long["Y"].tolist()) == ([[2], [4]], [[6, 8, 10]])


def test_a_backlog_is_grouped_by_length_and_answered_as_if_unbatched(client, gate):
    lengths = np.random.default_rng(0).integers(5, 400, 200).tolist()
    block(client, gate, "lengths")
    jobs = client.submit_many("lengths", ((None, {"X": [list(range(n))]}) for n in lengths))
    gate.open()
    batches = {}
    for job, length in zip(jobs, lengths, strict=True):
        assert job.result()["Y"].tolist() == [list(range(0, 2 * length, 2))]
        batches.setdefault(info(job.result(), CALL), []).append(length)
    processed = sum(max(batch) * len(batch) for batch in batches.values())
    in_order = sum(max(lengths[at : at + 8]) * 8 for at in range(0, 200, 8))
    assert processed < 1.25 * sum(lengths) < 0.75 * in_order
    assert len(batches) <= 40


def test_a_large_request_fills_the_open_batch_and_is_rejoined_in_order(client, gate):
    block(client, gate, "split")
    small, large = client.submit_many(
        "split", [(None, {"X": [[n] for n in range(r)]}) for r in (5, 20)]
    )
    gate.open()
    assert large.result()["Y"].ravel().tolist() == list(range(0, 40, 2))
    first = info(small.result(), CALL)
    assert (large.result()["INFO"][:, CALL] - first).tolist() == [0] * 3 + [1] * 8 + [2] * 8 + [3]


@pytest.mark.parametrize("large_rows", [4, 6])
@pytest.mark.parametrize("is_large_first", [False, True])
@pytest.mark.parametrize(
    ("small", "large"),
    [({"X": [3], "Z": [2]}, {"X": [3], "Z": [1]}), ({"Z": [3, 2]}, {"Z": [2, 3]})],
    ids=["two inputs", "two dimensions"],
)
def test_no_part_of_a_split_request_is_padded(loaded, small, large, is_large_first, large_rows):
    config = model(
        [tensor(name, [-1] * len(shape)) for name, shape in large.items()],
        [tensor("Y", [-1] * len(large["Z"]))],
        max_batch_size=3,
        dynamic_batching={},
        batchline=SPLIT | {"pad": dict.fromkeys(large, 0)},
    )
    requests = [
        {name: np.ones((rows, *shape), np.int32) for name, shape in shapes.items()}
        for rows, shapes in [(1, small), (large_rows, large)][:: -1 if is_large_first else 1]
    ]
    responses = loaded(config, native('return {"Y": inputs["Z"]}')).infer_batch(requests)
    assert [r for r in responses if isinstance(r, Exception)] == []
    assert [r["Y"].tolist() for r in responses] == [inputs["Z"].tolist() for inputs in requests]


def test_bytes_are_split_and_rejoined(loaded):
    config = model([tensor("X", [2], "BYTES")], [tensor("Y", [2], "BYTES")], 2, batchline=SPLIT)
    m = loaded(config, native('assert len(inputs["X"]) <= 2; return {"Y": inputs["X"]}'))
    words = [[b"x" * n, b""] for n in range(5)]
    assert m.infer({"X": words})["Y"].tolist() == words


def test_one_failed_part_fails_the_request_once_and_the_rest_never_runs(served, calls):
    x = [[RAISE if n == 9 else n] for n in range(80)]
    with pytest.raises(batchline.ModelError, match="blew up"):
        served.client.infer("split", {"X": x}, request_id="big", parameters=calls.parameters)
    assert served.client.infer("split", {"X": [[1]]})["Y"].item() == 2
    assert calls.ids() == ["big"] * 2
    assert not served.redis.exists(served.keys("split").load)


def test_fifty_crops_go_through_a_step_that_takes_eight(client):
    assert client.infer("crops", {"X": [[0]]})["Y"].ravel().tolist() == list(range(0, 100, 2))


def test_an_ensemble_answers_zero_rows_without_its_steps(client):
    assert client.infer("sleepy_twice", {"X": np.zeros((0, 2), np.int32)})["Y"].shape == (0, 0)


def test_batch_inputs_describe_a_ragged_batch_and_a_batch_output_is_scattered_back(loaded):
    m = loaded(RAGGED, SHOW.replace('* len(inputs["X"])', "* 3"))
    first, second = m.infer_batch([{"X": [[1, 2], [3, 4]]}, {"X": [[5, 6, 7]]}])
    expected = [[4, 3], [4, 7], [0, 4, 7], [0] * 4, [[2], [2], [3]], [2, 2, 3]]
    assert seen(first) == {"X": [1, 2, 3, 4, 5, 6, 7], **dict(zip(KINDS, expected, strict=True))}
    assert (first["Y"].tolist(), second["Y"].tolist()) == ([[2, 4], [6, 8]], [[10, 12, 14]])


def test_an_adaptive_model_answers_alone_when_idle_and_batches_under_load(client, gate):
    assert info(client.infer("adaptive", {"X": [[1]]}), ROWS) == 1
    block(client, gate, "adaptive")
    jobs = client.submit_many("adaptive", ((None, {"X": [[n]]}) for n in range(2000)))
    gate.open()
    responses = [job.result() for job in jobs]
    assert [response["Y"].item() for response in responses] == list(range(0, 4000, 2))
    assert max(info(response, ROWS) for response in responses) > 1


def test_cost_is_shared_by_rows_with_and_without_the_padding(client):
    one, two = (response.cost for response in together(client, "sleepy", [[1]], [[2], [3]]))
    batch_s = one.compute_seconds_with_padding + two.compute_seconds_with_padding
    assert batch_s >= 0.08
    assert two.compute_seconds_with_padding == pytest.approx(batch_s * 2 / 3)
    assert (one.compute_seconds, two.compute_seconds) == pytest.approx((batch_s / 8, batch_s / 4))
    assert min(one.queue_seconds, one.input_seconds, one.output_seconds) > 0


def test_an_ensembles_cost_and_statistics_are_summed_from_its_steps(served):
    cost = served.client.infer("sleepy_twice", {"X": [[1]] * 3}).cost
    assert cost.compute_seconds_with_padding >= 0.16
    assert cost.compute_seconds == pytest.approx(cost.compute_seconds_with_padding * 3 / 8)
    key = served.keys("sleepy_twice").statistics
    stored_ns = eventually(lambda: int(served.redis.hget(key, "v1:compute_ns") or 0))
    assert stored_ns == pytest.approx(cost.compute_seconds_with_padding * 1e9)


def test_what_a_model_does_to_parameters_does_not_reach_its_next_run(tmp_path):
    source = native("""
        scale = requests[0].parameters.pop("scale", 1)
        assert not requests[0].parameters
        return {"Y": inputs["X"] * scale}
        """)
    write_model(tmp_path, "m", model(max_batch_size=2, batchline=SPLIT), source)
    with testing.load(tmp_path / "m") as m:
        assert m.infer({"X": [[1]] * 4}, parameters={"scale": 10})["Y"].tolist() == [[10]] * 4
