"""KServe's classification extension: the best scores of an output, as text with labels."""

import math

import numpy as np

from ..core.config import ModelConfig
from ..core.datatypes import BYTES
from ..core.errors import InvalidRequest
from ..core.tensor import Tensor, from_array, to_array


def classify(config: ModelConfig, name: str, tensor: Tensor, count: int) -> Tensor:
    """For each row, `<score>:<index>` or `<score>:<index>:<label>`, best first."""
    if tensor.datatype == BYTES:  # A Triton-style model need not return what it declares.
        raise InvalidRequest(f"{config}: output {name!r} is BYTES, which has no scores to classify")
    spec = config.outputs.get(name)  # None once the model is unloaded.
    batched = len(tensor.shape) > 1 if spec is None else spec.batched and bool(tensor.shape)
    rows = tensor.shape[0] if batched else 1
    width = math.prod(tensor.shape[1:] if batched else tensor.shape)
    scores = to_array(tensor).reshape(rows, width)
    if whole := scores.dtype.kind in "biu":
        keys, pattern = ~scores, "d"  # Unlike negation, this reverses the order of any integer.
    else:
        keys, pattern = -scores.astype(np.float64), "f"
    best = np.argsort(keys, axis=1, kind="stable")[:, :count]
    labels = config.labels.get(name, ())

    classes = np.empty(best.shape, object)
    for (row, place), index in np.ndenumerate(best):
        score = int(scores[row, index]) if whole else float(scores[row, index])
        label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
        classes[row, place] = f"{score:{pattern}}:{index}{label}"
    return from_array(classes if batched else classes[0])
