"""Large tensors between steps, through real workers and coordinators."""

import contextlib
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import batchline
from support import eventually, says
from support.models import ensemble, model, native, step, tensor, triton
from support.moved import blocks_in_use, bytes_moved, counters
from support.probe import RAISE, probe

LENGTH = 40_000
BYTES = 4 * LENGTH
STREAMS = {"model_transaction_policy": {"decoupled": True}}
NO_SHARING = {"BATCHLINE_SHARED_MEMORY_MB": "0"}

# It spoils its input, and writes every batch into one buffer.
ADD_ONE = native(
    f"""
    x = inputs["X"]
    for request in requests:
        if log := request.parameters.get("runs"):
            with open(log, "a") as file:
                print(os.getpid(), file=file)
    self.buffer = getattr(self, "buffer", np.empty(8 * {LENGTH}, np.int32))
    y = np.add(x, 1, out=self.buffer[: x.size].reshape(x.shape))
    x[...] = 0
    return {{"Y": y}}
    """
)
SUM = triton(
    """
    def execute(self, requests):
        sums = [sum(tensor.as_numpy() for tensor in request.inputs()) for request in requests]
        return [pb.InferenceResponse([pb.Tensor("Y", y)]) for y in sums]
    """
)
# Each way gives X + 1, and then does what must not reach the tensor's readers.
MEDDLER = triton(
    """
    def execute(self, requests):
        return [pb.InferenceResponse([self.answer(request)]) for request in requests]

    def answer(self, request):
        x = request.inputs()[0].as_numpy()
        way = json.loads(request.parameters())["way"]
        if way == "strided":
            return pb.Tensor("Y", np.repeat(x + 1, 2, axis=1)[:, ::2])
        if way == "big-endian":
            return pb.Tensor("Y", (x + 1).astype(">i4"))
        if way == "written afterwards":
            tensor = pb.Tensor("Y", x)
            tensor.as_numpy()[...] += 1
            return tensor
        x += 1
        tensor = pb.Tensor("Y", x)
        x[...] = 0
        if way == "copied":
            import copy
            return copy.deepcopy(tensor)
        if way == "forked":
            done, go = os.pipe()
            if not (child := os.fork()):
                os.read(done, 1)
                spoilers = [pb.Tensor("Y", x) for _ in range(4)]
                os._exit(0)
            tensor = pb.Tensor("Y", tensor.as_numpy())
            os.write(go, b"1")
            os.waitpid(child, 0)
        return tensor
    """
)
COUNT = native(
    'x = inputs["X"]\nfor _ in range(60):\n    x += 1\n    yield {"Y": x}',
    "stream(self, inputs, request)",
)
TOTAL = native(
    """
    state = requests[0].state
    state["total"] = state.get("total", 0) + inputs["X"]
    return {"Y": state["total"]}
    """
)
CHAIN = ensemble(step("add", "X", "a"), step("double", "a", "Y"))
SHAPING = {"pad": {"X": 0}, "trim": {"Y": "X"}, "split_large_requests": True}

MODELS = {
    "add": (model(dynamic_batching={}), ADD_ONE),
    "double": probe(dynamic_batching={}),
    "sum": (model(["X", tensor("Z", optional=True)], response_cache={"enable": True}), SUM),
    "shaped": model(dynamic_batching={}, batchline=SHAPING | {"allowed_batch_sizes": [2]}),
    "meddler": (model(), MEDDLER),
    "count": (model(), COUNT),
    "total": (model(max_batch_size=1, sequence_batching={}), TOTAL),
    "chain": CHAIN,
    "diamond": ensemble(
        step("add", "X", "a"),
        step("add", "a", "b"),
        step("double", "a", "c"),
        step("sum", {"X": "b", "Z": "c"}, "Y"),
    ),
    "echoing": ensemble(step("add", "X", "Y"), outputs=["Y", "X"]),
    "meddled": ensemble(step("meddler", "X", "a"), step("double", "a", "Y")),
    "nested": ensemble(step("chain", "X", "a"), step("chain", "a", "Y")),
    "shaping": ensemble(step("add", "X", "a"), step("shaped", "a", "b"), step("add", "b", "Y")),
    "streamed": ensemble(step("count", "X", "a"), step("chain", "a", "Y"), **STREAMS),
    "stateful": ensemble(step("add", "X", "a"), step("total", "a", "Y"), max_batch_size=1),
}


