"""The busiest exchanges with Redis, straight through hiredis.

redis-py connects, logs in and names the errors. Its own path for a command costs several times
what the command does.
"""

import asyncio
import contextlib
import select
import socket
from collections.abc import Callable, Iterator, Sequence
from operator import length_hint
from typing import Any

import hiredis
import redis
from redis.connection import DefaultParser

from ...core.tensor import LARGE_BYTES
from ..lua import Command
from .address import Address, Node

CONNECT_TIMEOUT_S = 5.0
#: How long any reply may take. Blocking reads stay well below this.
REPLY_TIMEOUT_S = 30.0

#: In a command with more arguments, looking for a large one would cost more than it could save.
_FEW_ARGUMENTS = 64
_READ_BYTES = 2**18
#: The lowest `proto-max-bulk-len` that Redis allows, so no server refuses a smaller argument.
_LEAST_BULK_BYTES = 2**20
#: How long `BlockingConnection.exceeds_bulk_limit` waits for the server to reject a size.
_SIZE_PROBE_TIMEOUT_S = 0.5
_TIMEOUT_MESSAGE = "it did not answer"


def new_connection(library: Any, address: Address, node: Node, timeout_s: float | None) -> Any:
    """A connection of `redis` or of `redis.asyncio`. It never retries: that could write twice."""
    timeouts = {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s}
    settings = {"protocol": 2, "driver_info": None, **timeouts, **address.options}
    if address.kind == "unix":
        return library.UnixDomainSocketConnection(path=node.host, **settings)
    kind = library.SSLConnection if address.tls else library.Connection
    return kind(host=node.host, port=node.port, **settings)


@contextlib.contextmanager
def hiding_password() -> Iterator[None]:
    """Keeps the password out of a login's error: a server that lacks AUTH quotes its arguments."""
    try:
        yield
    except redis.RedisError as error:
        error.args = (str(error).partition(", with args")[0],)
        raise


def pack(commands: Sequence[Command]) -> list[bytes]:
    """What to write, in order. A large argument is sent from where it is, with no copy."""
    parts: list[bytes] = []
    for command in commands:
        if len(command) > _FEW_ARGUMENTS or max(map(length_hint, command)) <= LARGE_BYTES:
            parts.append(hiredis.pack_command(command))
            continue
        parts.append(b"*%d\r\n" % len(command))
        for item in command:
            data = item if isinstance(item, bytes) else str(item).encode()
            parts += b"$%d\r\n" % len(data), data, b"\r\n"
    return parts


def may_be_oversized(error: redis.RedisError, size: int) -> bool:
    """Whether an argument of `size` bytes may have caused this error, by being over the server's
    `proto-max-bulk-len`. Only `BlockingConnection.exceeds_bulk_limit` can tell for sure.

    Redis hangs up on such an argument, often before we read why. Redis 8.8 may instead fall silent.
    """
    is_unanswered = isinstance(error, redis.ConnectionError | redis.TimeoutError)
    return (is_unanswered or "Protocol error" in str(error)) and size > _LEAST_BULK_BYTES


def _new_reader() -> Any:
    return hiredis.Reader(protocolError=redis.ConnectionError, replyError=DefaultParser.parse_error)


