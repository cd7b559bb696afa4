"""What makes a model's tensors and files valid."""

from collections import Counter
from pathlib import PurePosixPath

from ..core.config import Document
from ..core.shapes import ANY
from .backends import built_in_name
from .findings import Findings


def check_document(document: Document, findings: Findings) -> None:
    """Check the fields that are final even before a model completes its configuration."""
    for index, group in enumerate(document["instance_group"]):
        if group["count"] < 0:
            findings.fault(
                f"instance_group[{index}].count",
                f"instance_group has count {group['count']}; it must be 1 or more",
            )
    if built_in_name(document["backend"]) == "fil":
        _check_forest(document, findings)
    filename = PurePosixPath(document["default_model_filename"])
    if filename.is_absolute() or ".." in filename.parts:
        findings.fault(
            "default_model_filename",
            f"default_model_filename {str(filename)!r} leaves the version folder",
        )


def _check_forest(document: Document, findings: Findings) -> None:
    """A `fil` model has one FP32 input and one FP32 output. Their types may be left out."""
    for kind in ("input", "output"):
        for index, tensor in enumerate(document[kind]):
            field, name = f"{kind}[{index}]", tensor["name"]
            if name == "treeshap_output":
                findings.fault(
                    field, "treeshap_output is not supported; compute it in a Python model"
                )
            elif index > 0 or tensor["data_type"] not in ("TYPE_FP32", "TYPE_INVALID"):
                findings.fault(
                    field, f"{kind} {name!r} does not suit backend 'fil', which has one FP32 {kind}"
                )


def is_partial(document: Document) -> bool:
    """Whether something about a model's tensors is left unsaid."""
    inputs, outputs = document["input"], document["output"]
    return not (inputs and outputs) or any(map(_has_gaps, inputs + outputs))


def _has_gaps(tensor: Document) -> bool:
    return tensor["data_type"] == "TYPE_INVALID" or not tensor["dims"]


def check_tensors(document: Document, findings: Findings, *, complete: bool = True) -> None:
    """Check the inputs and outputs. Unless `complete`, what is left out is not a fault."""
    if (size := document["max_batch_size"]) < 0:
        findings.fault("max_batch_size", f"max_batch_size is {size} but must be 0 or more")
    for kind in ("input", "output"):
        if complete and not document[kind]:
            _check_no_tensors(document, kind, findings)
        counts = Counter(tensor["name"] for tensor in document[kind])
        for index, tensor in enumerate(document[kind]):
            with findings.about(f"{kind}[{index}]"):
                if not (name := tensor["name"]):
                    raise ValueError(f"an {kind} has no name")
                if (count := counts.pop(name, 1)) > 1:  # Popped, so it is reported only once.
                    raise ValueError(f"{kind} {name!r} is declared {count} times")
                if complete or not _has_gaps(tensor):
                    _check_tensor(f"{kind} {name!r}", tensor)


def _check_no_tensors(document: Document, kind: str, findings: Findings) -> None:
    """Having no inputs, or no outputs, is a fault only in a PyTorch model or an ensemble.

    A Python model may work from a request's parameters, or only for its side effects.
    """
    if document["backend"] == "pytorch" or "ensemble_scheduling" in document:
        findings.fault(
            kind, f"the configuration declares no {kind}, and it is not read from the model"
        )
    elif kind == "output" and not findings.faults:
        findings.warn(kind, "the configuration declares no output, so responses have no tensors")


def _check_tensor(place: str, tensor: Document) -> None:
    if tensor["data_type"] == "TYPE_INVALID":
        raise ValueError(f"{place} has no data_type")
    dims = tensor["dims"]
    if not dims:
        raise ValueError(f"{place} has no dims; for a scalar, give dims [1] and an empty reshape")
    reshape = tensor.get("reshape", {"shape": dims})["shape"]
    for sizes in (dims, reshape):
        if any(size < 1 and size != ANY for size in sizes):
            raise ValueError(f"{place} has {sizes}, but each size must be 1 or more, or -1 for any")
    if _fixed_runs(dims) != _fixed_runs(reshape):
        raise ValueError(f"{place} has dims {dims}, which cannot be reshaped to {reshape}")
    if tensor.get("allow_ragged_batch") and tensor["is_shape_tensor"]:
        raise ValueError(f"{place} is a shape tensor, so it cannot be ragged")


def _fixed_runs(dims: list[int]) -> list[int]:
    """The element counts before, between and after the wildcards, which a reshape must keep."""
    runs = [1]
    for size in dims:
        if size == ANY:
            runs.append(1)
        else:
            runs[-1] *= size
    return runs
