"""`batchline worker`."""

import time

import click

from ..broker.address import Address
from ..broker.connection import Broker
from ..processes.logs import configure_logging
from ..processes.signals import Signals
from ..workers.supervisor import Supervisor, WorkerSettings


def run_worker(address: Address, settings: WorkerSettings) -> None:
    configure_logging("worker")
    signals = Signals()
    repository = settings.open_repository(give_up=lambda: signals.stopping)
    broker = Broker(address)
    broker.check_server()
    with Supervisor(broker, settings, signals) as supervisor:
        supervisor.load(repository)
        if not signals.stopping:
            click.echo(f"ready {address}")
        while not signals.stopping:
            supervisor.tend()
        due_s = time.monotonic() + settings.drain_timeout_s
        supervisor.close_intake(due_s)
        supervisor.drain(due_s)
