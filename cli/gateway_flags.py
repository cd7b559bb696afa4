"""The flags of a gateway, which `serve` takes too, and the settings that they make."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..core.wire import MAX_MESSAGE_BYTES
from .options import PROTOCOLS, flag, together
from .role_flags import PORT, warn_unused

if TYPE_CHECKING:
    from ..gateway.server import Settings

log = logging.getLogger(__name__)

#: Holds the bearer tokens. They have no flag, since every user of a machine sees its command lines.
TOKEN_VARIABLE = "BATCHLINE_TOKEN"

#: The path is not resolved, since Kubernetes and certbot replace a secret by changing a link.
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _check_pattern(_context: object, _parameter: object, pattern: str | None) -> str | None:
    if pattern:
        from ..gateway.forwarding import Forwarding

        try:
            Forwarding(pattern)
        except re.error as error:
            raise click.BadParameter(f"it is not a regular expression: {error}") from None
    return pattern


def _check_origins(_context: object, _parameter: object, given: tuple[str, ...]) -> str | None:
    """Returns the origins joined by spaces, as a child gateway reads them from its environment."""
    if not given:
        return None
    from ..gateway.http.origins import parse_origin

    try:
        return " ".join(map(parse_origin, " ".join(given).replace(",", " ").split()))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


gateway_flags = together(
    flag("--http-port", type=PORT, default=8000, help="0 picks a free one."),
    flag("--grpc-port", type=PORT, default=8001, help="0 picks a free one."),
    flag("--metrics-port", type=PORT, default=8002, help="0 picks a free one."),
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
#: The parameters that `gateway_flags` gives a command, such as `http_port`.
GATEWAY_FLAG_NAMES = [each.name for each in gateway_flags(click.Command(None)).params if each.name]


def check_gateway_flags(flags: Mapping[str, Any]) -> None:
    if (flags["tls_cert"] is None) != (flags["tls_key"] is None):
        raise click.UsageError("--tls-cert and --tls-key go together")
    if flags["max_json_bytes"] > flags["max_request_bytes"]:
        warn_unused("--max-request-bytes is lower", "max_json_bytes")


def gateway_flag_values(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The gateway's share of a command's flags, named as `ChildRole` passes them to a child."""
    values = {name: flags[name] for name in GATEWAY_FLAG_NAMES}
    files = {name: value.absolute() for name, value in values.items() if isinstance(value, Path)}
    return values | files | {"model_control_mode": flags["mode"]}


def gateway_settings(flags: Mapping[str, Any]) -> "Settings":
    from ..gateway.access import Access
    from ..gateway.forwarding import Forwarding
    from ..gateway.http.bodies import Limits
    from ..gateway.server import Settings

    access = Access(_tokens(flags["token_file"]), flags["tls_cert"], flags["tls_key"])
    return Settings(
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


def _tokens(path: Path | None) -> dict[str, str] | None:
    from ..gateway.token_file import parse_tokens, read_tokens

    text = os.environ.get(TOKEN_VARIABLE)
    if path is None:
        return None if text is None else parse_tokens(text, f"${TOKEN_VARIABLE}")
    if text is not None:
        log.warning("$%s has no effect, because --token-file is given", TOKEN_VARIABLE)
    return read_tokens(path)
