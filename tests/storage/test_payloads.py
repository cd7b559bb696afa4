"""Jobs' large inputs and results go by way of a store, and nothing changes for their callers."""

import asyncio
import os
import threading

import numpy as np
import psutil
import pytest

import batchline
from batchline.broker.keys import job_key
from batchline.core import wire
from batchline.core.messages import Request
from batchline.core.stored import PayloadStore, StoredData
from batchline.core.tensor import Tensor, from_array
from batchline.storage import payloads
from batchline.storage.store import Store
from support import PATIENCE_S, eventually, says
from support.gateway import Http
from support.models import ensemble, i32, model, native, step, tensor
from support.payloads import THRESHOLD, away, large, objects_in, outcome, store_flags, swept_until
from support.probe import RAISE, ROWS, CallLog, block, info, probe
from support.processes import run_cli

_GROW = 'return {"Y": np.repeat(inputs["X"], 4096, axis=1)}'
_STREAM = """
for index in range(4):
    yield {"Y": inputs["X"] + index if index % 2 == 0 else inputs["X"][:, :1] + index}
"""
_SUM = """
[request] = requests
request.state["sum"] = request.state.get("sum", 0) * 2 + inputs["X"]
return {"Y": request.state["sum"]}
"""
_TEXT = {"inputs": [tensor("X", data_type="STRING")], "outputs": [tensor("Y", data_type="STRING")]}
_BRIEF = {"batchline": {"result_ttl_seconds": 2}}
MODELS = {
    "double": probe(dynamic_batching={}, batchline={"max_attempts": 1}),
    "ranked": probe(dynamic_batching={"priority_levels": 2, "default_priority_level": 2}),
    "ordered": probe(dynamic_batching={"preserve_ordering": True}),
    "grow": (model(dynamic_batching={}), native(_GROW)),
    "echo": (model(**_TEXT), native('return {"Y": inputs["X"]}')),
    "stream": (model(), native(_STREAM, "stream(self, inputs, request)")),
    "sum": (model(max_batch_size=1, sequence_batching={}), native(_SUM)),
    "twice": ensemble(step("double", "X", "M"), step("double", "M", "Y")),
    "streamed": ensemble(step("stream", "X", "Y")),
    "summed": ensemble(step("sum", "X", "Y"), max_batch_size=1),
}
#: Relative to the deployment's folder.
FLAGS = [*store_flags("store"), "--lease", 2, "--gateway=1"]


def queued(served, name):
    keys = served.keys(name)
    return [fields[b"request"] for _, fields in served.redis.xrange(keys.stored(keys.intake))]


def test_redis_holds_and_counts_only_references(served, client, added, gate):
    job = client.submit("double", {"X": large()}, parameters=gate.parameters)
    gate.entered()
    [entry], [stored] = queued(served, "double"), added("double")
    assert stored.read_bytes() == large().tobytes()
    assert int(served.redis.hget(served.keys("double").load, "bytes")) == len(entry) < 1024
    gate.open()
    np.testing.assert_array_equal(outcome(job), large() * 2)
    assert len(served.redis.hget(served.keys("double").job(job_key(job.id)), 0)) < 1024
    assert job.info().error is None
    swept_until(served, "double", lambda: not stored.exists())
    assert [path.read_bytes() for path in added("double")] == [(large() * 2).tobytes()]


def test_small_jobs_and_callers_that_wait_leave_the_store_alone(client, added):
    assert outcome(client.submit("double", {"X": i32([[1]])})).tolist() == [[2]]
    np.testing.assert_array_equal(client.infer("double", {"X": large()})["Y"], large() * 2)
    assert added("double") == []


def test_text_goes_through_the_store(client, added):
    words = np.array([["é" * THRESHOLD, "", "b"]], object)
    assert outcome(client.submit("echo", {"X": words})).tolist() == [[w.encode() for w in words[0]]]
    assert added("echo")


def test_a_cohort_of_small_jobs_gets_a_large_result_each(client, added):
    client.submit_many("grow", [(f"g{n}", {"X": i32([[n]])}) for n in range(20)], job_set="grown")
    results = {each.id: each.response["Y"] for each in client.job_set("grow", "grown").results()}
    assert {name: y.tolist() for name, y in results.items()} == {
        f"g{n}": [[n] * 4096] for n in range(20)
    }
    assert len(added("grow")) == 20


def test_a_repeat_is_told_from_a_clash_wherever_the_bytes_lie(served, client, folder):
    client.submit("double", {"X": large()}, request_id="again")
    client.submit("double", {"X": large()}, request_id="again")
    with pytest.raises(batchline.InvalidRequest, match="exists with other inputs"):
        client.submit("double", {"X": large(1)}, request_id="again")
    client.submit("unregistered", {"X": large()}, request_id="again")
    records = (served.keys(name).job(job_key("again")) for name in ("double", "unregistered"))
    assert len({served.redis.hget(record, "digest") for record in records}) == 1


