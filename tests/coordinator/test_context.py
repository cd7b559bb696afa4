import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchline import Cancelled, InvalidRequest, NotFound
from batchline.coordinator.scheduling.context import UnaryContext
from batchline.coordinator.scheduling.plan import Ensemble
from batchline.coordinator.scheduling.root import Root
from batchline.coordinator.scheduling.scheduler import EnsembleScheduler
from batchline.core.messages import Cost, Result, failure
from batchline.core.stored import StoredData
from batchline.core.tensor import Tensor, to_array
from support.models import ensemble, load, model, request_of, step, tensor

MODELS = {
    "double": model(),
    "add": model(["X", tensor("Z", optional=True)]),
    "table": model([tensor("X", [-1, 2])], [tensor("Y", [-1, 2])], max_batch_size=0),
    "single": model([tensor("X", [2])], [tensor("Y", [2])], max_batch_size=0),
}
DIAMOND = ensemble(
    step("double", "X", "left"),
    step("double", "X", "RIGHT"),
    step("add", {"X": "left", "Z": "RIGHT"}, "Y"),
    outputs=["Y", "RIGHT"],
)


class Driven(UnaryContext):
    def take_ready(self):
        ready, self.ready = self.ready, []
        return ready

    def step_finished(self, run, result):
        self.step_result(run, result)
        return self.take_ready()

    @property
    def result(self):
        assert len(self.responses) <= 1
        return self.responses[0] if self.responses else None


def begin(config, inputs, **fields):
    models = load(e=config, **MODELS)
    graph, request = Ensemble(models["e"], models), request_of(inputs, **fields)
    fit = graph.normalize(request)
    context = Driven(graph, request, fit.outputs)
    context.start(fit.inputs)
    return context, context.take_ready()


def gives(values, **fields):
    return Result(request_of({"Y": values}).inputs, **fields)


def lists(tensors):
    return {name: to_array(tensor).tolist() for name, tensor in tensors.items()}


def test_a_join_waits_for_both_branches_and_tensors_go_after_their_last_reader():
    context, [(left, _), (right, _)] = begin(DIAMOND, {"X": [[1]]})
    assert context.tensors == {}
    assert context.step_finished(right, gives([[20]], cost=Cost(1, 1, 1, 1, 1))) == []
    [(join, request)] = context.step_finished(left, gives([[10]], cost=Cost(1, 2, 3, 4, 5)))
    assert lists(request.inputs) == {"X": [[10]], "Z": [[20]]}
    assert list(context.tensors) == ["RIGHT"]  # The response still needs it.
    assert context.result is None
    assert context.step_finished(join, gives([[30]])) == []
    assert lists(context.result.outputs) == {"Y": [[30]], "RIGHT": [[20]]}
    assert (context.tensors, context.result.cost) == ({}, Cost(2, 3, 4, 5, 6))


def test_only_the_steps_that_a_requested_output_needs_are_run():
    context, [(only, _)] = begin(DIAMOND, {"X": [[1]]}, outputs=("RIGHT",))
    assert (only.planned.declared.number, context.step_finished(only, gives([[2]]))) == (2, [])
    assert lists(context.result.outputs) == {"RIGHT": [[2]]}


def test_steps_inherit_what_describes_the_caller():
    fields = {"id": "a", "priority": 7, "parameters": {"p": 1}, "sequence_id": 3}
    _, [(_, request), _] = begin(DIAMOND, {"X": [[1]]}, **fields)
    assert request == request_of({"X": [[1]]}, outputs=("Y",), **fields)


def test_one_tensor_may_feed_two_inputs_of_a_step():
    context, [(_, request)] = begin(ensemble(step("add", {"X": "X", "Z": "X"}, "Y")), {"X": [[1]]})
    assert (lists(request.inputs), context.tensors) == ({"X": [[1]], "Z": [[1]]}, {})


def test_an_optional_input_that_is_left_out_is_left_out_of_the_step():
    config = ensemble(
        step("add", {"X": "X", "Z": "Z"}, "Y"), inputs=["X", tensor("Z", optional=True)]
    )
    _, [(_, request)] = begin(config, {"X": [[1]]})
    assert list(request.inputs) == ["X"]


@pytest.mark.parametrize(
    ("name", "batch_size", "sent", "seen"),
    [
        ("table", 8, [[1, 2], [3, 4]], (2, 2)),
        ("table", 8, [[1, 2]], (1, 2)),
        ("single", 8, [[1, 2]], (2,)),
        ("double", 0, [1, 2], (1, 2)),
    ],
)
def test_a_batch_of_one_is_added_or_removed_only_where_needed(name, batch_size, sent, seen):
    ends = {"inputs": [tensor("X", [2])], "outputs": [tensor("Y", [2])]}
    config = ensemble(step(name, "X", "Y"), max_batch_size=batch_size, **ends)
    context, [(only, request)] = begin(config, {"X": sent})
    assert request.inputs["X"].shape == seen
    context.step_finished(only, Result({"Y": request.inputs["X"]}))
    assert lists(context.result.outputs) == {"Y": sent}


