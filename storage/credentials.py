"""Finds cloud credentials in the standard places that obstore does not check by itself."""

import configparser
import os
from collections.abc import Mapping
from pathlib import Path

from ..core.errors import ConfigError

#: The keys of an AWS profile, each with obstore's name for it.
_PROFILE_KEYS = {
    "aws_access_key_id": "access_key_id",
    "aws_secret_access_key": "secret_access_key",
    "aws_session_token": "session_token",
}


def usual_config(bucket: str, environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Settings for obstore, to add to those that it finds in the environment."""
    if bucket.startswith("s3://"):
        return _aws_config(environment)
    config = {}
    if bucket.startswith("az://"):  # The names that Azure's own command and Triton use.
        if account := environment.get("AZURE_STORAGE_ACCOUNT"):
            config["account_name"] = account
        if key := environment.get("AZURE_STORAGE_KEY"):
            config["account_key"] = key
    return config


def _aws_config(environment: Mapping[str, str]) -> dict[str, str]:
    """What `aws configure` has written. As for that command, the environment comes first."""
    name = environment.get("AWS_PROFILE") or "default"
    profile = _section(
        environment.get("AWS_CONFIG_FILE", "~/.aws/config"),
        name if name == "default" else f"profile {name}",
    ) | _section(environment.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), name)
    config = {}
    if not environment.keys() & {"AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"}:
        config = {ours: profile[key] for key, ours in _PROFILE_KEYS.items() if key in profile}
        if name != "default" and not config:
            raise ConfigError(
                f"the AWS profile {name!r} has no keys; if it signs in another way, run "
                "`eval $(aws configure export-credentials --format env)` first"
            )
    if "region" in profile and not environment.keys() & {"AWS_REGION", "AWS_DEFAULT_REGION"}:
        config["region"] = profile["region"]
    if "endpoint_url" in profile and not any(n.startswith("AWS_ENDPOINT") for n in environment):
        config["endpoint"] = profile["endpoint_url"]
    return config


def _section(path: str, name: str) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read(Path(path).expanduser(), encoding="utf-8-sig")
    except (configparser.Error, UnicodeError) as error:
        # Not the parser's own message, which quotes a line that may hold a secret.
        raise ConfigError(f"{path} is not an INI file in UTF-8 ({type(error).__name__})") from None
    return dict(parser[name]) if parser.has_section(name) else {}
