"""Clients that we did not write, against a gateway of two processes with Triton's extensions."""

import asyncio
import contextlib
import json
import os
import socket

import numpy as np
import pytest
import requests
import tritonclient.grpc
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
import tritonclient.utils.shared_memory as shm
from tritonclient.utils import InferenceServerException

from support import PATIENCE_S, eventually, says
from support.deployments import output_of
from support.gateway import Http, body_of
from support.models import model, native
from support.probe import probe
from support.processes import is_gone, run_cli
from support.streams import counter

FLAGS = ["--gateway=1", "--processes=2", "--allow-client-shm=true"]
FLAGS += ["--http-header-forward-pattern=^x-tenant"]
MIRROR = 'requests[0].response_parameters.update(requests[0].parameters)\nreturn {"Y": inputs["X"]}'
MODELS = {"m": probe(), "count": counter("generator"), "mirror": (model(), native(MIRROR))}
#: With this many connections, the chance that one of two processes gets none is two in a billion.
CROWD = 30
X = np.arange(2000, dtype=np.int32).reshape(1, -1)


@pytest.fixture
def http(served):
    return Http(served.role)


@pytest.fixture
def client(http):
    with triton.InferenceServerClient(http.address) as client:
        yield client


def inputs(module=triton, **options):
    return [module.InferInput("X", list(X.shape), "INT32").set_data_from_numpy(X, **options)]


def serving(role):
    """The processes that take the connections."""
    return [p for p in role.family() if "gateway" in p.cmdline() and not p.children()]


