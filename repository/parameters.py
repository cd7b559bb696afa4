"""The `parameters` that the ONNX and PyTorch backends read. Instances import this: no protobuf."""

from collections.abc import Callable

from ..core.config import Document
from ..core.names import brief
from .findings import Findings


def _threads(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 5):
        raise ValueError("a number of threads")
    return int(text)


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "on", "1", "false", "off", "0"):
        raise ValueError("true or false")
    return text.lower() in ("true", "on", "1")


HONOURED: dict[str, dict[str, Callable[[str], int]]] = {
    "onnxruntime": {"intra_op_thread_count": _threads, "inter_op_thread_count": _threads},
    "pytorch": {
        "DISABLE_OPTIMIZED_EXECUTION": _switch,
        "INFERENCE_MODE": _switch,
        "INTER_OP_THREAD_COUNT": _threads,
        "INTRA_OP_THREAD_COUNT": _threads,
    },
}


def check_parameters(document: Document, findings: Findings) -> None:
    """Other backends hand all their parameters to the model."""
    if (readers := HONOURED.get(document["backend"])) is None:
        return
    for name, parameter in document["parameters"].items():
        field, text = f"parameters.{name}", parameter["string_value"]
        if name not in readers:
            findings.warn(field, f"parameter {brief(name)} is ignored")
            continue
        try:
            readers[name](text)
        except ValueError as expected:
            findings.fault(field, f"parameter {name} must be {expected}, not {brief(text)}")


def read_parameters(document: Document) -> dict[str, int]:
    """The parameters that are honoured, from a document that has been checked."""
    readers = HONOURED[document["backend"]]
    return {
        name: readers[name](parameter["string_value"])
        for name, parameter in document["parameters"].items()
        if name in readers
    }
