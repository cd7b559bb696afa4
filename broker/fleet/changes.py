"""Waits for the registry or the fleet's members to change."""

from ..connection.client import RedisClient

_BLOCK_MS = 2000


def latest_change(broker: RedisClient) -> bytes:
    """The newest change's id. Test ids only for equality: they go back if Redis loses data."""
    found = broker.call("XREVRANGE", broker.registry_keys.changes, "+", "-", "COUNT", 1)
    return found[0][0] if found else b"0-0"


def await_change(broker: RedisClient, after: bytes) -> None:
    """Returns at the next change, or after a few seconds with none."""
    broker.call("XREAD", "BLOCK", _BLOCK_MS, "STREAMS", broker.registry_keys.changes, after)
