"""`batchline worker`."""

import contextlib
import time

import click

from ..broker.connection.address import Address
from ..broker.connection.client import RedisClient
from ..monitoring.otel import start_exporting
from ..monitoring.port import open_metrics_port
from ..processes.signals import Signals
from ..workers.callbacks.service import CallbackSettings, serving_callbacks
from ..workers.supervisor.fetching import open_initial
from ..workers.supervisor.service import Supervisor
from ..workers.supervisor.settings import WorkerSettings


def run_worker(
    address: Address,
    host: str,
    port: int | None,
    settings: WorkerSettings,
    callbacks: CallbackSettings | None,
) -> None:
    signals = Signals()
    signals.limit_drain(settings.drain_timeout_s)
    broker = RedisClient(address)
    supervisor = None

    def is_ready() -> bool:
        return supervisor is not None and supervisor.is_serving

    with contextlib.ExitStack() as stack:
        # First, so that the worker is live while it downloads models and completes configurations.
        listening = stack.enter_context(open_metrics_port(broker, host, port, is_ready))
        repository = open_initial(settings, give_up=lambda: signals.stopping)
        broker.check_server()
        start_exporting(broker)
        stack.enter_context(serving_callbacks(broker, callbacks))
        supervisor = stack.enter_context(Supervisor(broker, settings, signals))
        supervisor.load(repository)
        if not signals.stopping:
            click.echo("\n".join([f"ready {address}", *listening]))
        while not signals.stopping:
            supervisor.tend()
        due_s = time.monotonic() + settings.drain_timeout_s
        supervisor.close_intake(due_s)
        supervisor.drain(due_s)
