"""A role's blocking connection to Redis, and its view of Redis's clock."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ..core.errors import ConfigError, Unavailable
from .address import Address
from .keys import ModelKeys, RegistryKeys
from .lua import Argument, Script

log = logging.getLogger(__name__)

T = TypeVar("T")

CONNECT_TIMEOUT_S = 5.0
#: For any reply. Blocking reads stay well below it.
REPLY_TIMEOUT_S = 30.0
#: How long to leave a Redis alone after it has failed.
RETRY_PAUSE_S = 0.2

_CLOCK_REFRESH_S = 60.0


class Broker:
    """Safe to share between threads. Raises `redis.RedisError`, and never retries by itself."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.registry_keys = RegistryKeys(address.namespace)
        self._pool = redis.ConnectionPool.from_url(
            address.redis_url,
            protocol=2,
            retry=Retry(NoBackoff(), 0),  # A blind retry would repeat writes and strand reads.
            socket_timeout=REPLY_TIMEOUT_S,
            socket_connect_timeout=CONNECT_TIMEOUT_S,
        )
        self._clock_offset_s = time.time() - time.monotonic()
        self._clock_read_s = -math.inf

    def model_keys(self, model: str) -> ModelKeys:
        return ModelKeys(self.address.namespace, model)

    def call(self, *command: Argument) -> Any:
        """One command, and its reply as RESP2 gives it."""
        connection = self._pool.get_connection()
        try:
            connection.send_packed_command([hiredis.pack_command(command)], check_health=False)
            return connection.read_response()
        finally:
            self._pool.release(connection)

    def run(self, script: Script, keys: Sequence[str], arguments: Sequence[Argument] = ()) -> Any:
        try:
            return self.call(*script.by_hash(keys, arguments))
        except redis.exceptions.NoScriptError:
            return self.call(*script.by_source(keys, arguments))

    def insist(self, action: Callable[[], T], give_up: Callable[[], bool]) -> T:
        """Repeat an action that is safe to repeat until Redis takes it."""
        complained = False
        while True:
            try:
                return action()
            except redis.RedisError as error:
                if give_up():
                    raise
                if not complained:
                    log.warning("waiting for Redis at %s: %s", self.address, error)
                    complained = True
                time.sleep(RETRY_PAUSE_S)

    def dedicated_connection(self) -> Any:
        """One outside the pool, for reads that block."""
        return self._pool.connection_class(**self._pool.connection_kwargs)

    def now(self) -> float:
        """Seconds on Redis's clock, which all roles share however their own clocks are set."""
        return time.monotonic() + self._clock_offset_s

    def refresh_clock(self) -> None:
        if time.monotonic() - self._clock_read_s > _CLOCK_REFRESH_S:
            # A reading is wrong by up to half of its round trip, so keep the quickest of a few.
            _, self._clock_offset_s = min(self._read_clock() for _ in range(5))
            self._clock_read_s = time.monotonic()

    def _read_clock(self) -> tuple[float, float]:
        before = time.monotonic()
        seconds, microseconds = self.call("TIME")
        after = time.monotonic()
        return after - before, int(seconds) + int(microseconds) / 1e6 - (before + after) / 2

    def check_server(self) -> None:
        """Refuse a Redis that cannot work, and warn about one that can lose work."""
        try:
            lines = self.call("INFO").decode().splitlines()
            self.refresh_clock()
        except redis.RedisError as error:
            raise Unavailable(f"cannot use Redis at {self.address}: {error}") from None
        info = dict(line.split(":", 1) for line in lines if ":" in line)
        version = info.get("redis_version", "7")
        if int(version.partition(".")[0]) < 7:
            raise ConfigError(f"Redis at {self.address} is version {version}; 7.0 is the least")
        policy = info.get("maxmemory_policy", "noeviction")
        if policy != "noeviction":
            log.warning(
                "Redis's maxmemory-policy is %s, which can drop work; set noeviction", policy
            )

    def close(self) -> None:
        self._pool.disconnect()


def as_dict(flat: Sequence[Any]) -> dict[bytes, Any]:
    """RESP2 gives maps as a flat list of names and values."""
    items = iter(flat)
    return dict(zip(items, items))  # noqa: B905 (`strict` triples the cost)
