"""What a metrics port needs from Redis, beside the statistics themselves."""

from .. import lua
from ..connection.client import RedisClient

_CLAIM = lua.Script("claim")


def claim_counters(broker: RedisClient, exporter: str, duration_ms: int) -> bool:
    """Take or keep the duty of serving the fleet's counters, unless another has it. 0 ends it."""
    key = f"{{{broker.address.namespace}}}:exporter"
    return bool(broker.run(_CLAIM, (key,), (exporter, duration_ms)))


def unregistered_models(broker: RedisClient) -> set[str]:
    """The models that have jobs but no configuration."""
    return set(map(bytes.decode, broker.call("SMEMBERS", broker.registry_keys.unregistered)))
