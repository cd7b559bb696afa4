import asyncio
import itertools
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import batchline
from batchline.broker.keys import GROUP
from support import eventually
from support.models import ensemble, i32, model, native, step, tensor, triton
from support.probe import probe
from support.processes import WAIT_AT_GATE
from support.streams import values

LONG = {"max_sequence_idle_microseconds": 600_000_000}
SEEN = tensor("SEEN", [1], "BYTES")

# Y is a hash of all the values so far, in their order, and the process.
FOLD = native(f"""
for request in requests:
    x = inputs["X"][request.rows].item()
    parameters = request.parameters
    exec({WAIT_AT_GATE!r})
    assert x != -1
    request.state["total"] = (request.state.get("total", 0) * 31 + x) % 1000003
return [{{"Y": [[request.state["total"], os.getpid()]]}} for request in requests]
""")
SHOW = triton("""
def execute(self, requests):
    batch = [{t.name(): t.as_numpy().tolist() for t in r.inputs()} for r in requests]
    seen = pb.Tensor("SEEN", np.array([[json.dumps(batch)]], object))
    return [pb.InferenceResponse([seen]) for _ in requests]
""")


def control(kind, **fields):
    return {"name": kind, "control": [{"kind": f"CONTROL_SEQUENCE_{kind}", **fields}]}


def folding(size=4, **section):
    return model(max_batch_size=size, sequence_batching=LONG | section), FOLD


CONTROLS = [
    control("START", fp32_false_true=[0, 1]),
    control("END", int32_false_true=[5, 6]),
    control("READY", bool_false_true=[False, True]),
    control("CORRID", data_type="UINT64"),
]
STATE = {"input_name": "BEFORE", "output_name": "AFTER", "data_type": "INT32", "dims": [-1]}
EMPTY = {"initial_state": [{"data_type": "INT32", "dims": [0], "zero_data": True}]}
JITTER = native('time.sleep(np.random.random() / 200); return {"Y": inputs["X"]}')

IN_PAIRS = {"oldest": {"max_queue_delay_microseconds": 600_000_000}}
DECOUPLED = {"model_transaction_policy": {"decoupled": True}}

MODELS = {
    "direct": folding(2, direct={}),
    "oldest": folding(oldest={"max_candidate_sequences": 8}),
    "pairs": folding(2, **IN_PAIRS),
    "brief": folding(1, max_sequence_idle_microseconds=200_000),
    "full": (
        model(
            outputs=[SEEN],
            max_batch_size=2,
            sequence_batching=LONG
            | {
                "direct": {
                    "minimum_slot_utilization": 1.0,
                    "max_queue_delay_microseconds": 600_000_000,
                }
            },
        ),
        SHOW,
    ),
    "controls": (
        model(
            ["X", tensor("SIZE", [1], is_shape_tensor=True)],
            [SEEN],
            sequence_batching=LONG | {"control_input": CONTROLS},
        ),
        SHOW,
    ),
    "implicit": (
        model(sequence_batching=LONG | {"oldest": {}, "state": [STATE | EMPTY]}),
        native('y = np.hstack([inputs["BEFORE"], inputs["X"]]); return {"Y": y, "AFTER": y}'),
    ),
    "chat": (
        model(max_batch_size=0, sequence_batching=LONG),
        native(
            'request.state["n"] = n = request.state.get("n", 0) + 1\n'
            'for _ in range(inputs["X"].item()): yield {"Y": [n]}',
            "stream(self, inputs, request)",
        ),
    ),
    "heavy_state": (
        model(max_batch_size=0, sequence_batching=LONG | {"state": [STATE | EMPTY]}),
        native(
            'for n in range(100): yield {"Y": [n], "AFTER": np.zeros(2**18, np.int32)}',
            "stream(self, inputs, request)",
        ),
    ),
    **{
        f"streaming_pairs_{kind}": (
            model(max_batch_size=2, sequence_batching=LONG | IN_PAIRS, **DECOUPLED),
            triton(f"{definition} execute(self, requests): 1 / 0"),
        )
        for kind, definition in {"plain": "def", "async": "async def"}.items()
    },
    "steer": (
        model(max_batch_size=0),
        native(
            """
            for n, x in enumerate(inputs["X"]):
                place = {"sequence_start": n == 0, "sequence_end": n == len(inputs["X"]) - 1}
                request.response_parameters.update(sequence_id="steered", **place)
                yield {"Y": [x]}
            """,
            "stream(self, inputs, request)",
        ),
    ),
    "via_oldest": ensemble(step("oldest", "X", "Y"), max_batch_size=1),
    "via_chat": ensemble(step("chat", "X", "Y"), max_batch_size=0),
    "steered": ensemble(step("steer", "X", "t"), step("oldest", "t", "Y"), max_batch_size=0),
}
IDS = itertools.count(1)


