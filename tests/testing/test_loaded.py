import asyncio
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import batchline
from batchline import testing
from support import eventually, says
from support.counting import COUNT
from support.loading import loaded as loaded
from support.models import ensemble, i32, model, native, step, triton, write_model
from support.probe import CALL, RAISE, REFUSE, ROWS, VERSION, info, probe

DECOUPLED = {"model_transaction_policy": {"decoupled": True}}
TRITON_COUNT = triton("""
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for n in range(request.inputs()[0].as_numpy().item()):
                if sender.is_cancelled():
                    break
                sender.send(pb.InferenceResponse([pb.Tensor("Y", np.array([[n]], np.int32))]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
""")
# Calls the model that the parameter `to` names, and answers with the sum of all its responses.
RELAY = triton("""
    async def execute(self, requests):
        [request] = requests
        asked = json.loads(request.parameters())
        call = pb.InferenceRequest("", 0, request.inputs(), [], asked["to"], parameters=asked)
        responses = call.exec(True) if asked.get("streams") else [await call.async_exec()]
        total = np.zeros((1, 1), np.int32)
        for response in responses:
            if response.has_error():
                return [response]
            total += sum(tensor.as_numpy() for tensor in response.output_tensors())
        return [pb.InferenceResponse([pb.Tensor("Y", total)])]
""")


def values(responses):
    return [response["Y"].item() for response in responses]


def test_a_request_gets_a_clients_response_and_errors(loaded):
    m = loaded(*probe()[:2])
    response = m.infer({"X": [[1, 2]]}, request_id="r", outputs=["Y"])
    assert isinstance(response, batchline.Response)
    assert (response.id, list(response), response["Y"].tolist()) == ("r", ["Y"], [[2, 4]])
    assert m.infer({"X": np.zeros((0, 2), np.int32)})["Y"].size == 0
    with pytest.raises(batchline.InvalidRequest, match="input 'X' is FP64 but must be INT32"):
        m.infer({"X": np.ones((1, 1))})
    with pytest.raises(batchline.ModelError, match="the probe blew up"):
        m.infer({"X": [[RAISE]]})
    with pytest.raises(batchline.DeadlineExceeded):
        m.infer({"X": [[1]]}, timeout=1e-9)


def test_requests_share_batches_as_configured_and_a_bad_one_fails_alone(loaded):
    m = loaded(*probe(max_batch_size=4, dynamic_batching={})[:2])
    responses = m.infer_batch([{"X": [[n]]} for n in range(6)])
    assert [(info(r, CALL), info(r, ROWS)) for r in responses] == [(1, 4)] * 4 + [(2, 2)] * 2
    good, refused, misnamed = m.infer_batch(
        [({"X": [[3]]}, {"request_id": "a"}), {"X": [[REFUSE]]}, {"x": [[1]]}]
    )
    assert (good.id, good["Y"].item()) == ("a", 6)
    assert [type(refused), type(misnamed)] == [batchline.InvalidRequest] * 2


def test_alike_requests_keep_their_own_deadlines_and_refusals(loaded):
    m = loaded(*probe(max_batch_size=4, dynamic_batching={})[:2])
    first, late, last = m.infer_batch(
        [{"X": [[1]]}, ({"X": [[2]]}, {"timeout": 1e-6}), {"X": [[3]]}]
    )
    assert (values([first, last]), type(late)) == ([2, 6], batchline.DeadlineExceeded)
    empty = m.infer_batch([{"X": np.zeros((0, 2), np.int32)}] * 2)
    assert [response["Y"].size for response in empty] == [0, 0]


def test_a_large_array_is_taken_as_it_was_when_it_was_given(loaded):
    buffer = np.zeros((1, 2**15), np.int32)
    refilled = (buffer.fill(n) or {"X": buffer} for n in range(3))
    responses = loaded(model(), native('return {"Y": inputs["X"]}')).infer_batch(refilled)
    assert [response["Y"][0, 0] for response in responses] == [0, 1, 2]


