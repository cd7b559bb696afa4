"""Pools of connections by server: one for threads, and one for asyncio.

After a failover, `Topology`'s thread calls `cut`, which breaks the connections to the old master.
"""

import asyncio
import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import redis
import redis.asyncio

from ..lua import Command
from .address import Address, Node
from .resp import (
    CONNECT_TIMEOUT_S,
    AsyncConnection,
    BlockingConnection,
    hiding_password,
    new_connection,
)


class ConnectionPool:
    """Owns a `RedisClient`'s connections, and keeps the idle ones by server."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._idle: defaultdict[Node, list[BlockingConnection]] = defaultdict(list)
        self._all: weakref.WeakSet[BlockingConnection] = weakref.WeakSet()
        self._lock = threading.Lock()

    def make(self, locate: Callable[[], Node]) -> BlockingConnection:
        """A new connection, which `cut` can reach. It connects when it is first used."""
        connection = BlockingConnection(self._address, locate)
        with self._lock:
            self._all.add(connection)
        return connection

    def call(self, node: Node, command: Command) -> Any:
        """Send a command to this very server, and return its reply."""
        return self.receive(self.send(node, command))

    def call_back_to_back(self, node: Node, first: Command, second: Command) -> Any:
        """As `BlockingConnection.call_back_to_back`, on this very server."""
        connection = self._take(node)
        try:
            return connection.call_back_to_back(first, second)
        finally:
            self._idle[node].append(connection)

    def send(self, node: Node, command: Command) -> BlockingConnection:
        """The connection on which the reply will come. It must be given to `receive`."""
        connection = self._take(node)
        connection.send(command)
        return connection

    def receive(self, connection: BlockingConnection) -> Any:
        try:
            return connection.read()
        except redis.ReadOnlyError:
            # The server's name may lead to the new master by now, for the idle connections too.
            connection.disconnect()
            self._close_idle(connection.node)
            raise
        finally:
            self._idle[connection.node].append(connection)

    def cut(self, node: Node) -> None:
        """Break each connection to this server, so that whoever waits on one gets an error."""
        with self._lock:
            for connection in self._all:
                if connection.node == node:
                    connection.cut()
        self._close_idle(node)

    def close(self) -> None:
        for node in list(self._idle):
            self._close_idle(node)

    def _take(self, node: Node) -> BlockingConnection:
        try:
            connection = self._idle[node].pop()
        except IndexError:
            connection = self.make(lambda: node)
        if connection.can_read():  # The server has hung up.
            connection.disconnect()
        return connection

    def _close_idle(self, node: Node) -> None:
        # Another thread may take a connection at any time, so pop until that fails.
        with contextlib.suppress(IndexError):
            while True:
                self._idle[node].pop().disconnect()


class AsyncConnectionPool:
    """Owns an `AsyncRedisClient`'s connections, and keeps the idle ones by server."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._idle: defaultdict[Node, list[AsyncConnection]] = defaultdict(list)
        self._all: dict[AsyncConnection, Node] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    async def exchange(self, node: Node, commands: Sequence[Command]) -> list[Any]:
        self._check_loop()
        connection = self._take(node) or await self._connect(node)
        try:
            replies = await connection.exchange(commands)
        except BaseException as error:
            self._discard(connection)  # Replies may be left unread.
            if isinstance(error, redis.ReadOnlyError):  # As in `ConnectionPool.receive`.
                for idle in self._idle.pop(node, ()):
                    self._discard(idle)
            raise
        self._idle[node].append(connection)
        return replies

    def cut(self, node: Node) -> None:
        """As `ConnectionPool.cut`. Any thread may call it: the work is done on the event loop."""

        def abort() -> None:
            for connection, its_node in self._all.items():
                if its_node == node:
                    connection.abort()

        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                self._loop.call_soon_threadsafe(abort)

    async def close(self) -> None:
        if self._all:
            self._check_loop()
        self._idle.clear()
        for connection in list(self._all):
            self._discard(connection)
        await asyncio.sleep(0)  # The sockets are closed on the loop's next turn.

    def _check_loop(self) -> None:
        if self._loop not in (None, asyncio.get_running_loop()):
            raise RuntimeError(
                "an AsyncClient works only on the event loop that first used it; "
                "make one in each asyncio.run, or use a Client"
            )

    def _take(self, node: Node) -> AsyncConnection | None:
        while idle := self._idle[node]:
            if (connection := idle.pop()).is_open:
                return connection
            self._discard(connection)
        return None

    async def _connect(self, node: Node) -> AsyncConnection:
        redis_py = new_connection(redis.asyncio, self._address, node, None)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                with hiding_password():
                    await redis_py.connect()
        except BaseException:
            await redis_py.disconnect(nowait=True)
            raise
        connection = AsyncConnection(redis_py)
        self._all[connection] = node
        self._loop = asyncio.get_running_loop()
        return connection

    def _discard(self, connection: AsyncConnection) -> None:
        connection.abort()
        self._all.pop(connection, None)
