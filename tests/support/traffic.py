"""Every kind of request, with its answer checked, for tests that break Redis under load."""

import contextlib
import itertools
import os
import threading
from collections import Counter

import batchline

from . import eventually
from .models import DOUBLE, ensemble, model, native, step
from .streams import counter, values

# With the parameter `log`, it appends each request's id to that file.
_SUM = native(
    """
    [request] = requests
    if log := request.parameters.get("log"):
        with open(log, "a") as file:
            print(request.id, file=file)
    request.state["sum"] = request.state.get("sum", 0) + inputs["X"]
    return {"Y": request.state["sum"]}
    """
)
SLOTS = {"max_sequence_idle_microseconds": 60_000_000, "oldest": {"max_candidate_sequences": 64}}
SUM = model(max_batch_size=1, sequence_batching=SLOTS), _SUM
MODELS = {
    "double": (model(dynamic_batching={"priority_levels": 2, "default_priority_level": 1}), DOUBLE),
    "cached": model(response_cache={"enable": True}),
    "count": counter("generator"),
    "sum": SUM,
    "twice": ensemble(step("double", "X", "T"), step("double", "T", "Y")),
    "running": ensemble(step("double", "X", "T"), step("sum", "T", "Y"), max_batch_size=1),
}


def plain(client, n):
    assert client.infer("double", {"X": [[n]]})["Y"].item() == 2 * n


def cached(client, n):
    assert client.infer("cached", {"X": [[n % 3]]})["Y"].item() == 2 * (n % 3)


def pipeline(client, n):
    assert client.infer("twice", {"X": [[n]]})["Y"].item() == 4 * n


def stream(client, n):
    with client.stream("count", {"X": [n % 500, 100]}) as responses:
        assert values(responses) == list(range(n % 500, n % 500 + 100))


def job(client, n):
    assert client.submit("double", {"X": [[n]]}).result()["Y"].item() == 2 * n
    assert values(client.submit("count", {"X": [n % 500, 3]}).stream())[-1] == n % 500 + 2


def sequence(client, n, name="sum", factor=1):
    key = os.urandom(4).hex()
    for count in (1, 2, 3):
        flags = {"sequence_start": count == 1, "sequence_end": count == 3}
        response = client.infer(name, {"X": [[n]]}, sequence_id=key, **flags)
        assert response["Y"].item() == factor * count * n


def stateful_pipeline(client, n):
    sequence(client, n, "running", 2)


def group(client, n):
    name = os.urandom(4).hex()
    job = client.submit("cached", {"X": [[n]]}, reply_to=name)
    with client.consume("cached", name, group="g", idle_timeout=0.5) as deliveries:
        while not (delivery := next(deliveries, None)):
            job.status()  # Raises if Redis has lost it.
            deliveries = client.consume("cached", name, group="g", idle_timeout=0.5)
        assert (delivery.request_id, delivery.response["Y"].item()) == (job.id, 2 * n)
        delivery.ack()
        deliveries.close()
    client.delete_group("cached", name, "g")


KINDS = (plain, cached, pipeline, stream, job, sequence, stateful_pipeline, group)


def one_of_each(client):
    for kind in KINDS:
        kind(client, 7)


class Load(contextlib.AbstractContextManager):
    """A thread for each kind. Only `tolerated` errors may come, and every call must end."""

    def __init__(self, client, tolerated=()):
        self._client, self._tolerated = client, tolerated
        self._done, self._faults, self._over = Counter(), [], threading.Event()
        self._threads = [
            threading.Thread(target=self._run, args=(kind,), name=kind.__name__, daemon=True)
            for kind in KINDS
        ]
        for thread in self._threads:
            thread.start()

    def flows(self):
        """Waits until each kind has begun and finished another round."""
        before = self._done.copy()
        for kind in KINDS:
            eventually(
                lambda kind=kind: self._faults or self._done[kind] >= before[kind] + 2,
                f"{kind.__name__} traffic",
            )
        if self._faults:
            raise self._faults[0]

    def __exit__(self, kind, *_):
        self._over.set()
        if kind is None:
            eventually(lambda: not any(t.is_alive() for t in self._threads), "every call to end")
            if self._faults:
                raise self._faults[0]

    def _run(self, kind):
        for n in itertools.count(1):
            try:
                kind(self._client, n)
                self._done[kind] += 1
            except self._tolerated:
                pass
            except Exception as error:
                self._faults.append(error)
                return
            if self._over.wait(0.005):
                return


#: What a Redis that has lost data may cause.
LOSSES = (batchline.Unavailable, batchline.NotFound)
