"""Finds the line on which a field is set. The parsers keep no positions, so this looks again."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import yaml
from google.protobuf import text_format

#: Field names, each followed by an index if it is in a list.
_Path: TypeAlias = tuple[str | int, ...]


class FieldMatch(NamedTuple):
    #: How many leading parts of the field's path the text has.
    depth: int
    #: The line of the last of those parts. None if there are none.
    line: int | None


def locate_in(text: str, field: str, *, is_yaml: bool) -> FieldMatch:
    """Find as much of a path like `input[1].dims` as the text has."""
    wanted = tuple(int(i) if i else name for i, name in re.findall(r"\[(\d+)\]|([^.[]+)", field))
    lines: dict[_Path, int] = {}
    with contextlib.suppress(text_format.ParseError, yaml.YAMLError, RecursionError):
        if is_yaml:
            fields = _yaml_fields(yaml.compose(text, yaml.SafeLoader), (), wanted)
        else:
            fields = _pbtxt_fields(text_format.Tokenizer(text.split("\n")), (), wanted)
        for path, line in fields:
            lines.setdefault(path, line)
    depth = max((n for n in range(len(wanted) + 1) if wanted[:n] in lines), default=0)
    return FieldMatch(depth, lines.get(wanted[:depth]))


def _yaml_fields(node: object, path: _Path, wanted: _Path) -> Iterator[tuple[_Path, int]]:
    """The path and line of each node on the way from this one, at `path`, down to `wanted`."""
    if len(path) == len(wanted):
        return
    children = []
    if isinstance(node, yaml.MappingNode):
        children = [(key.value, key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    for part, start, child in children:
        if part == wanted[len(path)]:
            yield (*path, part), start.start_mark.line + 1
            yield from _yaml_fields(child, (*path, part), wanted)


def _pbtxt_fields(
    tokens: text_format.Tokenizer, path: _Path, wanted: _Path
) -> Iterator[tuple[_Path, int]]:
    """The path and line of each field, at any depth, up to the end of the current message."""
    counts: Counter[str] = Counter()
    while not (tokens.AtEnd() or tokens.TryConsume("}") or tokens.TryConsume(">")):
        line = _line(tokens)
        name = tokens.ConsumeIdentifier()
        here = (*path, name)
        yield here, line
        tokens.TryConsume(":")
        in_list = tokens.TryConsume("[")
        while not (tokens.AtEnd() or (in_list and tokens.TryConsume("]"))):
            item = (*here, counts[name])
            counts[name] += 1
            yield item, _line(tokens)
            if tokens.TryConsume("{") or tokens.TryConsume("<"):
                # The text does not show whether a field is a list, but the wanted path does.
                yield from _pbtxt_fields(
                    tokens, item if wanted[: len(item)] == item else here, wanted
                )
            elif tokens.token.startswith(("'", '"')):
                value = tokens.ConsumeString()
                if name == "key":  # A map's entry goes by its key.
                    yield (*path, value), line
            else:
                tokens.NextToken()
            _ = tokens.TryConsume(",") or tokens.TryConsume(";")
            if not in_list:
                break
        _ = tokens.TryConsume(",") or tokens.TryConsume(";")


def _line(tokens: Any) -> int:
    return int(tokens.ParseError("").GetLine())  # No other public call tells the tokenizer's line.
