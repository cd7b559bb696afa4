"""`batchline infer`: turns words on a command line into inputs, and outputs into JSON."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..broker.connection.client import RedisClient
from ..broker.fleet.registry import Catalog
from ..client.blocking import Client
from ..core.config import ModelConfig, TensorSpec
from ..core.convert import as_array
from ..core.datatypes import BYTES
from ..core.errors import InvalidRequest, NotFound
from ..core.names import brief, suggest
from ..core.shapes import fits
from ..core.tensor import Array
from .output import is_utf8, plain


def run_infer(
    broker: RedisClient, model: str, words: Sequence[str], options: Mapping[str, Any]
) -> Iterator[str]:
    """A line of JSON for each response."""
    config = find_model(broker, model)
    inputs = parse_inputs(config, words)
    with Client(broker.address.url) as client, client.stream(model, inputs, **options) as responses:
        answered = False
        for response in responses:
            outputs = {name: plain(array) for name, array in response.items()}
            yield json.dumps(outputs, ensure_ascii=not is_utf8())
            answered = True
    if not answered and not config.decoupled:
        yield "{}"  # Every output was skipped.


def find_model(broker: RedisClient, model: str) -> ModelConfig:
    models = Catalog(broker).read()
    if model not in models:
        raise NotFound(f"there is no model {model!r}; {suggest(model, models)}")
    return models[model]


def parse_inputs(config: ModelConfig, words: Sequence[str]) -> dict[str, Array]:
    inputs = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals or name not in config.inputs:
            problem = (
                f"there is no input {name!r}" if equals else f"{brief(word)} is not NAME=VALUE"
            )
            raise InvalidRequest(f"{config}: {problem}; {suggest(name, config.inputs)}")
        if name in inputs:
            raise InvalidRequest(f"{config}: input {name!r} is given twice")
        spec = config.inputs[name]
        try:
            inputs[name] = _as_one_row(as_array(_value(text, spec), spec.datatype), spec)
        except ValueError as error:
            raise InvalidRequest(f"{config}: input {name!r} {error}") from None
    return inputs


def _value(text: str, spec: TensorSpec) -> object:
    if text.startswith("@"):
        path = Path(text[1:])
        try:
            if path.suffix == ".npy":
                return np.load(path, allow_pickle=False)
            if spec.datatype == BYTES:
                return path.read_bytes()
        except (OSError, ValueError, EOFError) as error:
            raise ValueError(f"cannot be read from {path}: {error}") from None
        raise ValueError(f"is {spec.datatype}, so its file must be a .npy")
    if spec.datatype == BYTES and not text.startswith(("[", '"')):
        return os.fsencode(text)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        hint = '; put text that starts like JSON in "quotes"' if spec.datatype == BYTES else ""
        raise ValueError(f"is not JSON: {error}{hint}") from None


def _as_one_row(array: Array, spec: TensorSpec) -> Array:
    if array.ndim == 0:
        return array.reshape([1] * len(spec.full_dims))
    return array[np.newaxis] if spec.batched and fits(spec.dims, array.shape) else array
