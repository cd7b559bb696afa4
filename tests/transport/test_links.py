import contextlib

import pytest
import zmq

from batchline.core.messages import Cost, Result
from batchline.transport import messages
from batchline.transport.hub import Hub
from batchline.transport.links import Links
from batchline.transport.messages import Goodbye, Offer, Results, Steps, Welcome
from batchline.transport.sharing import Memory
from batchline.transport.sockets import Poller
from batchline.transport.steps import StepRequest
from support import eventually
from support.models import request_of

OFFER = Offer("m", 1, True, 8, 16)
STEP = StepRequest(
    5, 1, 10.0, None, None, None, request_of({"X": [[1]]}, id="a", parameters={"p": 1})
)
RESULT = (
    5,
    Result(STEP.request.inputs, None, {"q": 2}, Cost(1, 2, 3, 4, 5), 1, index=7, final=False),
)


@pytest.fixture
def hub():
    with contextlib.closing(Hub("127.0.0.1", 0, None)) as hub:
        yield hub


def heard(hub):
    if hub.auth_socket in Poller([hub.socket, hub.auth_socket]).wait(0.01):
        hub.answer_auth()
    return list(hub.receive())


@pytest.mark.parametrize("elsewhere", [False, True], ids=["unix", "tcp"])
def test_an_instance_offers_gets_steps_answers_and_leaves(hub, elsewhere):
    links = Links("worker", OFFER, Memory())
    links.follow({"c": hub.endpoint | ({"path": "/on/another/host"} if elsewhere else {})})
    connected = eventually(lambda: list(links.receive("c")) or heard(hub))
    assert connected == [("worker", Welcome())]
    [(session, welcome)] = eventually(lambda: list(links.receive("c")))
    assert (welcome, eventually(lambda: heard(hub))) == (
        Welcome(hub.memory.arena.address),
        [("worker", OFFER)],
    )
    assert list(hub.neighbours) == ["worker"]
    hub.send("worker", Steps([STEP]))
    assert eventually(lambda: list(links.receive("c"))) == [(session, Steps([STEP]))]
    links.send(session, Results([RESULT]))
    assert eventually(lambda: heard(hub)) == [("worker", Results([RESULT]))]
    links.close()
    assert eventually(lambda: heard(hub)) == [("worker", Goodbye())]


@pytest.mark.parametrize("with_a_key", [False, True], ids=["no key", "wrong key"])
def test_tcp_admits_only_the_published_key(hub, with_a_key):
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        if with_a_key:
            stranger.curve_serverkey = hub.endpoint["server_key"].encode()
            stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
        failures = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
        with stranger.get_monitor_socket(failures | zmq.EVENT_DISCONNECTED) as monitor:
            stranger.connect(hub.endpoint["tcp"])
            with contextlib.suppress(zmq.Again):
                stranger.send(messages.encoder()(OFFER), zmq.NOBLOCK)
            assert eventually(lambda: heard(hub) or monitor.poll(0)) == zmq.POLLIN
            stranger.disable_monitor()
    assert heard(hub) == []


@pytest.mark.parametrize("frame", [b"junk", b"\x92\x02\x91\xa7goodbye", b"\x92\x01\x91\xa1x"])
def test_a_frame_that_is_not_ours_is_refused(frame):
    with pytest.raises(ValueError, match=r"."):
        messages.decoder()(frame)