@pytest.mark.parametrize("coding", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_tritonclient(client, http, coding, binary):
    options = {
        "outputs": [triton.InferRequestedOutput("Y", binary_data=binary)],
        "request_id": "caf\xe9",
        "request_compression_algorithm": coding,
        "response_compression_algorithm": coding,
    }

    async def from_asyncio():
        async with triton_aio.InferenceServerClient(http.address) as other:
            assert await other.is_model_ready("m")
            calls = (other.infer("m", inputs(binary_data=binary), **options) for _ in range(3))
            return await asyncio.gather(*calls)

    results = [
        client.infer("m", inputs(binary_data=binary), **options),
        *asyncio.run(from_asyncio()),
    ]
    for result in results:
        assert result.get_response()["id"] == "caf\xe9"
        assert np.array_equal(result.as_numpy("Y"), X * 2)


def test_requests(http):
    base = f"http://{http.address}/v2/models"
    with requests.Session() as session:
        session.trust_env = False
        for data in ([1], X.ravel().tolist()):
            answer = session.post(f"{base}/m/infer", json=body_of(data)).json()
            assert answer["outputs"][0]["data"] == [value * 2 for value in data]
        assert session.head(f"{base}/m").status_code == 200
        pieces = iter([b'{"X": ', b"[5, 3]}"])
        with session.post(f"{base}/count/generate_stream", data=pieces, stream=True) as events:
            lines = [json.loads(line[5:]) for line in events.iter_lines() if line]
        assert [line["Y"] for line in lines] == [5, 6, 7]


@pytest.mark.parametrize(
    "options",
    [
        ["--http1.0"],
        ["--http2"],
        ["--http2", "--header", "Transfer-Encoding: chunked"],
        ["--header", "Expect: 100-continue", "--expect100-timeout", 2 * PATIENCE_S],
        ["--compressed"],
    ],
    ids=["HTTP/1.0", "h2c", "h2c in chunks", "expect", "compressed"],
)
def test_curl(http, options):
    url, body = f"http://{http.address}/v2/models/m/generate", json.dumps({"X": X.tolist()})
    flags = ["--disable", "--silent", "--show-error", "--fail", "--write-out", r"\n", *options]
    shown = output_of("curl", *flags, "--data", body, url, url, f"{url}_stream")
    answers = [json.loads(line.removeprefix("data: ")) for line in shown.splitlines() if line]
    assert [answer["Y"] for answer in answers] == [(X[0] * 2).tolist()] * 3


def test_headers_that_match_reach_the_model_as_parameters(http):
    headers = {"X-Tenant": "blue", "X-Other": "no"}
    body = body_of([1], parameters={"X-Tenant": "red", "own": 1})
    expected = {"X-Tenant": "blue", "own": 1}
    assert http.infer("mirror", body, headers).json["parameters"] == expected
    assert http.infer("mirror", body).json["parameters"] == {"X-Tenant": "red", "own": 1}
    assert http.post("/v2/models/mirror/generate", {"X": [1]}, headers).json["X-Tenant"] == "blue"
    place = http.post("/v2/models/mirror/jobs", body, headers).headers["Location"]
    assert http.get(f"{place}?wait=30").json["parameters"] == expected


@pytest.fixture
def region(client):
    """`X`, and then room for as much again, registered as "r"."""
    key = f"/batchline-test-{os.urandom(6).hex()}"
    memory = shm.create_shared_memory_region("r", key, 2 * X.nbytes)
    try:
        shm.set_shared_memory_region(memory, [X])
        client.register_system_shared_memory("r", key, 2 * X.nbytes)
        yield memory
        client.unregister_system_shared_memory()
    finally:
        shm.destroy_shared_memory_region(memory)


def in_region(offset=0, **more):
    return {
        "shared_memory_region": "r",
        "shared_memory_byte_size": X.nbytes,
        "shared_memory_offset": offset,
        **more,
    }


def shared_input(parameters):
    return {"name": "X", "datatype": "INT32", "shape": X.shape, "parameters": parameters}


def test_tensors_stay_in_a_region_that_every_process_knows(client, http, region):
    client.unregister_cuda_shared_memory()
    assert client.get_cuda_shared_memory_status() == []
    x = triton.InferInput("X", list(X.shape), "INT32").set_shared_memory("r", X.nbytes)
    y = triton.InferRequestedOutput("Y")
    y.set_shared_memory("r", X.nbytes, X.nbytes)
    result = client.infer("m", [x], outputs=[y, triton.InferRequestedOutput("INFO")])
    assert result.get_output("Y") == {"name": "Y", "datatype": "INT32", "shape": list(X.shape)}
    assert result.as_numpy("INFO").shape == (1, 4)
    assert np.array_equal(shm.get_contents_as_numpy(region, np.int32, X.shape, X.nbytes), X * 2)

    for _ in range(CROWD):
        [status] = http.get("/v2/systemsharedmemory/status").json
        assert (status["name"], status["byte_size"]) == ("r", 2 * X.nbytes)
    client.unregister_system_shared_memory("r")
    with pytest.raises(InferenceServerException, match="Unable to find"):
        client.get_system_shared_memory_status("r")


def test_what_a_region_cannot_do_is_refused(http, region):
    for parameters, words in (
        (in_region(X.nbytes + 1), "do not fit"),
        (in_region(binary_data_size=0), "data of its own"),
    ):
        says(http.infer("m", {"inputs": [shared_input(parameters)]}).error, words)
    job = body_of([1], outputs=[{"name": "Y", "parameters": in_region()}])
    says(http.post("/v2/models/m/jobs", job).error, "outlives its gateway")
    says(http.post("/v2/systemsharedmemory/region/s/register", {}).error, "its key must be")


def test_the_processes_share_each_port_but_no_other_gateway_can(served, http, tmp_path):
    for protocol in ("http", "grpc"):
        host, port = served.role.listens(protocol).split(":")
        with contextlib.ExitStack() as stack:
            crowd = [
                stack.enter_context(socket.create_connection((host, port))) for _ in range(CROWD)
            ]
            ours = {connection.getsockname() for connection in crowd}

            def takers(ours=ours):
                held = [{c.raddr for c in p.net_connections()} for p in serving(served.role)]
                return sum(bool(ours & peers) for peers in held)

            eventually(lambda: takers() == 2)
    flags = ["--redis", served.url, "--processes=2", f"--grpc-port={port}"]
    says(run_cli("gateway", *flags, cwd=tmp_path).stderr, "in use", "--grpc-port")


def test_the_metrics_port_always_has_the_fleets_counters(served):
    for _ in range(CROWD):
        assert b"batchline_serves_counters 1" in Http(served.role, "metrics").get("/metrics").body


def test_connections_wait_for_a_process_that_died_and_a_stop_answers_what_has_begun(served, gate):
    gateway = served.gateway("--processes=2").ready()
    http, [victim, _] = Http(gateway), serving(gateway)
    victim.kill()
    eventually(lambda: is_gone(victim))
    assert [http.infer("m", body_of([n])).output()[0] for n in range(CROWD)] == [*range(0, 60, 2)]
    says(gateway.output, "was killed by signal 9", "restarting")
    with tritonclient.grpc.InferenceServerClient(gateway.listens("grpc")) as client:
        assert np.array_equal(client.infer("m", inputs(tritonclient.grpc)).as_numpy("Y"), X * 2)

    def is_refused():
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", int(http.address.split(":")[1])))

    family = gateway.family()
    with http.begin("POST", "/v2/models/m/infer", body_of([4], parameters=gate.parameters)) as call:
        gate.entered()
        gateway.process.terminate()
        eventually(lambda: all(is_refused() for _ in range(CROWD)))
        gate.open()
        assert json.load(call.getresponse())["outputs"][0]["data"] == [8]
    assert gateway.wait() == 0
    assert all(map(is_gone, family))
    assert "not drained" not in gateway.output
