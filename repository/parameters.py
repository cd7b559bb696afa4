"""The `parameters` that the built-in backends read.

Each has a parser, whose `ValueError` completes the sentence "parameter NAME must be ...".
Instances import this module, so it must not import protobuf.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from ..core.config import Document
from ..core.names import brief
from .backends import FOREST_FILES, built_in_name, has_torch_runtime
from .findings import Findings


def _threads(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 5):
        raise ValueError("a number of threads")
    return int(text)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "on", "1", "false", "off", "0"):
        raise ValueError("true or false")
    return text.lower() in ("true", "on", "1")


def _threads_or_all(text: str) -> int:
    return -1 if text == "-1" else _threads(text)


def _number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise ValueError("a number")


def _one_of(*choices: str) -> Callable[[str], str]:
    """Takes a choice in either case, and gives it as it is spelt here."""

    def read(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError(" or ".join(choices))

    return read


def _yes_or_no(text: str) -> bool:
    return _one_of("YES", "NO")(text) == "YES"


def _streams(text: str) -> str:
    try:
        return _one_of("AUTO", "NUMA")(text) if text.isalpha() else str(_threads(text))
    except ValueError:
        raise ValueError("AUTO, NUMA or a number") from None


#: Stands for a backend's name in the tables below, since that runtime has parameters of its own.
_TORCH_RUNTIME = "pytorch with model.py"
#: By backend, the parameters that it reads, each with its parser.
HONOURED: dict[str, dict[str, Callable[[str], Any]]] = {
    "onnxruntime": {"intra_op_thread_count": _threads, "inter_op_thread_count": _threads},
    "pytorch": {
        "DISABLE_OPTIMIZED_EXECUTION": _boolean,
        "INFERENCE_MODE": _boolean,
        "INTER_OP_THREAD_COUNT": _threads,
        "INTRA_OP_THREAD_COUNT": _threads,
    },
    _TORCH_RUNTIME: {"NUM_INTEROP_THREADS": _threads, "NUM_THREADS": _threads},
    "openvino": {
        "ENABLE_BATCH_PADDING": _yes_or_no,
        "HINT_BF16": _yes_or_no,
        "INFERENCE_NUM_THREADS": _threads,
        "NUM_STREAMS": _streams,
        "PERFORMANCE_HINT": _one_of("LATENCY", "THROUGHPUT", "CUMULATIVE_THROUGHPUT"),
        "RESHAPE_IO_LAYERS": _yes_or_no,
        "SKIP_OV_DYNAMIC_BATCHSIZE": _yes_or_no,
        "TARGET_DEVICE": _one_of("CPU"),
    },
    "fil": {
        "cpu_nthread": _threads_or_all,
        "is_classifier": _boolean,
        "model_type": _one_of(*FOREST_FILES),
        "output_class": _boolean,
        "predict_proba": _boolean,
        "threshold": _number,
        "xgboost_allow_unknown_field": _boolean,
    },
    "tensorflow": {
        "TF_GRAPH_TAG": str,
        "TF_NUM_INTER_THREADS": _threads,
        "TF_NUM_INTRA_THREADS": _threads,
        "TF_SIGNATURE_DEF": str,
    },
}
#: Parameters that are faults, since ignoring them would change or break a model. Each has advice.
_REFUSED = {
    _TORCH_RUNTIME: {"EXECUTION_ENV_PATH": "run a worker for this model in that environment"},
    "openvino": {"CPU_EXTENSION_PATH": "load the extension and the model from a Python model"},
    "tensorflow": {"TF_INIT_OPS_FILE": "save those operations as the SavedModel's main_op"},
}


def _table_key(document: Document) -> str:
    """The key of this model's backend in `HONOURED` and `_REFUSED`."""
    return _TORCH_RUNTIME if has_torch_runtime(document) else built_in_name(document["backend"])


def check_parameters(document: Document, findings: Findings) -> None:
    """Check the parameters of a backend in `HONOURED`. Any other leaves them to the model."""
    backend = _table_key(document)
    if (parsers := HONOURED.get(backend)) is None:
        return
    for name, parameter in document["parameters"].items():
        field, text = f"parameters.{name}", parameter["string_value"]
        if text and (advice := _REFUSED.get(backend, {}).get(name)):
            findings.fault(field, f"parameter {name} is not supported; {advice}")
            continue
        if name not in parsers:
            findings.warn(field, f"parameter {brief(name)} is ignored")
            continue
        try:
            parsers[name](text)
        except ValueError as expected:
            findings.fault(field, f"parameter {name} must be {expected}, not {brief(text)}")


def read_parameters(document: Document) -> dict[str, Any]:
    """The parameters that are honoured, from a document that has been checked."""
    parsers = HONOURED[_table_key(document)]
    return {
        name: parsers[name](parameter["string_value"])
        for name, parameter in document["parameters"].items()
        if name in parsers
    }
