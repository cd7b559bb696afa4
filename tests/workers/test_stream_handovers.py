"""A stream may begin on one thread and go on with another, which has other streams to serve."""

import itertools
import os
import time

import pytest

from batchline.core.window import DEFAULT_WINDOW
from support import eventually
from support.models import model, triton
from support.streams import values

# A request with X = [greetings, rest] gets 0, 1, 2 and so on: from `greet`, and then `go_on`.
COMMON = """
def initialize(self, args):
    from concurrent.futures import ThreadPoolExecutor
    self.greeter, self.worker = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

def send(self, request, numbers):
    for n in numbers:
        response = pb.InferenceResponse([pb.Tensor("Y", np.array([n], np.int32))])
        request.get_response_sender().send(response)
        with open(json.loads(request.parameters())["progress"], "ab") as progress:
            progress.write(b".")

def greet(self, request):
    self.send(request, range(request.inputs()[0].as_numpy()[0]))
    self.worker.submit(self.go_on, request)

def go_on(self, request):
    greetings, rest = request.inputs()[0].as_numpy()
    self.send(request, range(greetings, greetings + rest))
    request.get_response_sender().send(flags=1)
"""
GREETERS = {
    "execute": "def execute(self, requests): self.greet(requests[0])",
    "event_loop": "async def execute(self, requests): self.greet(requests[0])",
    "lasting_thread": "def execute(self, requests): self.greeter.submit(self.greet, requests[0])",
    "passing_thread": """
def execute(self, requests):
    threading.Thread(target=self.greet, args=requests[:1]).start()
""",
}
# Each request goes on in a thread of its own, which never ends its stream.
APART = """
def execute(self, requests):
    self.send(requests[0], [0])
    threading.Thread(target=self.linger, args=requests[:1], daemon=True).start()

def linger(self, request):
    self.send(request, range(1, request.inputs()[0].as_numpy()[0]))
    threading.Event().wait()
"""
DECOUPLED = {"max_batch_size": 0, "model_transaction_policy": {"decoupled": True}}
MODELS = {name: (model(**DECOUPLED), triton(COMMON + code)) for name, code in GREETERS.items()}
MODELS["apart"] = model(**DECOUPLED), triton(COMMON + APART)


@pytest.mark.parametrize(
    ("name", "greetings"),
    [*((name, 1) for name in GREETERS), ("execute", 0), ("passing_thread", 0)],
)
def test_a_stream_that_is_handed_to_a_waiting_thread_is_served(client, tmp_path, name, greetings):
    (sent := tmp_path / "first").touch()
    first, second = {"progress": str(sent)}, {"progress": str(tmp_path / "second")}
    with client.stream(name, {"X": [greetings, 1000]}, parameters=first) as unread:
        eventually(lambda: sent.stat().st_size >= DEFAULT_WINDOW)
        behind = client.stream(name, {"X": [1, 2]}, parameters=second, timeout=20)
        assert values(behind) == [0, 1, 2]
        assert values(unread) == list(range(greetings + 1000))


def test_an_idle_stream_on_another_thread_leaves_a_sender_held_back(client, tmp_path):
    (sent := tmp_path / "unread").touch()
    with client.stream("apart", {"X": [2]}, parameters={"progress": os.devnull}) as idle:
        assert values(itertools.islice(idle, 2)) == [0, 1]
        with client.stream("apart", {"X": [3000]}, parameters={"progress": str(sent)}):
            eventually(lambda: sent.stat().st_size >= DEFAULT_WINDOW)
            time.sleep(1.2)
            assert sent.stat().st_size <= DEFAULT_WINDOW + 1
