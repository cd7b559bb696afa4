"""The models that a namespace knows. They stay registered while no worker runs them.

A record holds the configuration itself. A context keeps the copy that it started with, so nothing
looks up an old configuration, and nothing has to collect them.
"""

import hashlib
import json
import logging
from collections.abc import Collection, Iterable

from ...core.config import ModelConfig
from ...core.errors import Unsupported
from ...core.wire import FORMAT_VERSION
from .. import lua
from ..connection.client import RedisClient, as_dict

log = logging.getLogger(__name__)

#: A model that is missing for longer than this was unloaded, and not just lost by Redis.
RESTORATION_S = 3.0
#: For this long after an unload, a client's copy of the configuration may still let jobs in.
_STALE_CONFIG_MS = 5000
_UNREGISTER = lua.Script("unregister")


def encode_record(config: ModelConfig) -> str:
    content = {"versions": config.versions, "config": config.document}
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
    return json.dumps({"v": FORMAT_VERSION, "digest": digest, **content})


def decode_record(record: bytes | str) -> ModelConfig:
    fields = json.loads(record)
    if fields["v"] != FORMAT_VERSION:
        raise Unsupported(f"a model is registered in format version {fields['v']}; upgrade")
    return ModelConfig(fields["config"], tuple(fields["versions"]))


def register(broker: RedisClient, configs: Iterable[ModelConfig], *, replace: bool) -> None:
    keys = broker.registry_keys
    records = [part for config in configs for part in (config.name, encode_record(config))]
    broker.run(lua.REGISTER, (keys.models, keys.changes), (int(replace), *records))


def unregister(broker: RedisClient, names: Collection[str]) -> None:
    """Take models out of the registry. Their jobs stay queued; coordinators expire the overdue."""
    if names:
        keys = broker.registry_keys
        used = keys.models, keys.changes, keys.unregistered, *map(keys.just_unloaded, names)
        broker.run(_UNREGISTER, used, (_STALE_CONFIG_MS, *names))


def unregister_others(broker: RedisClient, kept: Iterable[str]) -> None:
    names = map(bytes.decode, broker.call("HKEYS", broker.registry_keys.models))
    unregister(broker, set(names).difference(kept))


def registered_config(broker: RedisClient, model: str) -> ModelConfig | None:
    """None if the model is not registered, or is in a later release's format."""
    record = broker.call("HGET", broker.registry_keys.models, model)
    try:
        return decode_record(record) if record else None
    except Unsupported:
        return None


def registered_versions(broker: RedisClient, model: str) -> tuple[int, ...]:
    record = broker.call("HGET", broker.registry_keys.models, model)
    return tuple(json.loads(record)["versions"]) if record else ()


def unregistered_models(broker: RedisClient) -> set[str]:
    """The models that have jobs or dead letters but no configuration."""
    return set(map(bytes.decode, broker.call("SMEMBERS", broker.registry_keys.unregistered)))


def await_change(broker: RedisClient, after: bytes, timeout_s: float = 2.0) -> None:
    """Returns once the models or the fleet's members change, or the time is up."""
    block_ms = max(1, round(timeout_s * 1000))
    broker.call("XREAD", "BLOCK", block_ms, "STREAMS", broker.registry_keys.changes, after)


class Catalog:
    """Reads every registered model. One whose record has not changed keeps its object."""

    def __init__(self, broker: RedisClient) -> None:
        self._broker = broker
        self._decoded: dict[bytes, ModelConfig] = {}

    def read(self) -> dict[str, ModelConfig]:
        records = as_dict(self._broker.call("HGETALL", self._broker.registry_keys.models))
        known, self._decoded = self._decoded, {}
        for name, record in records.items():
            try:
                self._decoded[record] = known.get(record) or decode_record(record)
            except (Unsupported, ValueError, KeyError, TypeError, AttributeError) as error:
                log.warning("skipping the registered model %r: %s", name.decode(), error)
        return {config.name: config for config in self._decoded.values()}
