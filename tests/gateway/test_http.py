"""The HTTP routes, beyond what the conformance suite has."""

import gzip
import json
import re
import socket
import zlib

import pytest

from support import eventually, says
from support.gateway import Http, body_of, next_event
from support.models import ensemble, model, native, step, tensor
from support.probe import RAISE, block, probe
from support.streams import FLAGGING, UNLUCKY, counter

LIMIT = 2**20
FLAGS = ["--gateway=1", "--max-json-bytes", LIMIT, "--max-request-bytes", 200 * LIMIT]
BINARY = "Inference-Header-Content-Length"

SHOUT = native(
    """
    requests[0].response_parameters.update(requests[0].parameters)
    return {"text_output": [[row[0].upper()] for row in inputs["text_input"]]}
    """
)
MODELS = {
    "m": probe(),
    "count": counter("generator"),
    "flagging": FLAGGING,
    "flagged": ensemble(step("flagging", "X", "Y")),
    "never_called_well": probe(),
    "shout": (
        model([tensor("text_input", [1], "STRING")], [tensor("text_output", [1], "STRING")]),
        SHOUT,
    ),
    "pair": ensemble(
        step("m", "A", "P"), step("m", "B", "Q"), inputs=["A", "B"], outputs=["P", "Q"]
    ),
}


@pytest.fixture
def http(served):
    return Http(served.role)


def test_refusals_are_counted_though_no_request_has_yet_been_sent(http):
    path, bad_option = "/v2/models/never_called_well", {"triton_x": 1}
    assert http.post(f"{path}/infer", b"{").status == 400
    assert http.post(f"{path}/infer", body_of([1], parameters=bad_option)).status == 400
    assert http.post(f"{path}/generate_stream", {"X": [1]} | bad_option).status == 400

    def failures():
        return http.get(f"{path}/stats").json["model_stats"][0]["inference_stats"]["fail"]["count"]

    eventually(lambda: failures() == 3)


def binary(header, data=b""):
    text = json.dumps(header).encode()
    return text + data, {BINARY: str(len(text))}


def binary_input(shape, size):
    item = {"name": "X", "datatype": "INT32", "shape": shape}
    return {"inputs": [item | {"parameters": {"binary_data_size": size}}]}