def test_the_ensembles_own_reshapes_apply():
    ends = {
        n: [tensor(t, [1, 2], reshape={"shape": [2]})]
        for n, t in [("inputs", "X"), ("outputs", "Y")]
    }
    context, [(only, request)] = begin(
        ensemble(step("double", "X", "Y"), **ends), {"X": [[[1, 2]]]}
    )
    assert request.inputs["X"].shape == (1, 2)
    context.step_finished(only, gives([[2, 4]]))
    assert lists(context.result.outputs) == {"Y": [[[2, 4]]]}


def test_an_error_keeps_its_class_names_the_step_and_ends_the_context():
    context, [(left, _), (right, _)] = begin(DIAMOND, {"X": [[1]]})
    context.step_finished(right, failure(NotFound("gone")))
    assert context.step_finished(left, gives([[2]])) == []
    error = context.result.error
    assert (type(error), str(error)) == (NotFound, "ensemble 'e', step 2 ('double'): gone")
    assert context.tensors == {}


def test_an_output_that_a_step_does_not_write_is_a_deadlock():
    context, [(left, _), _] = begin(DIAMOND, {"X": [[1]]})
    context.step_finished(left, Result({}))
    assert type(context.result.error) is InvalidRequest
    assert str(context.result.error) == (
        "ensemble 'e': deadlock: step 1 ('double') did not return its output 'Y', "
        "so tensor 'left' is never written"
    )


@given(st.data())
def test_any_graph_in_any_order_gives_the_right_answer_and_keeps_no_tensor(data):
    values, steps = {"X": 1}, []
    for number in range(data.draw(st.integers(1, 7))):
        a, b = (data.draw(st.sampled_from(sorted(values))) for _ in range(2))
        steps.append(step("add", {"X": a, "Z": b}, f"t{number}"))
        values[f"t{number}"] = values[a] + 2 * values[b]
    names = sorted(values.keys() - {"X"})
    wanted = tuple(data.draw(st.lists(st.sampled_from(names), min_size=1, unique=True)))
    config = ensemble(*data.draw(st.permutations(steps)), outputs=names)
    context, running = begin(config, {"X": [[1]]}, outputs=wanted)
    while running:
        assert context.result is None
        planned, request = running.pop(data.draw(st.integers(0, len(running) - 1)))
        x, z = (to_array(request.inputs[name]) for name in "XZ")
        running += context.step_finished(planned, gives(x + 2 * z))
    assert lists(context.result.outputs) == {name: [[values[name]]] for name in wanted}
    assert context.tensors == {}


def test_a_result_that_comes_with_a_cancellation_is_let_go_without_the_collector():
    class Block:
        pass

    models = load(e=ensemble(step("double", "X", "a"), step("double", "a", "Y")), **MODELS)
    scheduler, root, block = EnsembleScheduler(), Root(None, models["e"], None, 0.0), Block()
    scheduler.set_alive(["peer"])
    scheduler.router.offer("peer", "double", 1, True, 8, 8)
    scheduler.admit(root, Ensemble(models["e"], models), request_of({"X": [[1]]}), 0.0)
    [first] = scheduler.decide(0.0).steps["peer"]
    step_id, held = first.id, weakref.ref(block)
    gc.disable()
    try:
        scheduler.step_result("peer", step_id, Result({"Y": Tensor("INT32", (1, 1), block)}), 0.0)
        scheduler.abort(root, Cancelled())
        scheduler.decide(0.0)
        del block, first
        assert held() is None
    finally:
        gc.enable()


def test_a_response_never_refers_to_the_stored_input_that_goes_with_its_job():
    models = load(e=ensemble(step("double", "X", "Y"), outputs=["Y", "X"]), **MODELS)
    graph = Ensemble(models["e"], models)
    inputs = {"X": Tensor("INT32", (1, 256), StoredData("/store", "e", "0" * 32, 1024, 0))}
    assert graph.with_echoes_copied(inputs, ("Y",)) == inputs
    with pytest.raises(InvalidRequest, match="'X' is in a payload store"):
        graph.with_echoes_copied(inputs, ("Y", "X"))


def test_an_input_is_returned_though_every_step_was_skipped_before_its_turn():
    config = ensemble(
        step("double", "X", "Y"),
        inputs=["X", tensor("ON", [1], "BOOL"), "Z"],
        outputs=["Y", "Z"],
        batchline={"when": {"double": "ON"}},
    )
    context, ready = begin(config, {"X": [[1]], "ON": np.array([[False]]), "Z": [[5]]})
    assert (ready, context.result.skipped) == ([], ("Y",))
    assert (lists(context.result.outputs), context.tensors) == ({"Z": [[5]]}, {})