def fold(xs):
    return list(itertools.accumulate(xs, lambda total, x: (total * 31 + x) % 1000003))


def place(sequence, start=False, end=False):
    return {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}


def total(client, name, x, *where, **options):
    return int(client.infer(name, {"X": [[x]]}, **place(*where), **options)["Y"][0, 0])


def run_sequences(url, name, sequences, length):
    """Sends all the requests at once. Returns the processes that ran each sequence."""

    async def main():
        async with batchline.AsyncClient(url) as client:
            calls = [
                client.infer(name, {"X": [[n + k]]}, **place(s, n == 0, n == length - 1))
                for n in range(length)
                for k, s in enumerate(sequences)
            ]
            return [response["Y"][0].tolist() for response in await asyncio.gather(*calls)]

    rows, processes = asyncio.run(main()), []
    for k in range(len(sequences)):
        totals, pids = zip(*rows[k :: len(sequences)], strict=True)
        assert list(totals) == fold(range(k, k + length))
        assert len(set(pids)) == 1
        processes.append(pids[0])
    return processes


@pytest.mark.parametrize("name", ["direct", "oldest", "via_oldest"])
def test_more_sequences_than_slots_keep_their_order_and_state(served, name):
    run_sequences(served.url, name, [1000, "1000", *(f"chat {n}" for n in range(18))], 10)
    for model_name in (name, "oldest"):
        assert (
            served.redis.keys(served.keys(model_name).intake.replace("queue", "sequence:*")) == []
        )


def test_order_and_affinity_hold_with_several_workers_and_coordinators(site):
    pipeline = ensemble(step("jitter", "X", "t"), step("m", "t", "Y"), max_batch_size=1)
    site.write(m=folding(), jitter=(model(), JITTER), e=pipeline)
    roles = [site.worker(), site.worker(), site.coordinator(), site.coordinator()]
    for role in roles:
        role.ready()
    for name in "me":
        assert len(set(run_sequences(site.url, name, range(1, 13), 15))) == 2
    for coordinator in roles[2:]:
        coordinator.stop()
        assert "answered 0 " not in coordinator.output


def test_a_sequence_waits_for_a_slot_and_does_not_hide_the_end_that_frees_one(client):
    first, second, third = next(IDS), next(IDS), next(IDS)
    assert [total(client, "direct", 1, s, True) for s in (first, second)] == [1, 1]
    waiting = [
        client.submit("direct", {"X": [[5]]}, **place(third, n == 0, n == 1)) for n in range(2)
    ]
    with pytest.raises(TimeoutError):
        waiting[0].result(timeout=0.2)
    assert total(client, "direct", 2, first, False, True) == 33
    assert values(job.result() for job in waiting) == fold([5, 5])
    assert total(client, "direct", 3, second, False, True) == 34


def test_controls_and_null_requests_for_empty_slots(served):
    def seen(*where):
        response = served.client.infer("controls", {"X": [[7, 8]], "SIZE": [3]}, **place(*where))
        return json.loads(response["SEEN"].item())

    def row(x, start, end, ready, sequence):
        flags = {"START": [[start]], "END": [[end]], "READY": [[ready]], "CORRID": [[sequence]]}
        return {"X": [x], "SIZE": [3], **flags}

    assert seen(11, True) == [row([7, 8], 1.0, 5, True, 11)]
    null = row([0, 0], 0.0, 5, False, 0)
    assert seen(2**63, True) == [null, row([7, 8], 1.0, 5, True, 2**63)]
    assert seen(11, False, True) == [row([7, 8], 0.0, 6, True, 11)]
    assert seen(2**63, False, True) == [null, row([7, 8], 0.0, 6, True, 2**63)]
    fields = ("v1:successes", "v1:batches:1", "v1:batches:2")
    key = served.keys("controls").statistics
    eventually(lambda: served.redis.hmget(key, *fields) == [b"4", b"4", None])
    with pytest.raises(batchline.InvalidRequest, match="'CORRID'"):
        seen("text", True)