@pytest.mark.parametrize("name", ["stream", "streamed"])
def test_a_streams_large_and_small_responses_keep_their_order(client, added, name):
    responses = [each["Y"].tolist() for each in client.submit(name, {"X": large()}).stream()]
    assert responses == [large().tolist(), [[1]], large(2).tolist(), [[3]]]
    assert len(added(name)) >= 2


@pytest.mark.parametrize("name", ["sum", "summed"])
def test_a_sequence_keeps_its_order_when_only_some_of_its_requests_are_large(served, folder, name):
    inputs = [large(), i32([[1]]), large(5)]

    async def send():
        async with batchline.AsyncClient(served.url) as client:
            places = [{"sequence_start": True}, {}, {"sequence_end": True}]
            submits = (
                client.submit(name, {"X": x}, sequence_id=name, **place)
                for x, place in zip(inputs, places, strict=True)
            )
            return await (await asyncio.gather(*submits))[-1].result(PATIENCE_S)

    np.testing.assert_array_equal(asyncio.run(send())["Y"], (large() * 2 + 1) * 2 + large(5))


def test_a_coordinator_passes_a_reference_on_unread(served, client, added, gate):
    blocker = client.submit("double", {"X": i32([[1]])}, parameters=gate.parameters)
    gate.entered()
    job = client.submit("twice", {"X": large()})
    eventually(lambda: job.status() == "running", "the coordinator to send the step")
    [stored] = added("twice")
    stored.unlink()
    gate.open()
    with pytest.raises(batchline.Unavailable) as caught:
        outcome(job)
    says(caught, "model 'double'", f"{stored} is missing")
    outcome(blocker)
    np.testing.assert_array_equal(outcome(client.submit("twice", {"X": large()})), large() * 4)
    assert (large() * 4).tobytes() in [path.read_bytes() for path in added("twice")]


def test_the_next_batch_is_fetched_while_this_one_runs(served, client, added, gate, tmp_path):
    client.submit("double", {"X": i32([[1]])}, parameters=gate.parameters)
    pid = gate.entered()
    second = {"gate": str(tmp_path / "second")}
    jobs = client.submit_many(
        "double", [(None, {"X": large(n)}) for n in range(16)], parameters=second
    )
    read_before = bytes_read(pid)
    gate.open()
    eventually((tmp_path / "second.entered").exists, "the first batch to run")
    eventually(lambda: bytes_read(pid) - read_before >= 16 * large().nbytes, "the second's inputs")
    (tmp_path / "second").touch()
    assert [info(job.result(PATIENCE_S), ROWS) for job in jobs] == [8] * 16


def bytes_read(pid):
    return psutil.Process(pid).io_counters().read_chars


def test_a_missing_or_altered_object_fails_its_job_alone(client, added, gate):
    client.submit("double", {"X": i32([[1]])}, parameters=gate.parameters)
    gate.entered()
    jobs = client.submit_many("double", [(None, {"X": large(n)}) for n in range(4)])
    paths = {path.read_bytes(): path for path in added("double")}
    gone, flipped, cut, _ = (paths[large(n).tobytes()] for n in range(4))
    gone.unlink()
    flipped.write_bytes(large(99).tobytes())
    cut.write_bytes(b"short")
    gate.open()
    faults = {gone: "is missing", flipped: "another checksum", cut: "another size"}
    for job, (path, fault) in zip(jobs, faults.items(), strict=False):
        with pytest.raises(batchline.Unavailable) as caught:
            outcome(job)
        says(caught, str(path), fault)
    np.testing.assert_array_equal(outcome(jobs[3]), large(3) * 2)


def test_a_result_whose_object_is_gone_says_which(client, added):
    job = client.submit("grow", {"X": i32([[1]])})
    outcome(job)
    [stored] = added("grow")
    stored.unlink()
    with pytest.raises(batchline.Unavailable, match=f"{stored} is missing"):
        outcome(job)


@pytest.mark.parametrize("lost", [0, 2])
def test_a_stream_ends_at_the_response_whose_object_is_gone(client, added, lost):
    job = client.submit("stream", {"X": large(10)})
    assert len(list(job.stream())) == 4
    for path in added("stream"):
        if path.read_bytes() == large(10 + lost).tobytes():
            path.unlink()
    read = []
    with pytest.raises(batchline.Unavailable, match="is missing"):
        read.extend(response.index for response in job.stream())
    assert read == list(range(lost))


