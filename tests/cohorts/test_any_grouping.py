"""Whatever way requests are grouped and divided, each gets what it would get alone."""

import functools
import itertools
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from batchline import Cancelled, DeadlineExceeded
from batchline.core.cohorts import signature
from batchline.repository.loading import load_repository
from batchline.testing.imports import Imports
from batchline.workers.backends import load_backend
from batchline.workers.spec import InstanceSpec
from support.models import (
    ensemble,
    model,
    native,
    request_of,
    step,
    tensor,
    triton,
    write_repository,
)

from .simulation import Simulation, plainly

SEEDS = range(300)

_TEXT, _FLAG = tensor("TEXT", [1], "STRING"), tensor("FLAG", [1], "BOOL")
_EACH = """
def execute(self, requests):
    return [self.answer(r, pb.get_input_tensor_by_name(r, "X").as_numpy()) for r in requests]

def answer(self, request, x):
"""


def _batched(rows, *names, dynamic_batching=None, **more):
    return model(*names, max_batch_size=rows, dynamic_batching=dynamic_batching or {}, **more)


def _ensemble(*steps, **more):
    return ensemble(*steps, max_batch_size=2, **more)


MODELS = {
    # Each member's output depends on its own id and parameters.
    "personal": (
        _batched(16),
        native("""
        y = inputs["X"] * 3
        for request in requests:
            y[request.rows] += len(request.id) + request.parameters.get("plus", 0)
            if request.parameters.get("echo"):
                request.response_parameters["id"] = request.id
        return {"Y": y}
        """),
    ),
    "fussy": (
        _batched(3),
        triton(
            _EACH
            + """
    if x[0, 0] % 13 == 0:
        raise ZeroDivisionError(f"raised for {x[0, 0]}")
    if x[0, 0] % 11 == 0:
        return pb.InferenceResponse(error=pb.TritonError(f"refused {x[0, 0]}"))
    copies = {4: (1, 2), 8: (2, 1)}.get(x[0, 0], 1)
    own = len(request.request_id()) + json.loads(request.parameters()).get("plus", 0)
    return pb.InferenceResponse([pb.Tensor("Y", np.tile(x + own, copies))])
"""
        ),
    ),
    "uneven": (
        _batched(8, dynamic_batching={"preferred_batch_size": [2, 6]}),
        native("""
        own = [inputs["X"][request.rows] for request in requests]
        return [
            {"Y": np.tile(x, 1 + x[0, 0] % 2)} if x[0, 0] % 17 else ValueError(f"no {x[0, 0]}")
            for x in own
        ]
        """),
    ),
    "padded": (
        _batched(
            8,
            dynamic_batching={"max_queue_delay_microseconds": 3000},
            batchline={"allowed_batch_sizes": [4, 8]},
        ),
        native('assert len(inputs["X"]) in (4, 8)\nreturn {"Y": inputs["X"] + 7}'),
    ),
    "spell": (
        _batched(8, ["X"], [_TEXT]),
        triton(
            _EACH
            + """
    words = [[str(n).encode() * (n % 3)] for n in x[:, 0].tolist()]
    return pb.InferenceResponse([pb.Tensor("TEXT", np.array(words, object))])
"""
        ),
    ),
    "measure": (
        _batched(5, [_TEXT], ["Y", tensor("LOUD", [1], "STRING")]),
        native("""
        text = inputs["TEXT"]
        return {"Y": np.vectorize(len, "i")(text), "LOUD": text + b"!"}
        """),
    ),
    "is_even": (
        _batched(16, ["X"], [_FLAG]),
        native('return {"FLAG": inputs["X"][:, :1] % 2 == 0}'),
    ),
    "unbatched": (model(), native('return {"Y": inputs["X"] - 1}')),
    "moody": (
        model(),
        triton(
            _EACH
            + """
    if x[0, 0] % 13 == 0:
        raise ZeroDivisionError(f"raised for {x[0, 0]}")
    own = len(request.request_id()) + json.loads(request.parameters()).get("plus", 0)
    return pb.InferenceResponse([pb.Tensor("Y", np.tile(x + own, 1 + (x[0, 0] == 4)))])
"""
        ),
    ),
    "add": (
        _batched(16, ["X", tensor("MORE", optional=True)]),
        native('return {"Y": inputs["X"] + inputs.get("MORE", inputs["X"] * 0)[:, :1]}'),
    ),
    "chain": _ensemble(
        step("personal", "X", "a"), step("uneven", "a", "b"), step("padded", "b", "Y")
    ),
    "words": _ensemble(
        step("spell", "X", {"TEXT": "text"}),
        step("measure", {"TEXT": "text"}, {"Y": "Y", "LOUD": "LOUD"}),
        outputs=["Y", tensor("LOUD", [1], "STRING")],
    ),
    "diamond": _ensemble(
        step("personal", "X", "a"),
        step("fussy", "X", "b"),
        step("add", {"X": "a", "MORE": "b"}, "Y"),
    ),
    "gated": _ensemble(
        step("is_even", "X", {"FLAG": "even"}),
        step("personal", "X", "a"),
        step("fussy", "X", "Z"),
        step("add", {"X": "a", "MORE": "Z"}, "Y"),
        outputs=["Y", "Z"],
        batchline={"when": {"fussy": "even"}},
    ),
    # Only one of its branches can fail, so the error does not depend on which is quicker.
    "nested": _ensemble(
        step("gated", "X", "a"),
        step("words", "X", "b"),
        step("personal", "X", "c"),
        step("add", {"X": "b", "MORE": "c"}, "d"),
        step("add", {"X": "a", "MORE": "d"}, "Y"),
    ),
    "serial": _ensemble(
        step("unbatched", "X", "a"), step("moody", "a", "b"), step("unbatched", "b", "Y")
    ),
    "deep": _ensemble(
        step("nested", "X", "a"), step("unbatched", "a", "b"), step("chain", "b", "Y")
    ),
}
LEAVES = [name for name, value in MODELS.items() if isinstance(value, tuple)]
ENSEMBLES = [name for name in MODELS if name not in LEAVES]
DIRECT = ["personal", "fussy", "uneven", "padded", "spell", "unbatched", "moody"]


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    root = write_repository(tmp_path_factory.mktemp("models"), MODELS)
    configs = load_repository(root).models
    backends = {}
    for name in LEAVES:
        imports = Imports(spec := InstanceSpec(configs[name], 1, root / name, name, "KIND_CPU"))
        imports.activate()
        backends[name] = load_backend(spec)
        imports.deactivate()
    return functools.partial(Simulation, configs, backends)


