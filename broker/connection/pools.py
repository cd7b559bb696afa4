"""Connections by server, for threads and for asyncio. Any thread may cut those to one server."""

import asyncio
import contextlib
import socket
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import redis
import redis.asyncio

from .address import Address, Node
from .resp import Blocking, Exchanger
from .topology import connection_settings

CONNECT_TIMEOUT_S = 5.0
#: How long any reply may take. Blocking reads stay well below this.
REPLY_TIMEOUT_S = 30.0


class _Located:
    """Makes a connection of redis-py's ask where to go each time that it connects."""

    locate: Callable[[], Node]
    node: Node | None = None

    def _connect(self) -> socket.socket:
        self.node = self.host, self.port = self.locate()
        connected: socket.socket = super()._connect()  # type: ignore[misc]
        connected.settimeout(REPLY_TIMEOUT_S)
        return connected


class _Tcp(_Located, redis.Connection):
    pass


class _Tls(_Located, redis.SSLConnection):
    pass


class _Unix(_Located, redis.UnixDomainSocketConnection):
    pass


class ConnectionPool:
    """Owns a `RedisClient`'s connections, and keeps the idle ones by server."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._kind: Any = _Unix if address.kind == "unix" else _Tls if address.tls else _Tcp
        self._idle: defaultdict[Node, list[Blocking]] = defaultdict(list)
        self._all: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.Lock()

    def make(self, locate: Callable[[], Node]) -> Blocking:
        address = self._address
        connection = self._kind(**connection_settings(address, address.nodes[0], CONNECT_TIMEOUT_S))
        connection.locate = locate
        with self._lock:
            self._all.add(connection)
        return Blocking(connection)

    def take(self, node: Node) -> Blocking:
        while True:
            try:
                connection = self._idle[node].pop()
            except IndexError:
                return self.make(lambda: node)
            if not connection.can_read():  # Or else the server has hung up.
                return connection
            connection.disconnect()

    def give_back(self, connection: Blocking) -> None:
        if connection.is_connected:
            self._idle[connection.connection.node].append(connection)

    def cut(self, node: Node) -> None:
        """Whoever waits for this server wakes with an error."""
        with self._lock:
            sockets = [each._get_socket() for each in self._all if each.node == node]
        for connected in filter(None, sockets):
            with contextlib.suppress(OSError):
                # The socket's own thread closes it. TLS's `shutdown` is not safe from here.
                socket.socket.shutdown(connected, socket.SHUT_RDWR)
        self._close_idle(node)

    def close(self) -> None:
        for node in list(self._idle):
            self._close_idle(node)

    def _close_idle(self, node: Node) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle[node].pop().disconnect()


class AsyncConnectionPool:
    """Owns an `AsyncRedisClient`'s connections, and keeps the idle ones by server."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._kind: Any = redis.asyncio.SSLConnection if address.tls else redis.asyncio.Connection
        if address.kind == "unix":
            self._kind = redis.asyncio.UnixDomainSocketConnection
        self._idle: defaultdict[Node, list[Exchanger]] = defaultdict(list)
        #: Each exchanger's server, and the connection of redis-py's that it has taken over.
        self._all: dict[Exchanger, tuple[Node, Any]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def take(self, node: Node) -> Exchanger | None:
        """An idle exchanger, if there is any. Hand it to `give_back` or to `discard`."""
        while idle := self._idle[node]:
            if (exchanger := idle.pop()).is_open:
                return exchanger
            self.discard(exchanger)
        return None

    async def connect(self, node: Node) -> Exchanger:
        settings = connection_settings(self._address, node, CONNECT_TIMEOUT_S)
        connection = self._kind(**settings | {"socket_timeout": None})
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await connection.connect()
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        exchanger = Exchanger(connection._writer.transport)
        self._all[exchanger], self._loop = (node, connection), asyncio.get_running_loop()
        return exchanger

    def give_back(self, exchanger: Exchanger) -> None:
        if found := self._all.get(exchanger):
            self._idle[found[0]].append(exchanger)

    def discard(self, exchanger: Exchanger) -> None:
        exchanger.abort()
        if found := self._all.pop(exchanger, None):
            found[1]._close()

    def cut(self, node: Node) -> None:
        """Whoever waits for this server wakes with an error."""

        def abort() -> None:
            for exchanger, (its_node, _) in self._all.items():
                if its_node == node:
                    exchanger.abort()

        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                self._loop.call_soon_threadsafe(abort)

    async def close(self) -> None:
        self._idle.clear()
        for exchanger in list(self._all):
            self.discard(exchanger)
        await asyncio.sleep(0)  # The sockets are closed on the loop's next turn.
