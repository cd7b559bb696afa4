"""What a model finds around it in Triton: its arguments, Triton's modules and its children."""

import json
import logging
import pickle
import sys

import numpy as np
import pytest

from support.loading import loaded as loaded
from support.models import i32, model, tensor, triton

pytestmark = pytest.mark.unforked

X = {"X": [[3]]}
ARGUMENTS = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("gain", nargs="?", type=int, default=7)
GAIN = parser.parse_args().gain
"""
GAINING = ARGUMENTS + triton("""
    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(GAIN + 1)
        return config

    def initialize(self, args):
        self.rows = json.loads(args["model_config"])["max_batch_size"]

    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("Y", np.int32([[GAIN, self.rows]]))])]
""")
POOLED = """
import multiprocessing
import c_python_backend_utils

def in_child(tensor):
    try:
        pb.get_model_dir()
    except pb.TritonModelException as error:
        return c_python_backend_utils.Tensor("Y", tensor.as_numpy() * 5), str(error)
""" + triton("""
    def execute(self, requests):
        context = multiprocessing.get_context(json.loads(requests[0].parameters())["method"])
        with context.Pool(1) as pool:
            y, refusal = pool.apply_async(in_child, requests[0].inputs()).get(60)
        return [pb.InferenceResponse([y], parameters={"refusal": refusal})]
""")
MODELS = {
    "gaining": (model(max_batch_size=0), GAINING),
    "pooled": (model(), POOLED),
}


@pytest.fixture
def pb(loaded):
    loaded(model(), triton("def execute(self, requests): pass"), "idle")
    return sys.modules["triton_python_backend_utils"]


def test_neither_an_instance_nor_the_probe_shows_its_arguments(client):
    assert client.infer("gaining", X)["Y"].tolist() == [[7, 8]]


def test_a_test_runners_arguments_are_hidden_only_while_a_model_loads(loaded, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pytest", "2"])
    m = loaded(model(max_batch_size=0), GAINING)
    assert (m.infer(X)["Y"].tolist(), sys.argv) == ([[7, 8]], ["pytest", "2"])


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_fresh_child_runs_a_function_of_the_models_file(client, method):
    response = client.infer("pooled", X, parameters={"method": method})
    assert response["Y"].tolist() == [[15]]
    assert "only in the model's own process" in response.parameters["refusal"]


def test_tritons_modules_are_found_as_files_and_win_over_a_models_own_copies(loaded):
    source = triton("""
        def execute(self, requests):
            import importlib, importlib.util, c_python_backend_utils as c
            for module in pb, c:
                assert importlib.util.find_spec(module.__name__).origin == module.__file__
                assert os.path.isfile(module.__file__)
            assert isinstance(requests[0], c.InferenceRequest)
            assert isinstance(requests[0].get_response_sender(), c.InferenceResponseSender)
            assert importlib.reload(pb).get_model_dir() == os.path.dirname(__file__)
            return [c.InferenceResponse([c.Tensor("Y", np.int32([[1]]))])]
    """)
    path = sys.path.copy()
    copies = {f"{kind}_python_backend_utils.py": "raise ImportError" for kind in ("triton", "c")}
    with loaded(model(), source, files=copies) as m:
        assert m.infer(X)["Y"].item() == 1
    assert sys.path == path


def test_the_classes_go_by_tritons_names(pb):
    tensor = pickle.loads(pickle.dumps(pb.Tensor("a", i32([1]))))
    assert (type(tensor).__name__, pb.ModelConfig.__name__) == ("Tensor", "ModelConfig")
    with pytest.raises(TypeError, match=r"^Tensor\.__init__\(\) missing"):
        pb.Tensor("a")


@pytest.mark.parametrize("text", [str.encode, lambda s: np.bytes_(s.encode()), np.str_])
def test_names_and_messages_may_be_bytes_or_numpys_strings(loaded, text, caplog):
    def execute(pb, requests):
        call = pb.InferenceRequest(
            request_id=text("r"),
            model_name=text("other"),
            inputs=[pb.Tensor(text("A"), i32([[2]]))],
            requested_output_names=[text("B")],
            parameters=text('{"n": 1}'),
        )
        assert (call.request_id(), json.loads(call.parameters())) == ("r", {"n": 1})
        assert pb.is_model_ready(text("other"), text("1"))
        assert pb.TritonError(text("é")).message() == "é"
        pb.MetricFamily(text("calls"), text("made"), pb.MetricFamily.COUNTER)
        pb.Logger.log_warn(text("noted"))
        [b] = call.exec().output_tensors()
        return [
            pb.InferenceResponse([pb.Tensor.from_dlpack(text("É"), b), pb.Tensor(text("Z"), [])])
        ]

    source = triton("def execute(self, requests): return pb.hook(pb, requests)")
    other = {"other": lambda inputs: {"B": inputs["A"] + 1, "C": inputs["A"]}}
    m = loaded(model(outputs=["É", tensor("Z", data_type="FP64")]), source, models=other)
    sys.modules["triton_python_backend_utils"].hook = execute
    assert {name: a.tolist() for name, a in m.infer(X).items()} == {"É": [[3]], "Z": []}
    assert ("batchline.model", logging.WARNING, "noted") in caplog.record_tuples