def test_padding_and_splitting_apply(loaded):
    ours = {"allowed_batch_sizes": [4], "split_large_requests": True}
    m = loaded(*probe(max_batch_size=4, dynamic_batching={}, batchline=ours)[:2])
    response = m.infer({"X": [[n] for n in range(6)]})
    assert response["Y"].ravel().tolist() == [0, 2, 4, 6, 8, 10]
    assert set(response["INFO"][:, ROWS]) == {4}


def test_a_version_can_be_chosen(tmp_path):
    write_model(tmp_path, "m", *probe(versions=(1, 2), version_policy={"all": {}}))
    with testing.load(tmp_path / "m", version=1) as old, testing.load(f"{tmp_path}/m/") as new:
        assert [info(m.infer({"X": [[1]]}), VERSION) for m in (old, new)] == [1, 2]
        with pytest.raises(batchline.NotFound, match="version 2 is loaded"):
            new.infer({"X": [[1]]}, version=1)


@pytest.mark.parametrize("strategy", [{"direct": {}}, {"oldest": {"max_candidate_sequences": 2}}])
def test_sequences_keep_their_state_and_their_slots(loaded, strategy):
    source = native("""
        for request in requests:
            request.state["sum"] = request.state.get("sum", 0) + inputs["X"][request.rows]
        return [{"Y": request.state["sum"]} for request in requests]
    """)
    m = loaded(model(max_batch_size=2, sequence_batching=strategy), source)

    def turn(sequence, x, start=False, end=False):
        return {"X": [[x]]}, {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}

    turns = [turn(1, 1, True), turn("1", 10, True), turn(1, 2), turn("1", 20), turn(1, 3, end=True)]
    assert values(m.infer_batch([*turns, turn(3, 7, True)])) == [1, 10, 3, 30, 6, 7]
    ended, crowded = m.infer_batch([turn(1, 1), turn(4, 1, True)])
    says(ended, "has ended")
    assert isinstance(crowded, batchline.Overloaded)


@pytest.mark.parametrize("source", [COUNT, TRITON_COUNT], ids=["native", "triton"])
def test_streams_may_be_long_interleaved_or_left(loaded, source):
    m = loaded(model(**DECOUPLED), source)
    with m.stream({"X": [[10**9]]}) as endless:
        assert next(endless).index == 0
    first, second = m.stream({"X": [[600]]}), m.stream({"X": [[2]]})
    assert (values(second), values(first)) == ([0, 1], list(range(600)))
    with pytest.raises(batchline.Cancelled):
        next(endless)
    with pytest.raises(batchline.Unsupported, match="decoupled"):
        m.infer({"X": [[1]]})


def test_a_stream_raises_after_its_responses_and_unloading_closes_its_generator(loaded, tmp_path):
    m = loaded(model(), COUNT)
    responses = m.stream({"X": [[5]]}, parameters={"fail": 1})
    assert next(responses)["Y"].item() == 0
    with pytest.raises(batchline.InvalidRequest, match="too far"):
        next(responses)
    mark = tmp_path / "closed"
    endless = m.stream({"X": [[10**9]]}, parameters={"mark": str(mark)})
    next(endless)
    assert not mark.exists()
    m.close()
    assert mark.exists()


def test_a_model_that_is_not_decoupled_streams_its_one_response(loaded):
    assert values(loaded(model()).stream({"X": [[4]]})) == [8]


