"""Tells in one small round trip whether a view of the registry still holds."""

from typing import NamedTuple

from ..connection.async_client import AsyncRedisClient
from ..connection.client import RedisClient
from .membership import live_ids, read_fleet
from .registry import Catalog
from .view import FleetView


class Revision(NamedTuple):
    """While this stays the same, so do the registered models and the live members."""

    #: The newest change's id. Test ids only for equality: they go back if Redis loses data.
    change: bytes
    #: The members whose leases hold. A lease lapses with no change, if nobody is left to notice.
    live: frozenset[str]


async def read_revision(broker: AsyncRedisClient) -> Revision:
    keys = broker.registry_keys
    changes, leases, (seconds, microseconds) = await broker.call(
        ("XREVRANGE", keys.changes, "+", "-", "COUNT", 1),
        ("ZRANGE", keys.leases, 0, -1, "WITHSCORES"),
        ("TIME",),
    )
    now_s = int(seconds) + int(microseconds) / 1e6
    return Revision(changes[0][0] if changes else b"0-0", live_ids(leases, now_s))


def read_view(broker: RedisClient, catalog: Catalog, revision: Revision) -> FleetView:
    """The registry as of this revision, or with later changes."""
    return FleetView(catalog.read(), read_fleet(broker).only(revision.live))
