"""How much work a model has that is not finished."""

from typing import NamedTuple

from ..connection.client import RedisClient
from ..lua import Script

BACKLOG = Script("backlog")


class Backlog(NamedTuple):
    #: Requests that no consumer has started, and steps that wait at coordinators.
    waiting: int
    #: Requests that a consumer has.
    held: int
    #: Since the oldest of the requests in Redis was enqueued.
    oldest_s: float


def read_backlog(broker: RedisClient, model: str) -> Backlog:
    waiting, held, oldest_ms = broker.run(BACKLOG, broker.model_keys(model).anchor)
    return Backlog(waiting, held, oldest_ms / 1000)
