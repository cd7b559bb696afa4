"""Callers that name a tenant, and what a tenant's own token may do, over HTTP and gRPC."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc

from batchline.core import wire
from support import PATIENCE_S, eventually, says
from support.gateway import Http, body_of
from support.models import ensemble, model, native, step, tensor
from support.probe import block, probe

TOKENS = "operator: t-operator\ntenants:\n  acme: t-acme\n  globex: t-globex\n"
OPERATOR, ACME, GLOBEX = (
    {"Authorization": f"Bearer t-{name}"} for name in ("operator", "acme", "globex")
)
SUM = """
state = requests[0].state
state["sum"] = state.get("sum", 0) + inputs["X"]
return {"Y": state["sum"]}
"""
MIRROR = """
requests[0].response_parameters.update(requests[0].parameters)
return {"Y": inputs["X"]}
"""
NARROW_ID = {"kind": "CONTROL_SEQUENCE_CORRID", "data_type": "TYPE_INT32"}
MODELS = {
    "m": probe(),
    "mirror": (model(batchline={"tenants": {"globex": {"weight": 2}}}), native(MIRROR)),
    "sum": (model(sequence_batching={"oldest": {"max_candidate_sequences": 8}}), native(SUM)),
    "via_sum": ensemble(step("sum", "X", "Y")),
    "narrow": (
        model(
            [tensor("X", [1])],
            sequence_batching={"control_input": [{"name": "ID", "control": [NARROW_ID]}]},
        ),
        native(MIRROR),
    ),
}
M = "/v2/models/m"


@pytest.fixture(scope="module")
def gateway(served):
    (served.directory / "tokens").write_text(TOKENS)
    flags = ("--token-file=tokens", "--allow-client-shm=true", "--http-header-forward-pattern=auth")
    return served.gateway(*flags).ready()


@pytest.fixture(scope="module")
def http(gateway):
    return Http(gateway)


@pytest.fixture(scope="module")
def stub(gateway):
    with grpc.insecure_channel(gateway.listens("grpc")) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def call(method, request, headers):
    metadata = [(name.lower(), value) for name, value in headers.items()]
    return method(request, metadata=metadata, timeout=PATIENCE_S)


def infer_request(request_id="", **more):
    x = {"name": "X", "datatype": "INT32", "shape": [1, 1], "contents": {"int_contents": [1]}}
    return pb.ModelInferRequest(model_name="m", id=request_id, inputs=[x], **more)


@contextlib.contextmanager
def refused_with(code):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code


def tenants_in_queue(served):
    """Each waiting request's tenant, by its id."""
    redis, tenants = served.redis, {}
    for queue in redis.scan_iter(f"{{{served.namespace}:m:0}}:queue*", 1000, "stream"):
        for _, fields in redis.xrange(queue):
            request = wire.decode_request(fields[b"request"])
            for holder in request.members or [request]:
                tenants[holder.id] = request.tenant
    return tenants


def test_every_way_in_carries_the_callers_tenant(served, client, http, stub, gate):
    ways = {
        "infer": lambda name, who: http.infer("m", body_of([1], id=name), who),
        "generate": lambda name, who: http.post(f"{M}/generate", {"X": 1, "id": name}, who),
        "stream": lambda name, who: http.post(f"{M}/generate_stream", {"X": 1, "id": name}, who),
        "job": lambda name, who: http.post(f"{M}/jobs", body_of([1], id=name), who),
        "grpc": lambda name, who: call(stub.ModelInfer, infer_request(name), who),
        "grpc-stream": lambda name, who: list(
            call(stub.ModelStreamInfer, iter([infer_request(name)]), who)
        ),
    }
    callers = {"acme": ACME, "named": OPERATOR | {"Batchline-Tenant": "named"}, "": OPERATOR}
    expected = {block(client, gate, "m").id: ""}
    with ThreadPoolExecutor(len(ways) * len(callers)) as pool:
        try:
            for way, send in ways.items():
                for tenant, headers in callers.items():
                    expected[f"{way}-{tenant}"] = tenant
                    pool.submit(send, f"{way}-{tenant}", headers)
            eventually(lambda: len(tenants_in_queue(served)) == len(expected))
            assert tenants_in_queue(served) == expected
        finally:
            gate.open()


def test_a_parameter_called_tenant_is_the_models_and_no_token_reaches_it(http):
    reply = http.infer("mirror", body_of([1], parameters={"tenant": "globex"}), ACME)
    assert reply.json["parameters"] == {"tenant": "globex"}
    flat = http.post("/v2/models/mirror/generate", {"X": 1, "tenant": "a b"}, ACME)
    assert flat.json["tenant"] == "a b"


