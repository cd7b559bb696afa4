"""`batchline worker`."""

import logging
from collections.abc import Sequence
from pathlib import Path

import click

from ..broker.address import Address
from ..broker.connection import Broker
from ..core.config import ModelConfig
from ..processes.logs import configure_logging
from ..processes.signals import Signals
from ..repository.loading import Repository, load_repository
from ..workers.supervisor import Supervisor

log = logging.getLogger(__name__)


def run_worker(
    repository: Path, address: Address, names: Sequence[str], lease_s: float, drain_timeout_s: float
) -> None:
    configure_logging("worker")
    signals = Signals()
    loaded, models = open_repository(repository, names)
    broker = Broker(address)
    broker.check_server()
    with Supervisor(broker, loaded, models, lease_s, signals) as supervisor:
        supervisor.load()
        if not signals.stopping:
            click.echo(f"ready {address}")
        while not signals.stopping:
            supervisor.tend()
        supervisor.drain(drain_timeout_s)


def open_repository(root: Path, names: Sequence[str]) -> tuple[Repository, list[ModelConfig]]:
    """The repository, and the models to run instances of: those named, or else all."""
    repository = load_repository(root)
    for warning in repository.warnings:
        log.warning("%s", warning)
    models = repository.select(names or repository.models)
    repository.check_files(models)
    return repository, models
