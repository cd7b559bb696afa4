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
from .topology import connection_settings

CONNECT_TIMEOUT_S = 5.0
#: For any reply. Blocking reads stay well below it.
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


class Pool:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._kind: Any = _Unix if address.kind == "unix" else _Tls if address.tls else _Tcp
        self._idle: defaultdict[Node, list[Any]] = defaultdict(list)
        self._all: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.Lock()

    def make(self, locate: Callable[[], Node]) -> Any:
        address = self._address
        connection = self._kind(**connection_settings(address, address.nodes[0], CONNECT_TIMEOUT_S))
        connection.locate = locate
        with self._lock:
            self._all.add(connection)
        return connection

    def take(self, node: Node) -> Any:
        while True:
            try:
                connection = self._idle[node].pop()
            except IndexError:
                return self.make(lambda: node)
            with contextlib.suppress(redis.ConnectionError):
                if not connection.can_read():  # Or else the server has hung up.
                    return connection
            connection.disconnect()

    def give_back(self, connection: Any) -> None:
        if connection.is_connected:
            self._idle[connection.node].append(connection)

    def cut(self, node: Node) -> None:
        """Whoever waits for this server wakes with an error."""
        with self._lock:
            sockets = [each._get_socket() for each in self._all if each.node == node]
        for connected in filter(None, sockets):
            with contextlib.suppress(OSError):
                # Its own thread closes it. A TLS socket's `shutdown` is not safe from here.
                socket.socket.shutdown(connected, socket.SHUT_RDWR)
        self._close_idle(node)

    def close(self) -> None:
        for node in list(self._idle):
            self._close_idle(node)

    def _close_idle(self, node: Node) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle[node].pop().disconnect()


class AsyncPool:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._kind: Any = redis.asyncio.SSLConnection if address.tls else redis.asyncio.Connection
        if address.kind == "unix":
            self._kind = redis.asyncio.UnixDomainSocketConnection
        self._idle: defaultdict[Node, list[Any]] = defaultdict(list)
        self._all: dict[Any, Node] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    async def take(self, node: Node) -> Any:
        """It connects when it is first used. Hand it to `give_back` or to `discard`."""
        while idle := self._idle[node]:
            connection = idle.pop()
            with contextlib.suppress(redis.ConnectionError):
                if not await connection.can_read():  # Or else the server has hung up.
                    return connection
            await self.discard(connection)
        settings = connection_settings(self._address, node, CONNECT_TIMEOUT_S)
        # redis-py's own time-out costs a task for each write.
        connection = self._kind(**settings | {"socket_timeout": None})
        self._all[connection], self._loop = node, asyncio.get_running_loop()
        return connection

    def give_back(self, connection: Any) -> None:
        if node := self._all.get(connection):
            self._idle[node].append(connection)

    async def discard(self, connection: Any) -> None:
        self._all.pop(connection, None)
        await connection.disconnect(nowait=True)

    def cut(self, node: Node) -> None:
        """Whoever waits for this server wakes with an error."""

        def abort() -> None:
            for connection, its_node in self._all.items():
                if its_node == node and connection._writer is not None:
                    connection._writer.transport.abort()

        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                self._loop.call_soon_threadsafe(abort)

    async def close(self) -> None:
        connections, self._all = self._all, {}
        self._idle.clear()
        for connection in connections:
            with contextlib.suppress(redis.RedisError):
                await connection.disconnect()
