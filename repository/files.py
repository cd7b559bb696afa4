"""Reads a model's `config.pbtxt` and `config.yaml` into one document, and its label files."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from google.protobuf import text_format

from ..core.config import Document
from ..core.names import brief
from . import schema
from .findings import FileFault, Place
from .locations import locate_in
from .syntax import pbtxt_fault, yaml_fault

PBTXT, YAML = "config.pbtxt", "config.yaml"

_UNDECODED = "\N{REPLACEMENT CHARACTER}"


def has_configuration(directory: Path) -> bool:
    return (directory / PBTXT).exists() or (directory / YAML).exists()


def read_document(directory: Path) -> Document:
    """All defaults, if there is neither file. Raises `ValueError`."""
    pbtxt_path, yaml_path = directory / PBTXT, directory / YAML
    if (misnamed := directory / "config.yml").exists():
        raise FileFault(f"{misnamed.name} would not be read; rename it to {YAML}", Place(misnamed))

    message, ours = schema.ModelConfigProto(), None
    if pbtxt_path.exists():
        with _blaming(pbtxt_path):
            text_format.Parse(_text(pbtxt_path), message)
    if yaml_path.exists():
        with _blaming(yaml_path):
            values = yaml.load(_text(yaml_path), _Loader) or {}
            if isinstance(values, dict):
                ours = values.pop("batchline", None)
            schema.override(message, values)
    document = schema.to_document(message)
    if _UNDECODED in repr(document):
        raise ValueError("a value in the configuration is not UTF-8; save the file as UTF-8")
    return document if ours is None else document | {"batchline": ours}


def parse_override(text: str) -> Document:
    """A configuration in Triton's JSON form. Raises `ValueError`."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the given configuration is not JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"the given configuration must be a JSON object, not {brief(values)}")
    return schema.spelled_out(values)


def read_labels(directory: Path, filename: str) -> list[str]:
    """One label for each line. Raises `ValueError` or `OSError`."""
    path = directory / filename
    if not path.resolve().is_relative_to(directory.resolve()):
        raise ValueError(f"label_filename {brief(filename)} leaves the model's folder")
    if not path.is_file():
        raise FileNotFoundError(f"the label file {path} is missing")
    labels = _text(path).split("\n")
    while labels and not labels[-1].strip():
        labels.pop()
    for line, label in enumerate(labels, start=1):
        if _UNDECODED in label:
            raise FileFault("a label is not UTF-8; save the file as UTF-8", Place(path, line))
    return labels


def locate(directory: Path, field: str) -> Place | None:
    """Where a field is set, or else the nearest section around it, or else just the file."""
    paths = [path for path in (directory / YAML, directory / PBTXT) if path.is_file()]
    found = []
    for path in paths:
        with contextlib.suppress(OSError):
            depth, line = locate_in(_text(path), field, is_yaml=path.name == YAML)
            found.append((depth, Place(path, line)))
    # YAML overrides, so it wins a tie.
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _text(path: Path) -> str:
    """Honours a byte order mark. Bytes that do not decode are harmless in a comment."""
    return path.read_text(json.detect_encoding(path.read_bytes()), errors="replace")


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except text_format.ParseError as error:
        raise pbtxt_fault(error, path, _text(path)) from None
    except yaml.MarkedYAMLError as error:
        raise yaml_fault(error, path, _text(path)) from None
    except schema.FieldError as error:
        place = Place(path, locate_in(_text(path), error.field, is_yaml=True)[1])
        raise FileFault(str(error), place) from None
    except (ValueError, OSError, RecursionError, yaml.YAMLError) as error:
        raise FileFault(str(error), Place(path)) from None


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
