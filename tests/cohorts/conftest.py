import contextlib
import threading

import msgpack
import pytest

from batchline.client.channel import Channel
from support import PATIENCE_S, eventually
from support.moved import blocks_in_use
from support.together import Together

from .probes import settle


@pytest.fixture
def nothing_is_left(request):
    """After a test that has used the module's fleet, in Redis or in any role's arena."""
    yield
    if "served" in request.fixturenames:
        settle(served := request.getfixturevalue("served"))
        eventually(lambda: not blocks_in_use(served.role), "every block to be freed")


@pytest.fixture
def together(served):
    with Together(served.url) as together:
        yield together


class Inbox:
    """The responses that this process has read from Redis."""

    def __init__(self):
        self.payloads, self.is_open = [], threading.Event()
        self.is_open.set()
        #: How many responses each commit has brought.
        self.commits = []

    def references(self):
        """For each response since the last call, whether its Y is a reference."""
        found, self.payloads = [msgpack.unpackb(each) for each in self.payloads], []
        return [isinstance(each["outputs"]["Y"][2], msgpack.ExtType) for each in found]

    def sizes(self):
        """For each response since the last call, how many requests it answers."""
        found, self.payloads = [msgpack.unpackb(each) for each in self.payloads], []
        return [len(each.get("keys", "1")) for each in found]

    @contextlib.contextmanager
    def stalled(self):
        """The client's loop stops once it has read a response, before it has looked into it."""
        self.is_open.clear()
        try:
            yield
        finally:
            self.is_open.set()


@pytest.fixture
def inbox(monkeypatch):
    inbox, deliver = Inbox(), Channel._deliver

    def noting(channel, payloads):
        inbox.payloads += payloads
        inbox.commits.append(len(payloads))
        assert inbox.is_open.wait(PATIENCE_S)
        deliver(channel, payloads)

    monkeypatch.setattr(Channel, "_deliver", noting)
    return inbox
