"""The hosts that the roles send callbacks to, where producers can see them.

The list only lets a submission be refused early. What is sent is decided by each deliverer's own.
"""

from ...core.callback_urls import AllowedHosts, CallbackUrl
from .. import lua
from ..connection.async_client import AsyncRedisClient
from ..connection.client import RedisClient
from .keys import hosts_key

#: A role repeats its announcement this often, and a host that none has named for longer lapses.
ANNOUNCEMENT_S, _LAPSE_MS = 5.0, 15_000
_ANNOUNCE = lua.Script("announce_callback_hosts")


def announce_hosts(broker: RedisClient, hosts: AllowedHosts) -> None:
    broker.run(_ANNOUNCE, (hosts_key(broker.address.namespace),), (_LAPSE_MS, *hosts.patterns))


async def check_callback(broker: AsyncRedisClient, url: str) -> None:
    """Raises `InvalidRequest`. Until some worker has announced its list, any host passes."""
    parsed, key = CallbackUrl.parse(url), hosts_key(broker.address.namespace)
    [patterns] = await broker.call(("HKEYS", key), retry_key=key)
    if patterns:
        AllowedHosts(pattern.decode() for pattern in patterns if pattern).check(parsed)
