"""Opens a gateway's ports, for one process or for several that share them."""

import contextlib
import errno
import socket
from functools import partial
from typing import Any, TypeAlias

from ..core.errors import ConfigError

#: One process's listening sockets, by protocol. A host's name may stand for several addresses.
Listeners: TypeAlias = dict[str, list[socket.socket]]

BACKLOG = 4096
#: `TCP_USER_TIMEOUT`: how long a client may leave a full socket unread before it is dropped.
UNREAD_S = 600.0


def open_ports(addresses: dict[str, tuple[str, int]], processes: int = 1) -> list[Listeners]:
    """Each process's sockets, among which Linux spreads new connections. Raises `ConfigError`.

    Only the first has the metrics port, because only one process serves the fleet's counters. The
    parent keeps all the sockets, so a connection that comes while a process restarts waits for it.
    """
    shares: list[Listeners] = [{} for _ in range(processes)]
    for protocol, (host, port) in addresses.items():
        sharers = shares[:1] if protocol == "metrics" else shares
        try:
            for sockets in _bind_name(host, port, len(sharers)):
                for share, listener in zip(sharers, sockets, strict=True):
                    share.setdefault(protocol, []).append(listener)
        except (OSError, UnicodeError) as error:
            # `socket.create_server` appends " (while attempting to bind on address ...)".
            reason = str(getattr(error, "strerror", None) or error).partition(" (while ")[0]
            is_taken = getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES)
            flag = f"--{protocol}-port" if is_taken else "--host"
            raise ConfigError(
                f"cannot listen on {_host_and_port(host, port)}: {reason}; choose another {flag}"
            ) from None
    return shares


def places(addresses: dict[str, tuple[str, int]], listeners: Listeners) -> dict[str, str]:
    """Each protocol's `host:port`."""
    return {
        name: _host_and_port(addresses[name][0], each[0].getsockname()[1])
        for name, each in listeners.items()
    }


def _host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _bind_name(host: str, port: int, count: int) -> list[list[socket.socket]]:
    """`count` sockets for each of the name's addresses that this machine has, all on one port."""
    found = socket.getaddrinfo(host or None, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    bound, unavailable = [], []
    for family, address in dict.fromkeys((each[0], each[4]) for each in found):
        try:
            bound.append(_bind(family, (address[0], port, *address[2:]), count, host == "::"))
            port = bound[0][0].getsockname()[1]  # If it was 0, the others take the one picked.
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
            unavailable.append(error)
    if not bound:
        raise unavailable[0]
    return bound


def _bind(
    family: int, address: tuple[Any, ...], count: int, also_ipv4: bool
) -> list[socket.socket]:
    dual = also_ipv4 and socket.has_dualstack_ipv6()
    listen = partial(socket.create_server, family=family, backlog=BACKLOG, dualstack_ipv6=dual)
    # Bind without SO_REUSEPORT first. With it, we could join another gateway's port unnoticed.
    sockets = [listen(address)]
    if count > 1:
        with sockets[0] as probe:
            address = probe.getsockname()
        sockets = [listen(address, reuse_port=True) for _ in range(count)]
    for listener in sockets:  # Its connections inherit these options.
        # A peer that vanishes must not hold its requests for ever.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        with contextlib.suppress(AttributeError):  # Only Linux has it.
            option = socket.TCP_USER_TIMEOUT
            listener.setsockopt(socket.IPPROTO_TCP, option, round(UNREAD_S * 1000))
    return sockets
