import json

import numpy as np
import pytest

import batchline
from batchline.core.datatypes import ITEM_SIZES, numpy_dtype
from support import eventually, says
from support.models import model, native, tensor, triton

EVERY = {
    "inputs": [tensor(f"IN_{t}", data_type=t, optional=True) for t in ITEM_SIZES],
    "outputs": [tensor(f"OUT_{t}", data_type=t) for t in ITEM_SIZES],
}
REPORT = tensor("REPORT", [1], "BYTES")
PAIRS = {"max_batch_size": 2, "dynamic_batching": {"max_queue_delay_microseconds": 600_000_000}}

MODELS = {
    "native_echo": (
        model(**EVERY),
        native('return {n.replace("IN_", "OUT_"): x for n, x in inputs.items()}'),
    ),
    "triton_echo": (
        model(**EVERY),
        triton("""
        def execute(self, requests):
            return [
                pb.InferenceResponse(
                    [pb.Tensor(t.name().replace("IN_", "OUT_"), t.as_numpy()) for t in r.inputs()]
                )
                for r in requests
            ]
        """),
    ),
    "native_eval": (
        model(outputs=[tensor("Y", [2])]),
        native('return eval(requests[0].parameters["code"])'),
    ),
    "triton_eval": (
        model(outputs=[tensor("Y", [2]), REPORT], parameters={"flavour": "plain"}),
        triton("""
        def initialize(self, args):
            self.args = args

        def execute(self, requests):
            [request] = requests
            def reply(**arrays):
                return [pb.InferenceResponse([pb.Tensor(*item) for item in arrays.items()])]
            def report(value):
                return reply(REPORT=np.array([[json.dumps(value)]], object))
            return eval(json.loads(request.parameters())["code"])
        """),
    ),
    "detector": (
        model(**PAIRS),
        native("""
        for request in requests:
            request.response_parameters["seen"] = f"{request.id} {request.rows.start}"
        counts = [inputs["X"][request.rows].item() for request in requests]
        return [{"Y": np.ones((n, 1), np.int32)} if n else KeyError("none") for n in counts]
        """),
    ),
    "reshaper": (
        model(
            [tensor("X", [4], reshape={"shape": [2, 2]})],
            [tensor("Y", [4], reshape={"shape": [2, 2]}), tensor("WORD", [1], "BYTES", reshape={})],
            **PAIRS,
        ),
        native('return {"Y": inputs["X"].swapaxes(1, 2), "WORD": [r.id for r in requests]}'),
    ),
    "misshaper": (
        model(outputs=[tensor("Y", [4], reshape={"shape": [2, 2]})]),
        native('return {"Y": inputs["X"]}'),
    ),
    "stream_misshaper": (
        model(
            outputs=[tensor("Y", [4], reshape={"shape": [2, 2]})],
            model_transaction_policy={"decoupled": True},
        ),
        triton("""
        def execute(self, requests):
            y = pb.Tensor("Y", requests[0].inputs()[0].as_numpy())
            requests[0].get_response_sender().send(pb.InferenceResponse([y]), flags=1)
        """),
    ),
    "one_buffer": (
        model(**PAIRS),
        triton("""
        def execute(self, requests):
            buffer, responses = np.zeros((1, 1), np.int32), []
            for request in requests:
                x = pb.get_input_tensor_by_name(request, "X").as_numpy()
                x += 1
                buffer[:] = x
                responses.append(pb.InferenceResponse([pb.Tensor("Y", buffer)]))
            return responses
        """),
    ),
}


def evaluate(client, name, code, **options):
    return client.infer(name, {"X": [[1, 2]]}, parameters={"code": code}, **options)


def report(client, code, **options):
    return json.loads(
        evaluate(client, "triton_eval", f"report({code})", **options)["REPORT"].item()
    )


@pytest.mark.parametrize("name", ["native_echo", "triton_echo"])
@pytest.mark.parametrize("datatype", ITEM_SIZES)
def test_every_datatype_reaches_the_model_and_comes_back(client, name, datatype):
    values = [[b"\xff\0", b""]] if datatype == "BYTES" else [[0, 1]]
    sent = np.array(values).astype(numpy_dtype(datatype)) if datatype != "BYTES" else values
    response = client.infer(name, {f"IN_{datatype}": sent}, outputs=[f"OUT_{datatype}"])
    [array] = response.values()
    assert (array.dtype, array.tolist()) == (numpy_dtype(datatype), values)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ('{"Y": inputs["X"] / 2}', ["output 'Y' is FP64", "INT32"]),
        ('{"Y": inputs["X"][:, :1]}', ["output 'Y' has shape [1, 1]", "[-1, 2]"]),
        ('{"Y": inputs["X"].repeat(3, 0)}', ["output 'Y' has 3 rows", "batch has 1"]),
        ('{"Y": [[1.5, 2]]}', ["output 'Y' holds 1.5"]),
        ('{"y": inputs["X"]}', ["output 'y'", "did you mean 'Y'"]),
        ("{}", ["output 'Y' was not returned"]),
        ("None", ["must return a dict or a list"]),
        ("[]", ["0 results for 1 requests"]),
        ("[5]", ["dicts or exceptions"]),
        ('requests[0].response_parameters.update(p=[]) or {"Y": inputs["X"]}', ["parameter 'p'"]),
    ],
)
def test_an_output_that_disagrees_with_the_configuration_is_an_error(client, code, words):
    with pytest.raises(batchline.ModelError) as caught:
        evaluate(client, "native_eval", code)
    says(caught, "model 'native_eval'", *words)


