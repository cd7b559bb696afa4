"""Says why a configuration file does not parse, where the parser names only a symptom."""

import re
from pathlib import Path

import yaml
from google.protobuf import text_format

from ..core.names import suggest
from .findings import FileFault, Place
from .schema import ModelConfigProto

#: What a template leaves to be filled in: ${name}, {{ name }}, {% block %}, $name or <name>.
_PLACEHOLDER = re.compile(r"\$\{[^}]*\}|\{\{.*?\}\}|\{%.*?%\}|\$[A-Za-z_]\w*|<[A-Za-z_][\w -]*>")
_UNKNOWN_FIELD = re.compile(r'Message type "(.+)" has no field named "(.*)"')
_UNKNOWN_VALUE = re.compile(r'Enum type "(.+)" has no value named (.*)\.')
_TYPES = ModelConfigProto.DESCRIPTOR.file.pool


def pbtxt_fault(error: text_format.ParseError, path: Path, text: str) -> FileFault:
    place = Place(path, error.GetLine(), error.GetColumn())
    lines = _code_up_to(place, text)
    if problem := _placeholder(lines):
        return FileFault(problem, place)
    # The parser reports a field with no value at the first token of the next non-blank line.
    is_first_token = lines and len(lines[-1]) - len(lines[-1].lstrip()) + 1 == place.column
    if is_first_token:
        earlier = [(n, line) for n, line in enumerate(lines[:-1], start=1) if line.strip()]
        if earlier:
            number, previous = earlier[-1]
            if blank := re.search(r"(\w+)\s*:\s*$", previous):
                return FileFault(f"{blank[1]} has no value", Place(path, number))

    # Protobuf puts the place first, and often the whole line in quotes after it.
    problem = re.sub(r"^[\d:]+ : ('.*?': )?", "", str(error))
    if found := _UNKNOWN_FIELD.match(problem):
        known = _TYPES.FindMessageTypeByName(found[1]).fields_by_name
        problem = f"unknown field {found[2]!r}; {suggest(found[2], known)}"
    elif found := _UNKNOWN_VALUE.match(problem):
        enum, name = _TYPES.FindEnumTypeByName(found[1]), found[2]
        hint = suggest(name.replace("BYTES", "STRING"), enum.values_by_name)
        problem = f"{name} is no {enum.name}; {hint}"
    return FileFault(problem, place)


def yaml_fault(error: yaml.MarkedYAMLError, path: Path, text: str) -> FileFault:
    mark = error.problem_mark
    place = Place(path, mark.line + 1, mark.column + 1) if mark else Place(path)
    lines = _code_up_to(place, text)
    for number, line in enumerate(lines, start=1):
        if ":\N{NO-BREAK SPACE}" in line:  # Text that is copied from a web page has them.
            return FileFault("a no-break space follows ':'; use a plain one", Place(path, number))
    return FileFault(_placeholder(lines) or str(error.problem), place)


def _code_up_to(place: Place, text: str) -> list[str]:
    """The lines up to and including this one, with strings emptied and comments taken out."""
    lines = text.split("\n")[: place.line or 0]
    return [re.sub(r'"[^"]*"', '""', line).partition("#")[0] for line in lines]


def _placeholder(lines: list[str]) -> str | None:
    """The message to give if the last of these lines has a template's placeholder."""
    found = _PLACEHOLDER.search(lines[-1]) if lines else None
    return found and f"{found[0]} is an unfilled placeholder; this file is a template"
