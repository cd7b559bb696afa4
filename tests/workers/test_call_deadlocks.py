"""Instances that wait for each other's calls. One call gives way, and only if it must."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchline.broker.fleet.membership import Fleet, Member
from batchline.broker.fleet.view import FleetView
from batchline.broker.fleet.waits import CallWait, call_holders, exchange_waits
from batchline.broker.keys import GROUP
from batchline.workers.bls.caller import ModelCall
from batchline.workers.bls.deadlocks import blockers, deadlock_to_break
from support import eventually, says
from support.models import ensemble, load, model, step, tensor, triton

# A request waits until `meet` requests have arrived, and then makes the calls in its `route`.
HELPERS = """
import asyncio, pathlib

def arrive(request):
    parameters = json.loads(request.parameters())
    if folder := parameters.get("folder"):
        pathlib.Path(folder, request.request_id()).touch()
    return lambda: not folder or len(os.listdir(folder)) >= parameters["meet"]

def next_call(request):
    parameters = json.loads(request.parameters())
    if route := parameters["route"].split():
        onward = {"route": " ".join(route[1:]), "sleep": parameters["sleep"]}
        return pb.InferenceRequest(model_name=route[0], inputs=request.inputs(), parameters=onward)
    time.sleep(parameters["sleep"])

def report(response=None):
    if response and not response.has_error():
        return response
    text = json.dumps(response and [response.error().code(), response.error().message()])
    return pb.InferenceResponse([pb.Tensor("Y", np.array([[text]], object))])
"""
BLOCKING = """
    def execute(self, requests):
        [request] = requests
        met = arrive(request)
        while not met():
            time.sleep(0.01)
        call = next_call(request)
        request.get_response_sender().send(report(call and {}), 1)
"""
COROUTINE = """
    async def execute(self, requests):
        [request] = requests
        met = arrive(request)
        while not met():
            await asyncio.sleep(0.01)
        call = next_call(request)
        request.get_response_sender().send(report(call and {}), 1)
"""
MAX_STREAMS = 32


def routing(body, call, count=1, decoupled=True):
    config = model(
        outputs=[tensor("Y", [1], "BYTES")],
        instance_group=[{"count": count}],
        model_transaction_policy={"decoupled": decoupled},
        batchline={"max_streams": MAX_STREAMS} if decoupled else {},
    )
    return config, triton(body.format(call)) + HELPERS


STREAMED = "next(call.exec(decoupled=True))"
MODELS = {
    "pair": routing(BLOCKING, "call.exec()", count=2, decoupled=False),
    "inline": routing(BLOCKING, STREAMED),
    "on_loop": routing(COROUTINE, STREAMED),
    "awaiting": routing(COROUTINE, "next(await call.async_exec(decoupled=True))"),
}
UNAVAILABLE = 4


def run(client, folder, routes, sleep=0):
    """Starts each route's request, and lets them make their calls once all are running."""

    def one(number):
        name, _, route = routes[number].partition(" ")
        parameters = {"route": route, "sleep": sleep, "folder": str(folder), "meet": len(routes)}
        options = {"parameters": parameters, "request_id": str(number), "timeout": 90}
        with client.stream(name, {"X": [[1]]}, **options) as responses:
            return json.loads(next(responses)["Y"].item())

    with ThreadPoolExecutor(len(routes)) as pool:
        futures = []
        for number in range(len(routes)):  # One by one, so that no instance reads ahead.
            futures.append(pool.submit(one, number))
            eventually((folder / str(number)).exists, "the request to start")
        return [future.result() for future in futures]


@pytest.mark.parametrize(
    "routes",
    [
        ["pair pair", "pair pair"],
        ["inline on_loop", "on_loop inline"],
        ["inline awaiting"] + ["awaiting inline"] * MAX_STREAMS,
    ],
    ids=["itself", "cycle", "all streams waiting"],
)
def test_a_deadlock_ends_with_an_error_for_one_side_and_answers_for_the_other(
    client, tmp_path, routes
):
    outcomes = run(client, tmp_path, routes)
    errors = [outcome for outcome in outcomes if outcome]
    assert 0 < len(errors) < len(outcomes)
    for code, message in errors:
        assert code == UNAVAILABLE
        says(message, "deadlock", "instance_group")


