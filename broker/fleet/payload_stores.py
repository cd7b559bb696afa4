"""Which payload stores a namespace has, and which one each model's producers are to use.

Only workers add to the registry's set of stores, so a reference to any other is never followed.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import redis

from ...core.config import ModelConfig
from ...core.errors import ConfigError, Unavailable
from ...core.graph import with_steps
from ...core.names import brief
from ...core.stored import PayloadStore, references
from ...core.tensor import Tensor
from ...storage.payloads import fetch
from ..connection.async_client import AsyncRedisClient
from ..connection.client import RedisClient, as_dict
from ..keys import GROUP, ModelKeys
from .membership import Fleet


class StoreOffer(msgspec.Struct, frozen=True):
    """The store to which producers may write a model's large inputs.

    The offer stays in Redis after the model's workers have gone, so jobs can queue while none runs.
    """

    store: PayloadStore
    #: The consumers that can take references. One of an earlier release would not withdraw the
    #: offer, so producers look for themselves whether the queue has any others.
    readers: frozenset[str]


_decode_offer = msgspec.json.Decoder(StoreOffer).decode


def next_offer(
    fleet: Fleet,
    config: ModelConfig,
    models: Mapping[str, ModelConfig],
    before: StoreOffer | None,
    known_to_queue: set[str],
) -> StoreOffer | None:
    """The offer that is to replace `before`. `known_to_queue` has the queue's consumers in Redis.

    None if a worker that runs the model or its steps has no store, or if a coordinator that could
    get the request cannot take references.
    """
    workers = [member for leaf in _leaves(config, models) for member in fleet.readers_of(leaf)]
    # While no worker runs the model, the earlier offer's store stands.
    stores = [worker.payload_store for worker in workers] or [before.store if before else None]
    if config.is_ensemble:
        coordinators = fleet.readers_of(config)
        if not all(coordinator.reads_stored for coordinator in coordinators):
            return None
        readers = {coordinator.id for coordinator in coordinators}
    else:
        readers = set(fleet.instances_of(config.name))
    if None in stores:
        return None
    # Readers that have left stay in the offer while the queue lists them, or `read_offer` would
    # take them for consumers of an earlier release.
    still_listed = before.readers & known_to_queue if before else frozenset()
    # If the workers' stores differ, `min` has every role choose the same one.
    return StoreOffer(min(filter(None, stores)), still_listed | readers)


def publish_offer(
    broker: RedisClient, fleet: Fleet, config: ModelConfig, models: Mapping[str, ModelConfig]
) -> None:
    keys = broker.model_keys(config.name)
    before = (record := broker.call("GET", keys.store_offer)) and _decode_offer(record)
    try:
        consumers = _names(broker.call("XINFO", "CONSUMERS", keys.intake, GROUP))
    except redis.ResponseError:  # Nobody has opened this queue yet.
        consumers = set()
    if (offer := next_offer(fleet, config, models, before, consumers)) == before:
        return
    if offer is None:
        broker.call("DEL", keys.store_offer)
    else:
        broker.call("SET", keys.store_offer, msgspec.json.encode(offer))


async def read_offer(broker: AsyncRedisClient, keys: ModelKeys) -> PayloadStore | None:
    """The store for a job that is submitted now, if there is one."""
    [record] = await broker.call(("GET", keys.store_offer), retry_key=keys.store_offer)
    if not record:
        return None
    offer = _decode_offer(record)
    rows: list[Any] = []
    try:
        [rows] = await broker.call(
            ("XINFO", "CONSUMERS", keys.intake, GROUP), retry_key=keys.intake
        )
    except Unavailable as error:
        # These two only mean that nobody has opened the queue yet, so it has no consumers.
        if "NOGROUP" not in str(error) and "no such key" not in str(error):
            raise
    return offer.store if _names(rows) <= offer.readers else None


def register_store(broker: RedisClient, url: str) -> None:
    broker.call("SADD", broker.registry_keys.stores, url)


def registered_stores(broker: RedisClient) -> set[str]:
    return {url.decode() for url in broker.call("SMEMBERS", broker.registry_keys.stores)}


async def is_registered_store(broker: AsyncRedisClient, url: str) -> bool:
    key = broker.registry_keys.stores
    [found] = await broker.call(("SISMEMBER", key, url), retry_key=key)
    return bool(found)


def foreign_store(url: str) -> Unavailable:
    return Unavailable(f"{brief(url)} is not a payload store that any worker was started with")


class StoreRoster:
    """A role's cache of the registered stores. A URL that it lacks makes it read them again."""

    def __init__(self, broker: RedisClient) -> None:
        self._broker = broker
        self._urls: set[str] = set()

    def __contains__(self, url: str) -> bool:
        """Raises `redis.RedisError`."""
        if url not in self._urls:
            self._urls |= registered_stores(self._broker)
        return url in self._urls

    def fetch(self, tensors: dict[str, Tensor], give_up: Callable[[], bool]) -> dict[str, Tensor]:
        """The tensors with their bytes. `give_up` says whether to wait no longer for Redis.

        Raises `StoreError` for a fault that may pass, and else `Unavailable`.
        """
        for url in {reference.store for _, reference in references(tensors)}:
            if not self._broker.retry(functools.partial(self.__contains__, url), give_up):
                raise foreign_store(url)
        try:
            return fetch(tensors)
        except ConfigError as error:
            raise Unavailable(str(error)) from None


def _leaves(config: ModelConfig, models: Mapping[str, ModelConfig]) -> list[ModelConfig]:
    """The models that run an ensemble's steps, at any depth. For any other model, itself."""
    known = {**models, config.name: config}
    found = (known[name] for name in with_steps([config.name], known) & known.keys())
    return [each for each in found if not each.is_ensemble]


def _names(consumers: list[Any]) -> set[str]:
    return {as_dict(row)[b"name"].decode() for row in consumers}
