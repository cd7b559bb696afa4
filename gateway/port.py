"""Limits, times out, flushes and drains the connections of one port, whatever its protocol."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, Protocol

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 20_000
#: How often connections are checked for timeouts.
_TICK_S = 0.5


class PortConnection(Protocol):
    """What a port needs of a connection. Each adds itself, and removes itself when it is lost."""

    #: Seconds until `time_out` is called. The port counts it down, and the connection resets it.
    patience_s: float

    def time_out(self) -> None: ...

    def flush(self) -> None:
        """Write the buffered output to the socket."""

    def turn_away(self) -> None:
        """Refuse the client, because the port has too many connections."""

    def wind_down(self) -> None:
        """The gateway is stopping: answer the requests that have begun, and close."""


class Port:
    """Owns one port's connections, and the one timer that serves them all.

    It is the protocol factory for any number of listening sockets.
    """

    def __init__(self, connect: Callable[["Port"], Any]) -> None:
        self._connect = connect
        self.loop = asyncio.get_running_loop()
        self._connections: set[PortConnection] = set()
        self._unflushed: list[PortConnection] = []
        self._timer: asyncio.TimerHandle | None = None
        self._is_draining = False
        self._emptied = asyncio.Event()

    def __call__(self) -> Any:
        return self._connect(self)

    def add(self, connection: PortConnection) -> None:
        self._connections.add(connection)
        self._timer = self._timer or self.loop.call_later(_TICK_S, self._tick)
        if self._is_draining:
            connection.wind_down()
        elif len(self._connections) > MAX_CONNECTIONS:
            connection.turn_away()

    def remove(self, connection: PortConnection) -> None:
        self._connections.discard(connection)
        if self._is_draining and not self._connections:
            self._emptied.set()

    def flush_soon(self, connection: PortConnection) -> None:
        """Flush the connection in the event loop's next turn.

        All of a cohort's answers are thus encoded before any is written. That is quicker than
        alternating between encoding an answer and writing it, which wakes its client.
        """
        if not self._unflushed:
            self.loop.call_soon(self._flush)
        self._unflushed.append(connection)

    async def drain(self) -> None:
        """Close each connection once the requests that it has begun are answered."""
        self._is_draining = True
        for connection in list(self._connections):
            connection.wind_down()
        if self._connections:
            await self._emptied.wait()

    def _flush(self) -> None:
        connections, self._unflushed = self._unflushed, []
        for connection in connections:
            try:
                connection.flush()
            except Exception:  # The other connections' answers must still go out.
                log.exception("a connection could not be written to")

    def _tick(self) -> None:
        """Count timeouts down by ticks, not by a clock, so our own stalls time no client out."""
        self._timer = self.loop.call_later(_TICK_S, self._tick) if self._connections else None
        for connection in list(self._connections):
            connection.patience_s -= _TICK_S
            if connection.patience_s < 0:
                connection.time_out()
