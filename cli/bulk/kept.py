"""The values that `--keep` copies, as each kind of output can hold them."""

import base64
import datetime
import decimal
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .rows import INPUT_CHANGED, CannotRun, Source

#: Surrogates, which UTF-8 cannot encode.
_NOT_UNICODE = re.compile("[\ud800-\udfff]")


def as_json(value: Any) -> Any:
    """Bytes and numbers that JSON lacks are written as a model's outputs are."""
    match value:
        case str():
            return _NOT_UNICODE.sub("\N{REPLACEMENT CHARACTER}", value)
        case None | int():
            return value
        case float():
            return value if math.isfinite(value) else json.dumps(value)
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return {"base64": base64.b64encode(value).decode()}
        case list() | tuple():
            return list(map(as_json, value))
        case dict():
            return {as_json(name): as_json(member) for name, member in value.items()}
        case datetime.date() | datetime.time():
            return value.isoformat()
        case decimal.Decimal():
            return f"{value:f}"
    return str(value)


def as_text(value: Any) -> str:
    plain = as_json(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


class KeptColumn(NamedTuple):
    """What all of a column's values have in common."""

    #: `bool`, `int` of 64 bits, `float`, a date, a time on a date, or else `str`.
    kind: type
    has_gaps: bool
    #: The most characters in a value as text.
    width: int

    def typed(self, value: Any) -> Any:
        """The value converted to this column's `kind`. None stays None."""
        if value is None or (type(value) is self.kind and self.kind is not str):
            return value
        if self.kind is datetime.datetime:
            return datetime.datetime.combine(value, datetime.time())
        return float(value) if self.kind is float else as_text(value)


#: The kinds of values that each kind of column holds with no loss. "long" is an `int` that no
#: `float` holds exactly.
_HOLDS: dict[type, set[object]] = {
    bool: {bool},
    int: {int, "long"},
    float: {int, float},
    datetime.date: {datetime.date},
    datetime.datetime: {datetime.date, datetime.datetime},
}


def survey_kept(source: Source) -> list[KeptColumn]:
    """Reads every kept value, to choose for each column a type that holds all of its values."""
    kinds: list[set[object]] = [set() for _ in source.kept_names]
    widths = [1] * len(kinds)
    for values in source.kept_from(0) if kinds else ():
        for at, value in enumerate(values):
            kind: object = type(value)
            if kind is int and abs(value) > 2**53:
                kind = "long" if -(2**63) <= value < 2**63 else str
            kinds[at].add(kind)
            widths[at] = max(widths[at], 0 if value is None else len(as_text(value)))
    columns = []
    for found, width in zip(kinds, widths, strict=True):
        filled = found - {type(None)}
        fitting = (kind for kind, held in _HOLDS.items() if filled and filled <= held)
        columns.append(KeptColumn(next(fitting, str), filled != found, width))
    return columns


def kept_by_name(source: Source, first: int) -> Iterator[dict[str, Any]]:
    """Each row's kept values by name, from row `first` on. With no `--keep`, endless empty dicts.

    A writer that asks for more rows than the input has gets `CannotRun`.
    """
    while not source.kept_names:
        yield {}
    for values in source.kept_from(first):
        yield dict(zip(source.kept_names, values, strict=True))
    raise CannotRun(INPUT_CHANGED)
