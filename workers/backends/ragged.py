"""Triton's `batch_input` and `batch_output`, which tell a model how a ragged batch is made up."""

import itertools
import math

import numpy as np

from ...core.config import Document, ModelConfig, TensorSpec
from ...core.datatypes import from_config_name, numpy_dtype
from ...core.shapes import ANY, Shape
from ...core.tensor import Array
from ..scheduling.task import Task


def targets(config: ModelConfig, section: str) -> set[str]:
    """The tensors that `batch_input` or `batch_output` names."""
    return {name for item in config.document[section] for name in item["target_name"]}


def batch_input(item: Document, tasks: list[Task]) -> Array:
    """The array for one `item` of the configuration's `batch_input`, for this batch."""
    shapes = [task.inputs[item["source_input"][0]].shape for task in tasks]
    counts = [math.prod(shape) for shape in shapes]
    row_shapes = [shape[1:] for shape in shapes for _ in range(shape[0])]
    values: object
    match item["kind"].removeprefix("BATCH_"):
        case "ELEMENT_COUNT":
            values = counts
        case "ACCUMULATED_ELEMENT_COUNT":
            values = list(itertools.accumulate(counts))
        case "ACCUMULATED_ELEMENT_COUNT_WITH_ZERO":
            values = list(itertools.accumulate(counts, initial=0))
        case "MAX_ELEMENT_COUNT_AS_SHAPE":
            values = [0] * max(counts)
        case "ITEM_SHAPE":
            values = row_shapes
        case _:  # ITEM_SHAPE_FLATTEN
            values = [size for shape in row_shapes for size in shape]
    return np.array(values, numpy_dtype(from_config_name(item["data_type"])))


def scattered_shape(spec: TensorSpec, source: Shape) -> Shape:
    """The shape of a request's part of a `batch_output`. Each -1 takes its size from `source`."""
    dims = spec.full_model_dims
    if any(dim == ANY and axis >= len(source) for axis, dim in enumerate(dims)):
        raise ValueError(f"has more dimensions than its source input, {list(source)}")
    return tuple(source[axis] if dim == ANY else dim for axis, dim in enumerate(dims))
