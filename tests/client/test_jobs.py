import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import batchline
from batchline.broker.queue import routing
from support import eventually
from support.models import i32, model, native, tensor
from support.probe import CALL, RAISE, info, probe

MODELS = {"m": probe(dynamic_batching={}), "brief": probe(batchline={"result_ttl_seconds": 1})}


def test_a_job_is_found_by_its_id_and_waiting_cancels_nothing(served, gate):
    client = served.client
    running = client.submit("m", {"X": [[1]]}, parameters=gate.parameters)
    gate.entered()
    client.submit("m", {"X": [[2]]}, request_id="doc 17/{é}")
    with batchline.Client(served.url) as other:
        job = other.job("m", "doc 17/{é}")
        assert (running.status(), job.status()) == ("running", "queued")
        with pytest.raises(TimeoutError, match="still queued"):
            job.result(timeout=0.05)
        gate.open()
        assert (job.result()["Y"].item(), job.status()) == (4, "succeeded")
        assert job.result(timeout=0).id == "doc 17/{é}"


def test_repeating_an_id_returns_the_job_and_other_inputs_are_refused(client):
    first = client.submit("m", {"X": [[1]]}, request_id="again").result()
    second = client.submit("m", {"X": i32([[1]])}, request_id="again").result()
    assert info(first, CALL) == info(second, CALL)
    with pytest.raises(batchline.InvalidRequest, match=r"'again' exists with other inputs"):
        client.submit("m", {"X": [[2]]}, request_id="again")


def test_a_failed_job_keeps_its_error(client):
    job = client.submit("m", {"X": [[RAISE]]})
    for _ in range(2):
        with pytest.raises(batchline.ModelError, match="blew up"):
            job.result()
    assert job.status() == "failed"


def test_a_cancelled_job_never_runs(served, gate, tmp_path):
    client, log = served.client, tmp_path / "calls"
    blocker = client.submit("m", {"X": [[0]]}, parameters=gate.parameters)
    gate.entered()
    job = client.submit("m", {"X": [[1]]}, parameters={"log": str(log)})
    assert (job.cancel(), job.cancel(), blocker.cancel()) == (True, False, True)
    gate.open()
    client.infer("m", {"X": [[1]]})
    assert (job.status(), blocker.status(), log.exists()) == ("cancelled", "cancelled", False)
    with pytest.raises(batchline.Cancelled):
        blocker.result()
    assert not served.redis.exists(served.keys("m").load)


def test_a_job_that_never_was_or_has_expired_is_not_found(served):
    job = served.client.submit("brief", {"X": [[1]]})
    eventually(lambda: not served.redis.keys(served.keys("brief").job("*")))
    for gone in (job, served.client.job("m", "never")):
        with pytest.raises(batchline.NotFound, match="never submitted, or has expired"):
            gone.result()


def test_a_model_that_nobody_has_seen_yet_accepts_jobs(site):
    inputs = {"X": [[0.5, 1]], "TEXT": ["a"]}
    job = site.client.submit("later", inputs, request_id="early")
    misfit = site.client.submit("later", {"X": [["a"]], "TEXT": ["a"]})
    with pytest.raises(batchline.NotFound):
        site.client.infer("later", inputs)
    config = model(
        [tensor("X", [2], "FP32"), tensor("TEXT", [1], "BYTES")], [tensor("Y", [2], "FP32")]
    )
    site.write(later=(config, native('return {"Y": inputs["X"] * 2}')))
    site.worker().ready()
    assert job.result()["Y"].tolist() == [[1, 2]]
    assert site.client.submit("later", inputs, request_id="early").status() == "succeeded"
    with pytest.raises(batchline.InvalidRequest, match="input 'X' holds b'a'"):
        misfit.result()


def test_submit_many_reads_on_the_callers_thread_and_holds_nothing_back(client):
    caller = threading.current_thread()

    def is_stored(request_id):
        try:
            return client.job("m", request_id).status()
        except batchline.NotFound:
            return None

    def items():
        buffer = i32([[0]])
        for n in range(3):
            assert threading.current_thread() is caller
            buffer[:] = n
            yield f"lazy-{n}", {"X": buffer}
            eventually(lambda n=n: is_stored(f"lazy-{n}"))

    assert [job.result()["Y"].item() for job in client.submit_many("m", items())] == [0, 2, 4]


