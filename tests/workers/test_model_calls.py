"""Models that call other models."""

import json
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import batchline
from support import eventually, says
from support.counting import COUNT
from support.models import ensemble, model, step, tensor, triton, write_repository
from support.probe import RAISE, REFUSE, probe

REPORT = tensor("REPORT", [1], "BYTES")
DECOUPLED = {"model_transaction_policy": {"decoupled": True}}

# Each caller evaluates the parameter `code`, and reports its value.
HELPERS = textwrap.dedent("""
    import asyncio, concurrent.futures

    def make(name, x=1, **options):
        inputs = [x if isinstance(x, pb.Tensor) else pb.Tensor("X", np.array([[x]], np.int32))]
        options.setdefault("requested_output_names", [])
        return pb.InferenceRequest(model_name=name, inputs=inputs, **options)

    def show(value):
        if not isinstance(value, pb.InferenceResponse):
            return list(value)
        if value.has_error():
            return {"code": value.error().code(), "error": value.error().message()}
        if report := pb.get_output_tensor_by_name(value, "REPORT"):
            return json.loads(report.as_numpy().item())
        return {t.name(): t.as_numpy().tolist() for t in value.output_tensors()}

    def evaluate(request):
        code = json.loads(request.parameters()).get("code", "make('probe').exec()")
        return eval(code, globals() | {"request": request})

    def respond(value):
        text = json.dumps(value, default=show)
        return pb.InferenceResponse([pb.Tensor("REPORT", np.array([[text]], object))])

    async def collect(call):
        return [response async for response in await call]
""")
PLAIN = """
    def initialize(self, args):
        global EARLY
        try:
            make("probe").exec()
        except pb.TritonModelException as error:
            EARLY = str(error)

    async def execute(self, requests):
        values = map(evaluate, requests)
        return [respond(await v if hasattr(v, "__await__") else v) for v in values]
"""
THREADED = """
    def execute(self, requests):
        for request in requests:
            work = lambda r, sender: sender.send(respond(evaluate(r)), 1)
            threading.Thread(target=work, args=(request, request.get_response_sender())).start()
"""


def caller(body=PLAIN, **fields):
    return model(outputs=[REPORT], **fields), triton(body) + HELPERS


MODELS = {
    "probe": probe(versions=(1, 2), version_policy={"all": {}}),
    "count": (model(), COUNT),
    "caller": caller(),
    "pair": caller(instance_group=[{"count": 2}]),
    "threaded": caller(THREADED, **DECOUPLED),
    "twice": ensemble(step("probe", "X", "T"), step("probe", "T", "Y")),
    "to_caller": ensemble(step("caller", "X", {"REPORT": "REPORT"}), outputs=[REPORT]),
    "to_pair": ensemble(step("pair", "X", {"REPORT": "REPORT"}), outputs=[REPORT]),
}
NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, CANCELLED, INTERNAL = 2, 3, 4, 5, 7, 1


def run(client, code, name="caller", **options):
    with client.stream(name, {"X": [[3]]}, parameters={"code": code}, **options) as responses:
        [response] = responses
    return json.loads(response["REPORT"].item())


def nested(name, code):
    return f"make({name!r}, parameters={{'code': {code!r}}}).exec()"


@pytest.mark.parametrize("name", ["caller", "threaded"])
def test_a_call_gets_the_outputs_that_it_asks_for_of_a_tensor_that_came_in(client, name):
    code = "make('probe', request.inputs()[0], requested_output_names=['Y']).exec()"
    assert run(client, code, name) == {"Y": [[6]]}


def test_a_call_reaches_a_chosen_version_and_an_ensemble(client):
    versions = run(client, "[make('probe', model_version=v).exec() for v in (1, 2, -1)]")
    assert [outputs["INFO"][0][3] for outputs in versions] == [1, 2, 2]
    assert run(client, "make('twice', 5).exec()") == {"Y": [[20]]}


def test_all_of_tritons_arguments_reach_the_other_model(client):
    seen = "[request.request_id(), request.correlation_id(), request.flags(), request.timeout()]"
    code = f"""make(
        "pair", request_id="r", correlation_id="c", flags=3, timeout=9_000_000,
        trace=request.trace(), preferred_memory=pb.PreferredMemory(pb.TRITONSERVER_MEMORY_GPU, 0),
        parameters={{"code": {seen!r}}},
    ).exec()"""
    assert run(client, code) == ["r", "c", 3, 9_000_000]


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        ("make('prob')", NOT_FOUND, ["'prob'", "did you mean 'probe'"]),
        ("make('probe', model_version=9)", NOT_FOUND, ["version 9"]),
        ("make('no good')", INVALID_ARG, ["not a model's name"]),
        ("make('probe', pb.Tensor('X', np.ones((1, 1))))", INVALID_ARG, ["FP64", "INT32"]),
        ("make('probe', pb.Tensor('X', np.array([1j])))", INVALID_ARG, ["'X'", "complex"]),
        (f"make('probe', {REFUSE})", INVALID_ARG, ["the probe says no"]),
        (f"make('probe', {RAISE})", INTERNAL, ["the probe blew up"]),
    ],
)
@pytest.mark.parametrize("how", ["exec()", "async_exec()", "exec(decoupled=True).__next__()"])
def test_a_failed_call_gives_an_error_response_with_its_code(client, call, code, words, how):
    response = run(client, f"{call}.{how}")
    assert response["code"] == code
    says(response["error"], *words)


