"""Opens text in the encodings that editors and spreadsheets save it in."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from .rows import CannotRun

#: Stands for bytes that could not be decoded. UTF-8 cannot encode it, so only its row fails.
_DAMAGED = "\udcff"
_MARK_DAMAGE = "batchline.mark-damage"
codecs.register_error(_MARK_DAMAGE, lambda error: (_DAMAGED, getattr(error, "end", 0)))

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # It starts like UTF-16's.
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_NOT_TEXT = {b"PK\3\4": "a ZIP file or a workbook", b"\x1f\x8b": "gzipped", b"\x93NUMPY": "a .npy"}
_BEYOND_ASCII = re.compile(f"[^\0-\x7f{_DAMAGED}]")
_MAX_LINE_CHARACTERS = 2**28


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.notes: list[str] = []
        self.encoding = encoding or self._detect()

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered from 1. Every kind of line end is a newline."""
        with self._open(self.encoding) as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARACTERS), ""), 1):
                if len(line) == _MAX_LINE_CHARACTERS:
                    raise CannotRun(f"{self.path}: line {number} is longer than a request may be")
                # Files that were joined have a mark at each seam, and DOS ends one with Ctrl-Z.
                yield number, "" if line == "\x1a" else line.lstrip("\ufeff")

    def _open(self, encoding: str) -> TextIO:
        return self.path.open(encoding=encoding, errors=_MARK_DAMAGE)

    def _detect(self) -> str:
        with self.path.open("rb") as file:
            head = file.read(4096)
        for start, kind in _NOT_TEXT.items():
            if head.startswith(start):
                raise CannotRun(f"{self.path} is {kind}, not text")
        for mark, encoding in _BYTE_ORDER_MARKS:
            if head.startswith(mark):
                return encoding
        even, odd = head[::2].count(0), head[1::2].count(0)
        if abs(even - odd) > len(head) / 8:
            return "utf-16-le" if odd > even else "utf-16-be"
        damaged = False
        with self._open("utf-8") as file:
            while chunk := file.read(2**20):
                if not chunk.isascii():
                    if _BEYOND_ASCII.search(chunk):
                        return "utf-8"  # Other encodings hardly ever make its sequences.
                    damaged = True
        if damaged:
            self.notes.append("it is not UTF-8, so it is read as Windows-1252; see --encoding")
        return "cp1252" if damaged else "utf-8"
