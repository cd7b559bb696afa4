"""Decides what becomes of a request whose model raised `Retry`. Nothing here does IO."""

import math
import random

from ...core import wire
from ...core.config import ModelConfig
from ...core.errors import ATTEMPTS_SPENT, Postponed, Unavailable
from ...core.messages import Result
from .. import lua
from ..keys import ModelKeys, entry_at
from . import routing
from .delivery import QueueDelivery

POSTPONE = lua.Script("postpone")
RESUME = lua.Script("resume")

#: Unless the model says how long to wait, the wait doubles with each attempt, within these bounds.
_FIRST_WAIT_S, _LONGEST_WAIT_S = 1.0, 300.0
#: A wait is longer by up to this share, so that requests which failed together come back apart.
_JITTER = 0.5


def postponed_queue(keys: ModelKeys) -> str:
    """The stream in which postponed requests wait. scripts/lib/postponed.lua explains its name."""
    return keys.own_queue("postponed")


def wait_s(after_s: float | None, attempts: int) -> float:
    """How long a request waits once this many attempts have failed."""
    if after_s is None:
        after_s = min(_LONGEST_WAIT_S, _FIRST_WAIT_S * 2 ** min(attempts - 1, 32))
    return after_s * (1 + _JITTER * random.random())


def refusal(config: ModelConfig, delivery: QueueDelivery, result: Result) -> Unavailable | None:
    """The error with which the request ends, if it cannot run again."""
    retry = result.error
    assert isinstance(retry, Postponed)
    if config.stateful:
        return retry.as_final("a request of a sequence cannot run twice, so start it again")
    if result.index:
        return retry.after_responses()
    if (attempts := delivery.postponed + 1) >= retry.max_attempts:
        return retry.as_final(f"that was attempt {attempts}{ATTEMPTS_SPENT}{retry.max_attempts}")
    return None


def postponement(
    keys: ModelKeys, config: ModelConfig, delivery: QueueDelivery, retry: Postponed, now_s: float
) -> tuple[float, bytes]:
    """How long a lone request waits, and its map for scripts/postpone.lua."""
    request, attempts = delivery.request, delivery.postponed + 1
    waited_s = wait_s(retry.after, attempts)
    if delivery.deadline_s is not None:  # It comes back in time to be told that it is late.
        waited_s = max(0.0, min(waited_s, delivery.deadline_s - now_s))
    item = {
        "queue": delivery.queue,
        "entry": delivery.entry.decode(),
        "origin": entry_at(delivery.enqueued_s),
        "key": request.key,
        "token": delivery.token,
        "job": delivery.job_origin,
        "home": keys.retry if request.callers else routing.home(keys, config, request),
        "lane": routing.lane(config, request),
        "postponed": attempts,
        "last": attempts + 1 >= retry.max_attempts,
        "wait_ms": math.ceil(waited_s * 1000),
    }
    if (shared := delivery.shared) is not None:
        item["share"] = shared.key, shared.size, delivery.admitted_bytes, delivery.first
    return waited_s, wire.pack(item)
