"""Warm-up, the order of responses, and the response cache."""

import itertools
import os
import signal
import time

import pytest

import batchline
from batchline.broker.queue import cache
from batchline.core.messages import Result
from batchline.workers.scheduling.batcher import LOOKAHEAD_BATCHES
from support import eventually, says
from support.models import (
    config_of,
    ensemble,
    i32,
    model,
    native,
    request_of,
    step,
    tensor,
    triton,
    write_model,
)
from support.probe import CALL, RAISE, block, info, probe

CACHED = {"response_cache": {"enable": True}}


def sample(name, rows=1, count=1, **data):
    inputs = {"X": {"data_type": "INT32", "dims": [2], **(data or {"zero_data": True})}}
    return {"name": name, "batch_size": rows, "count": count, "inputs": inputs}


def test_warmup_runs_between_load_and_the_first_request_and_is_in_no_statistics(site):
    source = native("""
        self.history = [*getattr(self, "history", []), inputs["X"].tolist()]
        return {"Y": [[repr(self.history[:-1])]] * len(inputs["X"])}
    """)
    samples = [sample("zeros", 3, 2), sample("file", input_data_file="two")]
    site.write(m=(model(outputs=[tensor("Y", [1], "BYTES")], model_warmup=samples), source))
    (site.repository / "m" / "warmup").mkdir()
    (site.repository / "m" / "warmup" / "two").write_bytes(i32([7, 8]).tobytes())
    worker = site.worker().ready()
    history = site.client.infer("m", {"X": [[1]]})["Y"].item().decode()
    assert history == repr([[[0, 0]] * 3, [[0, 0]] * 3, [[7, 8]]])
    worker.stop()
    says(worker.output, "ran 1 requests in 1 batches")


def test_warmup_samples_that_triton_loads_with_do_not_fail_the_load(site):
    unsized = sample("unsized", rows=0)
    unsized["inputs"]["X"]["dims"] = [1, 2]
    extra = sample("extra")
    extra["inputs"]["OLD"] = extra["inputs"]["X"].copy()
    source = native('print("warmed with", *inputs); return {"Y": inputs["X"]}')
    site.write(m=(model(model_warmup=[unsized, extra]), source))
    output = site.worker().ready().output
    says(output, "'unsized'", "has no batch_size", "'extra'", "no input 'OLD'", "warmed with X\n")


def test_decoupled_and_stateful_models_warm_up_too(site):
    stream = native(
        'for _ in range(300): yield {"Y": inputs["X"]}\nprint("streamed")',
        "stream(self, inputs, request)",
    )
    stateful = native('print("started", requests[0].sequence_start); return {"Y": inputs["X"]}')
    warm = {"model_warmup": [sample("one", random_data=True)]}
    site.write(a=(model(**warm), stream), b=(model(sequence_batching={}, **warm), stateful))
    says(site.worker().ready().output, "streamed", "started True")


@pytest.mark.parametrize(
    ("data", "words"),
    [({}, ["ZeroDivisionError"]), ({"input_data_file": "absent"}, ["absent", "No such file"])],
)
def test_a_warmup_that_fails_fails_the_load(site, data, words):
    site.write(m=(model(model_warmup=[sample("cold", **data)]), native("1 / 0")))
    worker = site.worker()
    assert worker.wait() == 1
    says(worker.output, "model 'm' version 1 failed to load", "model_warmup 'cold'", *words)


ORDERED = probe(
    max_batch_size=1, dynamic_batching={"preserve_ordering": True}, instance_group=[{"count": 2}]
)
CALLING = triton("""
    def execute(self, requests):
        [request] = requests
        parameters = json.loads(request.parameters() or "{}")
        options = {"inputs": request.inputs(), "parameters": parameters}
        call = pb.InferenceRequest(model_name="m", requested_output_names=["Y"], **options)
        return [pb.InferenceResponse(call.exec().output_tensors())]
""")


