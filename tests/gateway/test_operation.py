"""Gateways as processes: health, several at once, stopping, and who may call them."""

import contextlib
import queue
import signal
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc

from support import PATIENCE_S, eventually, says
from support.gateway import FLAGS, Http, body_of, tls_for_loopback
from support.models import ensemble, model, native, step
from support.probe import RAISE, probe
from support.processes import run_cli

MODELS = {"m": probe(), "e": ensemble(step("m", "X", "Y"))}


def test_health_follows_what_is_alive(own_redis, deploy):
    redis = own_redis()
    site = deploy(redis)
    site.write(**MODELS)
    http = Http(site.gateway().ready())

    def health():
        paths = ("health/live", "health/ready", "models/m/ready", "models/e/ready")
        return [http.get(f"/v2/{path}").status == 200 for path in paths]

    assert health() == [True, False, False, False]
    worker = site.worker("--lease", 1).ready()
    assert health() == [True, False, True, False]
    says(http.get("/v2/health/ready").error, "'e'", "no live coordinator")
    coordinator = site.coordinator("--lease", 1).ready()
    assert health() == [True, True, True, True]

    coordinator.kill()
    worker.kill()  # Now nobody is left to remove them from the registry.
    eventually(lambda: health() == [True, False, False, False])
    says(http.post("/v2/repository/index").json[1]["reason"], "'m'", "no live instance")
    redis.stop()
    says(http.get("/v2/health/ready").error, "cannot use Redis")
    assert http.get("/v2/health/live").status == 200


def test_the_registry_is_read_again_only_once_it_has_changed(own_redis, deploy):
    site = deploy(own_redis())
    site.write(m=probe())
    worker = site.worker("--lease", 1).ready()
    http = Http(site.gateway().ready())

    def reads():
        return site.redis.info("commandstats")["cmdstat_hvals"]["calls"]

    def is_ready():
        return http.get("/v2/models/m/ready").status == 200

    assert is_ready()
    before = reads()
    assert all(is_ready() and http.get("/v2/models/m").json["name"] == "m" for _ in range(50))
    assert reads() - before < 25  # The roles read it too, now and then.

    # With no other member to notice, neither the lapse nor the renewal is recorded as a change.
    worker.signal_all(signal.SIGSTOP)
    eventually(lambda: not is_ready())
    worker.signal_all(signal.SIGCONT)
    eventually(is_ready)


def test_a_job_outlives_its_gateway_and_a_stopping_gateway_answers_what_it_has(site, gate):
    site.serve(**MODELS)
    first, second = site.gateway(), site.gateway()
    old, new = Http(first.ready()), Http(second.ready())
    place = old.post("/v2/models/e/jobs", body_of([4], parameters=gate.parameters)).headers[
        "Location"
    ]
    gate.entered()
    first.kill()

    with (
        ThreadPoolExecutor() as pool,
        grpc.insecure_channel(second.listens("grpc")) as channel,
        new.begin("GET", f"{place}/events") as watcher,
    ):
        events = watcher.getresponse()
        waiting = pool.submit(new.infer, "m", body_of([5]))
        eventually(lambda: site.redis.xlen(site.keys("m").intake))
        requests = queue.Queue()
        requests.put(pb.ModelInferRequest(model_name="none"))
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        idle = stub.ModelStreamInfer(iter(requests.get, None))
        assert next(idle).error_message
        health = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        assert next(health) == b"\x08\x01"
        x = {"name": "X", "datatype": "INT32", "shape": [1, 1], "contents": {"int_contents": [6]}}
        call = stub.ModelInfer.future(pb.ModelInferRequest(model_name="m", inputs=[x]))
        eventually(lambda: int(site.redis.hget(site.keys("m").load, "requests")) == 2)
        second.process.terminate()
        assert next(health) == b"\x08\x02"
        with pytest.raises(grpc.RpcError, match="gateway is stopping"):
            next(idle)
        requests.put(None)
        assert events.read() == b""  # With no `end`, so its client knows to resume.
        gate.open()
        assert waiting.result().output() == [10]
        assert call.result().raw_output_contents[0] == b"\x0c\0\0\0"
    assert second.wait() == 0
    assert Http(site.gateway().ready()).get(f"{place}?wait=30").output() == [8]


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_a_stopping_gateway_waits_for_a_slow_reader_of_a_large_answer(site, tmp_path, tls):
    flags, trust = tls_for_loopback(tmp_path) if tls else ([], None)
    site.write(m=(model(), native('return {"Y": np.zeros((1, 2**23), np.int32)}')))
    site.worker().ready()
    gateway = site.gateway(*flags).ready()
    body = body_of([1], parameters={"binary_data_output": True})
    with Http(gateway, tls=trust).begin("POST", "/v2/models/m/infer", body) as connection:
        response = connection.getresponse()
        gateway.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            gateway.process.wait(1)
        assert response.read().endswith(bytes(2**25))
    assert gateway.wait() == 0


