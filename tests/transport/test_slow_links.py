"""Links over which one message takes several times the coordinator's patience to cross."""

import contextlib
import socket
import threading
import time

import numpy as np
import pytest

from batchline.core.messages import Result
from batchline.transport.hub import Hub
from batchline.transport.links import Links
from batchline.transport.messages import Offer, Results, Steps, Welcome
from batchline.transport.sharing import Memory
from batchline.transport.sockets import Poller
from batchline.transport.steps import StepRequest
from support import eventually
from support.models import request_of

OFFER = Offer("m", 1, True, 8, 16)
SILENCE_S = 0.5
#: The proxy passes on one piece in each pause, so LARGE takes 1.3 s or more.
PIECE_BYTES, PAUSE_S = 4096, 0.08
LARGE = request_of({"X": np.arange(2**14, dtype=np.int32)[np.newaxis]})


@contextlib.contextmanager
def throttled(port):
    """Gives the port of a slow proxy. It takes one connection, so a link that ends stays down."""

    def pump(source, target):
        with contextlib.suppress(OSError):
            while piece := source.recv(PIECE_BYTES):
                target.sendall(piece)
                time.sleep(PAUSE_S * len(piece) / PIECE_BYTES)

    def connect():
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            threading.Thread(target=pump, args=(far, near), daemon=True).start()
            pump(near, far)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=connect, daemon=True).start()
        yield listener.getsockname()[1]


def heard(hub):
    if hub.auth_socket in Poller([hub.socket, hub.auth_socket]).wait(0.01):
        hub.answer_auth()
    return [message for _, message in hub.receive()]


@pytest.fixture
def link():
    """A hub, an instance's links to it through the proxy, and their session."""
    with (
        contextlib.closing(Hub("127.0.0.1", 0, None, SILENCE_S)) as hub,
        throttled(int(hub.endpoint["tcp"].rpartition(":")[2])) as port,
        contextlib.closing(Links("worker", OFFER, Memory())) as links,
    ):
        links.follow({"c": hub.endpoint | {"path": "/elsewhere", "tcp": f"tcp://127.0.0.1:{port}"}})
        assert eventually(lambda: list(links.receive("c")) or heard(hub)) == [Welcome()]
        [(session, _)] = eventually(lambda: list(links.receive("c")))
        assert eventually(lambda: heard(hub)) == [OFFER]
        yield hub, links, session


def test_a_slow_result_arrives(link):
    hub, links, session = link
    results = Results([(5, Result(LARGE.inputs))])
    links.send(session, results)
    assert eventually(lambda: heard(hub), "the result") == [results]


def test_a_slow_step_arrives_and_can_be_answered(link):
    hub, links, session = link
    steps, results = (
        Steps([StepRequest(5, 0, 1.0, None, None, None, LARGE)]),
        Results([(5, Result({}))]),
    )
    hub.send("worker", steps)
    assert eventually(lambda: list(links.receive("c")), "the step") == [(session, steps)]
    links.send(session, results)
    assert eventually(lambda: heard(hub), "the result") == [results]
