"""The commands that run until they are stopped, and their flags."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ..broker.connection.address import Address
from ..core.stored import MAX_STORED_BYTES, MIN_STORED_BYTES, PayloadStore
from ..core.wire import MAX_MESSAGE_BYTES
from ..processes.logs import FORMAT_VARIABLE, VERBOSE_VARIABLE, configure_logging
from ..storage.locations import absolute
from ..workers.supervisor.settings import WorkerSettings
from .callback_flags import callback_flags, take_callback_settings
from .options import (
    PROTOCOLS,
    backend_directory_flag,
    flag,
    redis_flag,
    repository_arguments,
    together,
)
from .repositories import open_mirror
from .triton_flags import translate, triton_flags

log = logging.getLogger(__name__)

#: There is no flag for it, since a command line is open to every user of the machine.
TOKEN_VARIABLE = "BATCHLINE_TOKEN"

_PORT = click.IntRange(0, 65535)
_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
_MODES = click.Choice(["none", "explicit", "poll"])


class _Verbosity(click.IntRange):
    """Triton also takes a boolean here."""

    def __init__(self) -> None:
        super().__init__(min=0)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        words = {"true": 1, "on": 1, "false": 0, "off": 0}
        return super().convert(words.get(str(value).lower(), value), param, ctx)


def _start_logging(context: click.Context, _parameter: object, log_format: str) -> None:
    os.environ[FORMAT_VARIABLE] = "json" if log_format == "json" else "text"
    configure_logging(str(context.command.name))


def _set_verbosity(context: click.Context, _parameter: object, level: int) -> None:
    os.environ[VERBOSE_VARIABLE] = str(level)
    configure_logging(str(context.command.name))


def _check_pattern(_context: object, _parameter: object, pattern: str | None) -> str | None:
    if pattern:
        from ..gateway.forwarding import Forwarding

        try:
            Forwarding(pattern)
        except re.error as error:
            raise click.BadParameter(f"it is not a regular expression: {error}") from None
    return pattern


def _check_origins(_context: object, _parameter: object, given: tuple[str, ...]) -> str | None:
    """Joined by spaces, which is how a child gateway reads them from its environment."""
    if not given:
        return None
    from ..gateway.http.origins import parse_origin

    try:
        return " ".join(map(parse_origin, " ".join(given).replace(",", " ").split()))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


_queues_flag = redis_flag("The Redis that holds the queues.", required=True)
_role_flags = together(
    flag(
        "--lease",
        "lease_s",
        metavar="SECONDS",
        type=click.FloatRange(0.2, 1e6),
        default=10.0,
        help="How long this process may be silent before its work goes to others.",
    ),
    flag(
        "--drain-timeout",
        "drain_timeout_s",
        metavar="SECONDS",
        type=click.FloatRange(0, 1e6),
        default=30.0,
        help="How long work in hand may take to finish after Ctrl-C or SIGTERM.",
    ),
    flag(
        "--log-format",
        type=click.Choice(["text", "json", "default", "ISO8601"]),
        default="text",
        callback=_start_logging,
        expose_value=False,
        is_eager=True,
        help="Triton's two formats mean `text`.",
    ),
    flag(
        "--log-verbose",
        metavar="LEVEL",
        type=_Verbosity(),
        default=0,
        callback=_set_verbosity,
        expose_value=False,
        help="Above 0, models' verbose messages are logged too.",
    ),
)
_worker_flags = together(
    flag(
        "--model-control-mode",
        "mode",
        type=_MODES,
        default="none",
        help="`explicit` loads only the models that are asked for, here or through a gateway. "
        "`poll` follows the repository's files as they change.",
    ),
    flag(
        "--allow-load-files",
        type=bool,
        default=False,
        help="With `explicit`, a load may carry files. Its caller can then run code here.",
    ),
    flag(
        "--repository-poll-secs",
        "poll_s",
        metavar="SECONDS",
        type=click.FloatRange(0, 1e6),
        default=15.0,
        help="With `poll`, how often to look for changes. 0 means never.",
    ),
    flag(
        "--exit-on-error",
        type=bool,
        default=True,
        help="If false, a model that cannot load at the start is left out, and the others serve.",
    ),
    flag(
        "--load-model",
        "initial",
        metavar="NAME",
        multiple=True,
        help="With `explicit`, load this at the start; * means all. May be repeated.",
    ),
    flag(
        "--repository-cache",
        metavar="FOLDER",
        type=click.Path(file_okay=False, path_type=Path),
        help="Where models from a bucket are kept. Defaults to ~/.cache/batchline/repositories.",
    ),
    backend_directory_flag,
    flag(
        "--payload-store",
        metavar="URL",
        help="Keep jobs' large inputs and results in this folder, or under s3://, gs:// or az://.",
    ),
    flag(
        "--payload-threshold",
        metavar="BYTES",
        type=click.IntRange(MIN_STORED_BYTES, MAX_STORED_BYTES),
        default=2**18,
        help="With --payload-store, the size from which a tensor goes there.",
    ),
    flag("--cpu-fallback", is_flag=True, help="With no GPU, run KIND_GPU models on the CPU."),
    flag(
        "--cuda-ipc",
        is_flag=True,
        help="Keep tensors on the GPU between an ensemble's steps. Experimental.",
    ),
)
_metrics_flag = flag(
    "--metrics-port", type=_PORT, help="Serve metrics and probes. 0 picks a free one."
)
_gateway_flags = together(
    flag("--http-port", type=_PORT, default=8000, help="0 picks a free one."),
    flag("--grpc-port", type=_PORT, default=8001, help="0 picks a free one."),
    flag("--metrics-port", type=_PORT, default=8002, help="0 picks a free one."),
    *(flag(f"--{name}-address", metavar="HOST", help="In place of --host.") for name in PROTOCOLS),
    *(
        flag(f"--allow-{name}", type=bool, default=True, help="If false, that port stays closed.")
        for name in PROTOCOLS
    ),
    flag(
        "--processes",
        type=click.IntRange(1, 256),
        default=1,
        help="How many gateway processes share the ports. Each can keep one core busy.",
    ),
    flag(
        "--max-request-bytes",
        type=click.IntRange(1, MAX_MESSAGE_BYTES),
        default=MAX_MESSAGE_BYTES,
        help="The largest request, once it is expanded.",
    ),
    flag(
        "--max-json-bytes",
        type=click.IntRange(1, MAX_MESSAGE_BYTES),
        default=MAX_MESSAGE_BYTES // 8,
        help="The most JSON in a request. Binary tensors do not count.",
    ),
    flag(
        "--strict-readiness",
        type=bool,
        default=True,
        help="If false, the server is ready whenever Redis is, even if a model has no instance.",
    ),
    flag(
        "--allow-client-shm",
        type=bool,
        default=False,
        help="If true, clients may keep tensors in the shared memory of the gateway's host.",
    ),
    *(
        flag(
            f"--{protocol.lower()}-header-forward-pattern",
            metavar="REGEX",
            callback=_check_pattern,
            help=f"Give models the {protocol} headers whose names match, as parameters.",
        )
        for protocol in ("HTTP", "gRPC")
    ),
    flag("--server-name", default="batchline", help="The name in the server's metadata."),
    flag("--tls-cert", type=_FILE, help="Serve TLS, with this PEM certificate chain."),
    flag("--tls-key", type=_FILE, help="The certificate's PEM key."),
    flag(
        "--token-file",
        type=_FILE,
        help="Require a bearer token from this file, which may have one for each tenant. "
        f"${TOKEN_VARIABLE} can hold its text instead.",
    ),
    flag(
        "--cors-origin",
        metavar="ORIGIN",
        multiple=True,
        callback=_check_origins,
        help="Let in browsers from this origin, such as https://app.example.com. May be repeated.",
    ),
)
#: The names of those flags' values.
_GATEWAY_FLAGS = [each.name for each in _gateway_flags(click.Command(None)).params if each.name]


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
@_gateway_flags
@_worker_flags
@callback_flags
@_role_flags
@triton_flags
def serve(
    address: Address | None, data_dir: Path, host: str, has_gateway: bool, **flags: Any
) -> None:
    """Run every role for REPOSITORY on this machine."""
    from .serve import run_serve

    flags = translate(flags)
    if address is not None:
        _warn_unused("with --redis there is no private Redis", "data_dir")
    if has_gateway:
        _check_gateway_flags(flags)
    else:
        _warn_unused("--gateway is false", *_GATEWAY_FLAGS)
    gateway_flags = _flags_for_gateway(flags) if has_gateway else None
    callbacks = take_callback_settings(flags)
    run_serve(address, data_dir, host, _worker_settings(flags), gateway_flags, callbacks)


@click.command()
@repository_arguments(required=True)
@_queues_flag
@flag(
    "--model",
    "names",
    metavar="NAME",
    multiple=True,
    help="Run only this model, or this ensemble's steps. May be repeated.",
)
@_worker_flags
@callback_flags
@flag("--host", default="127.0.0.1", help="Where the metrics port listens.")
@_metrics_flag
@_role_flags
def worker(address: Address, host: str, metrics_port: int | None, **flags: Any) -> None:
    """Run instances of the models in REPOSITORY."""
    from .worker import run_worker

    if metrics_port is None:
        _warn_unused("a worker listens only if it has a --metrics-port", "host")
    run_worker(address, host, metrics_port, _worker_settings(flags), take_callback_settings(flags))


@click.command()
@_queues_flag
@flag("--host", default="127.0.0.1", help="Where to listen for other machines' workers.")
# Not --port: Kubernetes sets BATCHLINE_PORT to a URL wherever a service has that name.
@flag("--step-port", "port", type=_PORT, default=0, help="0 picks a free one.")
@flag("--advertise", metavar="HOST", help="The name by which workers reach this machine.")
@callback_flags
@_metrics_flag
@_role_flags
def coordinator(**settings: Any) -> None:
    """Run ensembles, by sending their steps to workers."""
    from .coordinator import run_coordinator

    callbacks = take_callback_settings(settings)
    run_coordinator(**settings, callbacks=callbacks)


@click.command()
@_queues_flag
@flag("--host", default="127.0.0.1", help="Where to listen for clients.")
@_gateway_flags
@flag(
    "--model-control-mode",
    "mode",
    type=_MODES,
    help="`none` and `poll` refuse to load and unload models, even if the workers would.",
)
@_role_flags
def gateway(address: Address, **flags: Any) -> None:
    """Serve KServe v2 over HTTP and gRPC, and metrics."""
    from ..gateway.access import Access
    from ..gateway.forwarding import Forwarding
    from ..gateway.http.bodies import Limits
    from ..gateway.server import Settings
    from .gateway import run_gateway

    _check_gateway_flags(flags)
    _warn_unused("a gateway holds no work", "lease_s")
    access = Access(_tokens(flags["token_file"]), flags["tls_cert"], flags["tls_key"])
    settings = Settings(
        Limits(flags["max_request_bytes"], flags["max_json_bytes"]),
        access,
        allows_control=flags["mode"] in (None, "explicit"),
        strict_readiness=flags["strict_readiness"],
        drain_timeout_s=flags["drain_timeout_s"],
        server_name=flags["server_name"],
        forwarding={
            protocol: Forwarding(pattern, has_token=access.needs_token)
            for protocol in ("http", "grpc")
            if (pattern := flags[f"{protocol}_header_forward_pattern"])
        },
        origins=tuple((flags["cors_origin"] or "").split()),
    )
    run_gateway(address, settings, _flags_for_gateway(flags) | {"host": flags["host"]})


def _flags_for_gateway(flags: Mapping[str, Any]) -> dict[str, Any]:
    """By the names that a child gateway knows them by."""
    return {name: flags[name] for name in _GATEWAY_FLAGS} | {"model_control_mode": flags["mode"]}


def _warn_unused(reason: str, *names: str) -> None:
    """Warn of those of these parameters that are on the command line.

    Their variables do not count, since one environment often serves several roles.
    """
    context = click.get_current_context()
    for parameter in context.command.params:
        source = context.get_parameter_source(str(parameter.name))
        if parameter.name in names and source is ParameterSource.COMMANDLINE:
            log.warning("%s has no effect, because %s", parameter.opts[0], reason)


def _check_gateway_flags(flags: Mapping[str, Any]) -> None:
    if (flags["tls_cert"] is None) != (flags["tls_key"] is None):
        raise click.UsageError("--tls-cert and --tls-key go together")
    if flags["max_json_bytes"] > flags["max_request_bytes"]:
        _warn_unused("--max-request-bytes is lower", "max_json_bytes")


def _worker_settings(flags: Mapping[str, Any]) -> WorkerSettings:
    if flags["initial"] and flags["mode"] != "explicit":
        raise click.UsageError("--load-model needs --model-control-mode explicit")
    if flags["mode"] != "explicit":
        _warn_unused("--model-control-mode is not explicit", "allow_load_files")
    if flags["mode"] != "poll":
        _warn_unused("--model-control-mode is not poll", "poll_s")
    if not (store := flags["payload_store"]):
        _warn_unused("there is no --payload-store", "payload_threshold")
    if "*" in flags["initial"]:
        for name in sorted(set(flags["initial"]) - {"*"}):
            log.warning("--load-model %r has no effect, because * loads every model", name)
    return WorkerSettings(
        mirror=open_mirror(flags["roots"], flags["repository_cache"]),
        names=flags.get("names", ()),
        initial=flags["initial"] if flags["mode"] == "explicit" else None,
        lease_s=flags["lease_s"],
        drain_timeout_s=flags["drain_timeout_s"],
        cpu_fallback=flags["cpu_fallback"],
        cuda_ipc=flags["cuda_ipc"],
        exit_on_error=flags["exit_on_error"],
        poll_s=flags["poll_s"] or None if flags["mode"] == "poll" else None,
        allows_load_files=flags["allow_load_files"],
        payload_store=PayloadStore(absolute(store), flags["payload_threshold"]) if store else None,
    )


def _tokens(path: Path | None) -> dict[str, str] | None:
    from ..gateway.token_file import parse_tokens, read_tokens

    text = os.environ.get(TOKEN_VARIABLE)
    if path is None:
        return None if text is None else parse_tokens(text, f"${TOKEN_VARIABLE}")
    if text is not None:
        log.warning("$%s has no effect, because --token-file is given", TOKEN_VARIABLE)
    return read_tokens(path)


ROLES = (serve, worker, coordinator, gateway)
