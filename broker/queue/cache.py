"""A model's response cache, which the whole fleet shares. If Redis fails, it just misses."""

import contextlib
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Self

import redis

from ...core import wire
from ...core.config import ModelConfig
from ...core.messages import Request, Result
from ...core.tensor import as_tensor
from .. import lua
from ..connection.client import RedisClient

MAX_CACHE_BYTES = 64 * 2**20

#: The whole cache expires this long after its last write.
_TTL_S = 3600
#: The most responses in one call of scripts/cache.lua.
_MAX_CALL_ITEMS = 256


class ResponseCache:
    """The cached responses of one version of a model, under one configuration."""

    def __init__(self, broker: RedisClient, config: ModelConfig, version: int) -> None:
        self._broker = broker
        self._keys = broker.model_keys(config.name)
        self._version = version
        #: Both go into each digest, so that another configuration, version or scope misses.
        self._salt = f"{config.fingerprint} {version}"
        self._scope = ""

    @classmethod
    def of(cls, broker: RedisClient, config: ModelConfig, version: int) -> Self | None:
        """None for a model that has no response cache."""
        return cls(broker, config, version) if config.caches_responses else None

    def scope_to(self, instances: Mapping[str, Collection[str]]) -> None:
        """From now on, share entries only with caches that were given these same instances."""
        listing = sorted((model, sorted(names)) for model, names in instances.items())
        self._scope = hashlib.sha256(wire.pack(listing)).hexdigest()

    def digest(self, request: Request) -> bytes:
        """The cache key: a hash of all that the answer may depend on, except the request's id."""
        inputs, parameters = sorted(request.inputs.items()), sorted(request.parameters.items())
        salt = self._salt + self._scope
        content: list[object] = [salt, inputs, sorted(request.outputs), parameters]
        if any(sequence := (request.sequence_id, request.sequence_start, request.sequence_end)):
            content.append(sequence)
        return hashlib.sha256(wire.pack(content)).digest()

    def look_up(self, digests: Sequence[bytes]) -> list[Result | None]:
        try:
            found = self._broker.call("HMGET", self._keys.cache, *digests) if digests else []
            now_ms = round(self._broker.now() * 1000)
            uses = [p for d, hit in zip(digests, found, strict=True) if hit for p in (now_ms, d)]
            if uses:
                self._broker.call("ZADD", self._keys.cache_uses, "XX", *uses)
        except redis.RedisError:
            return [None] * len(digests)
        return [hit and self._result(hit) for hit in found]

    def store(self, entries: Iterable[tuple[bytes, Result]]) -> None:
        """Errors are not kept, nor a response that would push out much of the rest."""
        pairs = [
            (digest, wire.pack((result.outputs, result.parameters)))
            for digest, result in entries
            if result.error is None and result.size <= MAX_CACHE_BYTES // 16
        ]
        for start in range(0, len(pairs), _MAX_CALL_ITEMS):
            flat = [part for pair in pairs[start : start + _MAX_CALL_ITEMS] for part in pair]
            with contextlib.suppress(redis.RedisError):
                self._broker.run(lua.CACHE, self._keys.anchor, (MAX_CACHE_BYTES, _TTL_S, *flat))

    def _result(self, stored: bytes) -> Result:
        outputs, parameters, *_ = wire.unpack(stored)  # A later release may add fields.
        tensors = {name: as_tensor(parts) for name, parts in outputs.items()}
        return Result(tensors, None, parameters, version=self._version)