def test_a_model_is_completed_warmed_up_and_finalized(loaded, capsys):
    sample = {"name": "s", "inputs": {"X": {"data_type": "INT32", "dims": [1], "zero_data": True}}}
    source = triton("""
        @staticmethod
        def auto_complete_config(config):
            assert isinstance(config, pb.ModelConfig)
            config.add_input({"name": "X", "data_type": "TYPE_INT32", "dims": [1]})
            config.add_output({"name": "Y", "data_type": "TYPE_INT32", "dims": [1]})
            return config
        def execute(self, requests):
            print("execute")
            return [pb.InferenceResponse([pb.Tensor("Y", requests[0].inputs()[0].as_numpy())])]
        def finalize(self):
            print("finalize")
    """)
    with loaded({"backend": "python", "model_warmup": [sample]}, source) as m:
        assert m.infer({"X": [5]})["Y"].tolist() == [5]
    assert capsys.readouterr().out.split() == ["execute", "execute", "finalize"]
    with pytest.raises(batchline.Unavailable, match="unloaded"):
        m.infer({"X": [5]})


def test_what_cannot_be_loaded_says_why(loaded, tmp_path):
    with pytest.raises(testing.ConfigError, match="not a folder"):
        testing.load(tmp_path / "absent")
    with pytest.raises(testing.ConfigError, match="max_batch_size"):
        loaded(model(max_batch_size=-1))
    with pytest.raises(testing.ConfigError, match="names an unknown model"):
        loaded(ensemble(step("absent", "X", "Y")), name="e")
    with pytest.raises(ZeroDivisionError):
        loaded(model(), "1 / 0", name="broken")
    assert "1.model" not in sys.modules


def test_a_response_cache_is_refused_for_a_stateful_model_as_on_a_server(loaded):
    with pytest.raises(testing.ConfigError, match="response_cache is not for"):
        loaded(model(response_cache={"enable": True}, sequence_batching={}))


def test_a_fault_names_its_file_and_line(loaded):
    with pytest.raises(testing.ConfigError, match=r"max_batch_size.*config\.yaml:2"):
        loaded(model(max_batch_size=-1))


def test_a_bad_control_input_is_a_fault_of_a_model_that_completes_its_configuration(loaded):
    control = {"name": "S", "control": [{"kind": "CONTROL_SEQUENCE_START"}]}
    source = triton("""
        @staticmethod
        def auto_complete_config(config):
            return config
    """)
    with pytest.raises(testing.ConfigError, match=r"model 'm'.*config\.yaml"):
        loaded(model(sequence_batching={"control_input": [control]}), source)


def test_a_model_loads_from_a_folder_that_is_no_repository(tmp_path):
    write_model(tmp_path, "outer", model())
    write_model(tmp_path / "outer", "inner", model())
    with testing.load(tmp_path / "outer" / "inner") as m:
        assert m.infer({"X": [[1]]})["Y"].item() == 2


def test_models_with_equally_named_modules_share_a_process_and_leave_it_clean(loaded, monkeypatch):
    source = "import helper, sys, os\nsys.path.append(os.path.dirname(__file__) + '/lib')\n"
    source += native("""
        import late, vendored
        from . import helper as relative
        return {"Y": [[helper.N, late.N, vendored.N, relative.N]]}
    """)
    monkeypatch.setitem(sys.modules, "helper", own := types.ModuleType("helper"))
    path = sys.path.copy()
    names = ("helper.py", "late.py", "lib/vendored.py")
    models = [loaded(model(), source, f"m{n}", dict.fromkeys(names, f"N = {n}")) for n in (0, 1)]
    for n in (0, 1, 0):
        assert models[n].infer({"X": [[0]]})["Y"].tolist() == [[n] * 4]
    for m in models:
        m.close()
    assert (sys.modules["helper"], sys.path) == (own, path)
    assert sys.modules.keys().isdisjoint({"late", "vendored", "1", "triton_python_backend_utils"})


