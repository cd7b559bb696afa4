"""Opens text in the encodings that editors and spreadsheets save it in."""

import codecs
import itertools
import re
from pathlib import Path
from typing import TextIO

#: Stands for bytes that could not be decoded. Unlike U+FFFD, no text can hold it by right.
DAMAGED = "\udcff"
WINDOWS_1252 = "cp1252"
MAX_LINE_CHARACTERS = 2**28

_MARK_DAMAGE = "batchline.mark-damage"
codecs.register_error(_MARK_DAMAGE, lambda error: (DAMAGED, getattr(error, "end", 0)))

_WIDE = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
#: Left to choose among all that it knows, chardet takes short Western text for other scripts.
_CHOICES = ["ascii", "utf-8", "utf-8-sig", *_WIDE, WINDOWS_1252]
_HEAD_BYTES = 4096
_SAMPLED_LINES = 1000


def encoding_of(path: Path) -> str:
    """Raises `ValueError` if the file is not text."""
    import chardet  # Only the processes that read such files pay for it.

    sample = _sample(path)
    found = chardet.detect(
        sample, include_encodings=_CHOICES, compat_names=False, max_bytes=len(sample) + 1
    )
    if found["encoding"] is None:
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return found["encoding"]


def open_text(path: Path, encoding: str) -> TextIO:
    return path.open(encoding=encoding, errors=_MARK_DAMAGE)


def _sample(path: Path) -> bytes:
    """The file's opening, and the line that goes beyond ASCII most often, wherever it lies.

    One line is enough, and more would let one damaged row decide how all the others are read.
    """
    with path.open(encoding="latin-1", newline="") as file:  # A character for each byte.
        opening = file.read(16) + file.readline(MAX_LINE_CHARACTERS)
        if "\0" in opening:  # Characters of several bytes each cannot be cut into lines here.
            file.seek(0)
            return file.read(_HEAD_BYTES).encode("latin-1")
        lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS), "")
        candidates = itertools.islice(itertools.filterfalse(str.isascii, lines), _SAMPLED_LINES)
        best = max(candidates, key=lambda line: re.subn("[^\0-\x7f]+", "", line)[1], default="")
    # In so few bytes, one colour code or Ctrl-Z would make the file look binary.
    return re.sub("[\1-\10\16-\37]", " ", opening + best).encode("latin-1")
