"""How much work a model has that is not finished: in Redis, and as steps at coordinators."""

from collections.abc import Mapping
from typing import NamedTuple

import redis

from .. import lua
from ..connection.client import RedisClient
from ..keys import ModelKeys


class Backlog(NamedTuple):
    #: Requests that no consumer has started, and steps that wait at coordinators.
    waiting: int
    #: Requests that a consumer has.
    held: int
    #: The age of the oldest request in Redis.
    oldest_s: float

    @property
    def unfinished(self) -> int:
        return self.waiting + self.held


def list_queues(broker: RedisClient, keys: ModelKeys) -> list[str]:
    lists = keys.queues, keys.stored_queues
    return [queue.decode() for key in lists for queue in broker.call("SMEMBERS", key)]


def read_backlog(broker: RedisClient, model: str) -> Backlog:
    waiting, held, oldest_ms = broker.run(lua.BACKLOG, broker.model_keys(model).anchor)
    return Backlog(waiting, held, oldest_ms / 1000)


def may_have_work(broker: RedisClient, model: str) -> bool:
    """Whether any request waits or is held. True if Redis fails, and the caller may ask again."""
    try:
        return bool(read_backlog(broker, model).unfinished)
    except redis.RedisError:
        return True


def exchange_demand(
    broker: RedisClient, model: str, coordinator: str, ours: Mapping[str, int]
) -> dict[str, int] | None:
    """Publish how many steps wait at this coordinator. Returns the same counts for what waits in
    Redis and at other coordinators; or None if Redis fails, since queue limits are approximate.
    """
    arguments = [coordinator, *(part for count in ours.items() for part in count)]
    try:
        others = broker.run(lua.DEMAND, broker.model_keys(model).anchor, arguments)
    except redis.RedisError:
        return None
    return dict(zip(ours, others, strict=True))
