"""Reads a model's `config.pbtxt` and `config.yaml` into one document."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ..core.config import Document
from ..core.errors import ConfigError
from . import schema

PBTXT, YAML = "config.pbtxt", "config.yaml"


def read_document(directory: Path) -> Document:
    pbtxt_path, yaml_path = directory / PBTXT, directory / YAML
    if (misnamed := directory / "config.yml").exists():
        raise ConfigError(f"{misnamed} would not be read; rename it to {YAML}")
    if not pbtxt_path.exists() and not yaml_path.exists():
        raise ConfigError(f"{directory} has neither {PBTXT} nor {YAML}")

    message, ours = schema.ModelConfigProto(), None
    if pbtxt_path.exists():
        with _blaming(pbtxt_path):
            message = schema.parse_pbtxt(_text(pbtxt_path))
    if yaml_path.exists():
        with _blaming(yaml_path):
            values = yaml.load(_text(yaml_path), _Loader) or {}
            if isinstance(values, dict):
                ours = values.pop("batchline", None)
            schema.override(message, values)
    with _blaming(directory):
        document = schema.to_document(message)
        if "\N{REPLACEMENT CHARACTER}" in repr(document):
            raise ValueError("a value in the configuration is not UTF-8; save the file as UTF-8")
    return document if ours is None else document | {"batchline": ours}


def _text(path: Path) -> str:
    """Honours a byte order mark. Bytes that do not decode are harmless in a comment."""
    return path.read_text(json.detect_encoding(path.read_bytes()), errors="replace")


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f":{mark.line + 1}:{mark.column + 1}" if mark else ""
        raise ConfigError(f"{path}{where}: {error.problem}") from None
    except (ValueError, OSError, yaml.YAMLError) as error:
        raise ConfigError(f"{path}: {error}") from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        for key, value in node.value:
            # A model gets its parameters as they are written: `no` and `1.10` are not YAML's here.
            if key.value == "parameters" and isinstance(value, yaml.MappingNode):
                for _, item in value.value:
                    if isinstance(item, yaml.ScalarNode):
                        item.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)
