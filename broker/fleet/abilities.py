"""What all of a model's consumers can read beyond plain requests, where its producers can see it.

Producers may not read the fleet's records, which hold the keys of the step links. So each role sums
those records up, in a key of each model that it serves.
"""

import time
from collections.abc import Iterable

import msgspec

from ...core.config import ModelConfig
from .. import lua
from ..connection.client import RedisClient
from .membership import Fleet

_ANNOUNCE = lua.Script("announce")
#: The key lapses, since the roles of an earlier release would never correct it.
_TTL_S, _REFRESH_S = 20, 8.0


class Abilities(msgspec.Struct, frozen=True):
    #: Every consumer knows entries that several requests share.
    cohorts: bool = False
    #: Every consumer can open the arenas of a caller with this `memory_domain`, unless it is empty.
    memory: str = ""

    @classmethod
    def decode(cls, record: bytes | None) -> "Abilities":
        return msgspec.json.decode(record, type=cls) if record else cls()


class AbilityBoard:
    """Owns what one role last published for each model, and when."""

    def __init__(self, broker: RedisClient) -> None:
        self._broker = broker
        self._published: dict[str, tuple[Abilities, float]] = {}

    def publish(self, fleet: Fleet, configs: Iterable[ModelConfig]) -> None:
        for config in configs:
            consumers, now_s = fleet.readers_of(config), time.monotonic()
            domains = {each.memory for each in consumers}
            abilities = Abilities(
                bool(consumers) and all(each.reads_cohorts for each in consumers),
                domains.pop() if len(domains) == 1 else "",
            )
            before, due_s = self._published.get(config.name, (None, 0.0))
            if abilities != before or now_s > due_s:
                key = self._broker.model_keys(config.name).abilities
                self._broker.run(_ANNOUNCE, (key,), (msgspec.json.encode(abilities), _TTL_S))
                self._published[config.name] = abilities, now_s + _REFRESH_S
