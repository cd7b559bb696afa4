"""`batchline serve`: a worker that also looks after a coordinator and, if need be, a Redis."""

import contextlib
import logging
import os
import select
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import click

from ..broker.address import URL_FILE, Address
from ..broker.connection import Broker
from ..broker.embedded import EmbeddedRedis
from ..broker.registry import unregister_others
from ..core.errors import ConfigError
from ..processes.children import Backoff, Child, describe_exit, kill, spawn_module
from ..processes.logs import configure_logging
from ..processes.scratch import private_directory
from ..processes.signals import Signals
from ..workers.supervisor import Supervisor
from .worker import open_repository

log = logging.getLogger(__name__)

#: How long a process may take to exit once its drain is over.
_EXIT_GRACE_S = 2.0


def run_serve(
    repository: Path,
    address: Address | None,
    data_dir: Path,
    host: str,
    lease_s: float,
    drain_timeout_s: float,
) -> None:
    configure_logging("serve")
    signals = Signals()
    loaded, models = open_repository(repository, ())
    with contextlib.ExitStack() as stack:
        embedded = None
        if address is None:
            embedded = stack.enter_context(contextlib.closing(EmbeddedRedis(data_dir)))
            embedded.start(give_up=lambda: signals.stopping)
            address = embedded.address
        if signals.stopping:
            return
        broker = Broker(address)
        broker.check_server()
        supervisor = stack.enter_context(Supervisor(broker, loaded, models, lease_s, signals))
        coordinator = _CoordinatorProcess(address, host, lease_s, drain_timeout_s)
        stack.callback(coordinator.close)

        supervisor.load()
        if embedded and not signals.stopping:  # The data folder remembers earlier repositories.
            unregister_others(broker, loaded.models)
        while not signals.stopping and not coordinator.is_ready():
            supervisor.tend(0.01)
        if not signals.stopping:
            stack.enter_context(_published(address))
            click.echo(f"ready {address}")
        while not signals.stopping:
            supervisor.tend(coordinator.tend())
            if embedded and embedded.process and (status := embedded.process.poll()) is not None:
                log.error("the embedded Redis %s; restarting it", describe_exit(status))
                embedded.start(give_up=lambda: signals.stopping)

        # The coordinator first: its requests need the instances in order to finish.
        due_s = time.monotonic() + drain_timeout_s + _EXIT_GRACE_S
        supervisor.close_intake()
        coordinator.process.terminate()
        while coordinator.process.poll() is None:
            if signals.impatient or time.monotonic() > due_s:
                break
            supervisor.tend(0.1)
        supervisor.drain(max(due_s - time.monotonic(), _EXIT_GRACE_S))


class _CoordinatorProcess:
    def __init__(self, address: Address, host: str, lease_s: float, drain_timeout_s: float) -> None:
        # In the environment, because a command line would show a password to every user.
        self._settings = {
            "BATCHLINE_REDIS": address.url,
            "BATCHLINE_HOST": host,
            "BATCHLINE_STEP_PORT": "0",
            "BATCHLINE_LEASE": str(lease_s),
            "BATCHLINE_DRAIN_TIMEOUT": str(drain_timeout_s),
        }
        self._backoff = Backoff()
        self._dead = False
        self.process = self._spawn()

    def is_ready(self) -> bool:
        """Whether it has printed its `ready`. Raises if it never will."""
        if (status := self.process.poll()) is not None:
            raise ConfigError(f"the coordinator {describe_exit(status)}")
        output = self.process.stdout
        return bool(output and select.select([output], [], [], 0)[0] and output.readline())

    def tend(self) -> float:
        """Restart it if it has died. Returns how long it can be left alone."""
        if (status := self.process.poll()) is not None and not self._dead:
            log.error("the coordinator %s; restarting it", describe_exit(status))
            self.close()
            self._backoff.died()
            self._dead = True
        if self._dead and not self._backoff.remaining_s:
            self.process, self._dead = self._spawn(), False
        return self._backoff.remaining_s if self._dead else 5.0

    def close(self) -> None:
        kill(self.process)
        if self.process.stdout:
            self.process.stdout.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _spawn(self) -> Child:
        # A folder of ours for its socket, which it cannot remove itself if it is killed.
        self._scratch = private_directory()
        settings = self._settings | {"TMPDIR": str(self._scratch)}
        return spawn_module("batchline", "coordinator", env=settings, stdout=subprocess.PIPE)


@contextlib.contextmanager
def _published(address: Address) -> Iterator[None]:
    """Lets clients in this folder find the server without being told its URL."""
    path = URL_FILE.resolve()
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(address.url)
    except OSError as error:
        log.warning("clients will need the URL, because %s cannot be written: %s", path, error)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if path.read_text() == address.url:  # Another `serve` may have started here since.
                path.unlink()
                path.parent.rmdir()
