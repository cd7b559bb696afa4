"""Settings that a client gives to one gateway process, and can read back from any."""

import json
from collections.abc import Mapping
from typing import Any

from ..connection.client import RedisClient, as_dict


def change_settings(broker: RedisClient, scope: str, changes: Mapping[str, Any]) -> None:
    """None clears a setting."""
    for name, value in changes.items():
        if value is None:
            broker.call("HDEL", broker.registry_keys.settings, f"{scope} {name}")
        else:
            broker.call("HSET", broker.registry_keys.settings, f"{scope} {name}", json.dumps(value))


def read_settings(broker: RedisClient, *scopes: str) -> dict[str, Any]:
    """A later scope's setting replaces an earlier one's."""
    records = as_dict(broker.call("HGETALL", broker.registry_keys.settings))
    settings = {}
    for scope in scopes:
        for field, value in records.items():
            field_scope, name = field.decode().split(" ", 1)
            if field_scope == scope:
                settings[name] = json.loads(value)
    return settings