def test_a_tenant_cannot_name_another_and_nobody_can_name_nonsense(http, stub):
    assert http.infer("m", body_of([1]), ACME | {"Batchline-Tenant": "acme"}).status == 200
    for headers, status, code in [
        (ACME | {"Batchline-Tenant": "globex"}, 403, grpc.StatusCode.PERMISSION_DENIED),
        (OPERATOR | {"Batchline-Tenant": "a b"}, 400, grpc.StatusCode.INVALID_ARGUMENT),
        ({"Batchline-Tenant": "acme"}, 401, grpc.StatusCode.UNAUTHENTICATED),
    ]:
        assert http.infer("m", body_of([1]), headers).status == status
        with refused_with(code):
            call(stub.ModelInfer, infer_request(), headers)


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/v2/repository/models/m/load", None),
        ("POST", "/v2/repository/models/m/unload", None),
        ("POST", "/v2/logging", {"log_info": False}),
        ("GET", "/v2/logging", {"log_info": False}),
        ("POST", f"{M}/trace/setting", {"trace_rate": "1"}),
        ("POST", "/v2/systemsharedmemory/region/r/register", {"key": "/absent", "byte_size": 1}),
        ("POST", "/v2/systemsharedmemory/unregister", None),
        ("GET", "/v2/systemsharedmemory/status", None),
        (
            "POST",
            f"{M}/infer",
            body_of([1], outputs=[{"name": "Y", "parameters": {"shared_memory_region": "r"}}]),
        ),
    ],
)
def test_what_is_shared_is_the_operators_over_http(http, method, path, body):
    refused = http.send(method, path, body, ACME)
    assert refused.status == 403
    says(refused.error, "the tenant 'acme' cannot")
    assert http.send(method, path, body, OPERATOR).status != 403


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("RepositoryModelLoad", pb.RepositoryModelLoadRequest(model_name="m")),
        ("RepositoryModelUnload", pb.RepositoryModelUnloadRequest(model_name="m")),
        ("LogSettings", pb.LogSettingsRequest(settings={"log_info": {"bool_param": False}})),
        ("TraceSetting", pb.TraceSettingRequest(settings={"trace_rate": {"value": ["1"]}})),
        ("SystemSharedMemoryRegister", pb.SystemSharedMemoryRegisterRequest(name="r")),
        ("SystemSharedMemoryUnregister", pb.SystemSharedMemoryUnregisterRequest()),
        ("SystemSharedMemoryStatus", pb.SystemSharedMemoryStatusRequest()),
        (
            "ModelInfer",
            infer_request(
                outputs=[
                    {"name": "Y", "parameters": {"shared_memory_region": {"string_param": "r"}}}
                ]
            ),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_shared_is_the_operators_over_grpc(stub, method, message):
    with refused_with(grpc.StatusCode.PERMISSION_DENIED):
        call(getattr(stub, method), message, ACME)


def test_a_tenant_reads_what_describes_the_models_but_not_the_metrics(gateway, http, stub):
    for path in ("/v2", M, f"{M}/config", f"{M}/stats", "/v2/logging"):
        assert http.get(path, ACME).status == 200
    assert call(stub.LogSettings, pb.LogSettingsRequest(), ACME).settings
    assert call(stub.RepositoryIndex, pb.RepositoryIndexRequest(), ACME).models
    http.infer("mirror", body_of([1]), GLOBEX)
    shown = [http.get(f"/v2/models/mirror/{what}", ACME).body for what in ("config", "stats")]
    shown.append(
        call(stub.ModelConfig, pb.ModelConfigRequest(name="mirror"), ACME).SerializeToString()
    )
    assert [(b"mirror" in each, b"globex" in each) for each in shown] == [(True, False)] * 3
    metrics = Http(gateway, "metrics")
    assert [metrics.get("/metrics", who).status for who in (ACME, OPERATOR)] == [403, 200]
    assert "t-acme" not in gateway.output


@pytest.mark.parametrize("sequence_id", [7, "chat"])
def test_tenants_that_use_one_sequence_id_have_a_sequence_each(http, sequence_id):
    def add(who, x, **flags):
        return http.infer("sum", body_of([x], parameters={"sequence_id": sequence_id} | flags), who)

    add(ACME, 1, sequence_start=True)
    assert add(GLOBEX, 0).status == 400
    add(GLOBEX, 10, sequence_start=True)
    add(OPERATOR, 100, sequence_start=True)
    sums = [add(who, 1, sequence_end=True).output() for who in (ACME, GLOBEX, OPERATOR)]
    assert sums == [[2], [11], [101]]


@pytest.mark.parametrize("sequence_id", [8, "talk"])
def test_an_ensemble_echoes_the_sequence_id_that_a_tenant_sent(http, sequence_id):
    place = {"sequence_id": sequence_id, "sequence_start": True, "sequence_end": True}
    assert http.infer("via_sum", body_of([1], parameters=place), ACME).json["parameters"] == place


def test_a_model_whose_sequence_ids_are_too_narrow_to_share_says_so(http):
    body = body_of([1], parameters={"sequence_id": 1, "sequence_start": True, "sequence_end": True})
    says(http.infer("narrow", body, ACME).error, "CORRID of 32 bits")
    assert http.infer("narrow", body, OPERATOR).output() == [1]
