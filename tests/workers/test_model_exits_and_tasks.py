"""Models that call `sys.exit`, and coroutines that leave work to tasks or block their loop."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import batchline
from batchline.workers.backends.triton import event_loop
from support import eventually, says
from support.loading import loaded as loaded
from support.models import model, native, triton

DECOUPLED = {"model_transaction_policy": {"decoupled": True}}
ONE, ZERO = {"X": [[1]]}, {"X": [[0]]}
HELPERS = """
import asyncio, sys

def check(x):
    if not x.all():
        sys.exit(3)
    return x

def respond(request):
    return pb.InferenceResponse([pb.Tensor("Y", check(request.inputs()[0].as_numpy()))])

async def later(request):
    await asyncio.sleep(0.01)
    return respond(request)

async def send_later(request):
    response = await later(request)
    request.get_response_sender().send(response, 1)
"""
EXITING = {
    "predict": native("return {'Y': check(inputs['X'])}"),
    "execute": triton("def execute(self, requests): return list(map(respond, requests))"),
    "coroutine": triton("async def execute(self, requests): return list(map(respond, requests))"),
    "task": triton(
        "async def execute(self, requests): return await asyncio.gather(*map(later, requests))"
    ),
}
EXITING_STREAMS = {
    "generator": native("yield {'Y': check(inputs['X'])}", "stream(self, inputs, request)"),
    "function": native("return [{'Y': check(inputs['X'])}]", "stream(self, inputs, request)"),
    "execute": triton("def execute(self, r): r[0].get_response_sender().send(respond(r[0]), 1)"),
    "task": triton("async def execute(self, r): await asyncio.create_task(send_later(r[0]))"),
}


def outputs(responses):
    return [response["Y"].item() for response in responses]


@pytest.mark.parametrize("style", EXITING)
def test_sys_exit_fails_only_its_own_request(loaded, style):
    m = loaded(model(dynamic_batching={}), EXITING[style] + HELPERS)
    first, bad, last = m.infer_batch([ONE, ZERO, ONE])
    assert isinstance(bad, batchline.ModelError)
    says(bad, "'m'", "SystemExit(3)")
    assert outputs([first, last]) == [1, 1]


@pytest.mark.parametrize("style", EXITING_STREAMS)
def test_sys_exit_ends_only_its_own_stream(loaded, style):
    m = loaded(model(**DECOUPLED), EXITING_STREAMS[style] + HELPERS)
    with pytest.raises(batchline.ModelError, match=r"SystemExit\(3\)"):
        list(m.stream(ZERO, timeout=30))
    assert outputs(m.stream(ONE, timeout=30)) == [1]


def test_a_cancellation_that_escapes_a_coroutine_fails_its_request(loaded):
    m = loaded(
        model(), triton("async def execute(self, r): raise asyncio.CancelledError") + HELPERS
    )
    with pytest.raises(batchline.ModelError, match="CancelledError"):
        m.infer(ONE)


def test_a_coroutine_that_is_not_decoupled_answers_from_tasks(loaded):
    source = triton("""
        async def execute(self, requests):
            for request in requests:
                asyncio.create_task(send_later(request))
    """)
    m = loaded(model(dynamic_batching={}), source + HELPERS)
    assert outputs(m.infer_batch([(ONE, {"timeout": 30}), {"X": [[2]]}])) == [1, 2]


def test_a_coroutine_that_forgets_to_return_is_told_so(loaded):
    with pytest.raises(batchline.ModelError, match="must return a list, not NoneType"):
        loaded(model(), triton("async def execute(self, requests): pass")).infer(ONE)


@pytest.mark.parametrize("reading", ["next(responses)", "await anext(responses)"])
def test_coroutines_that_read_decoupled_calls_overlap(loaded, reading):
    count = 32  # More than asyncio's own pool has threads, on all but large machines.
    everyone = threading.Barrier(count, timeout=30)

    def slow(inputs):
        everyone.wait()
        yield {"Y": inputs["X"]}

    source = triton(f"""
        async def execute(self, requests):
            [request] = requests
            call = pb.InferenceRequest(model_name="slow", inputs=request.inputs())
            responses = await call.async_exec(decoupled=True)
            request.get_response_sender().send({reading}, 1)
    """)
    m = loaded(model(**DECOUPLED), source, models={"slow": slow})
    streams = [m.stream({"X": [[n]]}) for n in range(count)]
    assert [outputs(stream) for stream in streams] == [[n] for n in range(count)]


HOLDING = triton("""
    def execute(self, requests):
        TAKEN.append(None)
        return work(requests[0])
""")
BLOCKS_ITS_LOOP = """
async def work(request):
    GO.wait(60)
    await send_later(request)
"""
OUTLASTS_ITS_REQUEST = """
async def work(request):
    await send_later(request)
    while not GO.is_set():
        await asyncio.sleep(0.01)
"""


@pytest.mark.parametrize(
    ("work", "most"), [(BLOCKS_ITS_LOOP, 1), (OUTLASTS_ITS_REQUEST, 3)], ids=["blocks", "outlasts"]
)
def test_a_coroutine_that_is_behind_is_given_no_more_requests(loaded, monkeypatch, work, most):
    monkeypatch.setattr(event_loop, "_MAX_BATCHES", 3)
    m = loaded(model(**DECOUPLED), HOLDING + HELPERS + work + "TAKEN, GO = [], threading.Event()")
    module = sys.modules["1.model"]
    with ThreadPoolExecutor(5) as pool:
        readers = [pool.submit(lambda: outputs(m.stream(ONE))) for _ in range(5)]
        eventually(lambda: len(module.TAKEN) >= most)
        time.sleep(0.2)
        taken = len(module.TAKEN)
        module.GO.set()
    assert (taken, [reader.result() for reader in readers]) == (most, [[1]] * 5)
