"""A program that reads a workbook on stdin, and writes one sheet's rows to stdout as pickles.

calamine holds a whole sheet as a grid, and a tiny file can ask for terabytes of it. Failing to get
them ends the process, so this is a process of its own, with a limit. It imports nothing of ours.
"""

import functools
import pickle
import posixpath
import re
import resource
import sys
import zipfile
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

#: About as many cells as calamine can hold within this process's memory limit. It is checked
#: here only for a sheet that is wider than calamine found it.
_MAX_CELLS = 60_000_000
#: A float may not hold all the digits of such a number.
_LONG_INTEGER = re.compile(r"-?[0-9]{16,19}")


def export(wanted: str) -> None:
    """Writes the sheet named `wanted`, or if that is "", the first visible one that is not empty.

    The first pickle is (its name, the visible sheets' names, its first used column's number). Each
    of the others is (a row's number, its cells from that column on).
    """
    import python_calamine as calamine

    workbook = calamine.load_workbook(sys.stdin.buffer)
    sheets = [s for s in workbook.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
    visible = [s.name for s in sheets if s.visible == calamine.SheetVisibleEnum.Visible]
    names = (
        [s.name for s in sheets if s.name.casefold() == wanted.casefold()] if wanted else visible
    )
    if not names:
        sys.exit(f"it has no sheet {wanted!r}; its sheets are {', '.join(map(repr, visible))}")
    for name in names:
        if (sheet := workbook.get_sheet_by_name(name)).start is not None:
            lost = _lost_cells(name)
            # To calamine, a sheet lacks the outer rows and columns that have only formulas.
            edges = {sheet.start[1], sheet.start[1] + sheet.width - 1}.union(*lost.values())
            used = range(min(edges), max(edges) + 1)
            pickle.dump((name, visible, used.start + 1), sys.stdout.buffer)
            _export_rows(sheet, used, lost)
            return
    sys.exit(f"sheet {names[0]!r} is empty" if wanted else "it is empty")


def _export_rows(sheet: Any, used_columns: range, lost: dict[int, dict[int, Any]]) -> None:
    first_column = sheet.start[1]
    left = used_columns.start
    width = len(used_columns)
    if width * max([sheet.height, *lost]) > _MAX_CELLS and width > sheet.width:
        raise MemoryError

    def dump(number: int, cells: list[Any]) -> None:
        exact = lost.pop(number, {})
        cells = [""] * (first_column - left) + cells
        cells += [""] * (width - len(cells))
        cells = [exact.get(at, _int_if_whole(cell)) for at, cell in enumerate(cells, left)]
        if any(type(cell) is not str or cell.strip() for cell in cells):
            pickle.dump((number, cells), sys.stdout.buffer)

    for number, cells in enumerate(sheet.iter_rows(), 1):
        dump(number, cells)
    for number in sorted(lost):
        dump(number, [])


class _LostCells:
    """Finds in a sheet's XML what calamine reads as empty, or rounds.

    An error, or a formula with no saved value, becomes a `ValueError` with the cell's text.
    """

    def __init__(self) -> None:
        #: By row from 1, and column from 0.
        self.found: dict[int, dict[int, Any]] = {}
        self._row = 0
        self._column = -1
        self._type = ""
        self._tag = ""
        self._texts: dict[str, str] = {}

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self._tag = tag = tag.rpartition(":")[2]
        # In a sheet's XML, <c> is a cell, with its reference in `r` and its type in `t`: "n" for a
        # number, "e" for an error. Inside it, <f> is the formula and <v> the saved value.
        if tag == "row":
            self._row, self._column = int(attributes.get("r", self._row + 1)), -1
        elif tag == "c":
            place = attributes.get("r")
            self._column = _column_of(place.rstrip("0123456789")) if place else self._column + 1
            self._type, self._texts = attributes.get("t", "n"), {}
        elif tag in ("f", "v"):
            self._texts[tag] = ""

    def text(self, text: str) -> None:
        if self._tag in self._texts:
            self._texts[self._tag] += text

    def end(self, tag: str) -> None:
        self._tag = ""
        if self._type in ("e", "n") and tag.rpartition(":")[2] == "c":
            value, cell = self._texts.get("v", ""), None
            if "f" in self._texts and not value:
                cell = ValueError(f"={self._texts['f']}")
            elif self._type == "e":
                cell = ValueError(value)
            if cell or _LONG_INTEGER.fullmatch(value):
                self.found.setdefault(self._row, {})[self._column] = cell or int(value)


def _lost_cells(sheet: str) -> dict[int, dict[int, Any]]:
    """`_LostCells.found` for the sheet of this name."""
    cells, parser = _LostCells(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = cells.start, cells.end
    parser.CharacterDataHandler = cells.text
    with zipfile.ZipFile(sys.stdin.buffer) as archive:
        names = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
        book, links = (
            ElementTree.fromstring(archive.read(names[name]))
            for name in ("xl/workbook.xml", "xl/_rels/workbook.xml.rels")
        )
        # The workbook gives the sheet's relationship id, and that relationship the path of its XML.
        entry = next(e for e in book.iterfind(".//{*}sheet") if e.get("name") == sheet)
        link = next(value for name, value in entry.items() if name.endswith("}id"))
        target = next(e.attrib["Target"] for e in links if e.get("Id") == link).lower()
        path = posixpath.join("/xl", target.removeprefix("xl/"))
        with archive.open(names[posixpath.normpath(path)[1:]]) as file:
            parser.ParseFile(file)
    return cells.found


@functools.cache
def _column_of(letters: str) -> int:
    """A column's position from its letters: A is 0, Z is 25 and AA is 26."""
    number = 0
    for letter in letters.upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1


def _int_if_whole(cell: Any) -> Any:
    """A workbook has only floats, and shows 7.0 as 7."""
    return int(cell) if type(cell) is float and cell.is_integer() and abs(cell) <= 2**53 else cell


if __name__ == "__main__":
    # The arguments are the memory limit in bytes, and the sheet's name or "".
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    limits = {int(sys.argv[1]), hard_limit} - {resource.RLIM_INFINITY}
    resource.setrlimit(resource.RLIMIT_DATA, (min(limits), hard_limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    export(sys.argv[2])
