"""`batchline coordinator`."""

import contextlib

import click

from ..broker.connection.address import Address
from ..coordinator.service import Coordinator
from ..monitoring.otel import start_exporting
from ..monitoring.port import open_metrics_port
from ..processes.memory import settle_heap
from ..processes.open_files import raise_file_limit
from ..processes.signals import Signals
from ..transport.hub import Hub
from ..workers.callbacks.service import CallbackSettings, serving_callbacks
from .options import connect


def run_coordinator(
    address: Address,
    host: str,
    port: int,
    advertise: str | None,
    metrics_port: int | None,
    lease_s: float,
    drain_timeout_s: float,
    callbacks: CallbackSettings | None,
) -> None:
    raise_file_limit()
    signals = Signals()
    signals.limit_drain(drain_timeout_s)
    broker = connect(address)
    start_exporting(broker)
    with (
        # Unlike a worker, a coordinator with no callback hosts does not announce an empty list,
        # since it may outlive the workers that have some.
        serving_callbacks(broker, callbacks) if callbacks else contextlib.nullcontext(),
        contextlib.closing(Hub(host, port, advertise, lease_s)) as hub,
        open_metrics_port(broker, host, metrics_port, lambda: not signals.stopping) as listening,
    ):
        settle_heap()
        coordinator = Coordinator(broker, hub, lease_s, signals)
        ready = "\n".join([f"ready {address}", *listening])
        coordinator.run(drain_timeout_s, on_ready=lambda: click.echo(ready))
