"""The gRPC port and Triton's extensions, as clients that we did not write use them."""

import asyncio
import json
import os
import queue
import shutil
import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import InferenceServerException

import batchline
from batchline.client.internals import redis_of
from batchline.core.tensor import to_array
from batchline.gateway.callers import OPERATOR
from batchline.gateway.calls import MAX_ID_LENGTH, MAX_ITEMS, Answer, Call
from batchline.gateway.forwarding import Forwarding
from batchline.gateway.inference import Inference
from batchline.gateway.registry_cache import RegistryCache
from batchline.gateway.shared_memory import Regions
from support import PATIENCE_S, eventually, lacking, says
from support.models import ensemble, i32, model, native, step, tensor
from support.probe import CallLog, block, probe
from support.streams import counter
from support.together import Together

LIMIT = 2**23
FLAGS = [
    "--gateway=1",
    "--allow-client-shm=true",
    "--grpc-header-forward-pattern=^X-|prior",
    "--server-name=triton",
    f"--max-request-bytes={LIMIT}",
]
MIRROR = """
requests[0].response_parameters.update(requests[0].parameters)
return {"Y": inputs["X"], "Z": inputs["X"] + 1}
"""
ONE_WAITS = {"default_queue_policy": {"max_queue_size": 1, "allow_timeout_override": True}}
MODELS = {
    "m": probe(dynamic_batching={}, max_batch_size=256),
    "mirror": (model(outputs=["Y", "Z"], max_batch_size=0), native(MIRROR)),
    "narrow": probe(dynamic_batching=ONE_WAITS),
    "count": counter("generator"),
    "stateful": model([tensor("X", [1])], sequence_batching={}),
    "inner": ensemble(step("m", "X", "Y")),
    "outer": ensemble(step("inner", "X", "t"), step("m", "t", "Y")),
}
SERVICE = "inference.GRPCInferenceService"


@pytest.fixture(scope="module")
def address(served):
    return served.role.listens("grpc")


@pytest.fixture
def client(address):
    with triton.InferenceServerClient(address) as client:
        yield client


def x_of(values, name="X"):
    array = i32(values)
    return [triton.InferInput(name, array.shape, "INT32").set_data_from_numpy(array)]


