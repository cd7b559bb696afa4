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
        # Before the gateway starts: whoever hears from it that we are ready will read the file.
        url_file = stack.enter_context(contextlib.closing(_UrlFile(address.url)))

        shared = {
            "redis": address.url,
            "host": host,
            "lease": settings.lease_s,
            "drain_timeout": settings.drain_timeout_s,
        }
        # An empty value hides a variable that is meant for another of this command's roles.
        unset = dict.fromkeys(("metrics_port", "callback_host", "callback_secret_file"), "")
        children, coordinator_flags = {}, {"step_port": 0, **unset}
        for role, flags in {"gateway": gateway_flags, "coordinator": coordinator_flags}.items():
            if flags is not None:
                children[role] = ChildRole(role, {**shared, **flags}, settings.lease_s)
                stack.callback(children[role].close)
        if embedded:  # In the drain too: an init system may have signalled Redis along with us.
            supervisor.chore = functools.partial(embedded.tend, lambda: signals.impatient)
        supervisor.load(repository)
        if embedded:
            unregister(broker, supervisor.left_out)
        announced = _await_children(children, supervisor, signals)
        if not signals.stopping:
            url_file.former = None
            click.echo("\n".join([f"ready {address}", *announced]))

        while not signals.stopping:
            supervisor.tend(min(child.tend() for child in children.values()))
        _drain(children, supervisor, time.monotonic() + settings.drain_timeout_s)


def _await_children(
    children: Mapping[str, ChildRole], supervisor: Supervisor, signals: Signals
) -> list[str]:
    """Returns where the gateway listens, as lines such as `http 127.0.0.1:8000`."""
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
    """From the outside in, since each role's requests need the next role in order to finish."""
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
        #: What the file held, which `close` puts back unless this is cleared. A start that fails
        #: must not hide another `serve` that runs in this folder.
        self.former: str | None = None
        with contextlib.suppress(OSError, ValueError):
            self.former = self._path.read_text()
        try:
            self._write(url)
        except OSError as error:
            log.warning("clients will need the URL, as %s cannot be written: %s", self._path, error)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._path.read_text() != self._url:  # Another `serve` has started here since.
                return
            if self.former is None:
                self._path.unlink()
                self._path.parent.rmdir()
            else:
                self._write(self.former)

    def _write(self, url: str) -> None:
        """A client never sees a part of the URL, and no other user sees any."""
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=self._path.parent, delete=False) as file:
            file.write(url)
        Path(file.name).replace(self._path)