BAD_REQUESTS = {
    "empty": (b"", {}, 400, "not valid JSON"),
    "not UTF-8": (b'{"id": "\xff"}', {}, 400, "not valid JSON"),
    "not an object": (b"[1]", {}, 400, "must be an object"),
    "no inputs": ({}, {}, 400, "'inputs' must be an array, but is missing"),
    "deep": (b"[" * 500_000, {}, 400, "nests too deeply"),
    "deep data": (body_of(json.loads("[" * 200 + "1" + "]" * 200), [1, 1]), {}, 400, "nest"),
    "ragged": (body_of([[1, 2], [3]], [1, 3]), {}, 400, "differ in length"),
    "fraction": (body_of([1.5]), {}, 400, "holds 1.5"),
    "null": (body_of([None]), {}, 400, "holds None"),
    "terabytes": (body_of([1], [1, 10**12]), {}, 400, "needs 1000000000000"),
    "binary terabytes": (*binary(binary_input([1, 10**12], 4), b"1234"), 400, "4 bytes"),
    "empty terabytes": (body_of([], [0, 2**62]), {}, 400, "too large"),
    "negative size": (body_of([1], [1, -1]), {}, 400, "-1 in its shape"),
    "text size": (body_of([1], [1, "1"]), {}, 400, "'inputs[0].shape[1]' must be an integer"),
    "boolean size": (body_of([1], [1, True]), {}, 400, "'inputs[0].shape[1]' must be an integer"),
    "endless size": (body_of([1], [1, 2**63]), {}, 400, "inputs[0].shape[1]"),
    "no batch": (body_of([1], [1]), {}, 400, "the first dimension is the batch"),
    "datatype": (body_of([1], datatype="INT"), {}, 400, "unknown datatype 'INT'"),
    "listed datatype": (body_of([1], datatype=[]), {}, 400, "datatype' must be a string"),
    "size past the end": (*binary(binary_input([1, 1], 8), b"1234"), 400, "4 bytes are left"),
    "negative binary size": (*binary(binary_input([1, 1], -4), b"1234"), 400, "of -4"),
    "bytes left over": (*binary(binary_input([1, 1], 4), b"123456"), 400, "2 bytes"),
    "header past the end": (b"{}", {BINARY: "9"}, 400, "the body has 2 bytes"),
    "header length": (b"{}", {BINARY: "-2"}, 400, "number of bytes"),
    "id": (body_of([1], id=7), {}, 400, "'id' must be a string"),
    "long id": (body_of([1], id="i" * 65_537), {}, 413, "65,536 characters"),
    "many parameters": (body_of([1], parameters=dict.fromkeys(range(4097), 1)), {}, 413, "4,096"),
    "no name": ({"inputs": [{"shape": []}]}, {}, 400, "'inputs[0]' has no 'name'"),
    "shape": (body_of([1], 1), {}, 400, "'inputs[0].shape' must be an array, but is an integer"),
    "no data": (body_of(None, [1, 1]), {}, 400, "neither data nor binary_data_size"),
    "surrogate name": (body_of([1], parameters={"\ud800": 1}, **{"\ud800": 1}), {}, 400, "ud800"),
    "surrogate": (body_of([1], name="\ud800"), {}, 400, "ud800"),
    "parameter": (body_of([1], parameters={"p": [1]}), {}, 400, "parameter 'p'"),
    "priority": (body_of([1], parameters={"priority": "high"}), {}, 400, "priority"),
    "timeout": (body_of([1], parameters={"timeout": -1}), {}, 400, "microseconds"),
    "classes": (
        body_of([1], outputs=[{"name": "Y", "parameters": {"classification": "2"}}]),
        {},
        400,
        "number of classes",
    ),
    "shared memory": (
        body_of([1], outputs=[{"name": "Y", "parameters": {"shared_memory_region": "r"}}]),
        {},
        501,
        "shared-memory",
    ),
    "not gzip": (b"{}", {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
    "cut gzip": (gzip.compress(b"{}")[:-4], {"Content-Encoding": "gzip"}, 400, "cut short"),
    "brotli": (b"{}", {"Content-Encoding": "br"}, 415, "'br'"),
    "long JSON": (b" " * (LIMIT + 1), {}, 413, "--max-json-bytes"),
    "long header": (b"{}", {BINARY: str(LIMIT + 1)}, 413, "--max-json-bytes"),
    "long chunks": ([b" " * LIMIT, b" "], {}, 413, "--max-json-bytes"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_is_told_its_fault(http, case):
    body, headers, status, words = BAD_REQUESTS[case]
    reply = http.infer("m", body, headers)
    assert reply.status == status, reply.body
    says(reply.error, words)
    assert http.infer("m", body_of([21])).output() == [42]


def test_a_claimed_length_is_refused_before_any_of_the_body_is_read(http):
    host, port = http.address.split(":")
    with socket.create_connection((host, int(port))) as connection:
        head = f"Host: h\r\nContent-Length: {10**13}\r\n{BINARY}: 2"
        connection.sendall(f"POST /v2/models/m/infer HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_body_that_expands_without_end_gets_no_memory(served, http):
    def peak_kib():
        [gateway] = [p for p in served.role.family() if "gateway" in p.cmdline()]
        with open(f"/proc/{gateway.pid}/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    packer = zlib.compressobj(1, wbits=31)
    bomb = b"".join(packer.compress(bytes(LIMIT)) for _ in range(201)) + packer.flush()
    before = peak_kib()
    reply = http.infer("m", bomb, {"Content-Encoding": "gzip", BINARY: "2"})
    assert reply.status == 413
    says(reply.error, "expands", "--max-request-bytes")
    assert peak_kib() - before < 50 * 1024


def test_a_binary_tensor_may_be_larger_than_the_json_limit_and_compressed(http):
    count = LIMIT
    header = binary_input([1, count], 4 * count) | {"parameters": {"binary_data_output": True}}
    body, headers = binary(header | {"outputs": [{"name": "Y"}]}, b"\x01\x00\x00\x00" * count)
    codings = {"Content-Encoding": "deflate", "Accept-Encoding": "deflate;q=0.5, gzip, br"}
    reply = http.infer("m", zlib.compress(body), headers | codings)
    assert reply.headers["Content-Encoding"] == "gzip"
    assert gzip.decompress(reply.body)[int(reply.headers[BINARY]) :] == b"\x02\x00\x00\x00" * count


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/v2/systemsharedmemory/status", 501),
        ("POST", "/v2/cudasharedmemory/region/r/register", 501),
        ("GET", "/v2/models/absent/trace/setting", 404),
        ("PUT", "/v2/logging", 405),
        ("GET", "/v2/models/m/infer", 405),
        ("GET", "/v3", 404),
        ("GET", "/v2/models/m/versions/7/config", 404),
        ("GET", "/v2/models/..%2F..%2Fetc/config", 404),
        ("GET", "/v2/models/m/versions/7/ready", 400),
        ("POST", "/v2/repository/models/m/unload", 503),
    ],
)
def test_what_is_not_there_says_so_in_json(http, method, path, status):
    reply = http.send(method, path)
    assert (reply.status, bool(reply.error)) == (status, True)


def test_what_is_not_offered_is_not_advertised(http):
    extensions = " ".join(http.get("/v2").json["extensions"])
    assert not any(word in extensions for word in ("shared_memory", "trace", "logging"))


def test_an_ensemble_input_may_lose_all_its_readers(http):
    inputs = body_of([1], name="A")["inputs"] + body_of([5], name="B")["inputs"]
    assert http.infer("pair", {"inputs": inputs, "outputs": [{"name": "Q"}]}).output("Q") == [10]


def test_hanging_up_cancels_a_running_request(http, gate):
    body = body_of([1], parameters=gate.parameters | {"watch": True})
    with http.begin("POST", "/v2/models/m/infer", body):
        gate.entered()
    gate.saw_cancellation()


def test_hanging_up_takes_a_request_out_of_its_queue(served, http, gate, calls):
    blocker = block(served.client, gate, "m")
    body = body_of([1], id="left", parameters=calls.parameters)

    def unfinished():
        return served.redis.xlen(served.keys("m").intake)

    def cancellations():
        return served.redis.xlen(served.keys("m").notices)

    before = cancellations()
    with http.begin("POST", "/v2/models/m/infer", body):
        eventually(lambda: unfinished() == 2)
    eventually(lambda: unfinished() == 1 or cancellations() > before)
    gate.open()
    blocker.result()
    assert http.infer("m", body | {"id": "next"}).output() == [2]
    assert calls.ids() == ["next"]


def test_generate_maps_members_to_inputs_and_parameters(http):
    body = {"id": "g", "text_input": "hi", "stream": False, "parameters": {"temperature": 0.5}}
    assert http.post("/v2/models/shout/generate", body).json == {
        "id": "g",
        "model_name": "shout",
        "model_version": "1",
        "stream": False,
        "temperature": 0.5,
        "text_output": "HI",
    }
    assert http.post("/v2/models/m/versions/1/generate", {"X": [1, 2]}).json["Y"] == [2, 4]
    assert http.post("/v2/models/m/generate", {"X": [[1], [2]]}).json["Y"] == [2, 4]
    says(http.post("/v2/models/m/generate", {"x": [1]}).error, "'x' is not an input", "X")


def test_generate_takes_a_decoupled_model_only_if_it_answers_once(http):
    assert http.post("/v2/models/count/generate", {"X": [5, 1]}).json["Y"] == 5
    for how_many in (0, 2):
        reply = http.post("/v2/models/count/generate", {"X": [5, how_many]})
        assert reply.status == 400
        says(reply.error, "generate_stream")


def test_a_steps_empty_final_response_is_none_of_its_ensembles_for_generate(http):
    assert http.post("/v2/models/flagged/generate", {"X": [0]}).json["Y"] == 0
    [only] = http.post("/v2/models/flagged/generate_stream", {"X": [0]}).events
    assert only["data"]["Y"] == 0


def test_generate_stream_sends_events_and_then_any_error(http):
    def generate(*values):
        return http.post("/v2/models/count/generate_stream", {"X": values})

    reply = generate(5, 3)
    assert reply.headers.get_content_type() == "text/event-stream"
    assert [event["data"]["Y"] for event in reply.events] == [5, 6, 7]
    assert (generate(5, 0).status, generate(5, 0).events) == (200, [])
    first, last = generate(UNLUCKY - 1, 3).events
    assert first["data"]["Y"] == UNLUCKY - 1
    says(last["data"]["error"], "unlucky")
    assert generate(UNLUCKY, 3).status == 500
    [only] = http.post("/v2/models/m/generate_stream", {"X": [4]}).events
    assert only["data"]["Y"] == 8


def test_hanging_up_on_a_stream_closes_its_generator(http, tmp_path):
    closed = tmp_path / "closed"
    body = {"X": [2000, 10**8], "closed": str(closed)}
    path = "/v2/models/count/generate_stream"
    with http.begin("POST", path, body) as connection, connection.getresponse() as response:
        assert next_event(response)["data"]["Y"] == 2000
    eventually(closed.exists)


def test_a_job_is_accepted_at_once_and_collected_later(served, http, gate):
    outputs = [{"name": "Y", "parameters": {"classification": 1}}]
    body = body_of([1, 9, 3], id="a/b c\n?", parameters=gate.parameters, outputs=outputs)
    accepted = http.post("/v2/models/m/jobs", body)
    assert (accepted.status, accepted.json["id"]) == (202, "a/b c\n?")
    place = accepted.headers["Location"]
    gate.entered()
    assert http.get(f"{place}?wait=0.05").json["status"] == "running"

    with http.begin("GET", f"{place}?wait=30") as connection:
        gate.open()
        done = json.load(connection.getresponse())
    assert (done["status"], done["outputs"][0]["data"]) == ("succeeded", ["18:1"])
    assert http.get(f"{place}?binary_data_output=true").body.endswith(b"\x04\x00\x00\x0018:1")
    assert served.client.job("m", "a/b c\n?").result()["Y"].tolist() == [[2, 18, 6]]

    assert http.post("/v2/models/m/jobs", body).status == 202
    says(http.post("/v2/models/m/jobs", body_of([2], id=body["id"])).error, "other inputs")
    assert http.send("DELETE", place).json["status"] == "succeeded"


def test_a_job_that_fails_is_cancelled_or_is_late_says_so(served, http, gate):
    def submit(value, query=""):
        return http.post(f"/v2/models/m/jobs{query}", body_of([value])).headers["Location"]

    failed = http.get(f"{submit(RAISE)}?wait=30").json
    assert (failed["status"], failed["code"]) == ("failed", "MODEL_ERROR")
    says(failed["error"], "blew up")

    block(served.client, gate, "m")
    assert http.get(f"{submit(1, '?deadline=0.05')}?wait=30").json["code"] == "DEADLINE_EXCEEDED"
    place = submit(1)
    assert http.get(place).json["status"] == "queued"
    assert http.send("DELETE", place).json["status"] == "cancelled"
    [event] = http.get(f"{place}/events").events
    assert (event["event"], event["data"]["code"]) == ("error", "CANCELLED")

    assert http.get(f"{place}?wait=soon").status == 400
    assert http.post("/v2/models/m/jobs", body_of([1.5])).status == 400
    for method, path in (("GET", "none"), ("DELETE", "none"), ("GET", "none/events")):
        assert http.send(method, f"/v2/models/m/jobs/{path}").status == 404


def test_a_jobs_events_resume_after_the_last_one_seen(http, gate):
    job_id = "x\n\nevent: forged"
    body = body_of([10, 4], [2], id=job_id, parameters=gate.parameters)
    place = http.post("/v2/models/count/jobs", body).headers["Location"]
    with http.begin("GET", f"{place}/events") as connection, connection.getresponse() as response:
        first = next_event(response)
    assert (first["id"], first["data"]["outputs"][0]["data"]) == ("0", [10])
    gate.open()
    *rest, end = http.get(f"{place}/events", {"Last-Event-ID": first["id"]}).events
    assert [(e["id"], e["data"]["outputs"][0]["data"]) for e in rest] == [
        ("1", [11]),
        ("2", [12]),
        ("3", [13]),
    ]
    assert end == {"event": "end", "data": {"id": job_id, "status": "succeeded"}}
    assert http.get(f"{place}/events", {"Last-Event-ID": "3"}).events == [end]
    assert http.get(f"{place}/events", {"Last-Event-ID": "x"}).status == 400
    assert http.get(place).json["responses"] == 4


def raw_infer(value, headers="", version="1.1"):
    body = json.dumps(body_of([value], outputs=[{"name": "Y"}]))
    head = f"POST /v2/models/m/infer HTTP/{version}\r\nHost: h\r\n{headers}"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


@pytest.mark.parametrize("piece", [1, 100, 10**6])
def test_requests_on_one_connection_are_answered_in_order_however_they_arrive(http, piece):
    health = b"GET /v2/health/live HTTP/1.1\r\nHost: h\r\n\r\n"
    sent = raw_infer(1) + raw_infer(2) + health + raw_infer(3, "Connection: close\r\n")
    host, port = http.address.split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(sent), piece):
            connection.sendall(sent[start : start + piece])
        answers = connection.makefile("rb").read()
    assert answers.count(b"HTTP/1.1 200 OK") == 4
    assert re.findall(rb'"data":\[(\d+)\]', answers) == [b"2", b"4", b"6"]
