"""How a deliverer takes one model's callbacks, and says what became of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from .. import lua
from ..connection.async_client import AsyncRedisClient
from .events import event_body, event_data
from .keys import CallbackKeys

#: How many attempts one deliverer has under way for one model: in all, with one host and port, and
#: with one endpoint, which is a URL without its query.
MAX_ATTEMPTS_AT_ONCE, HOST_LIMIT, ENDPOINT_LIMIT = 512, 32, 8
_CLAIMED_AT_ONCE = 128
_CLAIM, _SETTLE = lua.Script("claim_callbacks"), lua.Script("settle_callbacks")


@dataclass(frozen=True, slots=True)
class ClaimedCallback:
    id: str
    url: str
    body: bytes
    #: Digests of its host and of its endpoint.
    receivers: tuple[str, str]
    #: The number of this attempt, from 1.
    attempt: int


class Settlement(msgspec.Struct, frozen=True, array_like=True):
    id: str
    attempt: int
    #: Empty if the callback was delivered.
    error: str = ""
    #: Until the next attempt, or -1 if there is to be none.
    delay_ms: int = -1


class CallbackClaims:
    def __init__(self, broker: AsyncRedisClient, model: str) -> None:
        self._broker, self._keys = broker, CallbackKeys(broker.address.namespace, model)

    async def has_waiting(self) -> bool:
        """Callbacks that were given up do not count, since they cannot be claimed."""
        [count] = await self._broker.call(("EXISTS", self._keys.callbacks("waiting")))
        return bool(count)

    async def claim(
        self, room: int, busy: Mapping[str, int], lease_s: float
    ) -> list[ClaimedCallback]:
        """`busy` says how many attempts the caller has under way with each receiver."""
        limits = min(room, _CLAIMED_AT_ONCE), HOST_LIMIT, ENDPOINT_LIMIT
        arguments = round(lease_s * 1000), *limits, msgspec.msgpack.encode(dict(busy))
        return [
            ClaimedCallback(
                name.decode(),
                url.decode(),
                event_body(name.decode(), event.decode(), event_data(self._keys.model, data)),
                (host.decode(), endpoint.decode()),
                attempt,
            )
            for name, url, event, data, host, endpoint, attempt in await self._broker.run(
                _CLAIM, self._keys.anchor, arguments
            )
        ]

    async def settle(self, settlements: Sequence[Settlement]) -> None:
        await self._broker.run(_SETTLE, self._keys.anchor, (msgspec.msgpack.encode(settlements),))


async def known_models(broker: AsyncRedisClient) -> set[str]:
    """Those that are registered, and those that are not but still have jobs or callbacks."""
    keys = broker.registry_keys
    # A coordinator's ACL rules grant HGETALL, but not HKEYS.
    records, others = await broker.call(("HGETALL", keys.models), ("SMEMBERS", keys.unregistered))
    return {name.decode() for name in (*records[::2], *others)}
