"""KServe's classification extension: the best scores of an output, as text with labels."""

import math

import numpy as np

from ..core.config import ModelConfig
from ..core.datatypes import BYTES
from ..core.elements import pack_elements
from ..core.errors import InvalidRequest
from ..core.tensor import Array, Tensor, to_array


def classify(config: ModelConfig, name: str, tensor: Tensor, count: int) -> Tensor:
    """For each row, `<score>:<index>` or `<score>:<index>:<label>`, best first."""
    if tensor.datatype == BYTES:  # A Triton-style model need not return what it declares.
        raise InvalidRequest(f"{config}: output {name!r} is BYTES, which has no scores to classify")
    spec = config.outputs.get(name)  # None once the model is unloaded.
    batched = len(tensor.shape) > 1 if spec is None else spec.batched and bool(tensor.shape)
    rows = tensor.shape[0] if batched else 1
    width = math.prod(tensor.shape[1:] if batched else tensor.shape)
    scores = to_array(tensor).reshape(rows, width)
    # The best score gets the smallest sort key.
    if scores.dtype.kind in "biu":
        keys = ~scores  # Negation would go wrong for unsigned integers, and for the most negative.
        score_format = "d"
    else:
        scores = scores.astype(np.float64)
        keys = -scores
        score_format = "f"
    labels = config.labels.get(name, ())
    count = min(count, width)

    classes = []
    for row in range(rows if count else 0):
        for index in _smallest(keys[row], count):
            label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
            classes.append(f"{scores.item(row, index):{score_format}}:{index}{label}")
    return Tensor(BYTES, (rows, count) if batched else (count,), pack_elements(classes))


def _smallest(keys: Array, count: int) -> list[int]:
    """The indexes of the `count` smallest keys, ties in order and NaN last, with no full sort."""
    limit = np.partition(keys, count - 1)[count - 1]
    [candidates] = (~(keys > limit)).nonzero()  # `<=` would find none if the limit is NaN.
    best: list[int] = candidates[keys[candidates].argsort(kind="stable")[:count]].tolist()
    return best
