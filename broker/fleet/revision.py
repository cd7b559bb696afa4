"""Tells in one small round trip whether a view of the registry still holds."""

from typing import NamedTuple

from ..connection.async_client import AsyncRedisClient
from ..connection.client import RedisClient, as_dict
from .membership import Fleet, read_fleet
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
    now_ms = int(seconds) * 1000 + int(microseconds) / 1000
    live = (name.decode() for name, due_ms in as_dict(leases).items() if float(due_ms) >= now_ms)
    return Revision(changes[0][0] if changes else b"0-0", frozenset(live))


def read_view(broker: RedisClient, catalog: Catalog, revision: Revision) -> FleetView:
    """The registry as of this revision, or with later changes."""
    models, members = catalog.read(), read_fleet(broker).members
    return FleetView(models, Fleet(tuple(each for each in members if each.id in revision.live)))
