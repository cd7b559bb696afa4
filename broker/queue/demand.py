"""How many steps wait for a model at each coordinator, which queue limits and scaling count."""

from collections.abc import Mapping

import redis

from .. import lua
from ..connection.client import RedisClient


def exchange_demand(
    broker: RedisClient, model: str, coordinator: str, ours: Mapping[str, int]
) -> dict[str, int] | None:
    """Publish our counts. Returns the same counts of all that waits elsewhere, or None if Redis
    has failed: the limits are approximate anyway.
    """
    arguments = [coordinator, *(part for count in ours.items() for part in count)]
    try:
        others = broker.run(lua.DEMAND, broker.model_keys(model).anchor, arguments)
    except redis.RedisError:
        return None
    return dict(zip(ours, others, strict=True))
