"""A role's blocking connection to Redis, and its view of Redis's clock."""

import logging
import math
import time
import weakref
from collections.abc import Callable, Sequence
from operator import length_hint
from typing import Any, TypeVar

import redis

from ...core.errors import ConfigError, Unavailable
from ..keys import ModelKeys, RegistryKeys
from ..lua import Argument, Command, Script
from .address import Address, Node
from .pools import ConnectionPool
from .resp import BlockingConnection, may_be_oversized
from .topology import Topology

log = logging.getLogger(__name__)

T = TypeVar("T")

#: What the blocking side of `broker/` raises, for the folders that may not import redis-py.
RedisError = redis.RedisError

#: How long to leave a Redis alone after it has failed.
RETRY_PAUSE_S = 0.2

#: `refresh_clock` asks Redis for the time at most this often.
_CLOCK_REFRESH_S = 60.0


class Oversized(redis.RedisError):
    """An argument is over the server's `proto-max-bulk-len`, so repeating it cannot help."""


class RedisClient:
    """Owns a role's connections. Safe to share between threads. Raises `redis.RedisError`.

    It follows a cluster's redirections, but never repeats a command that may have run.
    """

    def __init__(self, address: Address) -> None:
        self.address = address
        self.registry_keys = RegistryKeys(address.namespace)
        self.pool = ConnectionPool(address)
        self._topology = Topology(address, self.pool.cut)
        weakref.finalize(self, self._topology.close)
        #: Redis's clock minus `time.monotonic()`. Until Redis is asked, the host's clock stands in.
        self._clock_offset_s = time.time() - time.monotonic()
        self._clock_read_s = -math.inf

    def model_keys(self, model: str) -> ModelKeys:
        return ModelKeys(self.address.namespace, model)

    def call(self, *command: Argument) -> Any:
        """One command, and its reply as RESP2 gives it. Its first key says where it goes."""
        redirects = 0
        while True:
            node = self._topology.locate((command,))
            try:
                return self.pool.call(node, command)
            except redis.RedisError as error:
                if (
                    pause_s := self._topology.pause_before_redirect(error, node, redirects)
                ) is None:
                    self._raise_if_oversized(error, node, command)
                    raise
            redirects += 1
            time.sleep(pause_s)

    def run(self, script: Script, keys: Sequence[str], arguments: Sequence[Argument] = ()) -> Any:
        try:
            return self.call(*script.by_hash(keys, arguments))
        except redis.exceptions.NoScriptError:
            return self.call(*script.by_source(keys, arguments))

    def try_to_send(
        self, script: Script, keys: Sequence[str], arguments: Sequence[Argument]
    ) -> BlockingConnection | None:
        """Send a script that is safe to repeat, and do not wait. `pool.receive` reads the reply.

        If this returns None, or the reply is an error, the caller must `run` the script: only that
        follows redirections, and loads a script that the server does not have.
        """
        command = script.by_hash(keys, arguments)
        try:
            return self.pool.send(self._topology.locate((command,)), command)
        except redis.RedisError:
            return None

    def retry(self, action: Callable[[], T], give_up: Callable[[], bool]) -> T:
        """Repeat an action that is safe to repeat until Redis takes it."""
        complained = False
        while True:
            try:
                return action()
            except redis.RedisError as error:
                if isinstance(error, Oversized) or give_up():
                    raise
                if not complained:
                    log.warning("%s; waiting for it", describe_fault(self.address, error))
                    complained = True
                time.sleep(RETRY_PAUSE_S)

    def dedicated_connection(self, key: str = "") -> BlockingConnection:
        """A connection outside the pool, for reads that block.

        Each time that it connects, it goes to the server that has this key, or else the registry.
        """
        return self.pool.make(lambda: self._topology.locate([(key,)]))

    def now(self) -> float:
        """Seconds on Redis's clock, which all roles share however their own clocks are set."""
        return time.monotonic() + self._clock_offset_s

    def refresh_clock(self) -> None:
        if time.monotonic() - self._clock_read_s > _CLOCK_REFRESH_S:
            # A reading is wrong by up to half of its round trip, so keep the quickest of a few.
            _, self._clock_offset_s = min(self._read_clock() for _ in range(5))
            self._clock_read_s = time.monotonic()

    def _raise_if_oversized(self, error: redis.RedisError, node: Node, command: Command) -> None:
        size = max(map(length_hint, command))
        if may_be_oversized(error, size) and self.pool.make(lambda: node).exceeds_bulk_limit(size):
            raise Oversized(f"{size} bytes, which is over Redis's proto-max-bulk-len") from None

    def _read_clock(self) -> tuple[float, float]:
        """The seconds that the round trip took, and the offset of Redis's clock that it shows."""
        before = time.monotonic()
        seconds, microseconds = self.call("TIME")
        after = time.monotonic()
        return after - before, int(seconds) + int(microseconds) / 1e6 - (before + after) / 2

    def check_server(self) -> None:
        """Refuse a Redis that cannot work, and warn about one that can lose work."""
        try:
            reports = {node: self.pool.call(node, ("INFO",)) for node in self._topology.masters()}
            self.refresh_clock()
        except redis.RedisError as error:
            raise Unavailable(describe_fault(self.address, error)) from None
        for node, report in reports.items():
            info = dict(line.split(":", 1) for line in report.decode().splitlines() if ":" in line)
            self._check_info(f"{node.host}:{node.port}" if node.port else node.host, info)

    def _check_info(self, place: str, info: dict[str, str]) -> None:
        version = info.get("redis_version", "7")
        if int(version.partition(".")[0]) < 7:
            raise ConfigError(f"Redis at {place} is version {version}; 7.0 is the least")
        mode = info.get("redis_mode") or info.get("server_mode")
        if mode == "sentinel":
            raise ConfigError(f"{place} is a Sentinel; use a redis+sentinel:// URL")
        if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
            log.warning(
                "Redis at %s has the maxmemory-policy %s, which can drop work; set noeviction",
                place,
                policy,
            )

    def close(self) -> None:
        self._topology.close()
        self.pool.close()


def describe_fault(address: Address, error: BaseException) -> str:
    return f"cannot use Redis at {address}: {str(error) or 'it did not answer'}"


def as_dict(flat: Sequence[Any]) -> dict[bytes, Any]:
    """RESP2 gives maps as a flat list of names and values."""
    items = iter(flat)
    return dict(zip(items, items))  # noqa: B905 (`strict` triples the cost)
