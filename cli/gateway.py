"""`batchline gateway`: one process that serves, or one that looks after several that do."""

import contextlib
import json
import os
import select
import shutil
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import click
import uvloop

from ..broker.connection.address import Address
from ..broker.connection.client import RedisClient
from ..gateway.listening import Listeners, open_ports, places
from ..gateway.server import Gateway, Settings
from ..monitoring.otel import start_exporting
from ..processes.memory import settle_heap
from ..processes.open_files import raise_file_limit
from ..processes.scratch import private_directory
from ..processes.signals import Signals
from .child_role import EXIT_GRACE_S, ChildRole
from .options import PROTOCOLS, connect

#: The environment variable in which a child gets its `_Share`, as JSON. Only a child has it.
_SHARE_VARIABLE = "_BATCHLINE_GATEWAY_SHARE"
#: A child that a signal has stopped for this long is replaced, since connections wait for it.
_STOPPED_S = 10.0


class _Share(NamedTuple):
    """What one of a gateway's processes is given to serve with."""

    listeners: Listeners
    #: Where all of the processes keep their clients' shared memory regions, if those are allowed.
    regions_folder: Path | None

    @classmethod
    def inherited(cls, text: str) -> Self:
        descriptors, folder = json.loads(text)
        listeners = {
            name: [socket.socket(fileno=n) for n in ns] for name, ns in descriptors.items()
        }
        return cls(listeners, folder and Path(folder))

    def spawn(self, flags: Mapping[str, object]) -> ChildRole:
        descriptors = {name: [s.fileno() for s in each] for name, each in self.listeners.items()}
        env = {_SHARE_VARIABLE: json.dumps([descriptors, self.regions_folder], default=str)}
        passed = [listener.fileno() for listener in self.sockets]
        return ChildRole("gateway", flags, _STOPPED_S, env=env, pass_fds=passed)

    @property
    def sockets(self) -> list[socket.socket]:
        return [listener for each in self.listeners.values() for listener in each]


def run_gateway(address: Address, settings: Settings, flags: Mapping[str, Any]) -> None:
    raise_file_limit()
    signals = Signals()
    signals.limit_drain(settings.drain_timeout_s)
    broker = connect(address)
    if inherited := os.environ.pop(_SHARE_VARIABLE, None):
        _serve(broker, settings, _Share.inherited(inherited), signals, "ready")
        return

    settings.access.tls_context()  # So a bad certificate is told once, not by each process.
    addresses = {
        protocol: (flags[f"{protocol}_address"] or flags["host"], flags[f"{protocol}_port"])
        for protocol in PROTOCOLS
        if flags[f"allow_{protocol}"]
    }
    listeners = open_ports(addresses, flags["processes"])
    lines = [f"{name} {place}" for name, place in places(addresses, listeners[0]).items()]
    announcement = "\n".join([f"ready {address}", *lines])
    with contextlib.ExitStack() as stack:
        if folder := private_directory() if flags["allow_client_shm"] else None:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        shares = [_Share(each, folder) for each in listeners]
        if len(shares) == 1:
            _serve(broker, settings, shares[0], signals, announcement)
            return
        broker.close()
        flags = {**flags, "redis": address.url, "drain_timeout": settings.drain_timeout_s}
        children = [stack.enter_context(contextlib.closing(s.spawn(flags))) for s in shares]
        _tend(children, signals, announcement)
        for listener in (listener for share in shares for listener in share.sockets):
            listener.close()  # Or connections would wait in it for a child that has gone.
        _drain(children, signals, time.monotonic() + settings.drain_timeout_s + EXIT_GRACE_S)


def _serve(
    broker: RedisClient, settings: Settings, share: _Share, signals: Signals, announcement: str
) -> None:
    start_exporting(broker)

    def on_ready() -> None:
        settle_heap()
        click.echo(announcement)

    async def run() -> None:
        gateway = Gateway(broker, settings, share.regions_folder, signals)
        await gateway.run(share.listeners, on_ready)

    uvloop.run(run())


def _tend(children: Sequence[ChildRole], signals: Signals, announcement: str) -> None:
    """Prints `announcement` once all are ready, then restarts any that dies until a signal."""
    for child in children:
        while not signals.stopping and child.announcement() is None:
            _pause(signals, 0.01)
    if not signals.stopping:
        click.echo(announcement)
    while not signals.stopping:
        _pause(signals, min(child.tend() for child in children))


def _drain(children: Sequence[ChildRole], signals: Signals, due_s: float) -> None:
    for child in children:
        child.stop()
    while not signals.impatient and (left_s := due_s - time.monotonic()) > 0:
        if not (children := [child for child in children if not child.has_ended()]):
            return
        _pause(signals, min(left_s, 1.0))  # No signal says that a child has been stopped too long.


def _pause(signals: Signals, seconds: float) -> None:
    """Sleeps for this long, or until a signal comes or a child exits."""
    select.select([signals], [], [], seconds)
    signals.clear()
