"""Decides which of a file's columns feed which of a model's inputs."""

import re
import unicodedata
from collections.abc import Sequence
from typing import TypeAlias

from ...core.config import ModelConfig
from ...core.names import brief, suggest
from .rows import CannotRun

#: For each input that the file has, the positions of its columns.
Positions: TypeAlias = dict[str, list[int]]


class NoSuchColumn(ValueError):
    pass


class Columns:
    """A model's inputs, with the columns that `--input` asks for each."""

    def __init__(self, config: ModelConfig, words: Sequence[str]) -> None:
        """`words` are the values of `--input`."""
        self.config, self.specs = config, config.inputs
        self.asked: dict[str, str] = {}
        for word in words:
            name, _, columns = word.partition("=")
            if name not in self.specs:
                hint = suggest(name, self.specs)
                raise CannotRun(f"--input: {config} has no input {brief(name)}; {hint}")
            if name in self.asked:
                raise CannotRun(f"--input: {name!r} is given twice; write {name}=COLUMN,COLUMN")
            self.asked[name] = columns

    def match(self, header: Sequence[str]) -> Positions:
        """Raises `ValueError`."""
        positions = {}
        for name, spec in self.specs.items():
            try:
                positions[name] = _select(self.asked.get(name) or name, header)
            except NoSuchColumn as error:
                if name in self.asked:
                    raise NoSuchColumn(f"input {name!r}: {error}") from None
                if not spec.optional:
                    raise NoSuchColumn(f"{error} (map one with --input {name}=COLUMN)") from None
        if not positions:
            raise NoSuchColumn(f"no column is named like an input: {', '.join(self.specs)}")
        return positions

    def only_input(self) -> str:
        """The input that takes a row with no named columns. Raises `ValueError`."""
        required = [name for name, spec in self.specs.items() if not spec.optional]
        names = list(dict.fromkeys([*required, *self.asked])) or list(self.specs)
        if len(names) != 1:
            hint = "" if required else "; choose one with --input NAME"
            raise ValueError(
                f"a row is one value, but {self.config} takes {', '.join(names) or 'none'}{hint}"
            )
        if wanted := self.asked.get(names[0]):
            raise ValueError(f"--input asks for column {brief(wanted)}, but a row has no columns")
        return names[0]


def _select(wanted: str, header: Sequence[str]) -> list[int]:
    """A column, or else a list of columns and of ranges such as `first..last`."""
    try:
        return [_find(wanted, header)]
    except NoSuchColumn:
        if "," not in wanted and ".." not in wanted:
            raise
    positions: list[int] = []
    for part in wanted.split(","):
        first, _, last = part.partition("..")
        start, end = _find(first, header), _find(last or first, header)
        if end < start:
            raise ValueError(f"column {last!r} comes before {first!r}")
        positions += range(start, end + 1)
    return positions


def _find(name: str, header: Sequence[str]) -> int:
    found = [at for at, title in enumerate(header) if title == name]
    found = found or [at for at, title in enumerate(header) if _folded(title) == _folded(name)]
    if not found:
        titles = [title.strip()[:40] for title in header[:50] if title.strip()]
        raise NoSuchColumn(f"there is no column {name!r}; {suggest(name, titles)}")
    if len(found) > 1:
        raise ValueError(f"columns {found[0] + 1} and {found[1] + 1} are both named {name!r}")
    return found[0]


def _folded(title: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", title).casefold())
