"""Reads a `multipart/form-data` body as it comes, which the standard library's parser cannot."""

from collections.abc import AsyncIterator, Awaitable, Callable
from email.message import Message
from email.parser import HeaderParser
from typing import NamedTuple

from ...core.errors import InvalidRequest
from ...core.names import brief

_MAX_PARTS = 16
_MAX_HEAD_BYTES = 4096


class FormPart(NamedTuple):
    name: str
    filename: str | None
    #: It must be read to its end before the next part is asked for.
    content: AsyncIterator[bytes]


class FormReader:
    """Cuts one body into its parts. Its methods raise `InvalidRequest` for a malformed form."""

    def __init__(self, content_type: str, read: Callable[[], Awaitable[bytes]]) -> None:
        """`read` gives the next piece of the body, or empty bytes at its end."""
        header = Message()
        header["Content-Type"] = content_type
        if header.get_content_type() != "multipart/form-data" or not header.get_boundary():
            raise InvalidRequest(f"the body must be multipart/form-data, not {brief(content_type)}")
        self._delimiter = f"\r\n--{header.get_boundary()}".encode()
        self._read = read
        self._unread = b"\r\n"  # With this, the first delimiter looks like the others.

    async def parts(self) -> AsyncIterator[FormPart]:
        names: set[str] = set()
        await read_text(self._until(self._delimiter), _MAX_HEAD_BYTES, "the form's preamble")
        while not await self._has_ended():
            if len(names) == _MAX_PARTS:
                raise InvalidRequest(f"the form has more than {_MAX_PARTS} parts")
            text = await read_text(self._until(b"\r\n\r\n"), _MAX_HEAD_BYTES, "a part's head")
            head = HeaderParser().parsestr(text.lstrip())
            if (name := str(head.get_param("name", "", "content-disposition"))) in names:
                raise InvalidRequest(f"the form has {brief(name)} twice")
            names.add(name)
            yield FormPart(name, head.get_filename(), self._until(self._delimiter))

    async def _has_ended(self) -> bool:
        """Whether the delimiter that was just read is the last, which `--` follows."""
        while len(self._unread) < 2:
            await self._read_more()
        return self._unread.startswith(b"--")

    async def _until(self, mark: bytes) -> AsyncIterator[bytes]:
        """What comes before the mark, which is skipped."""
        while (at := self._unread.find(mark)) < 0:
            # The tail is held back, since the mark may be split between two reads.
            piece, self._unread = self._unread[: -len(mark)], self._unread[-len(mark) :]
            yield piece
            await self._read_more()
        piece, self._unread = self._unread[:at], self._unread[at + len(mark) :]
        yield piece

    async def _read_more(self) -> None:
        if not (piece := await self._read()):
            raise InvalidRequest(
                "the form is cut short, or its parts lack their boundary or headers"
            )
        self._unread += piece


async def read_text(pieces: AsyncIterator[bytes], max_bytes: int, what: str) -> str:
    """The pieces as one text. Raises `InvalidRequest` if it is too long."""
    text = b""
    async for piece in pieces:
        if len(text := text + piece) > max_bytes:
            raise InvalidRequest(f"{what} has more than {max_bytes:,} bytes")
    return text.decode(errors="replace")