def test_submit_many_names_a_bad_item_and_has_stored_those_before_it(client):
    items = [("fine", {"X": [[1]]}), ("wrong", {"X": [["a"]]}), ("after", {"X": [[1]]})]
    with pytest.raises(batchline.InvalidRequest, match=r"item 1 \('wrong'\).*input 'X'"):
        client.submit_many("m", items)
    assert client.job("m", "fine").result()["Y"].item() == 2
    with pytest.raises(batchline.NotFound):
        client.job("m", "after").status()


def test_a_full_queue_refuses_submit_and_makes_submit_many_wait(served, gate, monkeypatch):
    client, read = served.client, []
    monkeypatch.setattr(routing, "MAX_QUEUED_REQUESTS", 100)
    client.submit("m", {"X": [[0]]}, parameters=gate.parameters)
    gate.entered()
    with ThreadPoolExecutor() as pool:
        items = ((read.append(n), {"X": [[n]]}) for n in range(600))
        bulk = pool.submit(client.submit_many, "m", items)
        try:
            eventually(lambda: served.redis.xlen(served.keys("m").intake) == 100)
            with pytest.raises(batchline.Overloaded, match="model 'm': the queue is full"):
                client.submit("m", {"X": [[1]]})
            assert len(read) < 600
        finally:
            gate.open()
        assert [job.result()["Y"].item() for job in bulk.result()] == list(range(0, 1200, 2))


def test_the_async_client_takes_an_async_iterable(served):
    async def items():
        for n in range(600):
            yield None, {"X": [[n]]}

    async def main():
        async with batchline.AsyncClient(served.url) as client:
            jobs = await client.submit_many("m", items(), outputs=["Y"])
            return [(await client.job("m", job.id).result())["Y"].item() for job in jobs]

    assert asyncio.run(main()) == list(range(0, 1200, 2))


def test_jobs_for_a_misspelt_model_leave_redis_though_nobody_asks_for_them(site):
    site.coordinator("--lease", 1).ready()
    site.client.submit("typo", {"X": [[1]]}, timeout=0.1)
    everything = site.keys("typo").load.replace("load", "*")
    eventually(lambda: -1 not in map(site.redis.ttl, site.redis.keys(everything)))


def test_a_cancelled_job_that_has_expired_does_not_come_back(served, gate):
    job = served.client.submit("brief", {"X": [[1]]}, parameters=gate.parameters)
    gate.entered()
    assert job.cancel()
    eventually(lambda: not served.redis.keys(served.keys("brief").job("*")))
    gate.open()
    served.client.infer("brief", {"X": [[1]]})
    with pytest.raises(batchline.NotFound):
        job.status()


def test_jobs_for_an_unknown_model_are_warned_of_once(served, caplog):
    with batchline.Client(served.url) as client:
        for name in ("brief", "breif", "breif"):
            client.submit(name, {"X": [[1]]}).cancel()
    [warning] = caplog.messages
    assert "no model 'breif'" in warning
    assert "did you mean 'brief'" in warning


@pytest.mark.parametrize(
    "read",
    [
        lambda client, name: client.jobs(name, job_set="none"),
        lambda client, name: client.consume(name, "replies", group="g", idle_timeout=0.3),
    ],
)
def test_reading_nothing_from_a_misspelt_model_warns_once(served, caplog, read):
    with batchline.Client(served.url) as client:
        for name in ("brief", "breif", "breif"):
            assert list(read(client, name)) == []
        for name in ("brief", "breif"):
            client.delete_group(name, "replies", "g")
    [warning] = caplog.messages
    assert "no model 'breif'" in warning
    assert "did you mean 'brief'" in warning


def test_a_job_is_accepted_though_the_warning_cannot_list_the_models(own_redis, caplog):
    server = own_redis()
    server.connection.execute_command("ACL", "SETUSER", "default", "-hkeys")
    with batchline.Client(server.url) as client:
        assert client.submit("absent", {"X": [[1]]}).status() == "queued"
    assert caplog.messages == ["there is no model 'absent' yet, so its jobs will wait"]
