"""PyTorch and ONNX Runtime, on a real GPU."""

import numpy as np
import pytest

from batchline.repository.gpus import usable_gpus
from support.examples import check_gpu_example
from support.gpu_cases import warm_up
from support.models import ensemble, model, native, step, tensor, triton
from support.moved import bytes_moved

WIDTH = 2**15
TENSORS = [tensor("X", [WIDTH], "FP32")], [tensor("Y", [WIDTH], "FP32")]
BIAS = np.arange(WIDTH, dtype=np.float32)
ON_GPU = {"instance_group": [{"kind": "GPU", "gpus": [0]}], "dynamic_batching": {}}


def needs(backend):
    if not (gpus := usable_gpus(backend)).number:
        pytest.skip(gpus.reason)


def write_file(site, name, backend, filename, placement=ON_GPU):
    """Returns where the model's file belongs."""
    site.write(**{name: (model(*TENSORS, backend=backend, **placement), "", ())})
    (site.repository / name / "1").mkdir()
    return site.repository / name / "1" / filename


def check_chain(site, *names):
    """Each model adds BIAS."""
    tensors = ["X", *names[:-1], "Y"]
    steps = map(step, names, tensors, tensors[1:])
    site.serve("--cuda-ipc", chain=ensemble(*steps, inputs=TENSORS[0], outputs=TENSORS[1]))
    xs = [np.full((1 + n % 3, WIDTH), n, np.float32) for n in range(40)]
    warm_up(site, "chain", xs[0], (len(names) - 1) * xs[0].nbytes, **dict.fromkeys(names, 1))
    with bytes_moved(site, **dict.fromkeys(names, len(xs))) as moved:
        jobs = list(site.client.submit_many("chain", ((None, {"X": x}) for x in xs)))
        for x, job in zip(xs, jobs, strict=True):
            assert np.array_equal(job.result()["Y"], x + len(names) * BIAS)
    size = sum(x.nbytes for x in xs)
    assert moved["host_to_device_bytes"] == moved["device_to_host_bytes"] == size


def test_pytorch_runs_in_every_kind_of_model_with_no_host_copy(site):
    needs("pytorch")
    import torch

    class Add(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("bias", torch.from_numpy(BIAS))

        def forward(self, x):
            return x + self.bias

    example, rows = (torch.zeros(2, WIDTH),), {0: torch.export.Dim("rows", min=1, max=8)}
    torch.jit.trace(Add(), example).save(write_file(site, "traced", "pytorch", "model.pt"))
    program = torch.export.export(Add(), example, dynamic_shapes=[rows])
    torch.export.save(program, write_file(site, "exported", "pytorch", "model.pt2"))
    whole = f"""
        import torch
        return {{"Y": torch.from_dlpack(inputs["X"]) + torch.arange({WIDTH}, device=self.device)}}
        """
    each = f"""
        def execute(self, requests):
            import torch
            from torch.utils.dlpack import from_dlpack, to_dlpack
            xs = [from_dlpack(request.inputs()[0].to_dlpack()) for request in requests]
            ys = [to_dlpack(x + torch.arange({WIDTH}, device="cuda")) for x in xs]
            return [pb.InferenceResponse([pb.Tensor.from_dlpack("Y", y)]) for y in ys]
        """
    in_place = {"FORCE_CPU_ONLY_INPUT_TENSORS": "no"}
    site.write(
        whole=(model(*TENSORS, **ON_GPU), native(whole)),
        each=(model(*TENSORS, **ON_GPU, parameters=in_place), triton(each)),
    )
    check_chain(site, "traced", "whole", "each", "exported")


def test_a_pytorch_model_that_places_itself_gets_its_inputs_on_the_cpu(site):
    needs("pytorch")
    import torch

    class Moves(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("bias", torch.from_numpy(BIAS).cuda())

        def forward(self, x):
            assert not x.is_cuda
            assert self.bias.is_cuda
            return x.to(self.bias.device) + self.bias

    own = {"instance_group": [{"kind": "MODEL"}]}
    torch.jit.script(Moves()).save(write_file(site, "own", "pytorch", "model.pt", own))
    site.serve()
    x = np.ones((2, WIDTH), np.float32)
    assert np.array_equal(site.client.infer("own", {"X": x})["Y"], x + BIAS)


def test_onnx_runtime_runs_with_no_host_copy(site):
    needs("onnxruntime")
    onnx = pytest.importorskip("onnx")
    helper = onnx.helper
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["n", WIDTH]) for n in "XY")
    bias = onnx.numpy_helper.from_array(BIAS, "bias")
    graph = helper.make_graph(
        [helper.make_node("Add", ["X", "bias"], ["Y"])], "add", [x], [y], [bias]
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    for name in ("first", "second"):
        onnx.save(proto, write_file(site, name, "onnxruntime", "model.onnx"))
    check_chain(site, "first", "second")


def test_the_example_gives_what_it_does_on_the_cpu():
    needs("pytorch")
    check_gpu_example("--cuda-ipc")
