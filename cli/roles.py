"""The commands that run until they are stopped, and their flags."""

from pathlib import Path
from typing import Any

import click

from .options import flag, redis_flag, repository_argument, role_flags


@click.command()
@repository_argument
@redis_flag("Use this Redis, and do not start a private one.", or_url=False)
@flag(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=".batchline",
    help="Where the private Redis keeps its files.",
)
@flag("--host", default="127.0.0.1", help="Where to listen for other machines' workers.")
@flag("--http-port", type=int, hidden=True)
@flag("--grpc-port", type=int, hidden=True)
@flag("--metrics-port", type=int, hidden=True)
@role_flags
def serve(**settings: Any) -> None:
    """Run every role for REPOSITORY on this machine."""
    from .serve import run_serve

    # A command line carried over from Triton has these, and should still start the server.
    for protocol in ("http", "grpc", "metrics"):
        if settings.pop(f"{protocol}_port") is not None:
            click.echo(f"--{protocol}-port is ignored: this release opens no such port", err=True)
    run_serve(**settings)


@click.command()
@repository_argument
@redis_flag("The Redis that holds the queues.", required=True)
@flag(
    "--model",
    "names",
    metavar="NAME",
    multiple=True,
    help="Run only this model, or this ensemble's steps. May be repeated.",
)
@role_flags
def worker(**settings: Any) -> None:
    """Run instances of the models in REPOSITORY."""
    from .worker import run_worker

    run_worker(**settings)


@click.command()
@redis_flag("The Redis that holds the queues.", required=True)
@flag("--host", default="127.0.0.1", help="Where to listen for other machines' workers.")
# Not --port: Kubernetes sets BATCHLINE_PORT to a URL wherever a service has that name.
@flag("--step-port", "port", type=click.IntRange(0, 65535), default=0, help="0 picks a free one.")
@flag("--advertise", metavar="HOST", help="The name by which workers reach this machine.")
@role_flags
def coordinator(**settings: Any) -> None:
    """Run ensembles, by sending their steps to workers."""
    from .coordinator import run_coordinator

    run_coordinator(**settings)


ROLES = (serve, worker, coordinator)
