"""Decides which of a file's columns feed which of a model's inputs."""

import csv
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, TypeAlias

from ...core.config import ModelConfig
from ...core.names import brief, suggest
from .rows import CannotRun

#: For each input that the file has, the positions of its columns.
Positions: TypeAlias = dict[str, list[int]]
#: For each input that the file has, the titles of its columns.
Titles: TypeAlias = dict[str, list[str]]


class NoSuchColumn(ValueError):
    pass


class Columns:
    """A model's inputs, the columns that `--input` asks for each, and those that `--keep` does."""

    def __init__(self, config: ModelConfig, words: Sequence[str], keep: Sequence[str] = ()) -> None:
        """`words` are the values of `--input`, and `keep` those of `--keep`."""
        self.config, self.specs = config, config.inputs
        #: For each input that `--input` names, the text after its "=", which may be empty.
        self.asked: dict[str, str] = {}
        for word in words:
            name, _, columns = word.partition("=")
            if name not in self.specs:
                hint = suggest(name, self.specs)
                raise CannotRun(f"--input: {config} has no input {brief(name)}; {hint}")
            if name in self.asked:
                raise CannotRun(f"--input: {name!r} is given twice; write {name}=COLUMN,COLUMN")
            self.asked[name] = columns
        #: For each name in the output, the column that it copies.
        self.kept: dict[str, str] = {}
        # Parsed as CSV, so that a column whose name has a comma can be given in quotes.
        keep_lists = csv.reader("\n".join(keep).splitlines())
        for word in (item.strip() for items in keep_lists for item in items):
            name, _, column = word.partition("=")
            if not name or name in self.kept:
                raise CannotRun(f"--keep: {brief(name)} is {'given twice' if name else 'no name'}")
            self.kept[name] = column or name
        wanted = [self.asked.get(name) or name for name in self.specs]
        #: The wanted columns that may be paths into nested values, each with its steps: "a.b[0]"
        #: has the steps a, b and 0. ".." marks a range of columns, not a path.
        self.nested = {
            path: steps
            for path in [*",".join(wanted).split(","), *self.kept.values()]
            if ".." not in path and len(steps := re.findall(r"[^.\[\]]+", path)) > 1
        }

    def match(self, header: Sequence[str]) -> Positions:
        """Finds each input's columns. An optional input may have none. Raises `ValueError`."""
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

    def match_kept(self, header: Sequence[str]) -> list[int]:
        """The position of each column of `--keep`. Raises `ValueError`."""
        try:
            return [find_column(column, header) for column in self.kept.values()]
        except ValueError as error:
            raise ValueError(f"--keep: {error}") from None

    def check_same(self, found: Titles, first: Titles, place: str) -> None:
        """Raises `ValueError` unless each `--input` selects the same columns as it did at `place`.

        A range such as a..c may cover other columns in another file, or in another JSON object.
        """
        for name, wanted in self.asked.items():
            if list(map(folded, found[name])) != list(map(folded, first[name])):
                raise ValueError(
                    f"{wanted} covers other columns than in {place}, or in another order; "
                    f"name each column, as in --input {name}=a,b,c"
                )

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


def member_of(value: Any, steps: Sequence[str]) -> Any:
    """Each step is a member's name or a list's index. Raises `LookupError`."""
    for step in steps:
        if type(value) is dict:
            value = value[step]
        elif type(value) is list and is_index(step):
            value = value[int(step)]
        else:
            raise LookupError(step)
    return value


def is_index(step: str) -> bool:
    return re.fullmatch("-?[0-9]{1,9}", step) is not None


def _select(wanted: str, header: Sequence[str]) -> list[int]:
    """A column, or else a list of columns and of ranges such as `first..last`."""
    try:
        return [find_column(wanted, header)]
    except NoSuchColumn:
        if "," not in wanted and ".." not in wanted:
            raise
    positions: list[int] = []
    for part in wanted.split(","):
        ends = part.split("..", 1)
        if not all(map(str.strip, ends)):  # It would match a column that has no title.
            raise NoSuchColumn(f"{wanted!r} lacks a column's name beside a ',' or a '..'")
        first, last = ends[0], ends[-1]
        start, end = find_column(first, header), find_column(last, header)
        if end < start:
            raise ValueError(f"column {last!r} comes before {first!r}")
        positions += range(start, end + 1)
    return positions


def find_column(name: str, header: Sequence[str]) -> int:
    """The position of the title `name`, or failing that, of one that is equal once `folded`."""
    found = [at for at, title in enumerate(header) if title == name]
    found = found or [at for at, title in enumerate(header) if folded(title) == folded(name)]
    if not found:
        titles = [title.strip()[:40] for title in header[:50] if title.strip()]
        raise NoSuchColumn(f"there is no column {name!r}; {suggest(name, titles)}")
    if len(found) > 1:
        raise ValueError(f"columns {found[0] + 1} and {found[1] + 1} are both named {name!r}")
    return found[0]


def folded(title: str) -> str:
    """A title for loose matching: case, spaces, "_", "-" and Unicode variants do not count."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", title).casefold())
