"""Models that call `sys.exit`, and coroutines that leave work to tasks or block their loop."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import batchline
from batchline.workers.backends.triton import event_loop
from support import says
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


def module():
    return sys.modules["1.model"]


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
    count = 40  # More than asyncio's own pool of threads has on any machine.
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


def assert_next_request_waits(m, held, release):
    """`held` requests are taken and cancelled. The next is taken only after `release`."""
    for _ in range(held):
        m.stream(ONE).close()
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(m.stream, ONE)
        try:
            with pytest.raises(TimeoutError):
                following.result(0.3)
        finally:
            release()
        assert outputs(following.result()) == [1]


def test_a_coroutine_that_blocks_its_loop_is_given_no_more_requests(loaded):
    source = triton("""
        async def execute(self, requests):
            GO.wait(30)
            await send_later(requests[0])
    """)
    m = loaded(model(**DECOUPLED), source + HELPERS + "GO = threading.Event()")
    assert_next_request_waits(m, 1, module().GO.set)


def test_coroutines_that_outlast_their_requests_are_bounded(loaded, monkeypatch):
    monkeypatch.setattr(event_loop, "_MAX_BATCHES", 3)
    source = triton("""
        async def execute(self, requests):
            while not GO.is_set():
                await asyncio.sleep(0.01)
            await send_later(requests[0])
    """)
    m = loaded(model(**DECOUPLED), source + HELPERS + "GO = threading.Event()")
    assert_next_request_waits(m, 3, module().GO.set)
