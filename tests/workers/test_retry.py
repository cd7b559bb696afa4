"""A model raises `Retry`: its request waits in Redis, and runs again."""

import asyncio
import itertools
import time

import pytest

import batchline
from batchline import testing
from batchline.broker.queue.backlog import read_backlog
from batchline.broker.queue.postponing import wait_s
from support import PATIENCE_S, eventually, says
from support.models import ensemble, model, native, step, triton, write_repository
from support.processes import WAIT_AT_GATE

#: Logs the request's id, and says whether it has been run no more than X times.
_FAILS = """
def fails(request_id, parameters, times):
    with open(parameters["log"], "a+") as log:
        print(request_id, file=log)
        log.seek(0)
        return log.read().split().count(request_id) <= times
"""
RAISES = native(f"""
    for request in requests:
        exec({WAIT_AT_GATE!r}, globals(), {{"parameters": request.parameters}})
    if any([fails(r.id, r.parameters, inputs["X"][r.rows].item()) for r in requests]):
        away = ConnectionError("the database is away")
        raise batchline.Retry(requests[0].parameters.get("after", 0)) from away
    return {{"Y": inputs["X"]}}
    """)
LISTS = native("""
    xs = [inputs["X"][r.rows] for r in requests]
    return [
        batchline.Retry(0) if fails(r.id, r.parameters, x.item()) else {"Y": x}
        for r, x in zip(requests, xs)
    ]
    """)
TRITON = triton("""
    def execute(self, requests):
        import batchline
        [request] = requests
        x = pb.get_input_tensor_by_name(request, "X").as_numpy()
        if fails(request.request_id(), json.loads(request.parameters()), x.item()):
            raise batchline.Retry(0)
        return [pb.InferenceResponse([pb.Tensor("Y", x)])]
    """)
STREAMS = native(
    """
    if request.parameters.get("early"):
        yield {"Y": [[0]]}
    if fails(request.id, request.parameters, inputs["X"].item()):
        raise batchline.Retry(0)
    yield {"Y": inputs["X"]}
    """,
    "stream(self, inputs, request)",
)
BATCHES = {"dynamic_batching": {}}
TIMED = {"dynamic_batching": {"default_queue_policy": {"default_timeout_microseconds": 10**6}}}
MODELS = {
    "raises": (model(**BATCHES), RAISES + _FAILS),
    "lists": (model(**BATCHES), LISTS + _FAILS),
    "triton": (model(), TRITON + _FAILS),
    "streams": (model(), STREAMS + _FAILS),
    "timed": (model(**TIMED), RAISES + _FAILS),
    "stateful": (model(max_batch_size=1, sequence_batching={}), RAISES + _FAILS),
    "double": model(),
    "chain": ensemble(step("raises", "X", "M"), step("double", "M", "Y")),
    "streamed": ensemble(step("streams", "X", "Y")),
}
_ids = map("r{}".format, itertools.count())


def asking(calls, times, **parameters):
    """The arguments of a request whose model fails so many times."""
    given = calls.parameters | parameters
    return {"inputs": {"X": [[times]]}, "request_id": next(_ids), "parameters": given}


def is_empty(served, name):
    ends = "load", "postponed", "postponed:entries", "settled"
    return not any(served.redis.keys(f"*{served.namespace}:{name}:*{end}") for end in ends)


@pytest.mark.parametrize("name", ["raises", "lists", "triton", "chain"])
def test_a_request_runs_again_until_it_succeeds_or_has_had_max_attempts(served, calls, name):
    lucky, unlucky = asking(calls, 2), asking(calls, 3)
    assert served.client.infer(name, **lucky)["Y"].item() == (4 if name == "chain" else 2)
    with pytest.raises(batchline.Unavailable) as caught:
        served.client.submit(name, **unlucky, tenant="t").result(PATIENCE_S)
    says(caught, "raised Retry", "attempt 3, and max_attempts is 3")
    if name in ("raises", "chain"):
        says(caught, "model 'raises'", "ConnectionError: the database is away")
    assert [calls.ids().count(each["request_id"]) for each in (lucky, unlucky)] == [3, 3]
    eventually(lambda: is_empty(served, name))


@pytest.mark.parametrize("name", ["raises", "chain"])
def test_no_request_fails_because_another_in_its_batch_always_does(client, calls, gate, name):
    client.submit("raises", **asking(calls, 0, **gate.parameters))
    gate.entered()
    doomed, *others = [client.submit(name, **asking(calls, times)) for times in (9, 0, 0, 0)]
    gate.open()
    assert [job.result(PATIENCE_S)["Y"].item() for job in others] == [0, 0, 0]
    with pytest.raises(batchline.Unavailable):
        doomed.result(PATIENCE_S)


