"""Random streaming graphs through the scheduler, with results in any order that links allow."""

import functools
from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from batchline import ModelError
from batchline.coordinator.scheduling.plan import Ensemble
from batchline.coordinator.scheduling.root import Root
from batchline.coordinator.scheduling.scheduler import EnsembleScheduler
from batchline.core.messages import Result, failure
from batchline.core.tensor import to_array
from support.models import ensemble, load, model, request_of, step

PAIR = {"inputs": ["X", "Z"], "max_batch_size": 0}
MODELS = {
    "add": model(**PAIR),
    "repeat": model(**PAIR, model_transaction_policy={"decoupled": True}),
}


def behave(name, x, z, fails_on):
    """A model's outputs, where None is an error."""
    if (x + z) % 50 == fails_on:
        return [None]
    return [(x + 2 * z) % 1000] if name == "add" else [(x + n) % 1000 for n in range(z % 5)]


def expected(steps, fails_on):
    """Each tensor's values, by running one step after another."""
    tensors = {"X": [3]}
    for number, (name, a, b) in enumerate(steps):
        found = [
            v
            for x, z in zip(tensors[a], tensors[b], strict=False)
            for v in behave(name, x, z, fails_on)
        ]
        if None in found:
            found, tensors["failed"] = found[: found.index(None)], True
        tensors[f"t{number}"] = found
    return tensors


@functools.cache
def graph(steps, limit):
    parts = [step(name, {"X": a, "Z": b}, f"t{n}") for n, (name, a, b) in enumerate(steps)]
    config = ensemble(*parts, outputs=[f"t{n}" for n in range(len(steps))], max_batch_size=0)
    config["ensemble_scheduling"]["max_inflight_requests"] = limit
    models = load(e=config, **MODELS)
    return Ensemble(models["e"], models)


@settings(max_examples=200)
@given(st.data(), st.randoms(use_true_random=False), st.integers(0, 2), st.integers(0, 49))
def test_iterations_stay_paired_and_ordered_and_there_is_one_final_response(
    data, random, limit, fails_on
):
    steps = [("repeat", "X", "X")]
    for count in range(1, data.draw(st.integers(1, 5))):
        names = st.sampled_from([f"t{n}" for n in range(count)])
        steps.append(
            (data.draw(st.sampled_from(sorted(MODELS))), data.draw(names), data.draw(names))
        )
    outputs = tuple(f"t{n}" for n in range(len(steps)))
    config, scheduler = graph(tuple(steps), limit), EnsembleScheduler()
    scheduler.set_alive(set(MODELS))
    for name in MODELS:
        scheduler.router.offer(name, name, 1, True, 1, 1000)
    root = Root(None, config.config, None, 0.0)
    scheduler.admit(root, config, request_of({"X": [3]}, outputs=outputs, window=2), 0.0)
    context, running, responses, read = root.context, {}, [], 0

    while not (responses and responses[-1].final):
        actions = scheduler.decide(0.0)
        responses += [result for _, result in actions.responses]
        for name, routed in ((name, s) for name, sent in actions.steps.items() for s in sent):
            x, z = (to_array(routed.request.inputs[n]).item() for n in "XZ")
            results = deque(
                failure(ModelError("no"))
                if v is None
                else Result(request_of({"Y": [v]}).inputs, final=name == "add")
                for v in behave(name, x, z, fails_on)
            )
            if not results or not results[-1].final:
                results.append(Result({}))
            running[name, routed.id] = {
                "left": results,
                "sent": 0,
                "acked": 0,
                "window": routed.request.window or 1,
            }
        for name, counts in actions.acks.items():
            for step_id, count in counts.items():
                running.get((name, step_id), {})["acked"] = count
        assert len(responses) - read <= 2 + (responses[-1].final if responses else 0)

        moves = [
            k
            for k, r in running.items()
            if r["sent"] - r["acked"] < r["window"] or not r["left"][0].outputs
        ]
        moves += ["read"] * (read < len(responses))
        assert moves or responses[-1].final, "deadlock"
        if (move := random.choice(moves) if moves else None) == "read":
            scheduler.acknowledge(root, read := read + 1)
        elif move:
            running[move]["sent"] += 1
            scheduler.step_result(*move, result := running[move]["left"].popleft(), 0.0)
            if result.final:
                del running[move]

    truth = expected(steps, fails_on)
    *middle, last = responses
    found = [[to_array(r.outputs[name]).item() for name in outputs] for r in middle]
    assert found == [list(row) for row in zip(*(truth[name] for name in outputs), strict=False)]
    assert [(r.index, r.final) for r in responses] == [
        (n, r is last) for n, r in enumerate(responses)
    ]
    assert (last.error is not None) == ("failed" in truth)
    assert not any(edge.values for edges in context._edges.values() for edge in edges)
    assert not any(run.buffer for stage in context._stages for run in stage.runs)
    assert (scheduler.in_flight, scheduler.decide(0.0).responses) == (0, [])
