"""A gateway that is stopping keeps a gRPC stream for the sequences that are under way on it."""

import queue
import socket

import pytest
import tritonclient.grpc as triton

from batchline.gateway.grpc.open_sequences import QUIET_S
from support import PATIENCE_S, eventually, says
from support.models import ensemble, i32, model, native, step

TOTAL = native("""
[request] = requests
time.sleep(request.parameters.get("sleep_ms", 0) / 1000)
request.state["total"] = request.state.get("total", 0) + inputs["X"]
return {"Y": request.state["total"]}
""")
SEQUENCES = {"max_sequence_idle_microseconds": 600_000_000}
MODELS = {
    "m": (model(max_batch_size=1, sequence_batching=SEQUENCES), TOTAL),
    "e": ensemble(step("m", "X", "Y"), max_batch_size=1),
}


class Counter:
    """One sequence, on a stream to a `serve` of its own, each of whose requests adds 1."""

    def __init__(self, site, name, drain_timeout_s):
        self.server = site.serve("--gateway=1", f"--drain-timeout={drain_timeout_s}", **MODELS)
        self._name, self._address = name, self.server.listens("grpc")
        self.endings = queue.Queue()
        self.client = triton.InferenceServerClient(self._address)
        self.client.start_stream(
            lambda result, error: self.endings.put(error or result.as_numpy("Y").item())
        )
        self.total = self.add(sequence_start=True)

    def add(self, **flags):
        x = triton.InferInput("X", (1, 1), "INT32").set_data_from_numpy(i32([[1]]))
        self.client.async_stream_infer(self._name, [x], sequence_id=7, **flags)
        return self.endings.get(timeout=PATIENCE_S)

    def add_until_the_port_is_closed(self):
        def is_closed():
            self.total += 1
            assert self.add() == self.total
            host, port = self._address.split(":")
            with socket.socket() as probe:
                return probe.connect_ex((host, int(port))) != 0

        eventually(is_closed, "the gateway to begin its drain")


@pytest.mark.parametrize("name", MODELS)
def test_a_sequence_is_served_to_its_end(site, name):
    counter = Counter(site, name, drain_timeout_s=600)
    with counter.client:
        counter.server.process.terminate()
        counter.add_until_the_port_is_closed()
        assert counter.add() == counter.total + 1
        assert counter.add(sequence_end=True) == counter.total + 2
        says(counter.endings.get(timeout=PATIENCE_S), "the gateway is stopping")
    assert counter.server.wait() == 0


def test_a_sequence_is_not_quiet_while_its_request_runs(site):
    counter = Counter(site, "m", drain_timeout_s=600)
    with counter.client:
        counter.server.process.terminate()
        counter.add_until_the_port_is_closed()
        counter.add(parameters={"sleep_ms": round(1000 * QUIET_S) + 500})
        assert counter.add(sequence_end=True) == counter.total + 2


def test_a_sequence_that_has_gone_quiet_does_not_keep_its_stream(site):
    counter = Counter(site, "m", drain_timeout_s=600)
    with counter.client:
        counter.server.process.terminate()
        says(counter.endings.get(timeout=PATIENCE_S), "the gateway is stopping")


def test_a_sequence_that_goes_on_for_too_long_is_ended_between_two_requests(site):
    counter = Counter(site, "m", drain_timeout_s=4)
    with counter.client:
        counter.server.process.terminate()
        while True:
            try:
                ending = counter.add()
            except triton.InferenceServerException:  # The stream has ended just before this.
                ending = counter.endings.get(timeout=PATIENCE_S)
            if not isinstance(ending, int):
                break
        says(ending, "the gateway is stopping")
    assert "are cancelled" not in counter.server.output
