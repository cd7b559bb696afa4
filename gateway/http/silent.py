"""Closes the HTTP connections that never send anything."""

import asyncio
from collections.abc import Callable
from typing import cast

from ...processes.open_files import MAX_SILENCE_S


class SilentConnection(asyncio.Protocol):
    """Holds a connection until its first bytes, and then gives it to a protocol from `successor`.

    Meanwhile its transport is in `silent`, so that a gateway that is stopping can close it.
    """

    def __init__(
        self, successor: Callable[[], asyncio.Protocol], silent: set[asyncio.Transport]
    ) -> None:
        self._successor, self._silent = successor, silent

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._silent.add(self._transport)
        self._timer = asyncio.get_running_loop().call_later(MAX_SILENCE_S, self._transport.abort)

    def data_received(self, data: bytes) -> None:
        self.connection_lost(None)
        hand_over(self._transport, self._successor(), data)

    def connection_lost(self, error: Exception | None) -> None:
        self._silent.discard(self._transport)
        self._timer.cancel()


def hand_over(transport: asyncio.Transport, protocol: asyncio.Protocol, unread: bytes) -> None:
    """Give a connection to another protocol, with the bytes that have come so far."""
    transport.set_protocol(protocol)
    protocol.connection_made(transport)
    protocol.data_received(unread)
