"""The commands that look inside a running fleet, and their flags."""

from typing import Any

import click

from ..broker.connection.address import Address
from .dead_letters import dead_letters
from .options import flag, redis_flag, request_arguments


@click.command()
@redis_flag("Defaults to a `serve` in this folder.")
@flag("--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@flag("--json", "as_json", is_flag=True, help="Print a line of JSON for each reading.")
@flag(
    "--interval",
    "interval_s",
    metavar="SECONDS",
    type=click.FloatRange(0.05, 3600),
    default=1.0,
    help="The time over which rates are measured.",
)
def status(address: Address | None, **flags: Any) -> None:
    """Show each model's instances, backlog, rate, batch fill and latency."""
    from .status import run_status

    run_status(address or Address.find(None), **flags)


@click.command()
@request_arguments
@flag("--json", "as_json", is_flag=True, help="Print the spans as JSON.")
@flag(
    "--save-tensors",
    "tensor_file",
    metavar="FILE",
    is_flag=False,
    flag_value="tensors.npz",
    help="Keep every step's inputs and outputs in this .npz file, or in tensors.npz.",
)
def trace(address: Address | None, **arguments: Any) -> None:
    """Send one request to MODEL, and draw where its time went. Inputs are as for `infer`."""
    from .trace import run_trace

    run_trace(address or Address.find(None), **arguments)


INSPECTION = (status, trace, dead_letters)