def test_minimum_slot_utilization_waits_for_the_other_slots(client):
    jobs = [client.submit("full", {"X": [[n]]}, **place(next(IDS), True, True)) for n in (1, 2)]
    assert json.loads(jobs[0].result()["SEEN"].item()) == [{"X": [[1]]}, {"X": [[2]]}]


def test_implicit_state_is_kept_hidden_and_reset_by_a_start(client):
    def send(x, *where):
        response = client.infer("implicit", {"X": [[x]]}, **place(*where))
        assert list(response) == ["Y"]
        return response["Y"][0].tolist()

    assert [send(1, "a", True), send(5, "b", True), send(2, "a"), send(6, "b")] == [
        [1],
        [5],
        [1, 2],
        [5, 6],
    ]
    assert send(9, "a", True) == [9]


def test_a_request_outside_a_sequence_is_refused(client):
    sequence = next(IDS)
    with pytest.raises(batchline.InvalidRequest, match="needs a sequence_id"):
        client.infer("oldest", {"X": [[1]]})
    with pytest.raises(batchline.InvalidRequest, match=r"step 1.*needs a sequence_id"):
        client.infer("via_oldest", {"X": [[1]]})
    with pytest.raises(batchline.InvalidRequest, match="1 row"):
        client.infer("oldest", {"X": [[1], [2]]}, **place(sequence, True))
    for name in ("oldest", "via_oldest"):
        with pytest.raises(batchline.InvalidRequest, match=f"sequence {sequence} .* START"):
            total(client, name, 1, sequence)
        assert total(client, name, 4, sequence, True, True) == 4


def test_an_idle_sequence_expires_and_frees_its_slot(client):
    assert total(client, "brief", 1, "idle", True) == 1
    assert total(client, "brief", 2, "next", True, True) == 2
    with pytest.raises(batchline.InvalidRequest, match="idle for too long"):
        total(client, "brief", 1, "idle")


def test_a_request_that_raises_is_not_run_again_and_its_sequence_goes_on(client):
    sequence = next(IDS)
    total(client, "oldest", 1, sequence, True)
    with pytest.raises(batchline.ModelError):
        total(client, "oldest", -1, sequence)
    assert total(client, "oldest", 2, sequence, False, True) == 33


def test_a_stateful_batch_that_raises_is_not_bisected_and_its_sequences_are_lost(client):
    jobs = [client.submit("pairs", {"X": [[x]]}, **place(x + 5, True)) for x in (1, -1)]
    for job in jobs:
        with pytest.raises(batchline.Unavailable, match="raised AssertionError"):
            job.result()
    with pytest.raises(batchline.Unavailable, match="was lost"):
        total(client, "pairs", 1, 6)


@pytest.mark.parametrize("name", ["streaming_pairs_plain", "streaming_pairs_async"])
def test_so_are_the_sequences_of_a_decoupled_batch_that_raises(client, name):
    streams = [client.stream(name, {"X": [[1]]}, **place(number, True)) for number in (1, 2)]
    for stream in streams:
        with pytest.raises(batchline.Unavailable, match="raised ZeroDivisionError"):
            next(stream)
    with pytest.raises(batchline.Unavailable, match="was lost"):
        next(client.stream(name, {"X": [[1]]}, **place(1)))


def test_a_request_that_passes_its_deadline_as_it_runs_loses_its_sequence(client, gate):
    sequence = next(IDS)
    total(client, "oldest", 1, sequence, True)
    with pytest.raises(batchline.DeadlineExceeded):
        total(client, "oldest", 2, sequence, parameters=gate.parameters, timeout=0.3)
    time.sleep(0.2)
    gate.open()
    with pytest.raises(batchline.Unavailable, match="start it again"):
        total(client, "oldest", 2, sequence)


def test_implicit_state_does_not_fill_a_streams_window(client):
    stream = client.stream("heavy_state", {"X": [1]}, timeout=20, **place(1, True, True))
    assert values(stream) == list(range(100))


