"""Cuts a connection's bytes into heads and bodies. It does no IO."""

import re

import httptools

from .heads import MAX_HEAD_BYTES, HttpRefusal, feed_parser

_BLANK_LINES = re.compile(rb"[\r\n]*")
#: A made-up head, fed to a new parser so that it reads what follows as a chunked body.
_CHUNKED_HEAD = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
#: A body's piece below this size has the next appended to it, so that a client that sends a few
#: bytes at a time does not cost an object for each read.
_SMALL_PIECE_BYTES = 4096


class BodyTooLarge(Exception):
    """A body is over its limit. The route sends the 413, so its model's statistics count it."""


class _Body:
    """Collects a body's pieces, through httptools' callbacks if the body is chunked.

    The callbacks are not `RequestReader`'s, because it and its parser would then form a reference
    cycle, which would keep the body of a client that has hung up in memory.
    """

    __slots__ = ("is_whole", "pieces", "size")

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.size = 0
        self.is_whole = False

    def on_body(self, piece: bytes) -> None:
        pieces = self.pieces
        self.size += len(piece)
        if pieces and len(pieces[-1]) < _SMALL_PIECE_BYTES:
            pieces[-1] += piece
        else:
            pieces.append(piece)

    def on_message_complete(self) -> None:
        self.is_whole = True


class RequestReader:
    """Owns the bytes that have come and are not yet taken. Its methods raise `HttpRefusal`.

    It reads no further than it is asked to, so pipelined requests wait here as plain bytes.
    """

    __slots__ = ("_at", "_body", "_checked", "_data", "_parser")

    def __init__(self) -> None:
        #: The bytes that have come, of which those before `_at` have been taken.
        self._data, self._at = b"", 0
        #: Exists only while a head has come in part, or a chunked body is being read.
        self._parser: httptools.HttpRequestParser | None = None
        #: How many bytes of an unfinished head have been fed to the parser.
        self._checked = 0
        self._body = _Body()

    @property
    def unread(self) -> int:
        """How many bytes have come that are not yet part of a head or a body."""
        return len(self._data) - self._at

    @property
    def is_unfinished(self) -> bool:
        """The client has begun to send something that has not been taken."""
        return bool(self.unread or self._body.pieces)

    def feed(self, data: bytes) -> None:
        self._data = self._data[self._at :] + data if self._data else data
        self._at = 0

    def take_head(self) -> bytes | None:
        """The next head, with its blank line, once all of it has come."""
        data, start = self._data, self._at
        if data.startswith((b"\r", b"\n"), start):  # Some clients end a body with a line break.
            self._at = start = _BLANK_LINES.match(data, start).end()  # type: ignore[union-attr]
        # Skip what was searched before, but for 3 bytes, in which the blank line may have begun.
        search_from = start + self._checked - 3 if self._checked > 3 else start
        if (end := data.find(b"\r\n\r\n", search_from, start + MAX_HEAD_BYTES)) < 0:
            self._check_part_of_head()
            return None
        self._at = end + 4
        self._checked, self._parser = 0, None
        return data[start : end + 4]

    def take_body(self, size: int | None, max_bytes: int) -> list[bytes] | None:
        """The body's pieces, once all have come. With no `size`, it comes in chunks.

        Raises `BodyTooLarge` as soon as the body is known to have more than `max_bytes`.
        """
        data, start, body = self._data, self._at, self._body
        if size is None:
            end = self._read_chunks()
        else:
            end = start + size - body.size
            body.on_body(data[start:end])
            body.is_whole = end <= len(data)
        if (size or body.size) > max_bytes:
            raise BodyTooLarge
        self._data, self._at = (data, end) if end < len(data) else (b"", 0)
        if not body.is_whole:
            return None
        pieces = body.pieces
        self._parser = None
        body.pieces, body.size, body.is_whole = [], 0, False
        return pieces

    def take_start_of_body(self) -> list[bytes]:
        """Remove and return the pieces that `take_body` has collected of an unfinished body."""
        pieces, self._body.pieces = self._body.pieces, []
        return pieces

    def _check_part_of_head(self) -> None:
        """Refuse a long or malformed head early: what is not HTTP may never send a blank line."""
        if self.unread >= MAX_HEAD_BYTES:
            raise HttpRefusal(
                431, f"the request's line and headers have more than {MAX_HEAD_BYTES} bytes"
            )
        if self.unread > self._checked:
            self._parser = self._parser or httptools.HttpRequestParser(None)
            feed_parser(self._parser, self._data[self._at + self._checked :])
            self._checked = self.unread

    def _read_chunks(self) -> int:
        """Feed a chunked body to the parser. Returns the position in `_data` that it reached.

        Given all the bytes, the parser would run on into the next request. A chunked body ends
        with a blank line, so the parser is fed only up to the next blank line at a time.
        """
        if self._parser is None:
            self._parser = httptools.HttpRequestParser(self._body)
            self._parser.feed_data(_CHUNKED_HEAD)
        data, at = self._data, self._at
        while at < len(data) and not self._body.is_whole:
            if at < self._at + 2:  # The blank line may have begun in an earlier read.
                end = at + 1
            else:
                end = found + 3 if (found := data.find(b"\n\r\n", at - 2)) >= 0 else len(data)
            feed_parser(self._parser, data[at:end])
            at = end
        return at