class AsyncConnection(asyncio.Protocol):
    """Takes over a connection that redis-py has set up, for one exchange at a time."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._transport = connection._writer.transport
        #: The protocol that this one replaces. It must still be told when the connection is lost.
        self._redis_py_protocol = self._transport.get_protocol()
        self._loop = asyncio.get_running_loop()
        self._reader = _new_reader()
        #: The current exchange: its replies so far, how many it is to get, and its future.
        self._replies: list[Any] = []
        self._wanted = 0
        self._done: asyncio.Future[list[Any]] | None = None
        #: One timer serves many exchanges, since setting one costs as much as sending a command.
        self._timer: asyncio.TimerHandle | None = None
        self._due_s = 0.0
        # A proxy with no server behind it hangs up at once, and only redis-py has heard that.
        self.is_open = not (self._transport.is_closing() or connection._reader.at_eof())
        self._transport.set_protocol(self)

    async def exchange(self, commands: Sequence[Command]) -> list[Any]:
        """After any exception, replies may be left unread, so the connection must be closed."""
        if not self.is_open:
            raise redis.ConnectionError("Connection closed by server.")
        self._replies = []
        self._wanted = len(commands)
        self._done = self._loop.create_future()
        self._transport.writelines(pack(commands))
        self._due_s = self._loop.time() + REPLY_TIMEOUT_S
        self._timer = self._timer or self._loop.call_later(REPLY_TIMEOUT_S, self._check_timeout)
        return await self._done

    def abort(self) -> None:
        self.is_open = False
        self._transport.abort()
        self._connection._close()

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            while (reply := self._reader.gets()) is not False:
                if isinstance(reply, Exception):
                    raise reply
                self._replies.append(reply)
        except redis.RedisError as error:
            self._fail(error)
        if len(self._replies) == self._wanted and self._done and not self._done.done():
            self._done.set_result(self._replies)

    def eof_received(self) -> None:
        self._fail(redis.ConnectionError("Connection closed by server."))

    def connection_lost(self, error: Exception | None) -> None:
        self._fail(redis.ConnectionError(str(error or "Connection closed by server.")))
        self._redis_py_protocol.connection_lost(None)

    def _check_timeout(self) -> None:
        """Fail the current exchange if it is overdue. If it is not, set the timer for its end."""
        self._timer = None
        if self._done is None or self._done.done():
            return
        if (left_s := self._due_s - self._loop.time()) > 0:
            self._timer = self._loop.call_later(left_s, self._check_timeout)
        else:
            self._fail(redis.TimeoutError(_TIMEOUT_MESSAGE))

    def _fail(self, error: Exception) -> None:
        self.is_open = False
        if self._timer is not None:
            self._timer.cancel()
        if self._done is not None and not self._done.done():
            self._done.set_exception(error)


class BlockingConnection:
    """A blocking connection, which connects when it is used. Raises `redis.RedisError`.

    Each time that it connects, it goes to the server that `locate` names.
    """

    def __init__(
        self, address: Address, locate: Callable[[], Node], timeout_s: float | None = None
    ) -> None:
        self._address = address
        self._locate = locate
        self._timeout_s = timeout_s or REPLY_TIMEOUT_S
        #: The server that it last went to, and redis-py's connection to that server.
        self.node = address.nodes[0]
        self._connection: Any = None
        self._socket: socket.socket | None = None
        self._buffer = bytearray(_READ_BYTES)
        self._reader = _new_reader()
        self._poller = select.poll()

    def call(self, command: Command) -> Any:
        self.send(command)
        return self.read()

    def fileno(self) -> int:
        return self._connected().fileno()

    def send(self, command: Command) -> None:
        self._write(pack((command,)))

    def call_back_to_back(self, first: Command, second: Command) -> Any:
        """Send two short commands in one write, so that Redis runs no other client's between them.
        Returns the second's reply.
        """
        self._write([b"".join(pack((first, second)))])
        try:
            self.read()
        except redis.RedisError:
            self.disconnect()  # The second reply is still to come.
            raise
        return self.read()

    def read(self) -> Any:
        connected, reader = self._connected(), self._reader
        try:
            while (reply := reader.gets()) is False:
                if not (size := connected.recv_into(self._buffer)):
                    raise redis.ConnectionError("Connection closed by server.")
                reader.feed(self._buffer, 0, size)
        except BaseException as error:
            raise self._broken(error) from None
        if not isinstance(reply, Exception):
            return reply
        try:
            raise self._broken(reply) if isinstance(reply, redis.ConnectionError) else reply
        finally:
            # The error's traceback refers to this frame, which refers to the error. That cycle
            # would keep every caller's frame alive, with the tensors in them.
            del reply

    def exceeds_bulk_limit(self, size: int) -> bool:
        """Whether an argument of this size is over the server's `proto-max-bulk-len`.

        Only the argument's header is sent. So the server's error is not lost in a connection reset,
        and unlike CONFIG GET, this needs no permission. A server that accepts the size just waits
        for the data, so False takes `_SIZE_PROBE_TIMEOUT_S`.
        """
        try:
            connected = self._connected()
            connected.settimeout(_SIZE_PROBE_TIMEOUT_S)
            connected.sendall(b"*1\r\n$%d\r\n" % size)
            self.read()
        except (OSError, redis.RedisError) as error:
            return "invalid bulk length" in str(error)
        finally:
            self.disconnect()
        return False

    def can_read(self, timeout_s: float = 0.0) -> bool:
        """Whether the socket is readable. If no reply is due, the server has then hung up."""
        return self._socket is not None and bool(self._poller.poll(timeout_s * 1000))

    def cut(self) -> None:
        """Wake, with an error, the thread that waits for a reply. Any other thread may call it."""
        if connected := self._connection and self._connection._get_socket():
            with contextlib.suppress(OSError):
                # Only shut it down: the thread that uses it closes it. Use the plain socket's
                # method, since an `SSLSocket`'s own is not safe to call from another thread.
                socket.socket.shutdown(connected, socket.SHUT_RDWR)

    def disconnect(self) -> None:
        self._socket = None
        if self._connection is not None:
            self._connection.disconnect()

    def _write(self, parts: list[bytes]) -> None:
        connected = self._connected()
        try:
            for part in parts:
                connected.sendall(part)
        except BaseException as error:
            raise self._broken(error) from None

    def _connected(self) -> socket.socket:
        if self._socket is None:
            self.node = self._locate()
            connect_s = min(self._timeout_s, CONNECT_TIMEOUT_S)
            self._connection = new_connection(redis, self._address, self.node, connect_s)
            with hiding_password():
                self._connection.connect()
            self._socket = connected = self._connection._get_socket()
            connected.settimeout(self._timeout_s)
            self._reader = _new_reader()
            self._poller = select.poll()
            self._poller.register(connected, select.POLLIN)
        assert self._socket is not None
        return self._socket

    def _broken(self, error: BaseException) -> BaseException:
        """Disconnect, and return the error to raise: redis-py's in place of a socket's."""
        self.disconnect()
        if isinstance(error, TimeoutError):
            return redis.TimeoutError(_TIMEOUT_MESSAGE)
        return redis.ConnectionError(str(error)) if isinstance(error, OSError) else error
