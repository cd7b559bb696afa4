"""The command line. Each command imports what it needs when it runs, to start quickly."""

import gc
import io
import logging
import sys
from pathlib import Path
from typing import IO, Any

import click

from ..broker.connection.address import Address
from ..broker.connection.client import RedisError
from ..core.errors import BatchlineError, ConfigError
from ..processes import logs
from .dead_letters import dead_letters
from .jobs.commands import jobs
from .options import (
    backend_directory_flag,
    client_redis_flag,
    connect,
    flag,
    interval_flag,
    repository_arguments,
    request_flags,
    together,
)
from .roles import ROLES
from .run import run

_request_arguments = together(
    click.argument("model"),
    click.argument("inputs", nargs=-1, metavar="NAME=VALUE..."),
    client_redis_flag,
    request_flags,
    flag("--timeout", metavar="SECONDS", type=float, default=60.0, help="The request's deadline."),
)


class _Failure(click.ClickException):
    """An error that ends a command. With JSON logs, it is printed as a log record."""

    def show(self, file: IO[Any] | None = None) -> None:
        if logs.is_json():
            logging.getLogger("batchline").error("%s", self.message)
        else:
            super().show(file)


class _Commands(click.Group):
    """Turns the errors that a user can expect into a message and status 1, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            raise _Failure(str(error)) from None
        except (BatchlineError, RedisError) as error:
            raise _Failure(f"{type(error).__name__}: {error}") from None


@click.group(
    cls=_Commands,
    commands=(*ROLES, run, jobs, dead_letters),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="batchline")
def main() -> None:
    """Serve models and Triton ensembles from a Redis queue."""
    gc.freeze()  # What the imports made need not be visited again, not even at exit.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal's encoding may lack some text.
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
def init(directory: Path) -> None:
    """Write a starter model repository into DIRECTORY."""
    from .init import write_starter

    click.echo(write_starter(directory))


@main.command()
@repository_arguments(required=True)
@flag("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@flag("--graph", is_flag=True, help="Print the ensembles as a Mermaid flowchart, in place of it.")
@backend_directory_flag
def check(roots: tuple[Path | str, ...], as_json: bool, graph: bool) -> None:
    """Say whether each model in REPOSITORY can be served, and why not. No model is loaded.

    Exits with status 1 if any has a fault.
    """
    from .check import run_check, run_graph

    if graph and as_json:
        raise click.UsageError("give --graph or --json, not both")
    if graph:
        run_graph(roots)
    elif not run_check(roots, as_json=as_json):
        raise SystemExit(1)


@main.command()
@_request_arguments
def infer(model: str, inputs: tuple[str, ...], address: Address | None, **options: Any) -> None:
    """Send one request to MODEL, and print each response as a line of JSON.

    A VALUE is JSON, or plain text for a BYTES input, or @FILE: a .npy file is an array and any
    other is one BYTES element. A value with no batch dimension is sent as one row.

    \b
        batchline infer classify 'SCORES=[[1, 2, 3], [9, 0, 1]]'
        batchline infer embed TEXT='a cat'
    """
    from .infer import run_infer

    for line in run_infer(connect(address), model, inputs, options):
        click.echo(line)


@main.command()
@client_redis_flag
@flag("--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@flag("--json", "as_json", is_flag=True, help="Print a line of JSON for each reading.")
@interval_flag("The time over which rates are measured.")
def status(address: Address | None, **flags: Any) -> None:
    """Show each model's instances, backlog, rate, batch fill and latency."""
    from .status import run_status

    run_status(connect(address), **flags)


@main.command()
@click.argument("model")
@click.argument("ids", nargs=-1, metavar="[ID]...")
@client_redis_flag
@click.option("--all", "is_all", is_flag=True, help="Cancel every job that has not ended.")
def cancel(model: str, ids: tuple[str, ...], address: Address | None, is_all: bool) -> None:
    """Cancel jobs of MODEL, even if it has been unloaded or removed."""
    from .cancel import run_cancel

    if is_all == bool(ids):
        raise click.UsageError("give either the ids of jobs, or --all")
    click.echo(f"cancelled {run_cancel(connect(address), model, ids):,}")


@main.command()
@_request_arguments
@flag("--json", "as_json", is_flag=True, help="Print the spans as JSON.")
@flag(
    "--save-tensors",
    "tensor_file",
    metavar="FILE",
    is_flag=False,
    flag_value="tensors.npz",
    help="Keep every step's inputs and outputs in this .npz file, or in tensors.npz.",
)
def trace(**arguments: Any) -> None:
    """Send one request to MODEL, and draw where its time went. Inputs are as for `infer`."""
    from .trace import run_trace

    run_trace(**arguments)