def refusal(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return caught.value.status().removeprefix("StatusCode."), caught.value.message()


@pytest.mark.parametrize("coding", [None, "gzip", "deflate"])
def test_tritonclient_with_small_and_large_tensors(client, coding):
    for size in (100, 2**20):
        x = np.arange(size)[None]
        result = client.infer("m", x_of(x), request_id="é", compression_algorithm=coding)
        assert np.array_equal(result.as_numpy("Y"), 2 * x)
        assert result.get_response().id == "é"
    cut = x_of(np.arange(2**15)[None])[0].set_shape([1, 2**15 + 1])
    says(refusal(client.infer, "m", [cut], compression_algorithm=coding)[1], "has 131072 bytes")
    too_large = x_of(np.zeros((1, LIMIT // 4)))
    code, text = refusal(client.infer, "m", too_large, compression_algorithm=coding)
    assert code == "RESOURCE_EXHAUSTED"
    says(text, "--max-request-bytes")


def test_a_burst_of_ten_thousand_calls_is_answered_whole(address):
    request = service_pb2.ModelInferRequest(
        model_name="m", inputs=[{"name": "X", "datatype": "INT32", "shape": [1, 1]}]
    ).SerializeToString()
    numbers = np.arange(10_000, dtype=np.int32)

    async def burst():
        async with grpc.aio.insecure_channel(address) as channel:
            infer = channel.unary_unary(f"/{SERVICE}/ModelInfer")
            return await asyncio.gather(*(infer(request + b"\x3a\x04" + n.data) for n in numbers))

    responses = map(service_pb2.ModelInferResponse.FromString, asyncio.run(burst()))
    assert b"".join(r.raw_output_contents[0] for r in responses) == (2 * numbers).tobytes()


def test_tritonclient_on_asyncio_with_a_stream_that_idles_under_pings(address):
    async def requests():
        yield {"model_name": "count", "inputs": x_of([5, 2])}
        await asyncio.sleep(0.5)  # Time for several pings.
        yield {"model_name": "count", "inputs": x_of([9, *[0] * 2**15, 1])}

    async def run():
        pings = triton.KeepAliveOptions(100, http2_max_pings_without_data=0)
        async with triton_aio.InferenceServerClient(address, keepalive_options=pings) as client:
            results = [await client.infer("m", x_of([[1]]))]
            results += [result async for result, _ in client.stream_infer(requests())]
            return [result.as_numpy("Y").item() for result in results]

    assert asyncio.run(run()) == [2, 5, 6, 9]


def test_a_stream_that_is_not_read_holds_its_model_back_and_no_other_call(address, tmp_path):
    progress, many = tmp_path / "progress", 400
    request = service_pb2.ModelInferRequest(
        model_name="count",
        inputs=[{"name": "X", "datatype": "INT32", "shape": [2]}],
        raw_input_contents=[i32([0, many]).tobytes()],
    )
    request.parameters["progress"].string_param = str(progress)
    request.parameters["width"].int64_param = 2**14
    with grpc.insecure_channel(address, [("grpc.http2.bdp_probe", 0)]) as channel:
        stub = triton.service_pb2_grpc.GRPCInferenceServiceStub(channel)
        replies = stub.ModelStreamInfer(iter([request]), timeout=PATIENCE_S)
        eventually(lambda: progress.exists() and progress.stat().st_size >= 64)
        for _ in range(100):
            assert stub.ModelReady(service_pb2.ModelReadyRequest(name="m")).ready
        assert progress.stat().st_size < many / 2
        firsts = [reply.infer_response.raw_output_contents[0][:4] for reply in replies]
    assert b"".join(firsts) == i32(range(many)).tobytes()


def test_health_is_checked_and_watched(address):
    serving, unknown = b"\x08\x01", b"\x08\x03"
    with grpc.insecure_channel(address) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
        assert check(b"") == check(b"\x0a\x08liveness") == next(watch(b"")) == serving
        assert next(watch(b"\x0a\x01?")) == unknown
        for request, code in (
            (b"\x0a\x01?", "NOT_FOUND"),
            (b"\x0a\x09", "INTERNAL"),
            (b"\x0a\x00" * 2**12, "RESOURCE_EXHAUSTED"),  # A probe needs no token.
        ):
            with pytest.raises(grpc.RpcError) as caught:
                check(request)
            assert caught.value.code().name == code


def test_grpcurl_learns_the_services_by_reflection(address):
    if not shutil.which("grpcurl"):
        lacking("grpcurl is not installed")

    def grpcurl(*words, body=()):
        data = ["-d", "".join(map(json.dumps, body))] if body else []
        command = ["grpcurl", "-plaintext", *data, address, *words]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
        return done.stdout + done.stderr

    assert {SERVICE, "grpc.health.v1.Health"} < set(grpcurl("list").split())
    says(grpcurl("describe", f"{SERVICE}.ModelStreamInfer"), "stream .inference.ModelInferRequest")
    says(grpcurl("describe", "no.such"), "not found")
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    assert json.loads(grpcurl(f"{SERVICE}/ServerMetadata"))["name"] == "triton"
    x = {"name": "X", "datatype": "INT32", "shape": [1, 1], "contents": {"int_contents": [21]}}
    request, forty_two = {"model_name": "m", "inputs": [x]}, '"KgAAAA=="'
    says(grpcurl(f"{SERVICE}/ModelInfer", body=[request]), forty_two)
    assert grpcurl(f"{SERVICE}/ModelStreamInfer", body=[request] * 3).count(forty_two) == 3
    says(grpcurl(f"{SERVICE}/ModelInfer", body=[{"model_name": "é"}]), "NotFound", "'é'")


@pytest.mark.timeout(300)
def test_nodes_grpc(address, tmp_path):
    if not (shutil.which("node") and shutil.which("npm")):
        lacking("Node.js and npm are not installed")
    folder = shutil.copytree(Path(__file__).with_name("node_client"), tmp_path / "client")
    install = ["npm", "ci", "--ignore-scripts", "--no-audit", "--prefer-offline"]
    if (done := subprocess.run(install, cwd=folder, capture_output=True, text=True)).returncode:
        lacking(f"npm could not install Node's gRPC: {done.stderr}")
    files = FileDescriptorSet()
    for module in (model_config_pb2, service_pb2):
        module.DESCRIPTOR.CopyToProto(files.file.add())
    (folder / "descriptors").write_bytes(files.SerializeToString())

    command = ["node", "client.js", address, "descriptors"]
    found = json.loads(subprocess.check_output(command, cwd=folder, timeout=PATIENCE_S))
    code, details = found.pop("error")
    assert code == grpc.StatusCode.NOT_FOUND.value[0]
    says(details, "there is no model 'é'")
    assert found == {"crowd": list(range(0, 400, 2)), "large": 6, "gzip": 8, "stream": [10, 12, 14]}


@pytest.mark.parametrize(
    "options",
    ["grpc -m m --async --streaming", "http -m m --shared-memory system", "grpc -m outer"],
)
def test_perf_analyzer(served, options):
    if not shutil.which("perf_analyzer"):
        lacking("perf_analyzer is not installed")
    command = (
        f"perf_analyzer -i {options} -u {served.role.listens(options.split()[0])} --shape X:4 "
        "--input-data zero --request-rate-range 50 --stability-percentage 999 "
        "--measurement-mode count_windows --measurement-request-count 5"
    )
    done = subprocess.run(command.split(), capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stdout + done.stderr
    says(done.stdout, "Throughput")


def test_metadata_that_matches_reaches_the_model_as_parameters(client):
    headers = {"x-tenant": "a" * 30_000, "x-own": "header", "y": "no", "priority": "u=1"}
    result = client.infer("mirror", x_of([1]), headers=headers, parameters={"x-own": 1, "n": 2})
    found = result.get_response().parameters
    assert {name: p.string_param or p.int64_param for name, p in found.items()} == {
        "x-tenant": "a" * 30_000,
        "x-own": "header",
        "n": 2,
    }


def test_what_is_never_forwarded():
    names = ["Authorization", ":path", "triton_x", "Timeout", "sequence_id", "timeouts", "A", "a"]

    def picked(pattern, **options):
        return list(Forwarding(pattern, **options).parameters((name, "") for name in names))

    assert picked(".*") == ["Authorization", "timeouts", "A", "a"]
    assert picked(".*", has_token=True) == ["timeouts", "A", "a"]
    assert picked("(?-i)^a") == ["a"]


def test_ids_and_parameters_are_taken_up_to_their_limits(client):
    x, longest = x_of([1]), "i" * MAX_ID_LENGTH
    most = {str(number): number for number in range(MAX_ITEMS)}
    response = client.infer("mirror", x, request_id=longest, parameters=most).get_response()
    assert (response.id, len(response.parameters)) == (longest, MAX_ITEMS)
    too_many = [str(number) for number in range(MAX_ITEMS + 1)]
    for options in (
        {"inputs": x, "request_id": f"{longest}i"},
        {"inputs": x, "parameters": dict.fromkeys(too_many, 1)},
        {"inputs": x, "outputs": list(map(triton.InferRequestedOutput, too_many))},
        {"inputs": [x_of([1], name)[0] for name in too_many]},
    ):
        assert refusal(client.infer, "mirror", **options)[0] == "RESOURCE_EXHAUSTED"


@pytest.mark.parametrize("count", [MAX_ITEMS + 1, 6 * MAX_ITEMS])
def test_a_request_with_too_many_parameters_does_not_end_its_stream(client, count):
    endings = queue.Queue()
    client.start_stream(lambda result, error: endings.put(error or result.as_numpy("Y").item()))
    for parameters in ({}, dict.fromkeys(map(str, range(count)), 1), {}):
        client.async_stream_infer("m", x_of([[1]]), parameters=parameters)
    before, error, after = (endings.get(timeout=PATIENCE_S) for _ in range(3))
    assert (before, after) == (2, 2)
    says(error, "more than 4,096 parameters")


def test_a_bug_in_one_response_loses_no_other(served, monkeypatch, caplog):
    def answer(call, result):
        return Answer(str(1 // int(call.id)), "m", "1", {}, {}, True)

    async def ask(inference, request_id):
        call = await inference.open("m", "", None, OPERATOR)
        call.set_id(request_id)
        call.add_input("X", "INT32", (1, 1), bytes(4))
        return await inference.infer(call)

    async def run():
        async with batchline.AsyncClient(served.url) as client, asyncio.timeout(PATIENCE_S):
            inference = Inference(client, RegistryCache(served.broker, redis_of(client)), Regions())
            return await asyncio.gather(*(ask(inference, n) for n in "01"), return_exceptions=True)

    monkeypatch.setattr(Call, "answer", answer)
    failed, answered = asyncio.run(run())
    says(failed, "its log has the cause")
    says(caplog.text, "ZeroDivisionError")
    assert answered.id == "1"


def test_separate_calls_that_are_alike_share_an_entry_whatever_came_between(served):
    async def ask(inference, rows):
        call = await inference.open("m", "", None, OPERATOR)
        call.add_input("X", "INT32", (rows, 1), i32([rows] * rows).tobytes())
        return to_array((await inference.infer(call)).outputs["Y"]).tolist()

    async def ask_all(client):
        registry = RegistryCache(served.broker, redis_of(client))
        await registry.current()
        inference = Inference(client, registry, Regions())
        return await asyncio.gather(*(ask(inference, rows) for rows in (1, 2, 1, 2, 1)))

    with Together(served.url) as together:
        together.begin_sharing("m")
        one, two = [[2]], [[4], [4]]
        assert together.run(ask_all(together.client)) == [one, two, one, two, one]
        assert together.sizes()[1:] == [3, 2]


def test_a_streams_requests_run_in_order_though_their_rows_differ(client, tmp_path):
    log, endings, ids = CallLog(tmp_path / "log"), queue.Queue(), list(map(str, range(1000)))
    client.start_stream(lambda result, error: endings.put(error))
    for at, name in enumerate(ids):
        x = x_of([[1]] * (1 + at % 2))
        client.async_stream_infer("m", x, request_id=name, parameters=log.parameters)
    assert [endings.get(timeout=PATIENCE_S) for _ in ids] == [None] * len(ids)
    assert log.ids() == ids


@pytest.mark.parametrize(
    ("name", "x", "options", "words"),
    [
        ("other", x_of([1]), {}, "Request for unknown model: 'other' is not found: there is no"),
        ("m", x_of([[1]]), {"model_version": "2"}, "Request for unknown model: 'm' version 2 is"),
        ("m", x_of([[1]], "W"), {}, "unexpected inference input 'W'"),
        ("m", x_of([[1]]), {"outputs": [triton.InferRequestedOutput("W")]}, "inference output 'W'"),
        ("m", x_of([[[1]]]), {}, "unexpected shape for input 'X'"),
        ("m", x_of([[1]] * 257), {}, "batch-size must be <= 256"),
        ("stateful", x_of([[1]]), {}, "must specify a non-zero or non-empty correlation ID"),
        ("stateful", x_of([[1]]), {"sequence_id": 7}, "must specify the START flag"),
        ("count", x_of([1, 1]), {}, "doesn't support models with decoupled transaction policy"),
    ],
)
def test_errors_have_tritons_words(client, name, x, options, words):
    says(refusal(client.infer, name, x, **options)[1], words)


def test_a_queues_errors_have_tritons_words(served, client, gate):
    blocker, errors = block(served.client, gate, "narrow"), queue.Queue()
    says(refusal(client.infer, "narrow", x_of([[1]]), timeout=1000)[1], "Request timeout expired")
    for _ in range(3):
        client.async_infer("narrow", x_of([[1]]), lambda result, error: errors.put(error))
    says(errors.get(timeout=PATIENCE_S), "Exceeds maximum queue size")
    gate.open()
    blocker.result()


@pytest.fixture
def memory(client):
    """An object of 16 numbers. The region `r` is its last 12."""
    if not Path("/dev/shm").is_dir():
        pytest.skip("shared memory objects are not files on this system")
    path = Path(f"/dev/shm/batchline-test-{os.urandom(4).hex()}")
    path.write_bytes(i32(range(16)).tobytes())
    client.unregister_cuda_shared_memory()
    client.register_system_shared_memory("r", f"/{path.name}", 48, offset=16)
    yield path
    client.unregister_system_shared_memory()
    path.unlink(missing_ok=True)


def shared_x(size=8, offset=0, region="r"):
    return [triton.InferInput("X", [size // 4], "INT32").set_shared_memory(region, size, offset)]


def shared_y(size=8, offset=40):
    y = triton.InferRequestedOutput("Y")
    y.set_shared_memory("r", size, offset)
    return [y, triton.InferRequestedOutput("Z")]


def test_tensors_are_read_from_and_written_to_a_region(client, memory):
    assert "system_shared_memory" in client.get_server_metadata().extensions
    result = client.infer("mirror", shared_x(offset=4), outputs=shared_y())
    assert np.fromfile(memory, np.int32).tolist() == [*range(14), 5, 6]
    assert (result.get_output("Y").shape, result.as_numpy("Z").tolist()) == ([2], [6, 7])
    assert result.get_response().raw_output_contents[0] == b""

    region = client.get_system_shared_memory_status().regions["r"]
    assert (region.key, region.offset, region.byte_size) == (f"/{memory.name}", 16, 48)
    assert not client.get_cuda_shared_memory_status().regions
    client.unregister_system_shared_memory("r")
    assert not client.get_system_shared_memory_status().regions
    says(refusal(client.infer, "mirror", shared_x())[1], "Unable to find shared memory region")


def test_nothing_outside_a_region_is_touched(client, memory):
    before = memory.read_bytes()
    for x, y, words in (
        (shared_x(offset=44), None, "Invalid offset"),
        (shared_x(offset=-4), None, "Invalid offset"),
        (shared_x(size=-8), None, "Invalid offset"),
        (shared_x(offset=2**63 - 1), None, "Invalid offset"),
        (shared_x(), shared_y(offset=44), "Invalid offset"),
        (shared_x(), shared_y(size=4), "should be at least 8 bytes"),
    ):
        says(refusal(client.infer, "mirror", x, outputs=y)[1], words)
    assert memory.read_bytes() == before

    os.truncate(memory, LIMIT + 4)
    client.register_system_shared_memory("large", memory.name, LIMIT + 4)
    too_large = shared_x(LIMIT + 4, region="large")
    says(refusal(client.infer, "mirror", too_large)[1], "--max-request-bytes")


def test_memory_that_shrinks_or_goes_is_an_error(client, memory, gate):
    errors = queue.Queue()
    client.async_infer(
        "m",
        x_of([[1]]),
        lambda result, error: errors.put(error),
        outputs=shared_y()[:1],
        parameters=gate.parameters,
    )
    gate.entered()
    os.truncate(memory, 0)
    gate.open()
    says(errors.get(timeout=PATIENCE_S), "has shrunk to 0 bytes")
    says(refusal(client.infer, "mirror", shared_x())[1], "has shrunk to 0 bytes")
    assert memory.stat().st_size == 0
    with memory.open():  # While this is open, the next object cannot have its inode.
        memory.unlink()
        says(refusal(client.infer, "mirror", shared_x())[1], "No such file")
        memory.write_bytes(bytes(64))
    says(refusal(client.infer, "mirror", shared_x())[1], "has been replaced")


def test_only_a_shared_memory_object_can_be_registered(client, memory, tmp_path):
    (secret := tmp_path / "secret").write_bytes(bytes(8))
    link, pipe = memory.with_suffix(".link"), memory.with_suffix(".pipe")
    link.symlink_to(secret)
    os.mkfifo(pipe)
    try:
        for name, key, size, words in (
            ("r", memory.name, 8, "already in manager"),
            ("s", memory.name, 65, "invalid args"),
            ("", memory.name, 8, "a name has"),
            ("s", f"../..{secret}", 8, "its key must be like"),
            ("s", f"{memory.name}-none", 8, "Unable to open shared memory region"),
            ("s", link.name, 8, "symbolic links"),
            ("s", pipe.name, 0, "not a shared memory object"),
        ):
            says(refusal(client.register_system_shared_memory, name, key, size)[1], words)
    finally:
        link.unlink()
        pipe.unlink()
    assert list(client.get_system_shared_memory_status().regions) == ["r"]