@pytest.mark.parametrize("preserve", [True, False])
def test_preserve_ordering_holds_across_workers(site, gate, calls, preserve):
    site.write(m=probe(max_batch_size=1, dynamic_batching={"preserve_ordering": preserve}))
    for worker in [site.worker(), site.worker()]:
        worker.ready()
    client = site.client
    client.submit("m", {"X": [[0]]}, request_id="slow", reply_to="out", parameters=gate.parameters)
    gate.entered()
    jobs = client.submit_many(
        "m", ((n, {"X": [[1]]}) for n in "abc"), reply_to="out", parameters=calls.parameters
    )
    eventually(lambda: len(calls.ids()) == 3 and (preserve or jobs[-1].status() == "succeeded"))
    gate.open()
    deliveries = client.consume("m", "out", group="g")
    order = [next(deliveries).request_id for _ in range(4)]
    assert order == (["slow", *"abc"] if preserve else [*"abc", "slow"])


def test_a_request_that_runs_again_after_a_crash_keeps_its_place_in_the_order(site, gate, calls):
    site.write(m=ORDERED)
    site.worker().ready()
    client = site.client
    client.submit("m", {"X": [[0]]}, request_id="first", reply_to="out", parameters=gate.parameters)
    os.kill(gate.entered(), signal.SIGKILL)
    gate.entered()
    client.submit("m", {"X": [[1]]}, request_id="next", reply_to="out", parameters=calls.parameters)
    eventually(calls.ids)
    time.sleep(0.1)
    gate.open()
    deliveries = client.consume("m", "out", group="g")
    assert [next(deliveries).request_id for _ in range(2)] == ["first", "next"]


@pytest.mark.parametrize("is_retry", [False, True])
def test_few_answers_are_held_behind_a_slow_request(site, gate, calls, is_retry):
    site.write(m=ORDERED, caller=(model(), CALLING))
    site.worker().ready()
    client = site.client
    client.submit("m", {"X": [[0]]}, parameters=gate.parameters)
    process = gate.entered()
    if is_retry:
        os.kill(process, signal.SIGKILL)
        gate.entered()
    requests = ((str(number), {"X": [[1]]}) for number in range(40))
    jobs = client.submit_many("m", requests, parameters=calls.parameters)
    eventually(lambda: len(calls.ids()) >= LOOKAHEAD_BATCHES)
    if not is_retry:  # A call shares the retries' queue, and would keep its place behind one.
        assert client.infer("caller", {"X": [[3]]}, timeout=10)["Y"].item() == 6
    time.sleep(0.3)
    assert len(calls.ids()) <= 2 * LOOKAHEAD_BATCHES
    gate.open()
    assert [job.result()["Y"].item() for job in jobs] == [2] * 40


def test_a_call_from_another_model_holds_back_no_ordered_response(site, gate):
    site.write(m=ORDERED, caller=(model(), CALLING))
    site.worker().ready()
    held = block(site.client, gate, "caller")
    assert site.client.infer("m", {"X": [[1]]}, timeout=10)["Y"].item() == 2
    gate.open()
    assert held.result()["Y"].item() == 0


def test_a_miss_runs_before_a_long_backlog_of_cache_hits_has_been_read(site, gate):
    site.write(m=probe(dynamic_batching={}, **CACHED))
    first = site.worker().ready()
    site.client.infer("m", {"X": [[1]]})
    assert first.stop() == 0
    site.client.submit("m", {"X": [[2]]}, parameters=gate.parameters)
    site.client.submit_many("m", ((str(number), {"X": [[1]]}) for number in range(300)))
    site.worker()
    gate.entered()
    assert site.redis.xlen(site.keys("m").intake) > 100


