"""The flags that several roles take, and the warning for a flag that has no effect."""

import logging
import os
from typing import Any

import click
from click.core import ParameterSource

from ..processes.logs import FORMAT_VARIABLE, VERBOSE_VARIABLE, configure_logging
from .options import flag, redis_flag, together

log = logging.getLogger(__name__)

PORT = click.IntRange(0, 65535)
CONTROL_MODES = click.Choice(["none", "explicit", "poll"])


class _Verbosity(click.IntRange):
    """A level for --log-verbose, or a boolean, which Triton also takes."""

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


queues_flag = redis_flag("The Redis that holds the queues.", required=True)
metrics_flag = flag(
    "--metrics-port", type=PORT, help="Serve metrics and probes. 0 picks a free one."
)
role_flags = together(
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


def warn_unused(reason: str, *names: str) -> None:
    """Warns that each named parameter has no effect, if it is on the command line.

    Environment variables do not count, since one environment often serves several roles.
    """
    context = click.get_current_context()
    for parameter in context.command.params:
        source = context.get_parameter_source(str(parameter.name))
        if parameter.name in names and source is ParameterSource.COMMANDLINE:
            log.warning("%s has no effect, because %s", parameter.opts[0], reason)