@pytest.mark.parametrize("name", ["stream", "streamed"])
def test_a_stream_fails_if_a_response_cannot_be_stored(served, client, name):
    key = job_key(job_id := os.urandom(4).hex())
    request = Request(key, "job", {"X": from_array(large())}, job_id)
    request.result_store = PayloadStore("file:///elsewhere", THRESHOLD)
    served.redis.xadd(served.keys(name).intake, {"request": wire.encode_request(request)})
    eventually(lambda: served.redis.exists(served.keys(name).job(key)))
    job = client.job(name, job_id)
    with pytest.raises(batchline.BatchlineError, match="is not a payload store"):
        list(job.stream())
    assert job.status() == "failed"


def test_work_waits_for_a_store_that_is_away_but_can_be_ended(served, client, folder, gate):
    client.submit("double", {"X": i32([[1]])}, parameters=gate.parameters)
    gate.entered()
    waiting, cancelled = (client.submit("double", {"X": large(n)}) for n in range(2))
    late = client.submit("double", {"X": large()}, timeout=1)
    finished = client.submit("twice", {"X": i32([[1]])})
    with away(folder):
        growing = client.submit("grow", {"X": i32([[7]])})
        gate.open()
        eventually(lambda: "waiting for the payload store" in served.role.output)
        assert cancelled.cancel()
        with pytest.raises(batchline.DeadlineExceeded):
            outcome(late)
        eventually(lambda: len(queued(served, "double")) == 1, "their entries to be let go")
        assert outcome(finished).tolist() == [[4]]
        assert client.infer("grow", {"X": i32([[1]])})["Y"].size == 4096
        assert (waiting.status(), growing.status()) == ("queued", "running")
    np.testing.assert_array_equal(outcome(waiting), large() * 2)
    assert outcome(growing).tolist() == [[7] * 4096]


def test_a_client_waits_for_a_store_that_is_away(served, client, folder):
    done = client.submit("double", {"X": large()})
    outcome(done)
    with batchline.Client(f"{served.url}&outage_timeout=0.1") as hasty:
        with away(folder):
            with pytest.raises(batchline.Unavailable, match="the payload store is away"):
                hasty.submit("double", {"X": large()}, request_id="refused")
            with pytest.raises(TimeoutError):
                hasty.job("double", done.id).result(0.5)
            items = [("patient", {"X": large()})]
            bulk = threading.Thread(target=hasty.submit_many, args=("double", items))
            bulk.start()
            bulk.join(1)
            assert bulk.is_alive()
        bulk.join()
    np.testing.assert_array_equal(outcome(client.job("double", "patient")), large() * 2)
    with pytest.raises(batchline.NotFound):
        client.job("double", "refused").status()


@pytest.mark.parametrize("name", ["double", "ranked"])
def test_a_store_that_is_away_holds_up_no_request_that_does_without(client, folder, gate, name):
    block(client, gate, name)
    jobs = client.submit_many(name, [(None, {"X": large(n)}) for n in range(40)])
    with away(folder):
        gate.open()
        for _ in range(3):
            assert client.infer(name, {"X": i32([[1]])}, timeout=PATIENCE_S)["Y"].item() == 2
        assert outcome(client.submit(name, {"X": i32([[1]])})).item() == 2
    assert [outcome(job)[0, 0] for job in jobs] == list(range(0, 80, 2))


def ran_in_order(client, gate, log, name, jobs):
    """Queues jobs, each an id, an input and options. Returns the ids in the order that they ran."""
    block(client, gate, name)
    sent = [
        client.submit(name, {"X": x}, request_id=id, parameters=log.parameters, **options)
        for id, x, options in jobs
    ]
    gate.open()
    for job in sent:
        outcome(job)
    return log.ids()


def test_references_keep_their_priority_and_do_not_starve(client, folder, gate, tmp_path):
    jobs = [(f"small{n}", i32([[1]]), {}) for n in range(40)]
    jobs += [("equal", large(), {}), ("urgent", large(), {"priority": 1})]
    ids = ran_in_order(client, gate, CallLog(tmp_path / "log"), "ranked", jobs)
    assert ids.index("urgent") < ids.index("equal") < ids.index("small39")


def test_tenants_take_turns_with_references(client, folder, gate, tmp_path):
    jobs = [(f"a{n}", large(), {"tenant": "a"}) for n in range(40)]
    jobs += [("b", large(), {"tenant": "b"})]
    assert ran_in_order(client, gate, CallLog(tmp_path / "log"), "double", jobs).index("b") < 20


