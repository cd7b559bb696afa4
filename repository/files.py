"""Reads a model's `config.pbtxt` and `config.yaml` into one document, and its label files."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from google.protobuf import text_format

from ..core.config import Document
from ..core.names import brief
from . import authorship, schema
from .findings import FileFault, Findings, Place
from .locations import locate_in
from .syntax import pbtxt_fault, yaml_fault
from .text_files import DAMAGED, WINDOWS_1252, encoding_of, open_text

PBTXT, YAML = "config.pbtxt", "config.yaml"
_MISNAMED = "config.yml"
#: Group 1 is a JSON escape of a character beyond ASCII: a surrogate pair, or one `\uXXXX`. An
#: escaped backslash is matched first, so that it is not taken for the start of one.
_JSON_ESCAPE = re.compile(
    r"\\\\|(\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
    r"|\\u(?i:(?!00[0-7]|d[89a-f])[0-9a-f]{4}))"
)
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


def has_configuration(directory: Path) -> bool:
    return (directory / PBTXT).exists() or (directory / YAML).exists()


def read_texts(directory: Path, findings: Findings) -> dict[Path, str]:
    """The configuration's files, each overriding the one before. Raises `ValueError`."""
    texts: dict[Path, str] = {}
    beside_pbtxt = (directory / PBTXT).exists()
    for path in filter(Path.exists, (directory / name for name in (PBTXT, YAML, _MISNAMED))):
        text = _read_text(path, findings)
        if path.name == PBTXT or _takes_yaml(path, _parsable(text), beside_pbtxt, findings):
            texts[path] = text
    return texts


def _takes_yaml(path: Path, text: str, beside_pbtxt: bool, findings: Findings) -> bool:
    """Whether to read this YAML file as configuration. Raises `FileFault` if it is misnamed."""
    keys = authorship.top_level_keys(text)
    if not authorship.is_ours(keys, beside_pbtxt=beside_pbtxt):
        verdict = f"{path.name} is taken for the model's own file"
        if doubtful := authorship.like_fields(keys):
            findings.warn(
                Place(path),
                f"{verdict}, so {', '.join(map(brief, doubtful))} in it set nothing here; "
                "if it is meant for Batchline, add the line `batchline:` to it",
            )
        else:
            findings.note(Place(path), f"{verdict}, since it has none of Batchline's fields")
        return False
    if path.name == _MISNAMED and keys:
        raise FileFault(f"{path.name} would not be read; rename it to {YAML}", Place(path))
    if beside_pbtxt and keys:
        findings.note(Place(path), f"{YAML} is taken for Batchline's, and overrides {PBTXT}")
    return path.name == YAML


def parse_texts(texts: Mapping[Path, str]) -> Document:
    """Merge the files, over Triton's defaults, into one document. Raises `ValueError`."""
    message = schema.ModelConfigProto()
    ours = None  # The `batchline` section, for which Triton's protobuf has no field.
    for path, text in texts.items():
        with _blaming(path, parsable := _parsable(text)):
            if path.name == PBTXT:
                text_format.Parse(_unescaped(parsable), message)
            else:
                values = yaml.load(parsable, _YamlLoader) or {}
                if isinstance(values, dict):
                    ours = values.pop("batchline", None)
                schema.merge_yaml(message, values)
    document = schema.to_document(message)
    if any(DAMAGED in text for text in texts.values()) and _REPLACEMENT in repr(document):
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
    return schema.with_defaults(schema.normalize_json(values))


def read_labels(directory: Path, filename: str, findings: Findings) -> list[str]:
    """One label for each line. Raises `ValueError` or `OSError`."""
    # Links are not resolved: a mounted volume's files may all be links to somewhere else.
    inside = Path(os.path.relpath(directory / filename, directory))
    if ".." in inside.parts:
        raise ValueError(f"label_filename {brief(filename)} leaves the model's folder")
    if not (path := directory / inside).is_file():
        raise FileNotFoundError(f"the label file {path} is missing")
    labels = _read_text(path, findings, has_comments=False).split("\n")
    while labels and not labels[-1].strip():
        labels.pop()
    for line, label in enumerate(labels, start=1):
        if DAMAGED in label:
            raise FileFault("a label is not UTF-8; save the file as UTF-8", Place(path, line))
    return labels


def locate(texts: Mapping[Path, str], field: str) -> Place | None:
    """Where a field is set, or else the nearest section around it, or else just the file."""
    found = []
    for path, text in reversed(list(texts.items())):  # The file that overrides wins a tie.
        depth, line = locate_in(_parsable(text), field, is_yaml=path.name == YAML)
        found.append((depth, Place(path, line)))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _read_text(path: Path, findings: Findings, *, has_comments: bool = True) -> str:
    with _blaming(path, ""), open_text(path, encoding := encoding_of(path)) as file:
        text = file.read()
    without_comments = re.sub(r"""("[^"\n]*")|#.*""", r"\1", text) if has_comments else text
    if encoding == WINDOWS_1252 and not without_comments.isascii():
        findings.warn(Place(path), f"{path.name} is not UTF-8, so it is read as Windows-1252")
    return text


def _parsable(text: str) -> str:
    """Replace `DAMAGED`, which the parsers refuse even in a comment, where it does no harm."""
    return text.replace(DAMAGED, _REPLACEMENT)


def _unescaped(text: str) -> str:
    """Replace JSON's escapes of non-ASCII characters with the characters.

    Triton's parser reads them. Python's protobuf refuses a surrogate pair, and old releases of it
    refuse other escapes too.
    """
    return _JSON_ESCAPE.sub(lambda m: json.loads(f'"{m[1]}"') if m[1] else m[0], text)


@contextlib.contextmanager
def _blaming(path: Path, text: str) -> Iterator[None]:
    """Turn an error in reading or parsing this file into a `FileFault` with its place."""
    try:
        yield
    except text_format.ParseError as error:
        raise pbtxt_fault(error, path, text) from None
    except yaml.MarkedYAMLError as error:
        raise yaml_fault(error, path, text) from None
    except schema.FieldError as error:
        place = Place(path, locate_in(text, error.field, is_yaml=True).line)
        raise FileFault(str(error), place) from None
    except (ValueError, OSError, RecursionError, yaml.YAMLError) as error:
        raise FileFault(str(error), Place(path)) from None


class _YamlLoader(yaml.SafeLoader):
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
            # Parameters stay as they are written: `no` must not become False, nor `1.10` be 1.1.
            if key.value == "parameters" and isinstance(value, yaml.MappingNode):
                value.value = [(name, self._as_text(item)) for name, item in value.value]
        return super().construct_mapping(node, deep)

    def _as_text(self, node: yaml.Node) -> yaml.Node:
        """A scalar tagged as a string. It is a copy, since an alias may use it as a number too."""
        if not isinstance(node, yaml.ScalarNode):
            return node
        return yaml.ScalarNode(self.DEFAULT_SCALAR_TAG, node.value, node.start_mark, node.end_mark)
