"""More idle connections than a role may have open files."""

import contextlib
import socket
import sys

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from support import PATIENCE_S, eventually
from support.gateway import Http, body_of, tls_for_loopback
from support.models import model

MODELS = {"m": model()}
FILES, CROWD = 128, 160
FULL, RECOVERED = f"all {FILES} open files are in use", "new connections are taken again"


def start(served, role, *flags, hard=FILES, silence_s=PATIENCE_S * 2):
    """A role with few open files, and its own patience with a connection that is silent."""
    code = f"""
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, ({FILES}, {hard}))
import batchline.processes.open_files as files
files.MAX_SILENCE_S, files._CHECK_S = {silence_s}, 0.02
import batchline.__main__
"""
    command = [sys.executable, "-P", "-c", code]
    return served.start(role, "--redis", served.url, *flags, command=command).ready()


@contextlib.contextmanager
def idle(role, protocol, count=CROWD):
    place = tuple(role.listens(protocol).split(":"))
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(socket.create_connection(place, PATIENCE_S)) for _ in range(count)
        ]


def await_hang_up(connection):
    """Raises `TimeoutError` if the other end keeps it."""
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass


def test_a_gateway_uses_its_hard_limit_and_can_stop_with_idle_connections(served):
    gateway = start(served, "gateway", hard=FILES * 8)
    with idle(gateway, "http"), idle(gateway, "metrics"):
        with idle(gateway, "grpc"):  # gRPC's own stop waits for these to time out.
            assert Http(gateway).infer("m", body_of([1])).output() == [2]
            assert Http(gateway, "metrics").get("/metrics").status == 200
        assert gateway.stop() == 0
    assert "open files" not in gateway.output
    assert "not drained" not in gateway.output


def test_at_its_hard_limit_a_gateway_says_so_and_recovers(served):
    gateway = start(served, "gateway")
    with Http(gateway).begin("GET", "/v2/health/live") as earlier:
        earlier.getresponse().read()
        with idle(gateway, "http"):
            eventually(lambda: FULL in gateway.output, "the shortage's line")
            earlier.request("GET", "/v2")
            assert earlier.getresponse().status == 200
    eventually(lambda: gateway.output.endswith(f"{RECOVERED}\n"), "the recovery's line")
    for protocol in ("metrics", "grpc"):
        seen = len(gateway.output)
        with idle(gateway, protocol):
            eventually(lambda seen=seen: FULL in gateway.output[seen:], "the shortage's line")
        eventually(lambda: gateway.output.endswith(f"{RECOVERED}\n"), "the recovery's line")
    with grpc.insecure_channel(gateway.listens("grpc")) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert stub.ServerLive(service_pb2.ServerLiveRequest(), timeout=PATIENCE_S).live
    assert Http(gateway).infer("m", body_of([1])).output() == [2]
    assert Http(gateway, "metrics").get("/metrics").status == 200


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_each_port_closes_a_connection_that_sends_nothing_but_keeps_a_used_one(
    served, tmp_path, tls
):
    flags, trust = tls_for_loopback(tmp_path) if tls else ([], None)
    gateway = start(served, "gateway", *flags, silence_s=1.5)
    with Http(gateway, tls=trust).begin("GET", "/v2/health/live") as used:
        used.getresponse().read()
        with (
            idle(gateway, "http", 1) as first,
            idle(gateway, "grpc", 1) as second,
            idle(gateway, "metrics", 1) as third,
        ):
            for connection in first + second + third:
                await_hang_up(connection)
        used.request("GET", "/v2/health/live")
        assert used.getresponse().status == 200


def test_idle_connections_to_a_metrics_port_leave_its_role_the_files_that_it_needs(served):
    coordinator = start(served, "coordinator")
    with idle(coordinator, "metrics") as connections:
        assert Http(coordinator, "metrics").get("/metrics").status == 200
        await_hang_up(connections[0])
    assert coordinator.output.count("closing the metrics port's idle connections") == 1
