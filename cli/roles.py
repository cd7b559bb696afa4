"""The commands that run until they are stopped.

Each makes settings of its flags, and calls the module of its own name, such as `serve.py`.
"""

from pathlib import Path
from typing import Any

import click

from ..broker.connection.address import Address
from .callback_flags import callback_flags, take_callback_settings
from .gateway_flags import (
    GATEWAY_FLAG_NAMES,
    check_gateway_flags,
    gateway_flag_values,
    gateway_flags,
    gateway_settings,
)
from .options import flag, redis_flag, repository_arguments
from .role_flags import CONTROL_MODES, PORT, metrics_flag, queues_flag, role_flags, warn_unused
from .triton_flags import translate, triton_flags
from .worker_flags import worker_flags, worker_settings


@click.command()
@repository_arguments(required=False)
@redis_flag("Use this Redis, and do not start a private one.", or_url=False)
@flag(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=".batchline",
    help="Where the private Redis keeps its files.",
)
@flag("--host", default="127.0.0.1", help="Where to listen, for clients and for other workers.")
@flag("--gateway", "has_gateway", type=bool, default=True, help="If false, open no client ports.")
@gateway_flags
@worker_flags
@callback_flags
@role_flags
@triton_flags
def serve(
    address: Address | None, data_dir: Path, host: str, has_gateway: bool, **flags: Any
) -> None:
    """Run every role for REPOSITORY on this machine."""
    from .serve import run_serve

    flags = translate(flags)
    if address is not None:
        warn_unused("with --redis there is no private Redis", "data_dir")
    if has_gateway:
        check_gateway_flags(flags)
    else:
        warn_unused("--gateway is false", *GATEWAY_FLAG_NAMES)
    for_gateway = gateway_flag_values(flags) if has_gateway else None
    callbacks = take_callback_settings(flags)
    run_serve(address, data_dir, host, worker_settings(flags), for_gateway, callbacks)


@click.command()
@repository_arguments(required=True)
@queues_flag
@flag(
    "--model",
    "names",
    metavar="NAME",
    multiple=True,
    help="Run only this model, or this ensemble's steps. May be repeated.",
)
@worker_flags
@callback_flags
@flag("--host", default="127.0.0.1", help="Where the metrics port listens.")
@metrics_flag
@role_flags
def worker(address: Address, host: str, metrics_port: int | None, **flags: Any) -> None:
    """Run instances of the models in REPOSITORY."""
    from .worker import run_worker

    if metrics_port is None:
        warn_unused("a worker listens only if it has a --metrics-port", "host")
    run_worker(address, host, metrics_port, worker_settings(flags), take_callback_settings(flags))


@click.command()
@queues_flag
@flag("--host", default="127.0.0.1", help="Where to listen for other machines' workers.")
# Not --port: Kubernetes sets BATCHLINE_PORT to a URL wherever a service has that name.
@flag("--step-port", "port", type=PORT, default=0, help="0 picks a free one.")
@flag("--advertise", metavar="HOST", help="The name by which workers reach this machine.")
@callback_flags
@metrics_flag
@role_flags
def coordinator(**settings: Any) -> None:
    """Run ensembles, by sending their steps to workers."""
    from .coordinator import run_coordinator

    callbacks = take_callback_settings(settings)
    run_coordinator(**settings, callbacks=callbacks)


@click.command()
@queues_flag
@flag("--host", default="127.0.0.1", help="Where to listen for clients.")
@gateway_flags
@flag(
    "--model-control-mode",
    "mode",
    type=CONTROL_MODES,
    help="`none` and `poll` refuse to load and unload models, even if the workers would.",
)
@role_flags
def gateway(address: Address, **flags: Any) -> None:
    """Serve KServe v2 over HTTP and gRPC, and metrics."""
    from .gateway import run_gateway

    check_gateway_flags(flags)
    warn_unused("a gateway holds no work", "lease_s")
    settings = gateway_settings(flags)
    run_gateway(address, settings, gateway_flag_values(flags) | {"host": flags["host"]})


ROLES = (serve, worker, coordinator, gateway)
