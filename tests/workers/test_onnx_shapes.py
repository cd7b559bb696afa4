"""ONNX graphs with scalars, tensors of unknown rank, and inputs that may be left out."""

import pytest
from onnx import TensorProto, helper, save

from batchline import testing
from batchline.core.errors import ConfigError
from support.models import model, tensor, write_model

node = helper.make_node


def value(name, shape, kind=TensorProto.INT32):
    return helper.make_tensor_value_info(name, kind, shape)


def optional(name, shape):
    return helper.make_value_info(name, helper.make_optional_type_proto(value(name, shape).type))


@pytest.fixture
def load(tmp_path):
    def load(nodes, inputs, outputs, config=None, **more):
        write_model(tmp_path, "m", (config or {}) | {"backend": "onnxruntime"}, versions=())
        (tmp_path / "m/1").mkdir()
        graph = helper.make_graph(nodes, "g", inputs, outputs, **more)
        opsets = [helper.make_opsetid("", 18)]
        save(
            helper.make_model(graph, opset_imports=opsets, ir_version=8),
            tmp_path / "m/1/model.onnx",
        )
        return testing.load(tmp_path / "m")

    return load


@pytest.mark.parametrize(("declared", "shape"), [([], []), (None, [1])], ids=["scalar", "unknown"])
def test_dims_of_one_reach_the_graph_as_a_scalar_only_if_it_declares_one(load, declared, shape):
    config = model([tensor("X", [1])], [tensor("Y", data_type="INT64")], max_batch_size=0)
    graph = [node("Shape", ["X"], ["Y"])], [value("X", declared)]
    with load(*graph, [value("Y", ["rank"], TensorProto.INT64)], config) as m:
        assert m.infer({"X": [7]})["Y"].tolist() == shape


@pytest.mark.parametrize(
    ("kind", "name", "sent"),
    [(TensorProto.INT32, "INT32", [5, 6]), (TensorProto.STRING, "BYTES", [b"a", b"b"])],
)
@pytest.mark.parametrize("count", [1, 2])
def test_a_scalar_passes_through_a_model_that_batches(load, kind, name, sent, count):
    config = model([tensor("X", [1], name)], [tensor("Y", [1], name)], dynamic_batching={})
    graph = [node("Identity", ["X"], ["Y"])], [value("X", [], kind)], [value("Y", [], kind)]
    with load(*graph, config) as m:
        responses = m.infer_batch([{"X": [[x]]} for x in sent[:count]])
    assert [response["Y"].tolist() for response in responses] == [[[x]] for x in sent[:count]]


@pytest.mark.parametrize("reshape", [{}, {"reshape": {"shape": []}}])
def test_one_requests_scalar_is_not_applied_to_anothers_rows(load, reshape):
    config = model([tensor("X", [2]), tensor("S", [1], **reshape)], [tensor("Y", [2])])
    inputs = [value("X", ["n", 2]), value("S", [])]
    graph = [node("Mul", ["X", "S"], ["Y"])], inputs, [value("Y", ["n", 2])]
    with load(*graph, config | {"dynamic_batching": {}}) as m:
        responses = m.infer_batch([{"X": [[1, 1]], "S": [[s]]} for s in (2, 3)])
    assert [response["Y"].tolist() for response in responses] == [[[2, 2]], [[3, 3]]]


@pytest.mark.parametrize(("shape", "named"), [(["n", 2], "output 'Y'"), (None, "input 'X'")])
def test_a_tensor_of_unknown_rank_needs_its_dims_configured(load, shape, named):
    with pytest.raises(ConfigError, match=f"{named} has no shape in the graph"):
        load([node("Squeeze", ["X"], ["Y"])], [value("X", shape)], [value("Y", None)])


def test_a_tensor_of_unknown_rank_is_served_with_the_dims_that_are_configured(load):
    graph = [node("Squeeze", ["X"], ["Y"])], [value("X", ["n", 2])], [value("Y", None)]
    with load(*graph, {"output": [tensor("Y", [2])]}) as m:
        assert m.infer({"X": [[1, 2]]})["Y"].tolist() == [1, 2]


def test_an_output_that_is_inferred_to_be_a_scalar_needs_no_configuration(load):
    graph = [node("ReduceSum", ["X"], ["Y"], keepdims=0)], [value("X", [2])], [value("Y", None)]
    with load(*graph) as m:
        assert m.infer({"X": [1, 2]})["Y"].tolist() == [3]


HAS_EXTRA = (
    [node("OptionalHasElement", ["EXTRA"], ["Y"])],
    [value("X", [1]), optional("EXTRA", [2])],
    [value("Y", [], TensorProto.BOOL)],
)


@pytest.mark.parametrize(
    "config", [None, {"input": [tensor("X", [1]), tensor("EXTRA", [2], optional=True)]}]
)
def test_an_input_of_an_optional_type_may_be_left_out(load, config):
    with load(*HAS_EXTRA, config) as m:
        responses = m.infer_batch([{"X": [1]}, {"X": [1], "EXTRA": [2, 3]}])
    assert [response["Y"].item() for response in responses] == [False, True]


def test_an_input_of_an_optional_type_need_not_be_configured(load):
    with load(*HAS_EXTRA, {"input": [tensor("X", [1])]}) as m:
        assert not m.infer({"X": [1]})["Y"].item()


@pytest.mark.parametrize("gain", [{"name": "GAIN"}, tensor("GAIN", [1], optional=True)])
def test_an_initializer_is_the_default_of_an_optional_input(load, gain):
    default = helper.make_tensor("GAIN", TensorProto.INT32, [], [10])
    graph = [node("Mul", ["X", "GAIN"], ["Y"])], [value("X", [2]), value("GAIN", [])]
    config = {"input": [tensor("X", [2]), gain]}
    with load(*graph, [value("Y", [2])], config, initializer=[default]) as m:
        responses = m.infer_batch([{"X": [1, 2]}, {"X": [1, 2], "GAIN": [3]}])
    assert [response["Y"].tolist() for response in responses] == [[10, 20], [3, 6]]