def test_a_slow_call_to_another_instance_of_the_same_model_is_left_alone(client, tmp_path):
    assert run(client, tmp_path, ["pair pair"], sleep=1.5) == [None]


def test_redis_shows_who_holds_a_call_once_all_older_calls_are_read(site):
    queue, now_s = site.keys("m").retry, round(time.time())
    assert call_holders(site.broker, "m", now_s) == set()
    for age_s in (9, 8, 1):
        site.redis.xadd(queue, {"request": ""}, id=f"{(now_s - age_s) * 1000}-0")
    site.redis.xgroup_create(queue, GROUP, "0")
    seen = []
    for consumer in "abc":
        site.redis.xreadgroup(GROUP, consumer, {queue: ">"}, count=1)
        seen.append(call_holders(site.broker, "m", now_s - 5))
    assert seen == [set(), set(), {"a", "b"}]


def waits(**blocked_by):
    """In the order in which the calls were made. Each word is a set of one-letter instances."""
    return {
        name: CallWait(since_s, 0, [frozenset(word) for word in words.split()])
        for since_s, (name, words) in enumerate(blocked_by.items())
    }


@pytest.mark.parametrize(
    ("found", "giving_way"),
    [
        (waits(a="ab", b="ab"), "b"),
        (waits(a="a"), "a"),
        (waits(a="b", b="c", c="a"), "c"),
        (waits(a="abc", b="abc"), ""),
        (waits(a="b", b="c"), ""),
        (waits(a="b", b="a", c="a"), "b"),
        (waits(a="b", b="a", c="d", d="c"), "bd"),
        (waits(a="x b", b="x a"), "b"),
    ],
)
def test_only_the_newest_call_of_each_cycle_gives_way(found, giving_way):
    assert "".join(name for name in found if deadlock_to_break(name, found)) == giving_way


@pytest.mark.parametrize(
    ("name", "holders", "age_s", "expected"),
    [
        ("m", "", 1, ["abc"]),
        ("m", "b", 1, ["b"]),
        ("m", "", 99, ["abc"]),
        ("e", "", 1, []),
        ("e", "", 6, ["bc"]),
        ("e", "", 31, ["b", "c"]),
    ],
)
def test_a_step_whose_place_is_unknown_counts_as_stuck_only_in_time(name, holders, age_s, expected):
    instances = {name: {"model": "m", "version": 1, "ready": True} for name in "abc"}
    models = load(m=model(), e=ensemble(step("m", "X", "Y")))
    view = FleetView(models, Fleet((Member("worker", instances),)))
    found = blockers(view, ModelCall(name, {}, {}, ()), ["a"], set(holders), age_s)
    assert sorted("".join(sorted(instances)) for instances in found) == expected


def test_waits_are_exchanged_in_a_redis_that_is_full(deploy, own_redis):
    site, wait = deploy(own_redis()), CallWait(1.0, 2.0, [frozenset("b")])
    site.redis.config_set("maxmemory", 1)
    exchange_waits(site.broker, "a", wait)
    assert exchange_waits(site.broker, "b", wait) == {"a": wait, "b": wait}


def test_preserve_ordering_holds_no_call_behind_the_one_that_waits_for_it(site):
    config, source = routing(BLOCKING, "call.exec()", count=3, decoupled=False)
    site.serve(m=(config | {"dynamic_batching": {"preserve_ordering": True}}, source))
    parameters = {"route": "m m", "sleep": 0}
    response = site.client.infer("m", {"X": [[1]]}, parameters=parameters, timeout=30)
    assert json.loads(response["Y"].item()) is None