def test_serve_restarts_its_gateway_on_the_same_ports_and_stops_with_nothing_in_flight(site):
    server = site.serve(*FLAGS, **MODELS)
    http = Http(server)
    [gateway] = [p for p in server.family() if "gateway" in p.cmdline()]
    gateway.kill()

    def answers():
        try:
            return http.infer("e", body_of([3])).output() == [6]
        except ConnectionError:
            return False

    eventually(answers)
    assert [http.infer("e", body_of([RAISE])).status for _ in range(20)] == [500] * 20
    assert server.stop() == 0
    says(server.output, "draining 0 requests")
    assert "not drained" not in server.output


def test_a_gateway_restarts_with_a_secret_that_was_replaced_by_changing_a_link(site, tmp_path):
    old, new, link = (tmp_path / name for name in ("old", "new", "token"))
    old.write_text("former")
    new.write_text("latter")
    link.symlink_to(old)
    server = site.serve(*FLAGS, f"--token-file={link}", **MODELS)
    (tmp_path / "next").symlink_to(new)
    (tmp_path / "next").replace(link)
    old.unlink()
    [gateway] = [p for p in server.family() if "gateway" in p.cmdline()]
    gateway.kill()

    def takes_the_new_token():
        with contextlib.suppress(ConnectionError):
            return Http(server).get("/v2", {"Authorization": "Bearer latter"}).status == 200

    eventually(takes_the_new_token)


def test_tls_and_a_token_guard_every_port(site, tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    issued.private_key_pem.write_to_path(tmp_path / "key")
    (tmp_path / "token").write_text("\ufeffs3cret\r\n")
    server = site.serve(*FLAGS, "--tls-cert=cert", "--tls-key=key", "--token-file=token", **MODELS)
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    https, metrics = Http(server, tls=trust), Http(server, "metrics", trust)
    right = {"Authorization": "Bearer s3cret"}

    assert https.infer("m", body_of([1]), right).output() == [2]
    assert b"nv_inference_count" in metrics.get("/metrics", right).body
    assert https.get("/v2/health/ready").status == 200
    for wrong in ("", "s3cret", "Bearer s3cre", "Basic s3cret", "Bearer s3cr\xe9t"):
        headers = {"Authorization": wrong} if wrong else {}
        assert https.infer("m", body_of([1]), headers).status == 401
        assert https.get("/v2/models/m/config", headers).status == 401
        assert metrics.get("/metrics", headers).status == 401
    with pytest.raises(ConnectionError):
        Http(server).get("/v2/health/live")

    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    with grpc.secure_channel(server.listens("grpc"), credentials) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        request = pb.ModelReadyRequest(name="m")
        assert stub.ServerLive(pb.ServerLiveRequest(), timeout=PATIENCE_S).live
        assert stub.ModelReady(request, metadata=[("authorization", "Bearer s3cret")]).ready
        for call in (
            lambda: stub.ModelReady(request),
            lambda: next(stub.ModelStreamInfer(iter([]))),
        ):
            with pytest.raises(grpc.RpcError) as caught:
                call()
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert "s3cret" not in server.output + repr([p.cmdline() for p in server.family()])

    with https.begin("GET", "/v2/health/live") as resting:  # It will not answer TLS's farewell.
        resting.getresponse().read()
        assert server.stop() == 0
    assert "not drained" not in server.output


def test_a_gateway_explains_why_it_cannot_start(site, redis_server, tmp_path):
    (tmp_path / "junk").write_text(" \n")
    for flags, words in (
        (["--http-port", redis_server.port], "--http-port"),
        (["--grpc-port", redis_server.port], "--grpc-port"),
        (["--tls-cert=junk", "--tls-key=junk"], "PEM"),
        (["--token-file=junk"], "one line"),
    ):
        result = run_cli("gateway", "--redis", site.url, *flags, cwd=tmp_path)
        assert result.returncode == 1
        says(result.stderr, words)
        assert "Traceback" not in result.stderr


def test_a_coordinator_that_workers_cannot_reach_says_so_and_leaves_its_work_to_another(site):
    site.write(**MODELS)
    stranded = site.coordinator("--lease", 1, "--advertise", "127.0.0.2").ready()
    next(site.scratch.glob("*/steps")).unlink()  # As if it were on another machine.
    http = Http(site.gateway().ready())
    jobs = site.client.submit_many("e", [(None, {"X": [[n]]}) for n in range(5)])
    site.worker().ready()
    eventually(lambda: "--advertise" in stranded.output)
    eventually(lambda: http.get("/v2/models/e/ready").status == 400)
    site.coordinator().ready()
    assert [job.result()["Y"].item() for job in jobs] == [0, 2, 4, 6, 8]
    assert [http.infer("e", body_of([n])).output() for n in range(5)] == [[0], [2], [4], [6], [8]]
    assert http.get("/v2/models/e/ready").status == 200
