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
#: A key that is this like a field, as a `difflib` ratio, counts as that field misspelt.
_MISSPELT = 0.85
#: A key that is this like a field is worth a warning, in a file that is taken for the model's own.
_SIMILAR = 0.7


def top_level_keys(text: str) -> list[str]:
    """A YAML text's top-level keys, even if it has tags, several documents, or a syntax error."""
    try:
        root = next(yaml.compose_all(text, yaml.SafeLoader), None)
    except (yaml.YAMLError, RecursionError):
        root = None
    if isinstance(root, yaml.MappingNode):
        return [key.value for key, _ in root.value if isinstance(key, yaml.ScalarNode)]
    return re.findall(r"""^(?:- )?["']?([A-Za-z_][\w-]*)""", text, re.MULTILINE)


def is_ours(keys: list[str], *, beside_pbtxt: bool) -> bool:
    """Whether a YAML file with these top-level keys is Batchline's.

    It is if any key is a field that no other program would have, or if all keys are fields. With
    no config.pbtxt beside it, half of the keys are enough.
    """
    fields = [field for key in keys if (field := _field_like(key, _MISSPELT))]
    enough = len(keys) if beside_pbtxt else len(keys) / 2
    return not _EVERYDAY.issuperset(fields) or len(fields) >= enough


def like_fields(keys: list[str]) -> list[str]:
    """The keys that may have been meant for us."""
    return [key for key in keys if _field_like(key, _SIMILAR)]


def _field_like(key: str, likeness: float) -> str | None:
    """The field that is most like this key, if any is at least that alike."""
    return next(iter(difflib.get_close_matches(key[:200].lower(), _FIELDS, 1, likeness)), None)
