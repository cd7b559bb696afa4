"""How a deliverer takes one model's callbacks, and says what became of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from .. import lua
from ..connection.async_client import AsyncRedisClient
from .events import event_body, event_data
from .keys import CallbackKeys

#: The most attempts that one deliverer has under way for one model.
MAX_ATTEMPTS_AT_ONCE = 512
#: The most of those attempts that go to one host and port.
HOST_LIMIT = 32
#: The most of those attempts that go to one endpoint, which is a URL without its query.
ENDPOINT_LIMIT = 8
_CLAIMED_AT_ONCE = 128

_CLAIM = lua.Script("claim_callbacks")
_SETTLE = lua.Script("settle_callbacks")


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
    """The outcome of one attempt. settle_callbacks.lua reads the fields by position."""

    id: str
    attempt: int
    #: Empty if the callback was delivered.
    error: str = ""
    #: Until the next attempt, or -1 if there is to be none.
    delay_ms: int = -1


class CallbackClaims:
    def __init__(self, broker: AsyncRedisClient, model: str) -> None:
        self._broker = broker
        self._keys = CallbackKeys(broker.address.namespace, model)

    async def has_waiting(self) -> bool:
        """Callbacks that were given up do not count, since they cannot be claimed."""
        [count] = await self._broker.call(("EXISTS", self._keys.callbacks("waiting")))
        return bool(count)

    async def claim(
        self, room: int, busy: Mapping[str, int], lease_s: float
    ) -> list[ClaimedCallback]:
        """Take up to `room` due callbacks. One that is not settled in `lease_s` falls due again.

        `busy` counts the caller's attempts under way, by the digests in their `receivers`.
        """
        limits = min(room, _CLAIMED_AT_ONCE), HOST_LIMIT, ENDPOINT_LIMIT
        arguments = round(lease_s * 1000), *limits, msgspec.msgpack.encode(dict(busy))
        rows = await self._broker.run(_CLAIM, self._keys.anchor, arguments)
        return [
            ClaimedCallback(
                name.decode(),
                url.decode(),
                event_body(name.decode(), event.decode(), event_data(self._keys.model, data)),
                (host.decode(), endpoint.decode()),
                attempt,
            )
            for name, url, event, data, host, endpoint, attempt in rows
        ]

    async def settle(self, settlements: Sequence[Settlement]) -> None:
        await self._broker.run(_SETTLE, self._keys.anchor, (msgspec.msgpack.encode(settlements),))


async def known_models(broker: AsyncRedisClient) -> set[str]:
    """The registered models, and the unregistered ones that still have jobs or callbacks."""
    keys = broker.registry_keys
    # A coordinator's ACL rules grant HGETALL, but not HKEYS.
    records, others = await broker.call(("HGETALL", keys.models), ("SMEMBERS", keys.unregistered))
    return {name.decode() for name in (*records[::2], *others)}
