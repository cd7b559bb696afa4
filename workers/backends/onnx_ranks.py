"""Tells a scalar from a tensor of unknown rank. ONNX Runtime gives both the shape `[]`."""

import contextlib
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

#: The part of ONNX's schema that leads to a tensor's shape: each field's number and type.
_SCHEMA: dict[str, dict[str, tuple[int, str | None]]] = {
    "Model": {"graph": (7, "Graph")},
    "Graph": {"input": (11, "Value"), "output": (12, "Value")},
    "Value": {"name": (1, None), "type": (2, "Type")},
    "Type": {"tensor": (1, "Tensor"), "optional": (9, "Optional")},
    "Optional": {"type": (1, "Type")},
    "Tensor": {"shape": (2, None)},
}


def unranked_tensors(path: Path) -> set[str]:
    """The graph's inputs and outputs that have no shape at all."""
    model = _model_class()()
    with contextlib.suppress(message.DecodeError):  # The file may be in ORT format, not protobuf.
        model.ParseFromString(path.read_bytes())
    return {
        value.name.decode()
        for value in (*model.graph.input, *model.graph.output)
        if not any(t.tensor.HasField("shape") for t in (value.type, value.type.optional.type))
    }


def _model_class() -> Any:
    """A protobuf class for `_SCHEMA`, so that reading a graph needs no `onnx` package."""
    file = descriptor_pb2.FileDescriptorProto(name="onnx")
    for name, fields in _SCHEMA.items():
        described = file.message_type.add(name=name)
        for field, (number, type_name) in fields.items():
            described.field.add(
                name=field,
                number=number,
                label="LABEL_REPEATED" if type_name == "Value" else "LABEL_OPTIONAL",
                type="TYPE_MESSAGE" if type_name else "TYPE_BYTES",
                type_name=type_name,
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
