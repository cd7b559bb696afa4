"""Reads JSON Lines, and a JSON array an item at a time."""

import contextlib
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from ...core.names import suggest
from ...repository.text_files import MAX_LINE_CHARACTERS, open_text
from .columns import Columns, Positions, Titles, find_column, folded, member_of
from .decoding import TextFile
from .numbers import Notation
from .rows import Arrays, Record, Source
from .values import from_json, row_inputs

MAX_DEPTH = 100
_TOO_DEEP = f"it nests too deeply: more than {MAX_DEPTH} levels"
_SAMPLE_ROWS = 100
_CHUNK_CHARACTERS = 2**18
#: A chunk may end inside a token such as -Infinity or 1e5. So if parsing fails or stops within this
#: many characters of the end of what has been read, more is read and it is tried again.
_LONGEST_WORD = 16
#: Besides JSON's whitespace, byte order marks and DOS's final Ctrl-Z are skipped.
_NOT_SPACE = re.compile(r"[^ \t\n\r\ufeff\x1a]")
_decode = json.JSONDecoder().raw_decode


class _SampledObject(NamedTuple):
    """One of the file's first objects."""

    place: str
    #: The names of the members that `--input` selects in it.
    titles: Titles


class JsonLines(Source):
    """Each line is an object whose members are the columns, or the value of one input."""

    def __init__(self, text: TextFile, columns: Columns, notation: Notation) -> None:
        self._text = text
        self._columns = columns
        self.notes = text.notes
        self._convert = functools.partial(from_json, notation=notation)
        # Most rows have the same member names, so look-ups by those names are cached.
        self._match = functools.lru_cache(maxsize=64)(self._positions)
        self._left_out = functools.lru_cache(maxsize=64)(self._members_left_out)
        #: The sampled object with which each row's members are compared.
        self._reference = _SampledObject("", {})
        #: The names, at any depth, in the sampled objects that have all of those members.
        self._known_names: set[str] = set()
        self._find = functools.lru_cache(maxsize=256)(_position_if_any)
        self.kept_names = list(columns.kept)
        self._sample_inputs()
        self._check_kept()

    def records(self) -> Iterator[Record]:
        return self._text.filled_lines()

    def inputs(self, content: str) -> Arrays:
        return row_inputs(self._columns.specs, self._values(content), self._convert)

    def kept(self, content: str) -> list[Any]:
        members = self._members_if_any(content)
        header, values = tuple(members), list(members.values())
        positions = (self._find(column, header) for column in self._columns.kept.values())
        return [None if at is None else values[at] for at in positions]

    def _sample_inputs(self) -> None:
        """Sets `_reference` and `_known_names` from the first rows.

        Raises `ValueError` if none of those rows can feed the inputs.
        """
        problem, found = None, []
        match = functools.cache(self._columns.match)
        for place, line, _ in itertools.islice(self.records(), _SAMPLE_ROWS):
            try:
                if type(value := _parse(line)) is not dict:
                    self._columns.only_input()
                    return
                header = tuple(self._with_nested(value))
                found.append(_SampledObject(place, self._titles(header, match(header))))
                self._known_names.update(_names_in(value))
            except ValueError as error:
                problem = problem or f"{place}: {error}"
        if found:
            self._reference = _most_complete(found)
        elif problem:  # Then it is the file or the mapping that is wrong, and not some rows.
            raise ValueError(problem)

    def _check_kept(self) -> None:
        """Some row must have each kept member, though perhaps only the last."""
        unseen, header = list(self._columns.kept.values()), None
        for _, line, _ in self.records() if unseen else ():
            members = tuple(self._members_if_any(line))
            if not (unseen := [column for column in unseen if self._find(column, members) is None]):
                return
            header = header or members
        if header is not None:
            hint = suggest(unseen[0], header[:50])
            raise ValueError(f"--keep: no row has the member {unseen[0]!r}; {hint}")

    def _values(self, line: str) -> dict[str, list[Any]]:
        if type(value := _parse(line)) is not dict:
            return {self._columns.only_input(): [value]}
        members = self._with_nested(value)
        # Writers such as Spark leave null members out, so a missing member counts as null. But not
        # in a row with an unfamiliar name, which may be that member misspelt.
        if (nulls := self._left_out(tuple(members))) and not self._has_new_name(members):
            members |= dict.fromkeys(nulls)
        values = list(members.values())
        return {
            name: [values[at] for at in positions]
            for name, positions in self._match(tuple(members)).items()
        }

    def _members_left_out(self, members: tuple[str, ...]) -> list[str]:
        present = set(map(folded, members))
        return [title for title in self._wanted() if folded(title) not in present]

    def _has_new_name(self, members: dict[str, Any]) -> bool:
        new = set(_names_in(members)) - self._known_names
        return bool(new and set(map(folded, new)) - set(map(folded, self._wanted())))

    def _wanted(self) -> Iterator[str]:
        return itertools.chain(*self._reference.titles.values())

    def _positions(self, members: tuple[str, ...]) -> Positions:
        positions = self._columns.match(members)
        place, titles = self._reference
        if titles:
            self._columns.check_same(self._titles(members, positions), titles, place)
        return positions

    def _titles(self, header: tuple[str, ...], positions: Positions) -> Titles:
        return {name: [header[at] for at in positions[name]] for name in self._columns.asked}

    def _members_if_any(self, line: str) -> dict[str, Any]:
        try:
            value = _parse(line)
        except ValueError:
            return {}
        return self._with_nested(value) if type(value) is dict else {}

    def _with_nested(self, row: dict[str, Any]) -> dict[str, Any]:
        """Adds the nested members that are wanted, under their paths."""
        for path, steps in self._columns.nested.items():
            with contextlib.suppress(LookupError):
                row.setdefault(path, member_of(row, steps))
        return row