def sample(seed, rows=1, length=LENGTH):
    return np.random.default_rng(seed).integers(0, 1000, (rows, length), np.int32)


def all_is_freed(*roles):
    eventually(lambda: not blocks_in_use(*roles), "every block to be freed")


@pytest.fixture
def client(served):
    yield served.client
    all_is_freed(served.role)


def test_large_tensors_are_shared_and_small_ones_are_not(served, client):
    with bytes_moved(served, add=2, double=2) as moved:
        for x in (sample(0), sample(0, length=10)):
            assert np.array_equal(client.infer("chain", {"X": x})["Y"], 2 * x + 2)
    assert moved == {"step_bytes:shared": 2 * BYTES, "step_bytes:inline": 2 * 40}


def test_a_large_input_that_is_also_an_output_comes_back_as_it_went(client):
    inputs = {"X": sample(0)}
    for response in (client.infer("echoing", inputs), client.submit("echoing", inputs).result()):
        assert np.array_equal(response["X"], inputs["X"])
        assert np.array_equal(response["Y"], inputs["X"] + 1)


@pytest.mark.parametrize(
    ("name", "times", "plus"), [("diamond", 3, 4), ("nested", 4, 6), ("shaping", 2, 3)]
)
def test_concurrent_requests_are_kept_apart(client, name, times, plus):
    # Some are small, and some repeat, which a cached step answers.
    xs = [sample(n % 30, 1 + n % 3, LENGTH - n % 5 * 9000) for n in range(60)]
    jobs = list(client.submit_many(name, ((None, {"X": x}) for x in xs)))
    for x, job in zip(xs, jobs, strict=True):
        assert np.array_equal(job.result()["Y"], x * times + plus)


@pytest.mark.parametrize(
    "way", ["plain", "strided", "big-endian", "written afterwards", "copied", "forked"]
)
def test_a_triton_tensor_is_a_copy_of_its_own_wherever_it_lies(client, way):
    x = sample(5)
    response = client.infer("meddled", {"X": x}, parameters={"way": way})
    assert np.array_equal(response["Y"], 2 * x + 2)


def test_a_stream_keeps_each_response_apart(client):
    x = sample(1)
    with client.stream("streamed", {"X": x}) as responses:
        ys = [response["Y"] for response in responses]
    assert np.array_equal(ys, [(x + n) * 2 + 4 for n in range(60)])


def test_a_stateful_step_gets_the_bytes_through_redis(client):
    x = sample(2)
    client.infer("stateful", {"X": x}, sequence_id=1, sequence_start=True)
    response = client.infer("stateful", {"X": x}, sequence_id=1, sequence_end=True)
    assert np.array_equal(response["Y"], 2 * x + 2)


@pytest.mark.parametrize("name", ["diamond", "nested"])
def test_a_failed_request_frees_its_tensors(client, name):
    with pytest.raises(batchline.ModelError) as caught:
        client.infer(name, {"X": np.full((1, LENGTH), RAISE - 1, np.int32)})
    says(caught, "the probe blew up")


@pytest.mark.parametrize("name", ["diamond", "nested", "streamed"])
@pytest.mark.parametrize("ending", [batchline.Cancelled, batchline.DeadlineExceeded])
def test_a_request_that_is_cut_short_frees_its_tensors(served, client, gate, name, ending):
    timeout = 60 if ending is batchline.Cancelled else 0.5
    job = client.submit(name, {"X": sample(3)}, parameters=gate.parameters, timeout=timeout)
    if ending is batchline.Cancelled:
        gate.entered()
        assert blocks_in_use(served.role)
        job.cancel()
    with pytest.raises(ending):
        list(job.stream())
    gate.open()


