"""What a `TritonPythonModel`'s `auto_complete_config` is given, and the call to it."""

import json
from collections.abc import Mapping
from typing import Any

from ....core.config import Document
from ....core.errors import ConfigError

_REQUIRED = ("name", "data_type", "dims")


class AutoCompleteConfig:
    """`pb_utils.ModelConfig`. A model may add to it, but a contradiction raises `ValueError`."""

    def __init__(self, model_config: str) -> None:
        # Models written for Triton reach for this attribute by its name.
        self._model_config: Document = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def as_dict(self) -> Document:
        """The configuration itself, not a copy."""
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (configured := self._model_config["max_batch_size"]) > max_batch_size:
            raise ValueError(
                f"max_batch_size is configured as {configured}, "
                f"but the model takes only {max_batch_size}"
            )
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._model_config:
            raise ValueError("the model asks for dynamic_batching, but has sequence_batching")
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, (*_REQUIRED, "optional"))

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, _REQUIRED)

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, Any]) -> None:
        _check_keys("the transaction policy", transaction_policy_dict, ("decoupled",))
        policy = self._model_config.setdefault("model_transaction_policy", {})
        _merge("the transaction policy", policy, transaction_policy_dict)

    def _add(self, kind: str, tensor: Mapping[str, Any], allowed: tuple[str, ...]) -> None:
        place = f"{kind} {tensor['name']!r}" if "name" in tensor else f"an {kind}"
        _check_keys(place, tensor, allowed)
        if missing := [key for key in _REQUIRED if key not in tensor]:
            raise ValueError(f"{place} has no {missing[0]}")
        tensor = {**tensor, "dims": list(tensor["dims"])}
        for configured in self._model_config[kind]:
            if configured["name"] == tensor["name"]:
                _merge(place, configured, tensor)
                return
        self._model_config[kind].append(tensor)


def _check_keys(place: str, given: Mapping[str, Any], allowed: tuple[str, ...]) -> None:
    for key in given:
        if key not in allowed:
            raise ValueError(f"{place} cannot set {key!r}; it takes {', '.join(allowed)}")


def _merge(place: str, configured: Document, given: Mapping[str, Any]) -> None:
    for key, value in given.items():
        # `[]` and TYPE_INVALID are what unset dims and an unset data_type look like.
        if configured.get(key, value) not in (value, [], "TYPE_INVALID"):
            raise ValueError(
                f"{place} is configured with {key} {configured[key]}, but the model gives {value}"
            )
    configured.update(given)


def completed_by(model_class: Any, document: Document) -> Document:
    """The configuration after the model's `auto_complete_config`, if it has one.

    As in Triton, that is called on the class, and no instance is made.
    """
    if not hasattr(model_class, "auto_complete_config"):
        return document
    returned = model_class.auto_complete_config(AutoCompleteConfig(json.dumps(document)))
    if not isinstance(returned, AutoCompleteConfig):
        raise ConfigError(
            "auto_complete_config must return the configuration that it was given, "
            f"not {type(returned).__name__}"
        )
    return returned.as_dict()