class JsonArray(JsonLines):
    """Each item of one array is what a line of JSON Lines would be."""

    def __init__(self, text: TextFile, columns: Columns, notation: Notation) -> None:
        self._text = text
        # No row after a syntax error can be found, so scan the whole array before any row is sent.
        self._count = sum(1 for _ in self.records())
        super().__init__(text, columns, notation)

    def count(self) -> int:
        return self._count

    def records(self) -> Iterator[Record]:
        with open_text(self._text.path, self._text.encoding) as file:
            for index, item in enumerate(_ArrayScanner(file).items()):
                yield Record(f"index {index}", item)


def open_json(text: TextFile, columns: Columns, notation: Notation) -> Source:
    """Spark and pandas also give the name .json to JSON Lines."""
    with open_text(text.path, text.encoding) as file:
        if _ArrayScanner(file).peek() == "[":
            return JsonArray(text, columns, notation)
    for place, line, _ in itertools.islice(text.filled_lines(), 1):
        try:
            first = _parse(line)
        except ValueError as error:
            raise ValueError(f"it is neither an array nor JSON Lines; {place}: {error}") from None
        if _is_by_column(first) and not columns.nested:
            raise ValueError(
                "it is one object of columns, as pandas writes by default; "
                "write it with orient='records'"
            )
    return JsonLines(text, columns, notation)


def _is_by_column(value: Any) -> bool:
    """Whether each member is an object with the same names, which would be the rows' labels."""
    if type(value) is not dict or any(type(member) is not dict for member in value.values()):
        return False
    labels = {tuple(member) for member in value.values()}
    return len(labels) == 1 and labels != {("base64",)}


def _most_complete(objects: list[_SampledObject]) -> _SampledObject:
    """The object that has the most wanted members, preferably in a layout that recurs.

    One with fewer may have left a null out, but one unlike all others may have a stray member.
    """
    names = [tuple(map(folded, itertools.chain(*titles.values()))) for _, titles in objects]
    counts = Counter(names)
    best = max(counts, key=lambda each: (counts[each] > 1, len(each), counts[each]))
    return objects[names.index(best)]


def _names_in(value: Any) -> Iterator[str]:
    if type(value) is dict:
        yield from value
    for child in _children(value):
        if type(child) in (list, dict):
            yield from _names_in(child)


def _position_if_any(column: str, header: tuple[str, ...]) -> int | None:
    try:
        return find_column(column, header)
    except ValueError:
        return None


def _parse(line: str) -> Any:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        hint = "; each row must be whole on one line" if error.pos == len(line) else ""
        raise ValueError(f"it is not JSON: {error.msg} at column {error.colno}{hint}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    # Counting brackets is cheap, and spares most rows the walk.
    if line.count("[") + line.count("{") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            level = [item for each in level for item in _children(each)]
        if any(type(each) in (list, dict) for each in level):
            raise ValueError(_TOO_DEEP)
    return value


def _children(value: Any) -> Any:
    return value if type(value) is list else value.values() if type(value) is dict else ()


class _ArrayScanner:
    """Cuts the text of an array into its items, and holds little more than one of them."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        #: The part of the file that is held. `_at` is the position in it.
        self._text = ""
        self._at = 0
        #: How many lines came before `_text`, for the line numbers in errors.
        self._lines_before = 0

    def items(self) -> Iterator[str]:
        """Raises `ValueError`."""
        self._take("[")
        is_over = self.peek() == "]" and self._take("]") == "]"
        while not is_over:
            yield self._item()
            is_over = self._take(",]") == "]"
        if self.peek():
            raise self._fault(
                "there is more after the array; if each line is a row, give --format jsonl"
            )

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _take(self, choices: str) -> str:
        if not (mark := self.peek()):
            raise self._fault("the array is cut short")
        if mark not in choices:
            raise self._fault(f"it is not JSON: expecting {' or '.join(map(repr, choices))}")
        self._at += 1
        return mark

    def _item(self) -> str:
        self.peek()
        while True:
            near_end = len(self._text) - _LONGEST_WORD
            try:
                _, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > near_end or error.msg.startswith("Unterminated")
                if not (may_be_cut and self._read_more()):
                    self._at = error.pos
                    raise self._fault(f"it is not JSON: {error.msg.removesuffix(' at')}") from None
            except RecursionError:
                raise self._fault(_TOO_DEEP) from None
            else:
                if end <= near_end or not self._read_more():
                    item, self._at = self._text[self._at : end], end
                    return item

    def _read_more(self) -> bool:
        """Drops the text that has been scanned, and reads on. False at the end of the file.

        It reads at least as much as is held, so that a long item is parsed only a few times.
        """
        if (held := len(self._text) - self._at) >= MAX_LINE_CHARACTERS:
            raise self._fault("an item is longer than a request may be")
        if more := self._file.read(max(held, _CHUNK_CHARACTERS)):
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _fault(self, problem: str) -> ValueError:
        line = self._lines_before + self._text.count("\n", 0, self._at) + 1
        return ValueError(f"line {line}: {problem}")
