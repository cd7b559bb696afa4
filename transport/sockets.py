"""What both ends of a link have in common, and waiting for sockets of any kind."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import zmq

Socket: TypeAlias = "zmq.Socket[bytes]"
Pollable: TypeAlias = "Socket | int"

_POLLIN, _NOBLOCK = int(zmq.POLLIN), int(zmq.NOBLOCK)  # The enums are slow to use.


def open_socket(context: "zmq.Context[Socket]", kind: int, silence_s: float = 60.0) -> Socket:
    """A TCP connection ends once its peer has acknowledged no byte for `silence_s`."""
    socket = context.socket(kind)
    socket.linger = 0
    # Credit bounds what is in flight. A high-water mark could only drop messages or block.
    socket.sndhwm = socket.rcvhwm = 0
    # Heartbeats give an idle link bytes to acknowledge, and TCP judges whether they are. ZeroMQ's
    # own timeout counts only whole messages, so it would cut off one that is slow to cross.
    socket.heartbeat_ivl = min(5_000, round(silence_s * 1000 / 4))
    socket.heartbeat_timeout = 0
    socket.tcp_maxrt = round(silence_s * 1000)
    return socket


def arrivals(socket: Socket) -> Iterator[bytes]:
    """The first frame of each message that has come. Call it only once a poll has found the
    socket readable: a read that finds nothing raises an exception, which is slow.
    """
    try:
        first = socket.recv(_NOBLOCK)
    except zmq.Again:
        return
    yield first
    while zmq.zmq_poll([(socket, _POLLIN)], 0):
        yield socket.recv()


class Poller:
    """Waits for these sockets and file descriptors."""

    def __init__(self, sources: Iterable[Pollable]) -> None:
        self._items = [(source, _POLLIN) for source in sources]

    def wait(self, timeout_s: float, *also: int | None) -> dict[Any, int]:
        """The sources that can be read, as keys. It may return none before the timeout is over.
        `also` are more file descriptors to wait for, in this call only.
        """
        items = self._items
        for descriptor in also:
            if descriptor is not None:
                items = [*items, (descriptor, _POLLIN)]
        if timeout_s <= 0:
            return dict(zmq.zmq_poll(items, 0))
        ready = zmq.zmq_poll(items, int(timeout_s * 1000))
        if not ready and timeout_s < 0.001:
            time.sleep(timeout_s)  # ZeroMQ counts in milliseconds, and queue delays are often less.
            ready = zmq.zmq_poll(items, 0)
        return dict(ready)
