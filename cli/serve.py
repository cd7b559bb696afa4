"""`batchline serve`: a worker that also looks after a coordinator, a gateway and a Redis."""

import contextlib
import functools
import logging
import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import click

from ..broker.connection.address import URL_FILE, URL_VARIABLE, Address
from ..broker.connection.embedded import EmbeddedRedis
from ..broker.fleet.membership import end_all_leases
from ..broker.fleet.registry import unregister, unregister_others
from ..broker.telemetry.statistics import reset_statistics
from ..processes.signals import Signals
from ..workers.callbacks.service import CallbackSettings, serving_callbacks
from ..workers.supervisor.fetching import open_initial
from ..workers.supervisor.service import Supervisor
from ..workers.supervisor.settings import WorkerSettings
from .child_role import EXIT_GRACE_S, ChildRole
from .options import connect

log = logging.getLogger(__name__)


def run_serve(
    address: Address | None,
    data_dir: Path,
    host: str,
    settings: WorkerSettings,
    gateway_flags: Mapping[str, object] | None,
    callbacks: CallbackSettings | None,
) -> None:
    """This process is the worker's supervisor. It starts Redis unless `address` names one, then
    the gateway unless `gateway_flags` is None, the coordinator, and the models' instances.
    """
    signals = Signals()
    signals.limit_drain(settings.drain_timeout_s)
    repository = open_initial(settings, give_up=lambda: signals.stopping)
    with contextlib.ExitStack() as stack:
        embedded = None
        if address is None:
            if os.environ.get(URL_VARIABLE):
                log.warning(
                    "starting a private Redis; to use $%s, give it as --redis", URL_VARIABLE
                )
            embedded = stack.enter_context(contextlib.closing(EmbeddedRedis(data_dir)))
            embedded.start(give_up=lambda: signals.stopping)
            address = embedded.address
        if signals.stopping:
            return
        broker = connect(address)
        if embedded:  # The data folder remembers earlier runs, and earlier repositories.
            end_all_leases(broker)
            unregister_others(broker, repository.models)
            reset_statistics(broker, repository.models)
        stack.enter_context(serving_callbacks(broker, callbacks))
        supervisor = stack.enter_context(Supervisor(broker, settings, signals))
        # The URL is written before the gateway starts, since a client that hears from the gateway
        # that the server is ready may read the file at once.
        url_file = stack.enter_context(contextlib.closing(_UrlFile(address.url)))

        children: dict[str, ChildRole] = {}
        for role, flags in _child_flags(address, host, settings, gateway_flags).items():
            children[role] = ChildRole(role, flags, settings.lease_s)
            stack.callback(children[role].close)
        if embedded:
            # Redis is restarted even during the drain: an init system may signal it along with us.
            supervisor.on_wake = functools.partial(_tend_redis, embedded, signals)
        supervisor.load(repository)
        if embedded:
            unregister(broker, supervisor.left_out)
        announced = _await_children(children, supervisor, signals)
        if not signals.stopping:
            url_file.forget_former()
            click.echo("\n".join([f"ready {address}", *announced]))

        while not signals.stopping:
            supervisor.tend(min(child.tend() for child in children.values()))
        _drain(children, supervisor, time.monotonic() + settings.drain_timeout_s)


def _tend_redis(embedded: EmbeddedRedis, signals: Signals) -> None:
    try:
        embedded.tend(give_up=lambda: signals.impatient)
    except OSError as error:  # Such as a lack of files or memory. The next wake tries again.
        log.error("the embedded Redis could not be started: %s", error)


def _child_flags(
    address: Address,
    host: str,
    settings: WorkerSettings,
    gateway_flags: Mapping[str, object] | None,
) -> dict[str, dict[str, object]]:
    """The flags of each role that runs as a child, in the order in which they start and drain."""
    shared = {
        "redis": address.url,
        "host": host,
        "lease": settings.lease_s,
        "drain_timeout": settings.drain_timeout_s,
    }
    # The coordinator inherits this environment, so blank the variables that are meant for the
    # gateway or the worker.
    unset = dict.fromkeys(("metrics_port", "callback_host", "callback_secret_file"), "")
    roles = {"gateway": gateway_flags, "coordinator": {"step_port": 0, **unset}}
    return {role: {**shared, **flags} for role, flags in roles.items() if flags is not None}


def _await_children(
    children: Mapping[str, ChildRole], supervisor: Supervisor, signals: Signals
) -> list[str]:
    """Waits until each is ready. Returns where they listen, as in `http 127.0.0.1:8000`."""
    announced = []
    for child in children.values():
        while not signals.stopping and (lines := child.announcement()) is None:
            supervisor.tend(0.01)
        if signals.stopping:
            break
        for line in lines or ():  # A gateway keeps the ports that it picked through a restart.
            child.flags[f"{line.split()[0]}_port"] = line.rpartition(":")[2]
            announced.append(line)
    return announced


def _drain(children: Mapping[str, ChildRole], supervisor: Supervisor, due_s: float) -> None:
    """The gateway, the coordinator, then the instances: each needs the next to finish its work."""
    for role, child in children.items():
        if role == "coordinator":  # The instances' own requests may call an ensemble.
            supervisor.close_intake(due_s)
        child.stop()
        supervisor.wait(child.has_ended, due_s + EXIT_GRACE_S)
    supervisor.drain(max(due_s, time.monotonic() + EXIT_GRACE_S))


class _UrlFile:
    """Owns `.batchline/url`, by which clients in this folder find the server."""

    def __init__(self, url: str) -> None:
        self._path, self._url = URL_FILE.resolve(), url
        #: What the file held, which `close` puts back. A start that fails must not hide another
        #: `serve` that runs in this folder.
        self._former: str | None = None
        with contextlib.suppress(OSError, ValueError):
            self._former = self._path.read_text()
        try:
            self._write(url)
        except OSError as error:
            log.warning("clients will need the URL, as %s cannot be written: %s", self._path, error)

    def forget_former(self) -> None:
        """The start has succeeded, so `close` is to remove the file."""
        self._former = None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._path.read_text() != self._url:  # Another `serve` has started here since.
                return
            if self._former is None:
                self._path.unlink()
                self._path.parent.rmdir()
            else:
                self._write(self._former)

    def _write(self, url: str) -> None:
        """Replaces the file at once, with one that only this user can read."""
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=self._path.parent, delete=False) as file:
            file.write(url)
        Path(file.name).replace(self._path)
