import asyncio
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import batchline
from batchline.core import wire
from support import eventually, says
from support.models import model, tensor
from support.probe import probe
from support.processes import free_port

MODELS = {"m": probe(dynamic_batching={})}


def test_a_response_is_a_mapping_of_arrays(client):
    response = client.infer("m", {"X": [[1, 2]]}, request_id="é/{x}")
    assert (list(response), response.id, response.index) == (["Y", "INFO"], "é/{x}", 0)
    assert (response["Y"].dtype, response["Y"].tolist()) == (np.int32, [[2, 4]])
    assert response.cost.compute_seconds > 0
    with pytest.raises(KeyError, match="did you mean 'Y'"):
        response["y"]


def test_threads_share_a_client_and_may_reuse_ids(client):
    def call(n):
        return client.infer("m", {"X": [[n]]}, request_id="same")["Y"].item()

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(call, range(400))) == list(range(0, 800, 2))


def test_thousands_of_concurrent_calls_share_a_few_connections_and_leave_no_keys(served):
    def connections():
        return served.redis.info("stats")["total_connections_received"]

    async def main():
        async with batchline.AsyncClient(served.url) as client:
            responses = await asyncio.gather(
                *(client.infer("m", {"X": [[n]]}) for n in range(3000))
            )
            jobs = await asyncio.gather(*(client.submit("m", {"X": [[n]]}) for n in range(1000)))
            responses += await asyncio.gather(*(job.result() for job in jobs))
        return [response["Y"].item() // 2 for response in responses]

    before, inboxes = connections(), served.redis.keys(served.keys("m").inbox("*"))
    assert asyncio.run(main()) == [*range(3000), *range(1000)]
    assert connections() - before < 12
    assert set(served.redis.keys(served.keys("m").inbox("*"))) <= set(inboxes)


def test_an_inbox_is_trimmed_as_it_is_read(served):
    for n in range(20):
        served.client.infer("m", {"X": [[n]]})
    [inbox] = served.redis.keys(served.keys("m").inbox("*"))
    eventually(lambda: served.redis.xlen(inbox) == 0)


@pytest.mark.parametrize("method", ["infer", "submit"])
@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        ({"x": [[1]]}, {}, ["'x'", "did you mean 'X'"]),
        ({"X": np.ones((1, 1))}, {}, ["'X' is FP64"]),
        ({"X": [[2**31]]}, {}, ["'X' holds 2147483648"]),
        ({"X": [1]}, {}, ["'X' has shape [1]"]),
        ({"X": [[1]] * 9}, {}, ["'X' has 9 rows"]),
        ({1: [[1]]}, {}, ["input 1"]),
        ([[1]], {}, ["inputs must map"]),
        ({"X": [[1]]}, {"outputs": ["Z"]}, ["no output 'Z'"]),
        ({"X": [[1]]}, {"outputs": "Y"}, ["outputs must be a list"]),
        ({"X": [[1]]}, {"timeout": -1}, ["timeout"]),
        ({"X": [[1]]}, {"request_id": 5}, ["id must be a string"]),
        ({"X": [[1]]}, {"parameters": {"p": None}}, ["parameter 'p'"]),
    ],
)
def test_a_mistake_fails_at_once_and_names_its_cause(client, method, inputs, options, words):
    with pytest.raises(batchline.InvalidRequest) as caught:
        getattr(client, method)("m", inputs, **options)
    says(caught, "model 'm'", *words)


def test_a_request_that_redis_would_choke_on_is_refused(client, monkeypatch):
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 1000)
    with pytest.raises(batchline.InvalidRequest, match=r"limit is 1000.*'X'"):
        client.infer("m", {"X": [[0] * 300]})


def test_a_large_tensor_goes_there_and_back(client):
    x = np.arange(8 * 2**20, dtype=np.int32).reshape(2, -1)
    assert np.array_equal(client.infer("m", {"X": x})["Y"], x * 2)


