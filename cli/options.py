"""What several commands share. Each flag can also be set as `BATCHLINE_<FLAG>`."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from ..broker.connection.address import URL_VARIABLES, Address
from ..broker.connection.client import RedisClient
from ..core.names import NAME_RULE, is_safe_name
from ..processes.titles import replace_in_title
from ..repository.backends import DIRECTORY_VARIABLE
from .repositories import REPOSITORY

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

PROTOCOLS = ("http", "grpc", "metrics")


def flag(name: str, *declarations: str, **settings: Any) -> Callable[[F], F]:
    """A `click.option` that also reads a variable: `BATCHLINE_HTTP_PORT` for `--http-port`."""
    settings.setdefault("envvar", f"BATCHLINE_{name.removeprefix('--').replace('-', '_').upper()}")
    return click.option(name, *declarations, show_default=True, show_envvar=True, **settings)


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    """One decorator that acts as these would if they were stacked in this order."""

    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def interval_flag(text: str) -> Callable[[F], F]:
    seconds = click.FloatRange(0.05, 3600)
    return flag("--interval", "interval_s", metavar="SECONDS", type=seconds, default=1.0, help=text)


def _parse_address(_context: click.Context, _parameter: object, url: str | None) -> Address | None:
    if url is None:
        return None
    try:
        address = Address.parse(url)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if address.has_password:
        replace_in_title(url, repr(address))  # So that `ps` does not show the password.
    return address


def connect(address: Address | None) -> RedisClient:
    """The Redis that `--redis` names, or else that of a `serve` in this folder, once checked."""
    broker = RedisClient(address or Address.find(None))
    broker.check_server()
    return broker


def connect_in_group(address: Address | None) -> RedisClient:
    """`connect`, for a subcommand. Its own `--redis` wins, then its group's, then a variable."""
    context = click.get_current_context()
    if context.parent and context.get_parameter_source("address") != ParameterSource.COMMANDLINE:
        address = context.parent.params["address"]
    return connect(address)


def redis_flag(text: str, *, required: bool = False, or_url: bool = True) -> Callable[[F], F]:
    """`or_url` also reads the variable that clients use."""
    return flag(
        "--redis",
        "address",
        metavar="URL",
        required=required,
        envvar=URL_VARIABLES if or_url else "BATCHLINE_REDIS",
        callback=_parse_address,
        help=text,
    )


def repository_arguments(*, required: bool) -> Callable[[F], F]:
    return click.argument(
        "roots", metavar="REPOSITORY...", nargs=-1, required=required, type=REPOSITORY
    )


def _set_backend_directory(_context: object, _parameter: object, folder: Path | None) -> None:
    if folder is None:
        return
    # No error, because a start script of Triton's names its folder even if no model needs it.
    if not folder.is_dir():
        log.warning("--backend-directory has no effect, because %s is not a folder", folder)
    os.environ[DIRECTORY_VARIABLE] = str(folder.absolute())


backend_directory_flag = flag(
    "--backend-directory",
    metavar="FOLDER",
    type=click.Path(path_type=Path),
    envvar=DIRECTORY_VARIABLE,
    callback=_set_backend_directory,
    expose_value=False,
    help="Each NAME/model.py in it runs the models whose backend is NAME.",
)
client_redis_flag = redis_flag("Defaults to a `serve` in this folder.")


def _check_tenant(_context: click.Context, _parameter: object, name: str | None) -> str | None:
    if name is not None and not is_safe_name(name):
        raise click.BadParameter(NAME_RULE)
    return name


request_flags = together(
    flag("--output", "outputs", metavar="NAME", multiple=True, help="Ask only for this output."),
    flag("--model-version", "version", type=click.IntRange(0), help="Defaults to the newest."),
    flag("--tenant", metavar="NAME", callback=_check_tenant, help="Take turns as this tenant."),
)
