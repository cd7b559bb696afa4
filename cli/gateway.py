"""`batchline gateway`."""

import click
import uvloop

from ..broker.connection.address import Address
from ..gateway.server import Gateway, Settings
from ..monitoring.otel import start_exporting
from ..processes.memory import settle_heap
from ..processes.open_files import raise_file_limit
from ..processes.signals import Signals
from .options import connect


def run_gateway(address: Address, settings: Settings) -> None:
    raise_file_limit()
    signals = Signals()
    signals.limit_drain(settings.drain_timeout_s)
    broker = connect(address)
    start_exporting(broker)

    def on_ready(listening: dict[str, str]) -> None:
        settle_heap()
        lines = [f"{protocol} {place}" for protocol, place in listening.items()]
        click.echo("\n".join([f"ready {address}", *lines]))

    async def run() -> None:
        await Gateway(broker, settings, signals).run(on_ready)

    uvloop.run(run())