class Alone:
    """What each request gets when nothing else is in the fleet, and nothing goes wrong."""

    def __init__(self, simulate):
        self._simulation, self._known = simulate(random.Random(0)), {}
        for name in LEAVES:
            self._simulation.start_instance(name)

    def __call__(self, name, request):
        key = name + repr(lone := replace(request, key="", timeout=None))
        if key not in self._known:
            lone.key = f"k{len(self._known)}"
            self._simulation.submit(name, [[lone]])
            self._simulation.finish()
            [(result, _)] = self._simulation.answers[lone.key]
            self._known[key] = plainly(result)
        return self._known[key]


#: Few enough for `Alone` to meet each often: the first input, the id and the parameters.
_CALLERS = [
    (x, "i" * (x % 3), [{}, {}, {"plus": 2}, {"echo": True}, {}][x % 5])
    for x in (1, 2, 3, 4, 6, 8, 10, 11, 17, 22, 26, 34)
]


def some_entries(chance, name, keys):
    """Mostly alike. Now and then one has other rows or too many, or wants other outputs."""
    rows, requests = chance.choice([1, 1, 1, 2]), []
    for _ in range(chance.randint(1, 12)):
        x, request_id, parameters = chance.choice(_CALLERS)
        fields = {"id": request_id, "parameters": parameters}
        if chance.random() < 0.15:
            fields["timeout"] = chance.choice([0.001, 0.01, 0.03, 100])
        if name == "gated" and chance.random() < 0.1:
            fields["outputs"] = ("Z",)
        own_rows = rows if chance.random() < 0.9 else chance.choice([0, 1, 17])
        request = request_of(
            {"X": [[x + row] for row in range(own_rows or 1)]}, next(keys), **fields
        )
        if not own_rows:
            request.inputs["X"] = request.inputs["X"]._replace(shape=(0, 1), data=b"")
        requests.append(request)
    if chance.random() < 0.5:
        return [[request] for request in requests]
    return [list(alike) for _, alike in itertools.groupby(requests, signature)]


def play(simulation, chance):
    """Returns each request that was sent, with its model."""
    for name in LEAVES:
        for _ in range(chance.randint(1, 2)):
            simulation.start_instance(name, takes_cohorts=chance.random() < 0.93)
    sent, keys = [], (f"k{n}" for n in itertools.count())
    for _ in range(chance.randint(1, 3)):
        name = chance.choice(ENSEMBLES if chance.random() < 0.7 else DIRECT)
        entries = some_entries(chance, name, keys)
        sent += [(name, request) for entry in entries for request in entry]
        simulation.submit(name, entries)
        for _ in range(chance.randint(0, 20)):
            simulation.turn()
            simulation.wait(chance.choice([0, 0, 1, 5]))
            if chance.random() < 0.08:
                simulation.cancel(chance.choice(sent)[1].key)
            victim = chance.choice(list(simulation.instances.values()))
            if chance.random() < 0.2 and all(victim.config.name != name for name, _ in sent):
                simulation.replace_instance(victim)
    simulation.finish()
    return sent


def judge(simulation, name, request, alone):
    """Returns how the request ended."""
    [(result, answered_s)] = simulation.answers[request.key]
    enqueued_s = simulation.enqueued_s[request.key]
    if isinstance(result.error, Cancelled):
        assert request.key in simulation.cancelled
        return "cancelled"
    if isinstance(result.error, DeadlineExceeded):
        assert request.timeout
        assert "overloaded" in str(result.error) or answered_s >= enqueued_s + request.timeout
        return "late"
    assert plainly(result) == alone(name, request)
    if name in DIRECT and result.outputs and request.key in simulation.started_s:
        waited_s = simulation.started_s[request.key] - enqueued_s
        assert result.cost.queue_seconds == pytest.approx(waited_s, abs=1e-9)
    return "failed" if result.error else "succeeded"


def test_each_request_gets_what_it_would_get_alone(simulate):
    alone, seen = Alone(simulate), Counter()
    for seed in SEEDS:
        chance = random.Random(seed)
        simulation = simulate(chance)
        try:
            for name, request in play(simulation, chance):
                seen[judge(simulation, name, request, alone)] += 1
            router = simulation.scheduler.router
            assert (simulation.scheduler.in_flight, list(router.outstanding())) == (0, [])
            assert not any(router.waiting(name, 0) for name in LEAVES)
            assert not any(peer.charged_rows for peer in router._peers.values())
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
        seen += simulation.seen
    assert len(seen) == 11
    assert min(seen.values()) >= 30, seen