def test_preserve_ordering_holds_among_small_and_large_jobs(client, folder, gate):
    block(client, gate, "ordered")
    items = [(str(n), {"X": i32([[1]]) if n % 3 else large()}) for n in range(12)]
    client.submit_many("ordered", items, job_set="line")
    gate.open()
    assert [each.id for each in client.job_set("ordered", "line").results()] == list(dict(items))


def test_an_operator_cancels_jobs_with_references_too(served, client, folder, gate):
    block(client, gate, "double")
    job = client.submit("double", {"X": large()})
    run_cli("cancel", "double", "--all", "--redis", served.url, cwd=served.directory)
    gate.open()
    assert job.status() == "cancelled"


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ({"store": "{folder}/.."}, "is not a payload store"),
        ({"model": ".."}, "is not a payload's name"),
        ({"id": "../../secret"}, "is not a payload's name"),
        ({"size": 2 * THRESHOLD}, "needs 4096"),
    ],
)
def test_a_reference_can_name_nothing_outside_the_store(served, client, folder, where, words):
    fields = {"store": "{folder}", "model": "double", "id": "0" * 32, "size": THRESHOLD} | where
    fields["store"] = fields["store"].format(folder=f"file://{folder}")
    inputs = {"X": Tensor("INT32", (1, THRESHOLD // 4), StoredData(**fields, checksum=0))}
    key = job_key(name := os.urandom(4).hex())
    entry = {"request": wire.encode_request(Request(key, "job", inputs, name))}
    served.redis.xadd(served.keys("double").intake, entry)
    eventually(lambda: served.redis.exists(served.keys("double").job(key)))
    with pytest.raises(batchline.BatchlineError, match=words):
        outcome(client.job("double", name))


def test_a_gateway_writes_and_reads_the_store(served, added):
    http = Http(served.role)
    x = {"name": "X", "datatype": "INT32", "shape": large().shape, "data": large().tolist()}
    http.post("/v2/models/twice/jobs", {"id": "by-http", "inputs": [x]})
    report = http.get(f"/v2/models/twice/jobs/by-http?wait={PATIENCE_S}").json
    assert report["outputs"][0]["data"] == (large()[0] * 4).tolist()
    assert (large() * 4).tobytes() in [path.read_bytes() for path in added("twice")]


def test_a_backlog_goes_to_a_bucket_while_no_worker_runs(site, s3):
    prefix = s3.prefix()
    site.write(brief=probe(**_BRIEF))
    flags = [*store_flags(prefix), "--lease", 1]
    first = site.worker(*flags).ready()
    eventually(lambda: site.redis.exists(site.keys("brief").store_offer))
    first.stop()
    jobs = site.client.submit_many("brief", [(None, {"X": large(n)}) for n in range(3)])
    assert [each.size for each in Store(prefix).list()] == [large().nbytes] * 3
    site.worker("--lease", 1)  # With no flag it still reads what is there, and offers no more.
    for n, job in enumerate(jobs):
        np.testing.assert_array_equal(outcome(job), large(n) * 2)
    eventually(lambda: not site.redis.exists(site.keys("brief").store_offer))
    swept_until(site, "brief", lambda: not list(Store(prefix).list()))


def test_a_lost_object_does_not_keep_other_jobs_from_being_retried(site, tmp_path):
    site.write(m=probe())
    offer = site.keys("m").store_offer
    first = site.worker(*store_flags(tmp_path / "store"), "--lease", 1).ready()
    eventually(lambda: site.redis.exists(offer))
    lost = site.client.submit("m", {"X": large(RAISE)}, request_id="lost")
    small = site.client.submit("m", {"X": [[RAISE]]})
    eventually(lambda: lost.status() == small.status() == "failed")
    first.stop()
    site.worker("--lease", 1)
    eventually(lambda: not site.redis.exists(offer))
    for path in objects_in(tmp_path / "store"):
        path.unlink()
    done = run_cli("jobs", "retry", "m", "--all", "--redis", site.url, cwd=site.directory)
    says(done.stdout + done.stderr, "retried 1", "'lost' cannot be retried", "is missing")


def test_a_worker_does_not_start_with_a_store_that_refuses_it(site, s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    site.write(brief=probe())
    worker = site.worker(*store_flags(prefix := s3.prefix()))
    assert worker.wait() == 1
    says(worker.output, "--payload-store", prefix, "check the credentials")


def test_an_input_past_the_limit_is_refused(client, folder, monkeypatch):
    monkeypatch.setattr(payloads, "MAX_STORED_BYTES", 2 * THRESHOLD)
    with pytest.raises(batchline.InvalidRequest, match="input 'X' has 32768 bytes but the limit"):
        client.submit("double", {"X": large()})