def test_unknown_names_are_explained(client):
    with pytest.raises(batchline.NotFound, match="no model 'M'; did you mean 'm'"):
        client.infer("M", {})
    with pytest.raises(batchline.InvalidRequest, match="not a model's name"):
        client.infer("m}:queue", {})
    with pytest.raises(TypeError, match="did you mean 'timeout'"):
        client.infer("m", {"X": [[1]]}, timout=1)


def test_a_request_past_its_deadline_is_reported_and_never_runs(client, gate, tmp_path):
    log = {"log": str(tmp_path / "calls")}
    client.submit("m", {"X": [[0]]}, parameters=gate.parameters)
    gate.entered()
    with pytest.raises(batchline.DeadlineExceeded):
        client.infer("m", {"X": [[1]]}, timeout=0.1, request_id="late", parameters=log)
    with pytest.raises(batchline.DeadlineExceeded):
        client.submit("m", {"X": [[1]]}, timeout=0.2, parameters=log).result()
    gate.open()
    client.infer("m", {"X": [[1]]}, request_id="next", parameters=log)
    assert (tmp_path / "calls").read_text().split() == ["next"]


def test_closing_ends_the_calls_that_wait(served, gate):
    client = batchline.Client(served.url)
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(client.infer, "m", {"X": [[0]]}, parameters=gate.parameters)]
        gate.entered()
        calls.append(pool.submit(client.submit("m", {"X": [[1]]}).result))
        client.close()
        calls.append(pool.submit(client.infer, "m", {"X": [[0]]}))
        assert [type(call.exception()) for call in calls] == [batchline.Unavailable] * 3


def test_a_client_follows_a_change_of_configuration(site):
    site.write(m=model())
    worker = site.worker().ready()
    site.client.infer("m", {"X": [[1]]})
    worker.stop()
    site.write(m=model([tensor("X", data_type="FP32")], [tensor("Y", data_type="FP32")]))
    site.worker().ready()
    assert site.client.infer("m", {"X": [[0.25]]})["Y"].item() == 0.5


def test_an_absent_redis_is_unavailable_and_its_password_is_not_shown():
    with (
        batchline.Client(f"redis://user:hunter2@127.0.0.1:{free_port()}") as client,
        pytest.raises(batchline.Unavailable, match=r"redis://127\.0\.0\.1") as caught,
    ):
        client.infer("m", {})
    assert "hunter2" not in str(caught.value)


def test_the_url_comes_from_the_environment_or_is_asked_for(served, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHLINE_URL", served.url)
    with batchline.Client() as client:
        assert client.infer("m", {"X": [[1]]})["Y"].item() == 2
    monkeypatch.setenv("BATCHLINE_URL", f"{served.url}-other")  # Another namespace.
    monkeypatch.setenv("BATCHLINE_REDIS", served.url)
    with batchline.Client() as client:
        assert client.infer("m", {"X": [[1]]})["Y"].item() == 2
    monkeypatch.delenv("BATCHLINE_REDIS")
    monkeypatch.delenv("BATCHLINE_URL")
    with pytest.raises(batchline.Unavailable, match="BATCHLINE_URL"):
        batchline.Client()
    with pytest.raises(ValueError, match="redis://host"):
        batchline.Client("localhost:6379")
    with pytest.raises(ValueError, match="did you mean 'namespace'"):
        batchline.Client("redis://localhost?namespce=x")


def test_importing_the_package_is_light():
    heavy = "{'zmq', 'grpc', 'google', 'yaml', 'click', 'ml_dtypes', 'tritonclient'}"
    code = f"import batchline, sys; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "set()\n"


def test_the_deadline_holds_while_redis_is_stalled(own_redis):
    server = own_redis()
    with batchline.Client(server.url) as client:
        server.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(batchline.DeadlineExceeded):
                client.infer("m", {"X": [[1]]}, timeout=0.1)
        finally:
            server.process.send_signal(signal.SIGCONT)
