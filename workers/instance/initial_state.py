"""The implicit state that a model's sequences start with."""

import math
from pathlib import Path

from ...core.config import ModelConfig
from ...core.datatypes import BYTES, ITEM_SIZES
from ...core.errors import ConfigError
from ...core.shapes import Shape
from ...core.tensor import Tensor, checked_tensor, zeros


def read_initial_state(config: ModelConfig, directory: Path) -> dict[str, Tensor]:
    """By the name of each state's input. Raises `ConfigError` for a faulty file."""
    tensors = {}
    for state in config.sequencing.states if config.sequencing else ():
        shape = (1, *state.initial_dims) if config.max_batch_size else state.initial_dims
        if not state.initial_file:
            tensors[state.input] = zeros(state.datatype, shape)
            continue
        path = directory / "initial_state" / state.initial_file
        try:
            tensors[state.input] = read_tensor_file(path, state.datatype, shape)
        except (OSError, ValueError) as error:
            raise ConfigError(f"the initial state {path}: {error}") from None
    return tensors


def read_tensor_file(path: Path, datatype: str, shape: Shape) -> Tensor:
    """As in Triton, a file of numbers may be longer than is needed."""
    data = path.read_bytes()
    if datatype != BYTES:
        data = data[: math.prod(shape) * ITEM_SIZES[datatype]]
    return checked_tensor(datatype, shape, data)