def test_the_cache_is_shared_by_workers_steps_and_direct_requests_and_counts(site):
    site.write(m=probe(**CACHED), e=ensemble(step("m", "X", "Y")))
    first = site.worker().ready()
    answer = site.client.infer("m", {"X": [[1]]})
    site.client.infer("m", {"X": [[1]]}, outputs=["Y"])
    for _ in range(2):
        with pytest.raises(batchline.ModelError):
            site.client.infer("m", {"X": [[RAISE]]})
    first.stop()
    second = site.worker().ready()
    site.coordinator().ready()
    assert site.client.infer("m", {"X": [[1]]})["INFO"].tolist() == answer["INFO"].tolist()
    assert site.client.infer("e", {"X": [[1]]})["Y"].item() == 2
    assert info(site.client.infer("m", {"X": [[1]]}, parameters={"other": 1}), CALL) == 1
    second.stop()
    counts = site.redis.hmget(site.keys("m").statistics, "v1:cache_hits", "v1:cache_misses")
    assert counts == [b"2", b"5"]


def test_a_cached_ensemble_runs_no_step_until_a_steps_file_changes(site, calls):
    server = site.serve(m=probe(), e=ensemble(step("m", "X", "Y"), **CACHED))
    for name in "ab":
        assert (
            site.client.infer("e", {"X": [[1]]}, request_id=name, parameters=calls.parameters)["Y"]
            == 2
        )
    assert calls.ids() == ["a"]
    server.stop()
    write_model(site.repository, "m", model(), native('return {"Y": inputs["X"] * 3}'))
    site.serve()
    eventually(lambda: site.client.infer("e", {"X": [[1]]}, parameters=calls.parameters)["Y"] == 3)


def test_an_old_workers_answers_leave_an_ensembles_cache_with_it(site):
    site.write(m=probe(), e=ensemble(step("m", "X", "Y"), **CACHED))
    old, numbers = site.worker().ready(), itertools.count(1)
    site.write(m=(model(), native('return {"Y": inputs["X"] * 3}')))
    site.worker().ready()
    site.coordinator().ready()

    def factor(number):
        return site.client.infer("e", {"X": [[number]]})["Y"].item() // number

    stale = next(number for number in numbers if factor(number) == 2)
    old.stop()
    eventually(lambda: factor(stale) == 3, "the new model's answer")


def test_a_cached_answer_is_not_given_to_another_sequence_id(site):
    site.serve(m=probe(), e=ensemble(step("m", "X", "Y"), **CACHED))
    asked = ("alice", "bob", None)
    answers = [site.client.infer("e", {"X": [[1]]}, sequence_id=each) for each in asked]
    assert tuple(answer.parameters.get("sequence_id") for answer in answers) == asked


def test_a_steps_answer_that_lacks_an_output_is_not_cached(site):
    both = {"outputs": ["Y", "Z"]}
    site.serve(
        m=(model(**both, **CACHED), native('return {"Y": inputs["X"]}')),
        e=ensemble(step("m", "X", {"Y": "Y", "Z": "Z"}), **both),
    )
    for name in "em":
        with pytest.raises(batchline.BatchlineError, match="'Z'"):
            site.client.infer(name, {"X": [[1]]})


def test_the_cache_stays_in_bounds_by_dropping_what_was_least_recently_used(site, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 20_000)
    store = cache.ResponseCache(site.broker, config_of(**CACHED), 1)
    result = Result(request_of({"Y": [[0] * 200]}).inputs)
    store.store([(b"999", result)])
    for number in range(100):
        store.store([(b"%03d" % number, result)])
        assert store.look_up([b"999"])[0]
    assert [bool(hit) for hit in store.look_up([b"000", b"099"])] == [False, True]
    assert sum(map(len, site.redis.hvals(site.keys("m").cache))) < 20_000


def test_what_a_model_made_after_a_cancellation_is_not_cached(site, gate):
    site.write(m=probe(**CACHED))
    site.worker().ready()
    options = {"parameters": gate.parameters | {"watch": True}}
    job = site.client.submit("m", {"X": [[1]]}, **options)
    gate.entered()
    job.cancel()
    gate.saw_cancellation()
    gate.open()
    assert info(site.client.infer("m", {"X": [[1]]}, **options), CALL) == 2