def test_calls_run_side_by_side_from_coroutines_and_from_threads(client):
    expected = [{"Y": [[4 * n]]} for n in range(20)]
    together = "asyncio.gather(*[make('twice', n).async_exec() for n in range(20)])"
    assert run(client, together) == expected
    pool = "concurrent.futures.ThreadPoolExecutor(8)"
    assert run(client, f"{pool}.map(lambda n: make('twice', n).exec(), range(20))") == expected


@pytest.mark.parametrize(
    "form", ["{}.exec(True)", "{}.async_exec(True)", "collect({}.async_exec(True))"]
)
@pytest.mark.parametrize("count", [0, 600])
def test_a_decoupled_call_yields_every_response_and_the_empty_final_one(client, form, count):
    responses = run(client, form.format(f"make('count', {count})"))
    assert responses == [*({"Y": [[n]]} for n in range(count)), {}]


def test_a_stream_ends_with_its_error_or_with_its_only_response(client):
    first, error = run(client, "make('count', 5, parameters={'fail': 1}).exec(decoupled=True)")
    assert (first, error["code"]) == ({"Y": [[0]]}, INVALID_ARG)
    assert run(client, "make('twice').exec(decoupled=True)") == [{"Y": [[4]]}]


def test_a_decoupled_model_needs_a_decoupled_call(client):
    response = run(client, "make('count').exec()")
    assert response["code"] == UNSUPPORTED
    says(response["error"], "'count'", "decoupled=True")


@pytest.mark.parametrize("then", ["i.cancel() or list(i)[-1].error().code()", str(CANCELLED)])
def test_cancelling_or_dropping_the_iterator_stops_the_other_model(client, tmp_path, then):
    mark = tmp_path / "stopped"
    call = f"make('count', 10**9, parameters={{'mark': '{mark}'}}).exec(decoupled=True)"
    assert run(client, f"(lambda i: next(i) and ({then}))({call})") == CANCELLED
    eventually(mark.exists, "the generator to be closed")


@pytest.mark.parametrize("name", ["caller", "threaded"])
@pytest.mark.parametrize("how", ["exec()", "exec(decoupled=True)"])
def test_a_callers_cancellation_reaches_its_call(client, gate, name, how):
    parameters = gate.parameters | {"watch": True}
    code = f"make('probe', parameters={parameters}, trace=request.trace()).{how}"
    job = client.submit(name, {"X": [[1]]}, parameters={"code": code})
    gate.entered()
    job.cancel()
    assert gate.saw_cancellation()


def test_a_call_inherits_its_callers_deadline(client):
    code = nested("pair", "request._request.timeout")
    # The caller waits first, for longer than its reading of Redis's clock can be wrong.
    assert 400 < run(client, f"time.sleep(0.1) or {code}", timeout=500) < 500
    assert run(client, code) is None


@pytest.mark.parametrize(
    "code",
    [
        nested("caller", "1"),
        nested("to_caller", "1"),
        nested("pair", nested("caller", "1")),
        nested("to_pair", nested("to_caller", "1")),
    ],
)
def test_a_call_that_only_its_own_callers_could_run_is_refused(client, code):
    response = run(client, code)
    assert response["code"] == INVALID_ARG
    says(response["error"], "deadlock", "every instance of model 'caller'", "instance_group")


@pytest.mark.parametrize("name", ["pair", "to_pair"])
def test_a_model_calls_itself_as_deep_as_it_has_instances(client, name):
    for _ in range(30):
        outer, inner = run(client, f"[os.getpid(), {nested(name, 'os.getpid()')}]", name)
        assert outer != inner
    says(run(client, nested(name, nested(name, "1")), name)["error"], "deadlock")


def test_requests_of_a_decoupled_model_make_their_calls_at_the_same_time(client):
    with ThreadPoolExecutor(8) as pool:
        codes = [f"make('twice', {n}).exec()" for n in range(16)]
        found = list(pool.map(lambda code: run(client, code, "threaded"), codes))
    assert found == [{"Y": [[4 * n]]} for n in range(16)]


def test_initialize_cannot_call_as_in_triton(client):
    says(run(client, "EARLY"), "call from execute")


def test_a_model_can_ask_whether_another_is_ready(client):
    asked = [("probe", ""), ("probe", "1"), ("twice", ""), ("probe", "3"), ("absent", "")]
    assert run(client, f"[pb.is_model_ready(*a) for a in {asked}]") == [1, 1, 1, 0, 0]


def test_a_wrong_argument_is_raised_where_the_request_is_made(client):
    with pytest.raises(batchline.ModelError, match="inputs holds NoneType"):
        run(client, "pb.InferenceRequest(model_name='probe', inputs=[None])")
    with pytest.raises(batchline.ModelError, match="outputs must be a list of names"):
        run(client, "make('probe', requested_output_names='Y')")


def test_a_warm_up_calls_what_is_ready_and_does_not_wait_for_the_rest(served, tmp_path):
    body = """
    def execute(self, requests):
        print("the warm-up got", show(make("twice").exec()))
        return [make("late").exec()]
    """
    zero = {"data_type": "INT32", "dims": [1], "zero_data": True}
    sample = {"name": "s", "batch_size": 1, "inputs": {"X": zero}}
    models = {
        "early": caller(body, model_warmup=[sample]),
        "late": caller(body, model_warmup=[sample]),
    }
    worker = served.worker(repository=write_repository(tmp_path, models)).ready()
    says(worker.output, "got {'Y': [[4]]}", "cut short", "'late' is not ready")
    assert worker.stop() == 0