@pytest.mark.parametrize("name", ["oldest", "via_oldest"])
def test_a_gap_fails_the_sequence_until_it_is_started_again(client, gate, name):
    sequence = next(IDS)
    client.submit(name, {"X": [[1]]}, parameters=gate.parameters, **place(sequence, True))
    skipped, after = (client.submit(name, {"X": [[2]]}, **place(sequence)) for _ in range(2))
    assert skipped.cancel()
    gate.open()
    with pytest.raises(batchline.Unavailable, match="start it again"):
        after.result()
    assert total(client, name, 7, sequence, True, True) == 7


@pytest.mark.parametrize("name", ["m", "e"])
def test_a_sequence_whose_instance_died_is_unavailable_until_it_is_started_again(site, name):
    site.serve(m=folding(), e=ensemble(step("m", "X", "Y"), max_batch_size=1))
    client = site.client
    os.kill(int(client.infer(name, {"X": [[1]]}, **place(1, True))["Y"][0, 1]), signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(batchline.Unavailable, match="was lost"):
            total(client, name, 2, 1)
    assert [total(client, name, 3, 1, True), total(client, name, 4, 1)] == fold([3, 4])
    eventually(lambda: len(site.redis.keys(site.keys("m").own_queue("*"))) == 1)


def test_a_stateful_step_is_not_applied_twice_when_its_coordinator_dies(site, gate):
    site.write(m=folding(), e=ensemble(step("m", "X", "Y"), max_batch_size=1))
    site.worker().ready()
    first = site.coordinator("--lease", 1).ready()
    total(site.client, "e", 1, 5, True)
    job = site.client.submit("e", {"X": [[2]]}, parameters=gate.parameters, **place(5))
    gate.entered()
    first.kill()
    gate.open()
    site.coordinator("--lease", 1).ready()
    with pytest.raises(batchline.Unavailable):
        job.result()
    assert total(site.client, "m", 3, 5) == fold([1, 2, 3])[-1]


@pytest.mark.parametrize("flags", [(True, False), (False, False), (False, True)])
def test_a_coordinator_that_was_presumed_dead_sends_no_stale_step(site, gate, flags):
    steps = step("slow", "X", "M"), step("m", "M", "Y")
    site.write(m=folding(), slow=probe(), e=ensemble(*steps, max_batch_size=1))
    site.worker().ready()
    client, stalled = site.client, site.coordinator("--lease", 1).ready()
    total(client, "e", 9, 5, True)
    job = client.submit("e", {"X": [[8]]}, parameters=gate.parameters, **place(5, *flags))
    gate.entered()
    stalled.signal_all(signal.SIGSTOP)
    gate.open()
    site.coordinator().ready()
    eventually(lambda: job.status() in ("succeeded", "failed"))
    assert [total(client, "e", 1, 5, True), total(client, "e", 2, 5)] == fold([2, 4])
    stalled.signal_all(signal.SIGCONT)
    assert stalled.stop() == 0  # It has finished all that it held.
    assert total(client, "e", 3, 5) == fold([2, 4, 6])[-1]


def test_sequences_that_were_submitted_before_the_model_existed_keep_their_order(site):
    jobs = [
        site.client.submit("m", {"X": i32([[n]])}, **place(s, n == 0, n == 19))
        for n in range(20)
        for s in (1, 2, 3)
    ]
    config, source = folding(1)
    site.write(m=(config | {"instance_group": [{"count": 2}]}, source))
    site.worker().ready()
    assert values(job.result() for job in jobs) == [t for t in fold(range(20)) for _ in range(3)]


@pytest.mark.parametrize("name", ["chat", "via_chat"])
def test_a_stateful_model_may_stream(client, name):
    sequence = next(IDS)
    assert values(client.stream(name, {"X": [600]}, **place(sequence, True))) == [1] * 600
    assert values(client.stream(name, {"X": [2]}, **place(sequence, False, True))) == [2, 2]


def test_a_steps_response_parameters_steer_later_steps_and_are_echoed(client):
    responses = list(client.stream("steered", {"X": [3, 4, 5]}))
    assert values(responses) == fold([3, 4, 5])
    assert [r.parameters for r in responses] == [place("steered", n == 0, n == 2) for n in range(3)]


def test_a_draining_worker_finishes_its_sequences(site):
    site.write(m=folding())
    worker = site.worker().ready()
    total(site.client, "m", 1, 1, True)
    worker.process.terminate()
    eventually(lambda: "draining" in worker.output)
    assert [total(site.client, "m", 2, 1), total(site.client, "m", 3, 1, False, True)] == fold(
        [1, 2, 3]
    )[1:]
    assert worker.wait() == 0


def test_state_comes_back_in_the_models_own_shape_and_may_start_from_a_longer_file(site):
    initial = {"initial_state": [{"data_type": "INT32", "dims": [2, 2], "data_file": "first"}]}
    config = model(
        outputs=["Y", tensor("AFTER", [4], reshape={"shape": [2, 2]})],
        sequence_batching=LONG | {"state": [STATE | {"dims": [2, 2]} | initial]},
    )
    source = 'return {"Y": [inputs["BEFORE"].shape], "AFTER": inputs["BEFORE"] + 1}'
    folder = site.write(m=(config, native(source))) / "m" / "initial_state"
    folder.mkdir()
    np.arange(6, dtype=np.int32).tofile(folder / "first")
    site.serve()
    for n in (1, 2):
        response = site.client.infer("m", {"X": [[0]]}, sequence_id=1, sequence_start=n == 1)
        assert response["Y"].tolist() == [[1, 2, 2]]
        assert response["AFTER"].tolist() == [list(range(n, n + 4))]


@pytest.mark.parametrize(
    ("dims", "own", "returned"),
    [([1, -1], [-1, 1], [[1], [2], [3]]), ([-1, 1], [1, -1], [[1, 2, 3]])],
)
def test_state_has_the_shape_of_its_output_that_its_dims_allow(site, dims, own, returned):
    config = model(
        outputs=["Y", tensor("AFTER", dims, reshape={"shape": own})],
        sequence_batching=LONG | {"state": [STATE | {"dims": [-1, 1]}]},
    )
    source = f'return {{"Y": [inputs["BEFORE"].shape], "AFTER": [{returned}]}}'
    site.serve(m=(config, native(source)))
    site.client.infer("m", {"X": [[0]]}, sequence_id=1, sequence_start=True)
    assert site.client.infer("m", {"X": [[0]]}, sequence_id=1)["Y"].tolist() == [[1, 3, 1]]


def test_state_that_has_the_shape_of_its_reshaped_output_keeps_it(site):
    config = model(
        outputs=["Y", tensor("AFTER", [1], reshape={"shape": []})],
        sequence_batching=LONG | {"state": [STATE | {"dims": [1]}]},
    )
    site.serve(m=(config, native('return {"Y": [inputs["BEFORE"].shape], "AFTER": [7]}')))
    for n in (1, 2):
        response = site.client.infer("m", {"X": [[0]]}, sequence_id=1, sequence_start=n == 1)
        assert response["Y"].tolist() == [[1, 1]]


def test_sequences_that_start_together_are_spread_over_the_instances(site, gate):
    config, source = folding(1, oldest={"max_candidate_sequences": 64})
    site.serve(m=(config | {"instance_group": [{"count": 2}]}, source))

    async def start_together():
        async with batchline.AsyncClient(site.url) as client:
            options = {"sequence_start": True, "parameters": gate.parameters}
            calls = [client.infer("m", {"X": [[1]]}, sequence_id=n, **options) for n in range(1, 9)]
            return await asyncio.gather(*calls)

    with ThreadPoolExecutor() as threads:
        responses = threads.submit(asyncio.run, start_together())
        try:
            eventually(lambda: len(held_starts(site)) == 2, "both instances to hold a start")
        finally:
            gate.open()
    assert len({response["Y"][0, 1] for response in responses.result()}) == 2


def held_starts(site):
    """The consumers that have read a start, and have yet to answer it."""
    return site.redis.xpending(site.keys("m").starts(None), GROUP)["consumers"]


def test_a_model_that_holds_a_sequence_up_with_an_open_sender_is_warned_of(site):
    source = triton("""
    def execute(self, requests):
        import batchline.workers.runners.streaming
        batchline.workers.runners.streaming._STUCK_SEQUENCE_S = 0.1
        self.sender = requests[0].get_response_sender()
    """)
    config = model(sequence_batching=LONG, model_transaction_policy={"decoupled": True})
    server = site.serve("--drain-timeout=0.1", m=(config, source))
    site.client.submit("m", {"X": [[1]]}, sequence_id="call-7", sequence_start=True)
    eventually(lambda: "sequence 'call-7' has sent nothing" in server.output, "the warning")