def test_of_requests_that_share_an_entry_only_those_that_are_named_run_again(served, calls):
    async def ask(arguments):
        async with batchline.AsyncClient(served.url) as client:
            for _ in range(20):  # A client shares entries once it has seen a light model answer.
                await client.infer("lists", **asking(calls, 0))
            return await asyncio.gather(*(client.infer("lists", **each) for each in arguments))

    arguments = [asking(calls, n % 3) for n in range(24)]
    assert [response["Y"].item() for response in asyncio.run(ask(arguments))] == [0, 1, 2] * 8
    assert [calls.ids().count(each["request_id"]) for each in arguments] == [1, 2, 3] * 8
    eventually(lambda: is_empty(served, "lists"))


@pytest.mark.parametrize("name", ["raises", "chain"])
def test_a_waiting_job_is_queued_holds_no_instance_and_can_be_cancelled(served, calls, name):
    client = served.client
    job = client.submit(name, **asking(calls, 1, after=3600))
    eventually(lambda: (info := job.info()).attempts == 1 and info.status == "queued")
    assert read_backlog(served.broker, name)[:2] == (1, 0)
    assert client.infer(name, **asking(calls, 0))["Y"].item() == 0
    assert job.cancel()
    eventually(lambda: is_empty(served, name))
    assert calls.ids().count(job.id) == 1


def test_a_caller_that_leaves_ends_its_requests_wait(served, calls):
    async def leave():
        async with batchline.AsyncClient(served.url) as client:
            call = asyncio.create_task(client.infer("raises", **asking(calls, 1, after=3600)))
            await asyncio.to_thread(eventually, lambda: served.redis.keys("*:raises:0}:postponed"))
            call.cancel()

    asyncio.run(leave())
    eventually(lambda: is_empty(served, "raises"))
    assert len(calls.ids()) == 1


def test_a_waiting_request_keeps_its_deadline(served, calls):
    job = served.client.submit("raises", **asking(calls, 1, after=3600), timeout=1)
    with pytest.raises(batchline.DeadlineExceeded):
        job.result(PATIENCE_S)
    eventually(lambda: is_empty(served, "raises"))


def test_a_wait_lasts_as_long_as_was_asked_and_is_no_part_of_the_queue_timeout(client, calls):
    started_s = time.monotonic()
    assert client.infer("timed", **asking(calls, 1, after=1.1))["Y"].item() == 1
    assert time.monotonic() - started_s >= 1.1


def test_a_waiting_job_outlives_the_worker_that_postponed_it(site, calls):
    site.write(m=MODELS["raises"])
    worker = site.worker("--lease=2").ready()
    job = site.client.submit("m", **asking(calls, 1, after=1))
    eventually(lambda: site.redis.keys(f"*{site.namespace}*:postponed") or len(calls.ids()) > 1)
    worker.kill()
    site.worker()
    assert job.result(PATIENCE_S)["Y"].item() == 1


@pytest.mark.parametrize("name", ["streams", "streamed"])
def test_a_stream_runs_again_only_if_it_has_sent_nothing(client, calls, name):
    assert [each["Y"].item() for each in client.stream(name, **asking(calls, 2))] == [2]
    responses = iter(client.stream(name, **asking(calls, 1, early=True)))
    assert next(responses)["Y"].item() == 0
    with pytest.raises(batchline.Unavailable, match="has sent responses cannot run again"):
        next(responses)


def test_a_request_of_a_sequence_does_not_run_again(client, calls):
    with pytest.raises(batchline.Unavailable, match="sequence cannot run twice"):
        client.infer("stateful", **asking(calls, 1), sequence_id=1, sequence_start=True)
    assert len(calls.ids()) == 1


@pytest.mark.parametrize("name", ["raises", "chain"])
def test_a_unit_test_gets_the_retry_at_once(tmp_path, calls, name):
    root = write_repository(tmp_path / "models", MODELS)
    with testing.load(root / name) as loaded, pytest.raises(batchline.Retry) as caught:
        loaded.infer(**asking(calls, 1, after=30))
    assert caught.value.after == 30


def test_waits_double_up_to_five_minutes_and_differ():
    for attempts, least_s in ((1, 1), (2, 2), (5, 16), (10**6, 300)):
        waits_s = {wait_s(None, attempts) for _ in range(20)}
        assert len(waits_s) > 1
        assert least_s <= min(waits_s) <= max(waits_s) <= 1.5 * least_s


@pytest.mark.parametrize("after", ["the database is away", -1, float("nan"), 10**6, True])
def test_after_must_be_a_number_of_seconds(after):
    with pytest.raises(ValueError, match="after must be a number of seconds from 0 to 86400"):
        batchline.Retry(after)
