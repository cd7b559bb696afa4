"""The hosts that the roles send callbacks to, where producers can see them.

This shared list only lets a submission be refused early. Each deliverer checks a callback against
its own list before it sends it.
"""

from ...core.callback_urls import AllowedHosts, CallbackUrl
from .. import lua
from ..connection.async_client import AsyncRedisClient
from ..connection.client import RedisClient
from .keys import hosts_key

#: How often a role announces its hosts.
ANNOUNCEMENT_S = 5.0
#: A host that no role has announced for this long is dropped from the list.
_LAPSE_MS = 15_000
_ANNOUNCE = lua.Script("announce_callback_hosts")


def announce_hosts(broker: RedisClient, hosts: AllowedHosts) -> None:
    broker.run(_ANNOUNCE, (hosts_key(broker.address.namespace),), (_LAPSE_MS, *hosts.patterns))


async def check_callback(broker: AsyncRedisClient, url: str) -> None:
    """Raises `InvalidRequest`. Until some worker has announced its list, any host passes."""
    parsed = CallbackUrl.parse(url)
    key = hosts_key(broker.address.namespace)
    [patterns] = await broker.call(("HKEYS", key), retry_key=key)
    if patterns:  # Each announcement adds the empty pattern, so that a list of no hosts exists.
        AllowedHosts(pattern.decode() for pattern in patterns if pattern).check(parsed)