def test_calls_are_answered_by_loaded_models_and_by_functions(loaded):
    def refuse(inputs):
        raise batchline.NotFound("gone")

    models = {
        "double": loaded(model(), name="double"),
        "count": loaded(model(), COUNT, "count"),
        "plus": lambda inputs: {"Y": inputs["X"] + 1},
        "repeat": lambda inputs: [{"Y": inputs["X"]}] * 3,
        "refuse": refuse,
    }
    models["relay"] = relay = loaded(model(), RELAY, "relay", models=models)

    def call(to, streams=False):
        return relay.infer({"X": [[5]]}, parameters={"to": to, "streams": streams})["Y"].item()

    assert [call("double"), call("plus")] == [10, 6]
    assert [call(to, True) for to in ("double", "plus", "count", "repeat")] == [10, 6, 10, 15]
    for to, kind, words in [
        ("refuse", batchline.NotFound, "gone"),
        ("pluss", batchline.NotFound, "did you mean 'plus'"),
        ("count", batchline.Unsupported, "decoupled=True"),
        ("repeat", batchline.Unsupported, "decoupled=True"),
        ("relay", batchline.InvalidRequest, "deadlock"),
    ]:
        with pytest.raises(kind, match=words):
            call(to)


def test_a_coroutine_model_can_be_called_from_a_coroutine(loaded):
    async def test():
        with loaded(model(), RELAY, models={"same": lambda inputs: {"Y": inputs["X"]}}) as m:
            return m.infer({"X": i32([[3]])}, parameters={"to": "same"})["Y"].item()

    assert asyncio.run(test()) == 3


@pytest.mark.parametrize(("method", "verb"), [("stream", "yield"), ("predict", "return")])
def test_a_context_variable_that_is_set_while_loading_holds_on_another_thread(loaded, method, verb):
    source = native(f'{verb} {{"Y": [[N.get()]]}}', f"{method}(self, inputs, asked)")
    source += '\nimport contextvars\nN = contextvars.ContextVar("n", default=0)\nN.set(7)\n'

    async def test():
        return values(loaded(model(), source).stream({"X": [[1]]}))

    assert asyncio.run(test()) == [7]


def test_an_onnx_model_is_loaded_with_no_configuration(tmp_path):
    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        double (float[rows, 2] X) => (float[rows, 2] Y) { Y = Add(X, X) }
    """)
    (tmp_path / "m/1").mkdir(parents=True)
    onnx.save(graph, tmp_path / "m/1/model.onnx")
    with testing.load(tmp_path / "m") as m:
        assert m.infer({"X": [[1, 2]]})["Y"].tolist() == [[2, 4]]


def test_a_stream_begins_when_it_is_opened_though_nobody_reads_it(loaded, tmp_path):
    source = triton("""
        def execute(self, requests):
            open(json.loads(requests[0].parameters())["mark"], "w").close()
            time.sleep(0.05)
            requests[0].get_response_sender().send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """)
    slow = loaded(model(**DECOUPLED), source)
    with (
        slow.stream({"X": [[1]]}, parameters={"mark": str(tmp_path / "first")}),
        slow.stream({"X": [[1]]}, parameters={"mark": str(tmp_path / "second")}),
    ):
        eventually((tmp_path / "second").exists, "the second stream to begin")


HOLDS_SENDERS = triton("""
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        sender.send(pb.InferenceResponse([pb.Tensor("Y", np.int32([[1]]))]))
        self.senders = [*getattr(self, "senders", []), sender]
""")


def test_more_streams_may_be_open_than_a_server_would_run_at_once(loaded):
    holder = loaded(model(**DECOUPLED), HOLDS_SENDERS)
    streams = [holder.stream({"X": [[1]]}, timeout=30) for _ in range(40)]
    assert [next(stream)["Y"].item() for stream in streams] == [1] * 40


def test_a_reader_that_waits_leaves_the_imports_to_the_models_that_load(loaded):
    with ThreadPoolExecutor() as pool, loaded(model(**DECOUPLED), HOLDS_SENDERS) as holder:
        stream = holder.stream({"X": [[1]]})
        next(stream)
        pool.submit(next, stream)
        source = "import time\ntime.sleep(0.02)\n" + native('return {"Y": [[7]]}')
        others = [loaded(model(), source, name=f"other{n}") for n in range(3)]
        assert [other.infer({"X": [[1]]})["Y"].item() for other in others] == [7] * 3
