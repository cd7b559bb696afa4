"""What makes a model's tensors and files valid. Faults are raised as `ValueError`."""

from collections import Counter
from pathlib import PurePosixPath

from ..core.config import Document
from ..core.shapes import ANY


def check_document(document: Document) -> None:
    if document["max_batch_size"] < 0:
        raise ValueError(f"max_batch_size is {document['max_batch_size']} but must be 0 or more")
    for kind in ("input", "output"):
        if not document[kind]:
            raise ValueError(
                f"the configuration declares no {kind}, and it is not read from the model"
            )
        for name, count in Counter(tensor["name"] for tensor in document[kind]).items():
            if not name:
                raise ValueError(f"an {kind} has no name")
            if count > 1:
                raise ValueError(f"{kind} {name!r} is declared {count} times")
        for tensor in document[kind]:
            _check_tensor(f"{kind} {tensor['name']!r}", tensor)
    for group in document["instance_group"]:
        if group["count"] < 0:
            raise ValueError(f"instance_group has count {group['count']}; it must be 1 or more")
    filename = PurePosixPath(document["default_model_filename"])
    if filename.is_absolute() or ".." in filename.parts:
        raise ValueError(f"default_model_filename {str(filename)!r} leaves the version folder")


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
