"""Takes work back from consumers that are gone, and from queues that nobody reads any more."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Mapping

import redis

from ...core.config import ModelConfig
from .. import lua
from ..callbacks.undelivered import has_undelivered
from ..connection.client import RedisClient, as_dict
from ..fleet.membership import new_id, read_fleet
from ..fleet.registry import registered_config, registered_versions, unregistered_models
from ..keys import GROUP, ModelKeys
from .backlog import list_queues, read_backlog
from .dead_letters import has_dead_letters
from .delivery import TAKEN
from .object_ledger import has_objects
from .postponing import RESUME, postponed_queue
from .retention import retention_of
from .routing import successor

log = logging.getLogger(__name__)

#: The time limit of each loop here but `_take_back`'s. The next round goes on with the rest, so
#: that a large backlog does not delay the recovery of a dead consumer's requests.
_TURN_S = 1.0


def recover(broker: RedisClient, models: Iterable[str]) -> None:
    """Queue again what dead consumers held of these models' requests, and what is due of those
    that were postponed.

    Any number of roles may do this at once: an entry can be moved only once.
    """
    queues = [
        (model, keys, queue, _consumers(broker, queue))
        for model in models
        for keys in [broker.model_keys(model)]
        for queue in list_queues(broker, keys)
    ]
    # The fleet is read after the queues. A consumer joins the fleet before it reads a queue, so one
    # that was seen above and is not in the fleet has really gone.
    fleet = read_fleet(broker)
    alive, instances = fleet.consumers(), fleet.instances()
    for model, keys, queue, consumers in queues:
        for consumer in consumers - alive:
            if moved := _take_back(broker, keys, queue, consumer):
                log.warning("took %d requests for %r back from %s", moved, model, consumer)
        version, owner = keys.pinned_version(queue), keys.queue_owner(queue)
        if keys.plain(queue) == postponed_queue(keys):
            _resume_postponed(broker, keys)
        elif queue.endswith(TAKEN):  # Deleted if empty. scripts/turns.lua makes it again.
            broker.run(lua.RETIRE, (queue,))
        elif owner is not None:
            if owner not in alive:
                _retire(broker, keys, queue)
        elif (
            version is not None
            and all(about["version"] != version for about in fleet.instances_of(model).values())
            and version not in (registered := registered_versions(broker, model))
        ):
            if registered:
                _retire(broker, keys, queue)
            else:  # The model is unloaded, and its jobs wait for the next load.
                broker.run(lua.RETIRE, (queue,))
        # A reload does not change an instance's queues, so a live one among the readers serves it.
        elif consumers.isdisjoint(instances):
            _move_if_unread(broker, keys, queue)


def expire_jobs(broker: RedisClient, configs: Iterable[ModelConfig]) -> None:
    """End the jobs that are overdue, and clear away what is left of those that have expired."""
    _expire(broker, {config.name: retention_of(config) for config in configs})


def expire_unregistered(broker: RedisClient) -> None:
    """Recover and expire the jobs of models that have no configuration, such as misspelt ones.

    Such a model is forgotten once it has nothing left to tend, or for a person to look at.
    """
    key = broker.registry_keys.unregistered
    unknown = []
    for model in unregistered_models(broker):
        if broker.call("HEXISTS", broker.registry_keys.models, model):
            broker.call("SREM", key, model)
        else:
            unknown.append(model)
    if unknown:
        recover(broker, unknown)
    unfinished = _expire(broker, dict.fromkeys(unknown, retention_of(None)))
    for model in unknown:
        if broker.call("EXISTS", broker.registry_keys.just_unloaded(model)):
            continue
        if read_backlog(broker, model).unfinished:
            continue
        broker.run(lua.RETIRE, (broker.model_keys(model).intake,))
        checks = has_undelivered, has_objects, has_dead_letters
        if model not in unfinished and not any(has(broker, model) for has in checks):
            broker.call("SREM", key, model)


def _expire(broker: RedisClient, retentions: Mapping[str, str]) -> set[str]:
    """Run scripts/expire.lua for each model once, and then in turns while more is due.

    Returns the models that need later calls, as one with a job set or a kept failure does.
    """
    waiting = deque(retentions)
    due_s = time.monotonic() + _TURN_S
    unfinished = set(retentions)
    while waiting:
        model = waiting.popleft()
        arguments = (f"model {model!r}", retentions[model], "info")
        reply = broker.run(lua.EXPIRE, broker.model_keys(model).anchor, arguments)
        if reply is None:
            unfinished.discard(model)
        elif reply == lua.CALL_AGAIN and time.monotonic() < due_s:
            waiting.append(model)
    return unfinished


def _consumers(broker: RedisClient, queue: str) -> set[str]:
    try:
        rows = broker.call("XINFO", "CONSUMERS", queue, GROUP)
    except redis.ResponseError:  # Nobody has opened this queue yet.
        return set()
    return {as_dict(row)[b"name"].decode() for row in rows}


def _take_back(broker: RedisClient, keys: ModelKeys, queue: str, consumer: str) -> int:
    """Move all that a consumer holds of a queue to the retry queue. Returns how many entries."""
    total = 0
    while moved := broker.run(lua.MOVE, (queue, keys.retry), ("held", consumer)):
        total += moved
    return total


def _resume_postponed(broker: RedisClient, keys: ModelKeys) -> None:
    due_s = time.monotonic() + _TURN_S
    while time.monotonic() < due_s:
        if (next_ms := broker.run(RESUME, keys.anchor)) is None or next_ms > 0:
            return


def _move_if_unread(broker: RedisClient, keys: ModelKeys, queue: str) -> None:
    """Empty a queue that the registered configuration no longer has, such as that of a dropped
    priority level, into its `successor`. The requests are not marked as retried.
    """
    if keys.plain(queue) in (keys.queue(keys.pinned_version(queue)), keys.retry):
        return
    config = broker.call("XLEN", queue) and registered_config(broker, keys.model)
    if config and (target := successor(keys, config, queue)):
        due_s = time.monotonic() + _TURN_S
        broker.run(lua.OPEN, (queue,))
        while broker.run(lua.MOVE, (queue, target), ("unread",)) and time.monotonic() < due_s:
            pass


def _retire(broker: RedisClient, keys: ModelKeys, queue: str) -> None:
    """Delete a queue whose instance or version is gone. Its requests first move to the retry
    queue, where a live consumer answers that what they need is gone.
    """
    if broker.call("XLEN", queue):
        name = new_id("recovery")  # Only pending entries can be moved, so read them as a consumer.
        due_s = time.monotonic() + _TURN_S
        broker.run(lua.OPEN, (queue,))
        while broker.call("XREADGROUP", "GROUP", GROUP, name, "COUNT", 32, "STREAMS", queue, ">"):
            _take_back(broker, keys, queue, name)
            if time.monotonic() > due_s:
                return
    broker.run(lua.RETIRE, (queue,))