@pytest.mark.unforked
def test_a_model_knows_where_it_is_and_loads_no_protobuf(site):
    site.write(native_eval=MODELS["native_eval"])
    site.worker().ready()
    code = """{"Y": [[
        self.xp is np and self.device == "cpu" and self.config["max_batch_size"] == 8
            and (self.directory / "model.py").exists(),
        any(name.startswith(("google.protobuf", "grpc")) for name in os.sys.modules),
    ]]}"""
    assert evaluate(site.client, "native_eval", code)["Y"].tolist() == [[1, 0]]


def test_a_list_gives_each_request_its_own_rows_or_its_own_error(client):
    found, empty = client.submit_many("detector", [("a", {"X": [[5]]}), ("b", {"X": [[0]]})])
    assert (found.result()["Y"].shape, found.result().parameters) == ((5, 1), {"seen": "a 0"})
    with pytest.raises(batchline.ModelError, match="KeyError: 'none'"):
        empty.result()


def test_reshapes_apply_on_the_way_in_and_out_of_a_shared_batch(client):
    items = [("one", {"X": [[1, 2, 3, 4]]}), ("three", {"X": [[5, 6, 7, 8]]})]
    responses = [job.result() for job in client.submit_many("reshaper", items)]
    assert [r["Y"].tolist() for r in responses] == [[[1, 3, 2, 4]], [[5, 7, 6, 8]]]
    assert [r["WORD"].tolist() for r in responses] == [[[b"one"]], [[b"three"]]]


@pytest.mark.parametrize("name", ["misshaper", "stream_misshaper"])
def test_an_output_that_cannot_be_reshaped_names_its_model_once(client, name):
    with pytest.raises(batchline.ModelError) as caught:
        list(client.stream(name, {"X": [[1, 2, 3]]}))
    assert str(caught.value).startswith(f"model '{name}': output 'Y' has shape [1, 3] ")


def test_initialize_gets_tritons_arguments(served):
    args = report(served.client, "self.args")
    config = json.loads(args.pop("model_config"))
    assert config["parameters"] == {"flavour": {"string_value": "plain"}}
    assert args == {
        "model_name": "triton_eval",
        "model_version": "1",
        "model_repository": str(served.repository / "triton_eval"),
        "model_instance_kind": "CPU",
        "model_instance_name": "triton_eval_0",
        "model_instance_device_id": "0",
    }


def test_a_triton_request_describes_its_caller(client):
    getters = ("request_id", "requested_output_names", "correlation_id", "flags")
    code = "[" + ", ".join(f"request.{getter}()" for getter in getters) + "]"
    assert report(client, code) == ["", ["Y", "REPORT"], 0, 0]
    options = {"request_id": "r", "outputs": ["REPORT"], "sequence_id": 4, "sequence_end": True}
    assert report(client, code, **options) == ["r", ["REPORT"], 4, 2]


def test_the_configuration_helpers(client):
    assert report(client, "pb.get_model_dir()").endswith("/triton_eval/1")
    output = 'pb.get_output_config_by_name(json.loads(self.args["model_config"]), "Y")'
    assert report(client, f'pb.triton_string_to_numpy({output}["data_type"]).__name__') == "int32"
    assert report(client, 'pb.get_input_tensor_by_name(request, "ABSENT")') is None


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("", batchline.ModelError),
        (", pb.TritonError.INVALID_ARG", batchline.InvalidRequest),
        (", pb.TritonError.NOT_FOUND", batchline.NotFound),
        (", pb.TritonError.UNAVAILABLE", batchline.Unavailable),
        (", pb.TritonError.UNSUPPORTED", batchline.Unsupported),
    ],
)
def test_a_triton_error_keeps_its_code(client, code, kind):
    with pytest.raises(kind, match="model 'triton_eval': no"):
        evaluate(client, "triton_eval", f'[pb.InferenceResponse(error=pb.TritonError("no"{code}))]')


@pytest.mark.parametrize("code", ["None", "[]", "[None]", "1 / 0"])
def test_execute_must_give_one_response_for_each_request(client, code):
    with pytest.raises(batchline.ModelError, match="model 'triton_eval'"):
        evaluate(client, "triton_eval", code)


def test_a_triton_model_may_disagree_with_its_configuration_and_is_warned_once(served):
    for width in (3, 4):
        response = evaluate(served.client, "triton_eval", f"reply(Y=np.ones((1, {width})))")
        assert (response["Y"].dtype, response["Y"].shape) == (np.float64, (1, width))
    assert eventually(lambda: served.role.output.count("output 'Y' is FP64")) == 1


def test_outputs_that_were_not_requested_are_dropped(client):
    code = "reply(Y=np.ones((1, 2), np.int32), REPORT=np.array([[7]], object))"
    response = evaluate(client, "triton_eval", code, outputs=["REPORT"])
    assert {name: array.tolist() for name, array in response.items()} == {"REPORT": [[b"7"]]}


def test_a_triton_model_may_write_to_its_inputs_and_reuse_its_buffers(client):
    jobs = client.submit_many("one_buffer", [(None, {"X": [[1]]}), (None, {"X": [[5]]})])
    assert [job.result()["Y"].item() for job in jobs] == [2, 6]
