"""The flags that several commands share. Each flag can also be set as `BATCHLINE_<FLAG>`."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from ..broker.connection.address import URL_VARIABLES, Address
from ..processes.logs import FORMAT_VARIABLE, configure_logging
from ..processes.titles import replace_in_title

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])


def flag(name: str, *declarations: str, **settings: Any) -> Callable[[F], F]:
    settings.setdefault("envvar", f"BATCHLINE_{name.removeprefix('--').replace('-', '_').upper()}")
    return click.option(name, *declarations, show_default=True, show_envvar=True, **settings)


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def warn_unused(reason: str, *names: str) -> None:
    """Warn of those of these parameters that are on the command line.

    Their variables do not count, since one environment often serves several roles.
    """
    context = click.get_current_context()
    for parameter in context.command.params:
        if (name := parameter.name) in names and (
            context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        ):
            log.warning("%s has no effect, because %s", parameter.opts[0], reason)


def _start_logging(context: click.Context, _parameter: object, log_format: str) -> None:
    os.environ[FORMAT_VARIABLE] = log_format
    configure_logging(str(context.command.name))


def _parse_address(_context: click.Context, _parameter: object, url: str | None) -> Address | None:
    if url is None:
        return None
    try:
        address = Address.parse(url)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if address.has_password:
        replace_in_title(url, repr(address))
    return address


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


def role_flags(command: F) -> F:
    command = flag(
        "--log-format",
        type=click.Choice(["text", "json"]),
        default="text",
        callback=_start_logging,
        expose_value=False,
    )(command)
    command = flag(
        "--drain-timeout",
        "drain_timeout_s",
        metavar="SECONDS",
        type=click.FloatRange(0, 1e6),
        default=30.0,
        help="How long work in hand may take to finish after Ctrl-C or SIGTERM.",
    )(command)
    return flag(
        "--lease",
        "lease_s",
        metavar="SECONDS",
        type=click.FloatRange(0.2, 1e6),
        default=10.0,
        help="How long this process may be silent before its work goes to others.",
    )(command)


repository_argument = click.argument(
    "repository", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
request_arguments = together(
    click.argument("model"),
    click.argument("inputs", nargs=-1, metavar="NAME=VALUE..."),
    redis_flag("Defaults to a `serve` in this folder."),
    flag("--output", "outputs", metavar="NAME", multiple=True, help="Ask only for this output."),
    flag("--model-version", "version", type=click.IntRange(0), help="Defaults to the newest."),
    flag("--timeout", metavar="SECONDS", type=float, default=60.0, help="The request's deadline."),
)
