import pytest

from batchline.core.config import ModelConfig
from batchline.core.errors import ConfigError
from batchline.repository.model_folder import read_model_folder
from batchline.workers.backends.signature import GraphTensor, completed
from support.models import tensor, write_model

ROWS = GraphTensor("FP32", (-1, 3))


@pytest.fixture
def complete(tmp_path):
    def run(inputs, outputs, **fields):
        write_model(tmp_path, "m", {"backend": "onnxruntime"} | fields)
        (tmp_path / "m" / "1" / "model.onnx").touch()
        draft = read_model_folder(tmp_path / "m")
        draft.complete(completed(ModelConfig(draft.document, (1,)), inputs, outputs))
        assert draft.faults == []
        return draft.config

    return run


def shapes(config):
    specs = config.inputs | config.outputs
    return {name: (spec.dims, spec.model_dims) for name, spec in specs.items()}


def test_one_fixed_first_dimension_rules_out_batching(complete):
    config = complete({"X": ROWS}, {"Y": GraphTensor("BYTES", (2,)), "Z": GraphTensor("BOOL", ())})
    assert (config.max_batch_size, "dynamic_batching" in config.document) == (0, False)
    assert shapes(config) == {"X": ((-1, 3), (-1, 3)), "Y": ((2,), (2,)), "Z": ((1,), ())}
    assert config.outputs["Y"].datatype == "BYTES"


@pytest.mark.parametrize(("size", "merges"), [(1, False), (16, True)])
def test_a_configured_batch_size_is_kept(complete, size, merges):
    config = complete({"X": ROWS}, {"Y": GraphTensor("INT64", (-1,))}, max_batch_size=size)
    assert (config.max_batch_size, config.batching.merges) == (size, merges)
    assert shapes(config) == {"X": ((3,), (3,)), "Y": ((1,), ())}


def test_a_graph_that_cannot_batch_refuses_a_batch_size(complete):
    with pytest.raises(ConfigError, match=r"output 'Y' has shape \[1, 3\].*cannot batch"):
        complete({"X": ROWS}, {"Y": GraphTensor("FP32", (1, 3))}, max_batch_size=2)


@pytest.mark.parametrize(("dims", "size"), [([3], 4), ([-1, 3], 0)])
def test_declared_dims_say_whether_the_model_batches(complete, dims, size):
    config = complete({"X": ROWS}, {"Y": ROWS}, input=[tensor("X", dims, "FP32")])
    assert (config.max_batch_size, config.outputs["Y"].dims) == (size, tuple(dims))


def test_a_tensor_that_is_only_named_is_filled_in_and_no_other_is_added(complete):
    config = complete({"X": ROWS}, {"Y": ROWS, "Z": ROWS}, output=[{"name": "Z"}])
    assert shapes(config) == {"X": ((3,), (3,)), "Z": ((3,), (3,))}


def test_a_sequences_state_is_not_offered_to_callers(complete):
    state = {"input_name": "OLD", "output_name": "NEW", "data_type": "FP32", "dims": [3]}
    config = complete(
        {"X": ROWS, "OLD": ROWS}, {"Y": ROWS, "NEW": ROWS}, sequence_batching={"state": [state]}
    )
    assert (list(shapes(config)), config.stateful) == (["X", "Y"], True)
