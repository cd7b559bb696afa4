"""Shared entries and references, from a real client through Redis to real roles."""

import asyncio
import os
import signal
from collections import Counter

import numpy as np
import pytest

from batchline import DeadlineExceeded, InvalidRequest, ModelError
from batchline.broker.queue.backlog import read_backlog
from batchline.client.internals import job_board
from batchline.core import wire
from batchline.core.tensor import LARGE_BYTES, to_array
from batchline.transport.arena import ArenaAddress, Reference
from support import eventually, says
from support.models import ensemble, model, native, step, tensor, triton
from support.moved import blocks_in_use, counters
from support.probe import CALL, CRASH, PID, RAISE, REFUSE, ROWS, block, info
from support.processes import WAIT_AT_GATE
from support.together import Together, outcomes, values

from .probes import FACTORS, PROBES, rows, settle, take_dead_letter

pytestmark = pytest.mark.usefixtures("nothing_is_left")

LARGE = np.arange(LARGE_BYTES, dtype=np.int32)[np.newaxis]

_SEEN = tensor("SEEN", [1], "STRING")
# Both report what they see of each member. `watch` is how many members are to be cancelled.
_TRITON = f"""
def execute(self, requests):
    import pathlib
    parameters = json.loads(requests[0].parameters())
    exec({WAIT_AT_GATE!r})
    while sum(r.is_cancelled() for r in requests) < parameters.get("watch", 0):
        time.sleep(0.005)
    responses = []
    for request in requests:
        own = json.loads(request.parameters())
        y = pb.get_input_tensor_by_name(request, "X").as_numpy()
        if own.get("call"):
            [y] = pb.InferenceRequest(
                model_name="wide", inputs=request.inputs(), requested_output_names=["Y"],
                request_id=request.request_id(),
            ).exec().output_tensors()
            y = y.as_numpy()
        seen = f"{{request.request_id()}} {{own.get('p')}} {{[r.is_cancelled() for r in requests]}}"
        tensors = [pb.Tensor("Y", y), pb.Tensor("SEEN", np.array([[seen]], object))]
        responses.append(pb.InferenceResponse(tensors))
    return responses
"""
_NATIVE = f"""
parameters = requests[0].parameters
if "fail" in parameters:
    raise batchline.InvalidRequest(parameters["fail"])
exec({WAIT_AT_GATE!r})
while sum(r.cancelled for r in requests) < parameters.get("watch", 0):
    time.sleep(0.005)
cancelled = [request.cancelled for request in requests]
seen = [[f"{{r.id}} {{r.parameters.get('p')}} {{cancelled}}"] for r in requests]
y = np.concatenate([request.inputs["X"] for request in requests])
return {{"Y": y, "SEEN": np.array(seen, object)}}
"""
MODELS = PROBES | {
    "triton": (model(outputs=["Y", _SEEN], dynamic_batching={}), triton(_TRITON)),
    "native": (model(outputs=["Y", _SEEN], dynamic_batching={}), native(_NATIVE)),
}
each_way = pytest.mark.parametrize("name", FACTORS)


@pytest.mark.parametrize("name", ["wide", "chain"])
def test_each_member_is_counted_and_has_its_own_cost(served, together, name):
    """First, since earlier requests must be in the statistics already."""
    asked = Counter()

    def ask(*numbers):
        found = together.ask(name, [[[n], [n]] for n in numbers])
        asked.update("failed" if isinstance(r, Exception) else "successes" for r in found)
        return found

    eventually(lambda: ask(1, 2) and together.sizes() == [2], "a shared entry")
    ask(1, 2, RAISE, 4)
    first, *others = ask(1, 2, 3, 4)
    assert together.sizes() == [4]
    assert first.cost.compute_seconds > 0
    assert name == "chain" or {each.cost for each in others} == {first.cost}
    wanted = asked["successes"], 2 * asked["successes"], 1

    def counted():
        found = counters(served, name)
        return found["successes"], found["rows"], found["failures:BACKEND"]

    eventually(lambda: counted() == wanted, f"the statistics to be {wanted}")


def test_a_client_shares_entries_by_itself_once_a_light_model_answers(served):
    with Together(served.url, eager=False) as together:
        together.ask("wide", rows(*range(16)))
        assert together.sizes() == [1] * 16
        eventually(lambda: together.ask("wide", rows(*range(16))) and together.sizes() == [16])


