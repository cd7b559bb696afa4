"""Opens text in the encodings that editors and spreadsheets save it in."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator
from typing import BinaryIO, Literal, Protocol, TextIO

#: Stands for bytes that could not be decoded. Unlike U+FFFD, no valid text contains it.
DAMAGED = "\udcff"
WINDOWS_1252 = "cp1252"
MAX_LINE_CHARACTERS = 2**28

_MARK_DAMAGE = "batchline.mark-damage"
codecs.register_error(_MARK_DAMAGE, lambda error: (DAMAGED, getattr(error, "end", 0)))

#: The encodings that a file's opening shows, by a byte order mark or by its wide characters.
_EVIDENT = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_EVIDENT += ["utf-8-sig"]
#: Left to choose among all that it knows, chardet takes short Western text for other scripts.
_CHOICES = ["utf-8", WINDOWS_1252, *_EVIDENT]
_OPENING_BYTES = 4096
_SAMPLED_LINES = 100
_WORDS_PER_LINE = 2
#: A word, from its first byte that is not ASCII.
_BEYOND_ASCII = re.compile("[\x80-\xff][!-\xff]*")


class Readable(Protocol):
    """A `Path`, or anything else that can be read from its start any number of times."""

    def open(self, mode: Literal["rb"], buffering: int = -1) -> BinaryIO: ...


def open_text(path: Readable, encoding: str) -> TextIO:
    return io.TextIOWrapper(path.open("rb"), encoding, _MARK_DAMAGE)


def encoding_of(path: Readable) -> str:
    """Guess a file's encoding: from its opening if that shows it, or else by a vote of words.

    One damaged byte makes chardet rule an encoding out, so it is shown one word at a time.
    """
    with path.open("rb") as file:
        opening = file.read(_OPENING_BYTES)
    # An opening of plain ASCII has neither a byte order mark nor wide characters.
    if not opening.isascii() or b"\0" in opening:
        # A mark takes at most four bytes. Without one, chardet needs more than a tiny file holds,
        # so the opening is repeated.
        for sample in (opening[:4], (opening * 8)[:_OPENING_BYTES]):
            if (found := _detect(sample)) in _EVIDENT:
                return found
    verdicts = [_detect(word) for word in _words_beyond_ascii(path)]
    return max(("utf-8", WINDOWS_1252), key=verdicts.count)


def _detect(sample: bytes) -> str:
    import chardet  # Only the processes that read such files pay for it.

    return chardet.detect(sample, include_encodings=_CHOICES, compat_names=False)["encoding"] or ""


def _words_beyond_ascii(path: Readable) -> Iterator[bytes]:
    """Sample the non-ASCII words, few from each line, so one damaged row cannot win the vote."""
    with open_text(path, "latin-1") as file:  # A character for each byte.
        lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS), "")
        for line in itertools.islice(itertools.filterfalse(str.isascii, lines), _SAMPLED_LINES):
            for word in itertools.islice(_BEYOND_ASCII.finditer(line), _WORDS_PER_LINE):
                yield f"{word[0]} ".encode("latin-1")
