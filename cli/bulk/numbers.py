"""Numbers as people and spreadsheets write them."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from ...core.names import brief

#: Unicode's minus sign, no-break spaces and curly apostrophe, each with its ASCII equivalent.
_SPELLINGS = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", "\u2019": "'"})
_SPELLINGS |= {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # Full-width ASCII.
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
#: Marks that can only separate thousands: no-break spaces and apostrophes. A point or a comma may
#: be decimal, and a plain space may stand between two numbers.
_ONLY_FOR_THOUSANDS = re.compile("[\xa0\u202f\u2019']")
_OTHER_MARK = {".": ",", ",": "."}
_WAY_OUT = "give --decimal point or --decimal comma"
#: A vote is a number that can be read with only one of the decimal marks. This many suffice.
_ENOUGH_VOTES = 1000
#: This many numbers like 1,234.5 are a file's habit, and no stray.
_ENOUGH_GROUPED = 3


def _patterns(decimal: str, thousands: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns for a plain number such as -1.5e3, and for one with thousands such as 1,234.5.

    In the second, group 1 is the separator: `thousands`, a space or an apostrophe.
    """
    return (
        re.compile(rf"[+-]?(\d+[{decimal}]?\d*|[{decimal}]\d+)([eE][+-]?\d{{1,3}})?", re.ASCII),
        re.compile(
            rf"[+-]?[1-9]\d{{0,2}}([{thousands} '])\d{{3}}(\1\d{{3}})*([{decimal}]\d*)?", re.ASCII
        ),
    )


_PATTERNS = {".": _patterns(".", ","), ",": _patterns(",", ".")}


@dataclass(frozen=True, slots=True)
class Notation:
    """How one file writes its numbers."""

    decimal: str = "."
    #: Whether any mark may set thousands apart, which is safe only if the decimal one is certain.
    groups: bool = False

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
        written = text = text.strip()
        if not text.isascii():
            text = text.translate(_SPELLINGS).strip()
        simple, grouped = _PATTERNS[self.decimal]
        if not simple.fullmatch(text):
            match = grouped.fullmatch(text)
            if not match or not (self.groups or _ONLY_FOR_THOUSANDS.search(written)):
                return None
            text = text.replace(match[1], "")
        return text.replace(",", ".")


def infer_notation(
    cells: Iterable[tuple[str, str]], notes: list[str], *, trust_points: bool
) -> Notation:
    """Infers the decimal mark from all of a file's cells, each given as (place, text).

    It adds what the user should check to `notes`, and raises `ValueError` if the cells leave the
    mark open. With `trust_points`, a 1.234 raises no doubt unless another number has a decimal
    comma.
    """
    # For each mark: the numbers that are only right with it as their decimal mark, those of them
    # that also set thousands apart, and those like 1.234 in which it could be either.
    votes, grouped, open_to_both = Counter[str](), Counter[str](), Counter[str]()
    first_vote: dict[str, str] = {}
    first_open: dict[str, str] = {}
    for place, cell in cells:
        points, commas = cell.count("."), cell.count(",")
        mark = "." if points else ","
        if not points + commas or (points + commas == 1 and votes[mark] >= _ENOUGH_VOTES):
            continue
        match _marks_for(cell):
            case [decimal]:
                votes[decimal] += 1
                grouped[decimal] += _OTHER_MARK[decimal] in cell
                first_vote.setdefault(decimal, f"{place} has {brief(cell)}")
            case [_, _]:
                open_to_both[mark] += 1
                first_open.setdefault(mark, f"{place} has {brief(cell)}")

    if not votes:
        if doubt := first_open.get(",") or (None if trust_points else first_open.get(".")):
            raise ValueError(
                f"{doubt}, which may have decimals or thousands, and no other number tells which; "
                f"{_WAY_OUT}"
            )
        return Notation()
    decimal = votes.most_common(1)[0][0]
    other = _OTHER_MARK[decimal]
    clash = f"its numbers disagree about the decimal mark: {first_vote[decimal]}, but"
    if decimal == ",":
        notes.append("its numbers have decimal commas")
    # The leading mark may itself be a typing slip. It is trusted if it has more votes than there
    # are numbers in which it would make the other mark a thousands separator. A point needs only as
    # many, since 12.5 beside 1,234 is everyday.
    needed = min(open_to_both[other] + (decimal == ","), _ENOUGH_VOTES)
    has_enough_votes = votes[decimal] >= needed
    shows_its_thousands = grouped[decimal] >= min(open_to_both[other], _ENOUGH_GROUPED)
    if votes[other]:
        notes.append(f"{clash} {first_vote[other]}; rows with {other!r} will fail")
    elif not (has_enough_votes or shows_its_thousands):
        raise ValueError(f"{clash} {first_open[other]}, unless that has thousands; {_WAY_OUT}")
    elif open_to_both[other]:
        notes.append(f"{first_open[other]}, in which {other!r} is taken to set thousands apart")
    return Notation(decimal, groups=not votes[other])


def is_number(text: str) -> bool:
    return bool(_marks_for(text))


def _marks_for(text: str) -> list[str]:
    """The decimal marks with which the text is a number."""
    return [mark for mark in ".," if Notation(mark, groups=True)._plain(text)]