@contextlib.contextmanager
def waiting_for_its_reader(site, tmp_path, *flags):
    """A request whose first step has run. `double` starts afterwards, and must finish it."""
    site.write(add=MODELS["add"], double=MODELS["double"], chain=CHAIN)
    site.producer = site.worker("--model", "add", *flags).ready()
    site.hub = site.coordinator(*flags).ready()
    site.runs, x = tmp_path / "runs", sample(4)
    job = site.client.submit("chain", {"X": x}, parameters={"runs": str(site.runs)})
    eventually(lambda: counters(site, "add")["step_bytes:shared"] == BYTES)
    yield
    reader = site.worker("--model", "double").ready()
    assert np.array_equal(job.result()["Y"], 2 * x + 2)
    all_is_freed(*[r for r in (site.producer, site.hub, reader) if r.process.poll() is None])


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_a_tensor_outlives_its_producer(site, tmp_path, ending):
    with waiting_for_its_reader(site, tmp_path):
        getattr(site.producer, ending)()
    assert len(site.runs.read_text().split()) == 1


def test_a_dead_coordinators_tensors_go_with_its_lease(site, tmp_path):
    with waiting_for_its_reader(site, tmp_path, "--lease", 1):
        site.hub.kill()
        all_is_freed(site.producer)
        site.hub = site.coordinator().ready()


def test_a_tensor_that_was_lost_costs_a_second_run(site, tmp_path):
    """The producer takes the tensor back from its link, while the coordinator keeps the request."""
    with waiting_for_its_reader(site, tmp_path, "--lease", 1):
        site.producer.signal_all(signal.SIGSTOP)
        members = site.broker.registry_keys.members
        eventually(lambda: b"instance-" not in b"".join(site.redis.hvals(members)))
        site.producer.signal_all(signal.SIGCONT)
        all_is_freed(site.producer)
    assert len(site.runs.read_text().split()) == 2


def test_a_step_whose_reader_dies_is_read_again(site, gate):
    site.serve(add=MODELS["add"], double=MODELS["double"], chain=CHAIN)
    x = sample(5)
    job = site.client.submit("chain", {"X": x}, parameters=gate.parameters)
    os.kill(gate.entered(), signal.SIGKILL)
    gate.open()
    assert np.array_equal(job.result()["Y"], 2 * x + 2)
    assert counters(site, "add")["successes"] == 1


def test_a_full_arena_and_a_worker_that_cannot_share_get_the_bytes(site):
    chain = ensemble(step("add", "X", "a"), step("double", "a", "b"), step("add", "b", "Y"))
    site.write(add=MODELS["add"], double=MODELS["double"], chain=chain)
    worker = ("worker", site.repository, "--redis", site.url, "--model")
    roles = [
        site.start(*worker, "add", env={"BATCHLINE_SHARED_MEMORY_MB": "1"}),
        site.start(*worker, "double", env=NO_SHARING),
        site.coordinator(),
    ]
    for role in roles:
        role.ready()
    with bytes_moved(site, add=4, double=2) as moved:
        for x in (sample(6), sample(6, rows=8)):
            assert np.array_equal(site.client.infer("chain", {"X": x})["Y"], 2 * x + 3)
    assert moved == {"step_bytes:shared": 2 * BYTES, "step_bytes:inline": (1 + 3 * 8) * BYTES}
    all_is_freed(*roles)
    files = [Path(f"/proc/{p.pid}/maps").read_text() for role in roles for p in role.family()]
    assert not any("/dev/shm" in mapped for mapped in files)  # So nothing can be left there.
