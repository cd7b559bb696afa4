"""Tells producers whether all of a model's consumers can read shared entries and shared memory.

The members' records say so, but producers may not read those, since they hold the keys that open
the step links. So each role writes a summary into a Redis key of each model that it serves.
"""

import time
from collections.abc import Iterable

import msgspec

from ...core.config import ModelConfig
from .. import lua
from ..connection.client import RedisClient
from .membership import Fleet

_ANNOUNCE = lua.Script("announce")
#: The summary expires unless it is refreshed. Otherwise it would stay wrong once only roles of an
#: earlier release were left, since those never write it.
_TTL_S = 20
_REFRESH_S = 8.0


class Abilities(msgspec.Struct, frozen=True):
    #: Every consumer knows entries that several requests share.
    cohorts: bool = False
    #: Every consumer can open the arenas of a caller with this `memory_domain`, unless it is empty.
    memory: str = ""

    @classmethod
    def decode(cls, record: bytes | None) -> "Abilities":
        return msgspec.json.decode(record, type=cls) if record else cls()


class AbilityBoard:
    """Publishes each model's `Abilities` when they change, and again before they expire."""

    def __init__(self, broker: RedisClient) -> None:
        self._broker = broker
        #: By model: what was last published, and when it is due to be refreshed.
        self._published: dict[str, tuple[Abilities, float]] = {}

    def publish(self, fleet: Fleet, configs: Iterable[ModelConfig]) -> None:
        for config in configs:
            consumers = fleet.readers_of(config)
            now_s = time.monotonic()
            domains = {each.memory for each in consumers}
            abilities = Abilities(
                cohorts=bool(consumers) and all(each.reads_cohorts for each in consumers),
                memory=domains.pop() if len(domains) == 1 else "",
            )
            before, due_s = self._published.get(config.name, (None, 0.0))
            if abilities != before or now_s > due_s:
                key = self._broker.model_keys(config.name).abilities
                self._broker.run(_ANNOUNCE, (key,), (msgspec.json.encode(abilities), _TTL_S))
                self._published[config.name] = abilities, now_s + _REFRESH_S
