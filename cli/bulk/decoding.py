"""A text file's lines."""

import codecs
from collections.abc import Iterator

from ...repository.text_files import (
    MAX_LINE_CHARACTERS,
    WINDOWS_1252,
    Readable,
    encoding_of,
    open_text,
)
from .compression import expanded
from .rows import CannotRun, Record

#: The first bytes of binary formats, each with what an error calls it.
_NOT_TEXT = {
    b"PK\3\4": "a ZIP file or a workbook",
    b"\x1f\x8b": "gzipped twice",
    b"\x93NUMPY": "a .npy",
    b"PAR1\x15": "Parquet",
}


class TextFile:
    """A file and its encoding. Bytes that do not decode cannot be sent, so only their row fails."""

    def __init__(self, path: Readable, encoding: str | None) -> None:
        path = expanded(path)
        with path.open("rb") as file:
            head = file.read(8)
        for start, kind in _NOT_TEXT.items():
            if head.startswith(start) and not encoding:
                raise ValueError(f"it is {kind}, not text")
        self.path, self.encoding = path, encoding or encoding_of(path)
        try:
            with open_text(path, self.encoding) as text:
                text.read(1)
        except UnicodeError:
            # `open_text` tolerates bad bytes, so this is UTF-16 or UTF-32 with no byte order mark.
            name = codecs.lookup(self.encoding).name
            raise ValueError(
                f"it has no byte order mark; give --encoding {name}-le or {name}-be"
            ) from None
        self.notes: list[str] = []
        if self.encoding == WINDOWS_1252 and not encoding:
            self.notes.append("it is not UTF-8, so it is read as Windows-1252; see --encoding")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered from 1. Every kind of line end is a newline."""
        with open_text(self.path, self.encoding) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise CannotRun(f"{self.path}: line {number} is longer than a request may be")
                # Concatenated files have a byte order mark at each seam; DOS ends one with Ctrl-Z.
                yield number, line.lstrip("\ufeff").removesuffix("\x1a")

    def filled_lines(self) -> Iterator[Record]:
        for number, line in self.lines():
            if line.strip():
                yield Record(f"line {number}", line.removesuffix("\n"))
