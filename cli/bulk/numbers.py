"""Numbers as people and spreadsheets write them."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from ...core.names import brief

_SPELLINGS = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", "\u2019": "'"})
_SPELLINGS |= {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # Full-width ASCII.
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
_VOTES = 1000


def _patterns(decimal: str, thousands: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    return (
        re.compile(rf"[+-]?(\d+[{decimal}]?\d*|[{decimal}]\d+)([eE][+-]?\d{{1,3}})?", re.ASCII),
        re.compile(
            rf"[+-]?[1-9]\d{{0,2}}([{thousands} '])\d{{3}}(\1\d{{3}})*([{decimal}]\d*)?", re.ASCII
        ),
    )


_PATTERNS = {".": _patterns(".", ","), ",": _patterns(",", ".")}


@dataclass(frozen=True, slots=True)
class Notation:
    decimal: str = "."
    #: Whether thousands may be set apart, which is safe only if the decimal mark is certain.
    groups: bool = False

    @classmethod
    def infer(cls, cells: Iterable[tuple[str, str]], *, trust_points: bool) -> Self:
        """From places and their cells. With `trust_points`, a 1.234 raises no doubt."""
        votes: Counter[str] = Counter()
        doubt = None
        for place, cell in cells:
            if "," not in cell and "." not in cell:
                continue
            marks = _marks_for(cell)
            if len(marks) == 1:
                votes.update(marks)
                if votes.total() == _VOTES:
                    break
            elif marks and ("," in cell or not trust_points):
                doubt = doubt or f"{place}: {brief(cell)}"
        if votes:
            return cls(votes.most_common(1)[0][0], groups=len(votes) == 1)
        if doubt:
            raise ValueError(
                f"{doubt} may have decimals or thousands, and no other number tells which; "
                "give --decimal point or --decimal comma"
            )
        return cls()

    def parse(self, text: str, *, whole: bool) -> int | float:
        """With `whole`, a whole number is an exact `int` however it is written."""
        if (plain := self._plain(text)) is None:
            if _NOT_FINITE.fullmatch(text.strip()):
                return float(text)
            hint = " in this file's notation; see --decimal" if _marks_for(text) else ""
            raise ValueError(f"holds {brief(text)}, which is not a number{hint}")
        if math.isinf(number := float(plain)):
            raise ValueError(f"holds {brief(text)}, which is too large")
        if whole and (exact := Decimal(plain)) == int(exact):
            return int(exact)
        return number

    def _plain(self, text: str) -> str | None:
        """The number as Python writes it."""
        text = text.strip() if text.isascii() else text.translate(_SPELLINGS).strip()
        simple, grouped = _PATTERNS[self.decimal]
        if not simple.fullmatch(text):
            if not (self.groups and (match := grouped.fullmatch(text))):
                return None
            text = text.replace(match[1], "")
        return text.replace(",", ".")


def is_number(text: str) -> bool:
    return bool(_marks_for(text))


def _marks_for(text: str) -> list[str]:
    """The decimal marks with which it is a number."""
    return [mark for mark in ".," if Notation(mark, groups=True)._plain(text)]