@each_way
def test_bad_members_fail_alone(together, name):
    together.begin_sharing(name)
    found = together.ask(name, rows(1, RAISE, 3, 4, REFUSE, 6))
    assert together.sizes() == [6]
    k = FACTORS[name]
    assert values(found) == [k, ModelError, 3 * k, 4 * k, InvalidRequest, 6 * k]


@pytest.mark.parametrize("name", ["narrow", "chain"])
def test_batches_cut_a_cohort(together, name):
    together.begin_sharing(name)
    found = together.ask(name, rows(*range(7)))
    assert together.sizes() == [7]
    assert values(found) == [n * FACTORS[name] for n in range(7)]
    assert sorted(info(each, ROWS) for each in found) == [1] + [2] * 6


@each_way
def test_a_cancelled_member_and_a_late_one_leave_the_others_be(served, together, gate, calls, name):
    together.begin_sharing(name)
    first = "wide" if name == "chain" else name
    block(served.client, gate, first)
    options = {n: {"request_id": f"r{n}", "parameters": calls.parameters} for n in range(5)}
    options[3]["timeout"] = 0.3
    futures = together.send(name, rows(*range(5)), options)
    assert together.sizes() == [5]
    backlog = read_backlog(served.broker, name)
    assert backlog.waiting + backlog.held in ((4, 5, 6) if name == "chain" else (6,))
    futures.pop(1).cancel()
    assert isinstance(futures[2].exception(), DeadlineExceeded)
    together.run(asyncio.sleep(0.3))  # The deadline counts from when Redis had the entry.
    gate.open()
    k = FACTORS[name]
    assert values(outcomes(futures)) == [0, 2 * k, DeadlineExceeded, 4 * k]
    assert {"r0", "r2", "r4"} <= set(calls.ids()) <= {"r0", "r1", "r2", "r4"}


@pytest.mark.parametrize("name", ["triton", "native"])
def test_a_model_sees_each_members_id_parameters_and_cancellation(together, gate, name):
    together.begin_sharing(name)
    options = {n: {"request_id": f"r{n}", "parameters": {"p": n}} for n in range(3)}
    options[0]["parameters"] |= gate.parameters | {"watch": 1}
    futures = together.send(name, rows(5, 6, 7), options)
    assert together.sizes() == [3]
    gate.entered()
    futures.pop(1).cancel()
    gate.open()
    assert [(r.id, r["Y"].item(), r["SEEN"].item().decode()) for r in outcomes(futures)] == [
        ("r0", 5, "r0 0 [False, True, False]"),
        ("r2", 7, "r2 2 [False, True, False]"),
    ]


def test_members_call_other_models(together):
    together.begin_sharing("triton")
    options = {n: {"parameters": {"call": True}} for n in (0, 2)}
    assert values(together.ask("triton", rows(5, 6, 7), options)) == [10, 6, 14]
    assert together.sizes() == [3]


def test_a_receiver_that_raises_costs_no_other_its_response(together):
    together.begin_sharing("wide")

    async def ask():
        reported, heard = asyncio.Queue(), asyncio.Queue()
        asyncio.get_running_loop().set_exception_handler(lambda _, it: reported.put_nowait(it))
        channel = job_board(together.client, "wide").channel
        for x in ([[1, 2]], [[1]]):  # One has an entry of its own, and one shares the others'.
            channel.start({"X": x}, {}, lambda result: 1 / 0)
        for n in range(3):
            channel.start({"X": [[n]]}, {}, heard.put_nowait)
        ys = [to_array((await heard.get()).outputs["Y"]).item() for _ in range(3)]
        return ys, [type((await reported.get())["exception"]) for _ in range(2)]

    assert together.run(ask()) == ([0, 2, 4], [ZeroDivisionError] * 2)


def test_an_instance_is_killed_after_it_has_answered_some_members(served, together, gate, calls):
    together.begin_sharing("narrow")
    options = {n: {"request_id": f"r{n}", "parameters": calls.parameters} for n in range(6)}
    options[2]["parameters"] = calls.parameters | gate.parameters
    futures = together.send("narrow", rows(*range(6)), options)
    assert together.sizes() == [6]
    pid = gate.entered()
    assert values(outcomes(futures[:2])) == [0, 2]
    os.kill(pid, signal.SIGKILL)
    gate.open()
    found = outcomes(futures)
    assert values(found) == [2 * n for n in range(6)]
    assert [info(each, PID) == pid for each in found] == [True] * 2 + [False] * 4
    assert len({info(each, CALL) for each in found[2:]}) == 4
    assert sorted(calls.ids()) == ["r0", "r1", "r2", "r2", "r3", "r4", "r5"]


