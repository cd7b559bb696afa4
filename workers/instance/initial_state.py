"""The implicit state that a model's sequences start with."""

from pathlib import Path

from ...core.config import ModelConfig
from ...core.errors import ConfigError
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
            tensors[state.input] = checked_tensor(state.datatype, shape, path.read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"the initial state {path}: {error}") from None
    return tensors
