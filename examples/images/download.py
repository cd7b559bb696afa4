"""Builds ResNet-18 as an ONNX graph from its weights on Hugging Face, and writes its labels."""

import json
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

WEIGHTS_SOURCE = "timm/resnet18.a1_in1k"
LABELS_SOURCE = "microsoft/resnet-50"  # The same 1,000 ImageNet classes, with their names.
MODELS = Path(__file__).parent / "models"


def resnet18(weights: dict) -> onnx.ModelProto:
    nodes = []

    def node(operator, *inputs, output=None, **attributes):
        output = output or f"{operator}_{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def convolve(x, conv, norm, stride=1):
        padding = weights[f"{conv}.weight"].shape[-1] // 2
        x = node("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[padding] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return node("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = node("Relu", convolve("PIXELS", "conv1", "bn1", stride=2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{index}" for layer in (1, 2, 3, 4) for index in (0, 1)):
        shortcut, stride = x, 1
        if f"{block}.downsample.0.weight" in weights:
            stride = 2
            shortcut = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = node("Relu", convolve(x, f"{block}.conv1", f"{block}.bn1", stride))
        x = node("Relu", node("Add", convolve(x, f"{block}.conv2", f"{block}.bn2"), shortcut))
    x = node("Flatten", node("GlobalAveragePool", x))
    node("Gemm", x, "fc.weight", "fc.bias", transB=1, output="LOGITS")

    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("PIXELS", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("LOGITS", TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(w, n) for n, w in weights.items() if "num_batches" not in n],
    )
    # The newest IR version, which is the default, can be ahead of what ONNX Runtime reads.
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def download(models: Path = MODELS) -> None:
    if not (labels := models / "label/1/labels.txt").exists():
        config = json.loads(Path(hf_hub_download(LABELS_SOURCE, "config.json")).read_text())
        names = (config["id2label"][str(index)].partition(",")[0] for index in range(1000))
        labels.write_text("\n".join(names) + "\n")
    if not (model := models / "resnet/1/model.onnx").exists():
        weights = load_file(hf_hub_download(WEIGHTS_SOURCE, "model.safetensors"))
        model.parent.mkdir(exist_ok=True)
        partial = model.with_suffix(".onnx.partial")  # An interrupted run leaves no broken model.
        partial.write_bytes(resnet18(weights).SerializeToString())
        partial.replace(model)


if __name__ == "__main__":
    download()