@pytest.mark.parametrize("name", ["wide", "chain"])
def test_a_member_that_kills_has_a_dead_letter_of_its_own(served, together, name):
    together.begin_sharing(name)
    found = together.ask(name, rows(1, CRASH, 3), {1: {"request_id": "killer"}})
    assert together.sizes() == [3]
    assert values(found) == [FACTORS[name], ModelError, 3 * FACTORS[name]]
    letter = take_dead_letter(served, name)
    assert (letter.id, letter.count, to_array(letter.inputs["X"]).item()) == ("killer", 1, CRASH)


def test_a_coordinator_is_killed_after_it_has_answered_some_members(site, gate, calls):
    site.write(**PROBES | {"chain": ensemble(step("narrow", "X", "Y"))})
    worker, first = site.worker("--model=narrow"), site.coordinator("--lease=1")
    for role in (worker, first):
        role.ready()
    with Together(site.url) as together:
        together.begin_sharing("chain")
        options = {n: {"request_id": f"r{n}", "parameters": calls.parameters} for n in range(6)}
        options[2]["parameters"] = calls.parameters | gate.parameters
        futures = together.send("chain", rows(*range(6)), options)
        assert together.sizes() == [6]
        gate.entered()
        assert values(outcomes(futures[:2])) == [0, 2]
        first.kill()
        site.coordinator("--lease=1")
        gate.open()
        assert values(outcomes(futures)) == [2 * n for n in range(6)]
    assert (calls.ids().count("r0"), calls.ids().count("r1")) == (1, 1)
    settle(site)


class TestReferences:
    @pytest.mark.parametrize("name", ["wide", "chain"])
    def test_nothing_large_is_queued_and_the_caller_may_reuse_its_array(
        self, served, together, gate, name
    ):
        together.begin_lending(name, LARGE)
        block(served.client, gate, "wide")
        x = LARGE.copy()
        [future] = together.send(name, [x])
        x[...] = 0
        queued = served.redis.xrange(served.keys(name).intake)
        assert max(len(fields[b"request"]) for _, fields in queued) < 1000
        gate.open()
        assert np.array_equal(future.result()["Y"], LARGE * FACTORS[name])
        before = blocks_in_use(served.role)
        for _ in range(4):
            together.ask(name, [LARGE])
        eventually(lambda: blocks_in_use(served.role) <= before + 1, "blocks to be used again")

    def test_a_job_never_refers(self, together):
        together.begin_lending("wide", LARGE)

        async def submit():
            return await (await together.client.submit("wide", {"X": LARGE})).result()

        assert np.array_equal(together.run(submit())["Y"], LARGE * 2)
        assert together.references() == [True, False]

    @pytest.mark.parametrize("name", ["wide", "chain"])
    def test_the_bytes_follow_a_reference_that_cannot_be_opened(self, together, monkeypatch, name):
        """As if the caller's memory were hidden from its consumers."""
        together.begin_lending(name, LARGE)
        fields = Reference.fields

        def elsewhere(reference):
            address, *block = fields(reference)
            return ArenaAddress(address.name + "0", address.pid, address.descriptor), *block

        monkeypatch.setattr(Reference, "fields", elsewhere)
        for sent in ([True, False], [False]):
            [response] = together.ask(name, [LARGE])
            assert np.array_equal(response["Y"], LARGE * FACTORS[name])
            eventually(lambda sent=sent: together.references() == sent)

    def test_a_models_own_error_is_not_taken_for_a_request_for_bytes(self, together):
        options = {"parameters": {"fail": wire.NEEDS_BYTES}}
        [error] = together.ask("native", rows(1), {0: options})
        says(error, wire.NEEDS_BYTES)
        assert together.sizes() == [1]

    @pytest.mark.parametrize("name", ["wide", "chain"])
    def test_a_killers_dead_letter_has_its_bytes(self, served, together, name):
        together.begin_lending(name, LARGE)
        x = LARGE + CRASH
        assert values(together.ask(name, [x])) == [ModelError]
        assert together.references() == [True]
        assert np.array_equal(to_array(take_dead_letter(served, name).inputs["X"]), x)
