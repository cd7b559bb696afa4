"""`batchline worker`."""

import time

import click

from ..broker.connection.address import Address
from ..monitoring.otel import start_exporting
from ..monitoring.port import open_metrics_port
from ..processes.signals import Signals
from ..workers.callbacks.service import CallbackSettings, serving_callbacks
from ..workers.supervisor.fetching import open_initial
from ..workers.supervisor.service import Supervisor
from ..workers.supervisor.settings import WorkerSettings
from .options import connect


def run_worker(
    address: Address,
    host: str,
    port: int | None,
    settings: WorkerSettings,
    callbacks: CallbackSettings | None,
) -> None:
    signals = Signals()
    signals.limit_drain(settings.drain_timeout_s)
    repository = open_initial(settings, give_up=lambda: signals.stopping)
    broker = connect(address)
    start_exporting(broker)
    with (
        serving_callbacks(broker, callbacks),
        Supervisor(broker, settings, signals) as supervisor,
        open_metrics_port(broker, host, port, lambda: supervisor.is_serving) as listening,
    ):
        supervisor.load(repository)
        if not signals.stopping:
            click.echo("\n".join([f"ready {address}", *listening]))
        while not signals.stopping:
            supervisor.tend()
        due_s = time.monotonic() + settings.drain_timeout_s
        supervisor.close_intake(due_s)
        supervisor.drain(due_s)
