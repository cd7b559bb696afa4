"""A signal handler that raises inside a blocking call, as Ctrl-C or an alarm's timeout does."""

import asyncio
import gc
import itertools
import sys
import threading

import pytest

from batchline import AsyncClient
from batchline.client.blocking import Stream
from batchline.client.loop import LoopThread
from batchline.core.messages import Result
from support import PATIENCE_S

# At a call's first moment its coroutine has been made, and nothing has yet been told of it.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


@pytest.fixture
def loop():
    loop = LoopThread()
    yield loop
    closing = threading.Thread(target=loop.close, args=[lambda: asyncio.sleep(0)], daemon=True)
    closing.start()
    closing.join(PATIENCE_S)


def is_interrupted(call, moment):
    """Raise in `call` at one of the moments at which Python runs signal handlers: as a function
    begins, and as a built-in one returns. False if the call has fewer such moments.
    """
    moments = itertools.count()

    def interrupt(_frame, event, _argument):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    gc.disable()  # A finalizer would swallow the interrupt.
    try:
        sys.setprofile(interrupt)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    finally:
        gc.enable()
    return False


def test_the_loop_goes_on_after_a_call_is_interrupted_at_any_moment(loop):
    for moment in itertools.count():
        if not is_interrupted(lambda: loop.run(asyncio.sleep(0.001)), moment):
            break
        for _ in range(2):  # The second comes after all that the interrupted call left to do.
            loop.start(asyncio.sleep(0.002)).result(PATIENCE_S)
    assert moment > 1


def test_an_interrupted_call_does_nothing_more_once_it_has_raised(loop):
    """Otherwise a job could be stored with what its caller wrote to the inputs afterwards."""
    inputs, seen = ["own"], set()

    async def call():
        try:
            await asyncio.sleep(0.001)
        finally:
            seen.add(inputs[0])

    for moment in itertools.count():
        if not is_interrupted(lambda: loop.run(call()), moment):
            break
        inputs[0] = "changed"
        loop.start(asyncio.sleep(0.005)).result(PATIENCE_S)
        inputs[0] = "own"
        assert seen <= {"own"}
    assert seen == {"own"}


def test_a_stream_keeps_the_responses_that_came_as_its_wait_was_interrupted(loop, monkeypatch):
    class Source:
        request_id = ""

        def __init__(self):
            self._reader = self
            self.left = [Result({}, index=index) for index in range(3)]

        async def open(self):
            pass

        async def take(self, _most):
            taken, self.left = self.left, []
            return taken

    def interrupted(coroutine):
        LoopThread.run(loop, coroutine)
        raise KeyboardInterrupt

    stream = Stream(Source(), loop)
    monkeypatch.setattr(loop, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    monkeypatch.undo()
    assert [response.index for response in stream] == [0, 1, 2]


def test_a_stream_that_is_interrupted_as_it_is_made_is_dropped_quietly(site, monkeypatch):
    unraisable, client = [], AsyncClient(site.url)
    client.stream("m", {})
    monkeypatch.setattr(sys, "unraisablehook", lambda event: unraisable.append(event.exc_type))
    for moment in itertools.count():
        if not is_interrupted(lambda: client.stream("m", {}), moment):
            break
    assert AttributeError not in unraisable
