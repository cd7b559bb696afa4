"""How a client ends when nobody closes it in good time."""

import asyncio
import gc
import subprocess
import sys
import threading

import pytest

import batchline
from support import PATIENCE_S, eventually
from support.probe import probe

MODELS = {"m": probe()}


def run_script(url, code):
    script = f"import batchline, gc, os, sys\nclient = batchline.Client({url!r})\nif True:{code}"
    command = [sys.executable, "-P", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_dropped_client_closes_once_its_jobs_are_dropped_too(served):
    def connections():
        return {connection["id"] for connection in served.redis.client_list()}

    threads = set(threading.enumerate())
    job = batchline.Client(served.url).submit("m", {"X": [[1]]})
    [thread] = set(threading.enumerate()) - threads
    gc.collect()
    assert job.result()["Y"].item() == 2
    before = connections()
    del job
    eventually(lambda: not thread.is_alive(), "the end of the client's thread")
    eventually(lambda: before - connections(), "the end of its connections")


def test_closing_from_a_finalizer_does_not_hold_up_the_exit(served):
    code = """
        class Service:
            def __del__(self):
                self.client.close()

        service = Service()
        service.client = client
        client.infer("m", {"X": [[1]]})
    """
    run_script(served.url, code)


def test_a_client_can_connect_to_a_named_host_after_the_main_thread_has_ended(served):
    code = """
        import atexit
        atexit.register(client.infer, "m", {"X": [[1]]})
    """
    assert "127.0.0.1" in served.url
    run_script(served.url.replace("127.0.0.1", "localhost"), code)


def test_a_finalizer_can_use_a_client_that_is_collected_with_it(served):
    code = """
        class Service:
            def __del__(self):
                answers.append(self.client.infer("m", {"X": [[1]]})["Y"].item())

        answers, service = [], Service()
        service.client, service.cycle = client, service
        del client, service
        gc.collect()
        assert answers == [2]
    """
    run_script(served.url, code)


def test_a_forked_child_can_drop_the_client_and_leave_the_parents_working(served):
    code = """
        client.infer("m", {"X": [[1]]})
        import warnings
        warnings.filterwarnings("ignore", ".* is multi-threaded")  # From Python 3.12 on.
        if not os.fork():
            del client
            gc.collect()
            sys.exit()
        assert os.wait()[1] == 0
        assert client.infer("m", {"X": [[2]]})["Y"].item() == 4
    """
    run_script(served.url, code)


def test_an_async_client_names_the_mistake_of_using_it_on_another_loop(served):
    client, inputs = batchline.AsyncClient(served.url), {"X": [[1]]}
    with asyncio.Runner() as first:
        first.run(client.submit("m", inputs))
        for call in (client.infer, client.submit):
            with pytest.raises(RuntimeError, match="only on the event loop that first used it"):
                asyncio.run(asyncio.wait_for(call("m", inputs), PATIENCE_S))
        first.run(client.close())
    asyncio.run(client.close())  # With nothing left to close, any loop will do.
