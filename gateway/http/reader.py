"""Cuts a connection's bytes into heads and bodies. It does no IO."""

import re

import httptools

from .heads import MAX_HEAD_BYTES, HttpRefusal, feed_parser

_BLANK_LINES = re.compile(rb"[\r\n]*")
#: What tells a parser of its own that chunks follow.
_CHUNKED = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
#: A piece that is smaller than this takes in the next, so that a trickle costs no more memory.
_SMALL_PIECE_BYTES = 4096


class RequestReader:
    """Owns the bytes that have come and are not yet taken. Its methods raise `HttpRefusal`.

    It reads no further than it is asked to, so pipelined requests wait here as plain bytes.
    """

    __slots__ = ("_at", "_body_bytes", "_checked", "_data", "_is_whole", "_parser", "_pieces")

    def __init__(self) -> None:
        self._data, self._at = b"", 0
        #: Follows a head that has come in part, or a body that comes in chunks.
        self._parser: httptools.HttpRequestParser | None = None
        #: How much of an unfinished head the parser has had.
        self._checked = 0
        #: What has come of an unfinished body.
        self._pieces: list[bytes] = []
        self._body_bytes, self._is_whole = 0, False

    @property
    def unread(self) -> int:
        return len(self._data) - self._at

    @property
    def is_unfinished(self) -> bool:
        """The client has begun to send something that has not been taken."""
        return bool(self.unread or self._pieces)

    def feed(self, data: bytes) -> None:
        self._data, self._at = self._data[self._at :] + data if self._data else data, 0

    def take_head(self) -> bytes | None:
        """The next head, with its blank line, once all of it has come."""
        data, start = self._data, self._at
        if data.startswith((b"\r", b"\n"), start):  # Some clients end a body with a line break.
            self._at = start = _BLANK_LINES.match(data, start).end()  # type: ignore[union-attr]
        search_from = start + self._checked - 3 if self._checked > 3 else start
        if (end := data.find(b"\r\n\r\n", search_from, start + MAX_HEAD_BYTES)) < 0:
            self._check_part_of_head()
            return None
        self._at, self._checked, self._parser = end + 4, 0, None
        return data[start : end + 4]

    def take_body(self, size: int | None, most_bytes: int) -> list[bytes] | None:
        """The body's pieces, once all have come. With no `size`, it comes in chunks.

        Raises `OverflowError` as soon as the body is known to have more than `most_bytes`.
        """
        data, start = self._data, self._at
        if size is None:
            end = self._read_chunks()
        else:
            end = start + size - self._body_bytes
            self.on_body(data[start:end])
            self._is_whole = end <= len(data)
        if (size or self._body_bytes) > most_bytes:
            raise OverflowError
        self._data, self._at = (data, end) if end < len(data) else (b"", 0)
        if not self._is_whole:
            return None
        pieces = self._pieces
        self._pieces, self._body_bytes, self._parser, self._is_whole = [], 0, None, False
        return pieces

    def on_body(self, piece: bytes) -> None:
        pieces = self._pieces
        self._body_bytes += len(piece)
        if pieces and len(pieces[-1]) < _SMALL_PIECE_BYTES:
            pieces[-1] += piece
        else:
            pieces.append(piece)

    def on_message_complete(self) -> None:
        self._is_whole = True

    def _check_part_of_head(self) -> None:
        """Something that is not HTTP may never send a blank line, and should be told at once."""
        if self.unread >= MAX_HEAD_BYTES:
            raise HttpRefusal(
                431, f"the request's line and headers have more than {MAX_HEAD_BYTES} bytes"
            )
        if self.unread > self._checked:
            self._parser = self._parser or httptools.HttpRequestParser(None)
            feed_parser(self._parser, self._data[self._at + self._checked :])
            self._checked = self.unread

    def _read_chunks(self) -> int:
        """Returns where it stopped, which is not beyond the body's end.

        The parser would run on into the next request. A body ends with a blank line, so the
        parser is given no more than up to the next one.
        """
        if self._parser is None:
            self._parser = httptools.HttpRequestParser(self)
            self._parser.feed_data(_CHUNKED)
        data, at = self._data, self._at
        while at < len(data) and not self._is_whole:
            if data.startswith((b"\n", b"\r\n"), at):
                end = data.index(b"\n", at) + 1
            else:
                end = found + 3 if (found := data.find(b"\n\r\n", at)) >= 0 else len(data)
            feed_parser(self._parser, data[at:end])
            at = end
        return at
