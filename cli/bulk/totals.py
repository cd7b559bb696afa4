"""Warns of a row of totals at the end of a table. It may be data, so it is never dropped."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from ...core.names import brief
from .rows import Record

#: Footnotes may follow the totals.
_LAST_ROWS = 5
_LABEL = re.compile(
    r"(grand |sub-?)?(totale?s?|totaal|sum|summe|gesamt\w*|ergebnis|итого|[合総]計|[合总]计)\b",
    re.IGNORECASE,
)


def noting_totals(records: Iterable[Record], notes: list[str]) -> Iterator[Record]:
    """Passes every record on, and then adds to `notes`. So the check needs no pass of its own."""
    last: deque[Record] = deque(maxlen=_LAST_ROWS)
    for record in records:
        last.append(record)
        yield record
    for place, cells, _ in last:
        if type(cells) is list and (label := _label_of_totals(cells)):
            notes.append(
                f"{place} begins with {brief(label)} and is read as data; "
                "if it is a row of totals, delete it or ignore its result"
            )


def _label_of_totals(cells: list[Any]) -> str | None:
    """The first filled cell, if it begins with a word for a total and a later cell has a digit."""
    filled = (text for cell in cells if (text := str(cell).strip()))
    first = next(filled, "")
    return first if _LABEL.match(first) and any(re.search(r"\d", text) for text in filled) else None
