"""gRPC's own layer over HTTP/2: the prefix of a message, the timeout, and the status."""

import enum
import struct
import urllib.parse
from typing import NamedTuple

from ...core.names import brief
from ...core.tensor import LARGE_BYTES
from ..statuses import TooLarge

#: Whether the message is compressed, and its length.
_PREFIX = struct.Struct(">BI")
_PREFIX_BYTES = _PREFIX.size
#: The seconds in each unit of a `grpc-timeout`.
_UNITS_S = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
#: A status travels as metadata, of which clients take about 8 KB, and escaping can triple it.
_MAX_DETAILS_BYTES = 2500
#: What `grpc-message` may have without percent-encoding: printable ASCII, except `%`.
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")


class Code(enum.IntEnum):
    """The statuses that a gateway gives."""

    OK = 0
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class RpcError(Exception):
    """An error with its own gRPC status. Those that HTTP shares are `BatchlineError`s instead."""

    def __init__(self, code: Code, details: str) -> None:
        super().__init__(details)
        self.code = code


class MessageLimit(NamedTuple):
    """The most bytes in a message, once it is expanded."""

    max_bytes: int
    #: What an error calls this limit.
    name: str

    def too_large(self, what: str) -> TooLarge:
        return TooLarge(f"{what} more than {self.max_bytes} bytes, {self.name}")


class MessageReader:
    """Cuts a call's bytes into messages."""

    __slots__ = ("_needed", "unread")

    def __init__(self) -> None:
        #: A lone frame stays `bytes`, uncopied. It becomes a `bytearray` when another is added.
        self.unread: bytes | bytearray = b""
        #: How long `unread` must be for the next message to be whole, as far as is known.
        self._needed = 0

    def feed(self, data: bytes) -> bool:
        """Add a frame's data. Returns whether `take` might now give a message, or refuse one."""
        if type(unread := self.unread) is bytearray:
            unread += data  # In place.
        else:
            self.unread = unread = bytearray(unread) + data if unread else data
        return len(unread) >= self._needed

    def take(self, limit: MessageLimit) -> tuple[bool, memoryview] | None:
        """Whether the next message is compressed, and that message. None until it is whole.

        A length over the limit is refused as soon as its prefix has come.
        """
        unread = self.unread
        if (have := len(unread)) < _PREFIX_BYTES:
            return None
        flag, size = _PREFIX.unpack_from(unread)
        if flag > 1:
            raise RpcError(Code.INTERNAL, f"a message starts with the flag 0 or 1, not {flag}")
        if size > limit.max_bytes:
            raise limit.too_large("the message has")
        if have < (end := _PREFIX_BYTES + size):
            self._needed = end
            return None
        self._needed = 0
        if have == end:
            self.unread = b""
        else:
            # Deleting from the front of a `bytearray` does not copy the rest each time.
            self.unread = rest = unread if isinstance(unread, bytearray) else bytearray(unread)
            unread = rest[:end]
            del rest[:end]
        return flag == 1, memoryview(unread)[_PREFIX_BYTES:]


def framed(parts: list[bytes]) -> list[bytes]:
    """Put gRPC's prefix before a message's parts, and join them unless that is a long copy."""
    pieces = [_PREFIX.pack(0, size := sum(map(len, parts))), *parts]
    return pieces if size >= LARGE_BYTES else [b"".join(pieces)]


def parse_timeout(text: bytes) -> float:
    """The seconds in a `grpc-timeout`."""
    digits, unit_s = text[:-1], _UNITS_S.get(text[-1:])
    if unit_s is None or not digits.isdigit() or len(digits) > 20:
        raise RpcError(Code.INTERNAL, f"grpc-timeout must be digits and a unit, not {brief(text)}")
    return int(digits) * unit_s


def status_headers(code: Code, details: str) -> list[tuple[bytes, bytes]]:
    short = details.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")
    escaped = urllib.parse.quote(short.strip(" "), _UNESCAPED)
    return [(b"grpc-status", b"%d" % code), (b"grpc-message", escaped.encode())]
