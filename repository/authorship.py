"""Tells a `config.yaml` that is Batchline's from one that a model keeps for its own code."""

import difflib
import re

import yaml

from .schema import ModelConfigProto
from .settings import OUR_FIELDS

#: Our own fields count too, since it is easy to leave them outside their section.
_FIELDS = [*ModelConfigProto.DESCRIPTOR.fields_by_name, "batchline", *OUR_FIELDS]
#: The fields whose names any program might use, so that one of them proves nothing.
_EVERYDAY = {
    *("name", "platform", "backend", "runtime", "input", "output", "parameters", "optimization"),
    *("max_batch_size", "batch_input", "batch_output", "max_attempts", "pad", "trim", "when"),
    *("max_streams", "openai", "tenants"),
}
_MISSPELT, _SIMILAR = 0.85, 0.7


def top_level_keys(text: str) -> list[str]:
    """Even of YAML that we cannot load: it may have tags, several documents, or a mistake."""
    try:
        root = next(yaml.compose_all(text, yaml.SafeLoader), None)
    except (yaml.YAMLError, RecursionError):
        root = None
    if isinstance(root, yaml.MappingNode):
        return [key.value for key, _ in root.value if isinstance(key, yaml.ScalarNode)]
    return re.findall(r"""^(?:- )?["']?([A-Za-z_][\w-]*)""", text, re.MULTILINE)


def is_ours(keys: list[str], *, beside_pbtxt: bool) -> bool:
    """If a key can only be ours, or else if all are fields. With no config.pbtxt, half will do."""
    fields = [field for key in keys if (field := _field_like(key, _MISSPELT))]
    enough = len(keys) if beside_pbtxt else len(keys) / 2
    return not _EVERYDAY.issuperset(fields) or len(fields) >= enough


def like_fields(keys: list[str]) -> list[str]:
    """The keys that may have been meant for us."""
    return [key for key in keys if _field_like(key, _SIMILAR)]


def _field_like(key: str, likeness: float) -> str | None:
    return next(iter(difflib.get_close_matches(key[:200].lower(), _FIELDS, 1, likeness)), None)
