"""A client's connection to Redis, for asyncio, and how it rides out an outage."""

import asyncio
import contextlib
import dataclasses
import itertools
import time
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import redis

from ...core.errors import Overloaded, Unavailable
from ..keys import RegistryKeys
from ..lua import Argument, Command, Script
from .address import Address, Node
from .client import RETRY_PAUSE_S, T, describe_fault
from .pools import AsyncConnectionPool
from .resp import REPLY_TIMEOUT_S, BlockingConnection
from .topology import Topology, is_outage

#: How long `close` may spend on deleting the client's keys.
_CLEANUP_TIMEOUT_S = 2.0


class AsyncRedisClient:
    """Owns a client's connections, and repeats through an outage what is safe to repeat.

    `call`, `run` and `attempt` raise `Unavailable`, or `Overloaded` if Redis's memory is full.
    They wait only for a Redis that has been reached before.
    """

    def __init__(self, address: Address) -> None:
        self.address = address
        self.registry_keys = RegistryKeys(address.namespace)
        self._pool = AsyncConnectionPool(address)
        self._topology = Topology(address, self._pool.cut)
        weakref.finalize(self, self._topology.close)
        self._refuses_calls = False
        self._has_reached_redis = False
        #: For each hash tag that is out of reach: since when, and when it was last tried.
        self._outages: dict[str, tuple[float, float]] = {}
        #: For each hash tag, how many calls have failed and are being repeated.
        self._repeating: Counter[str] = Counter()

    def expect_outages(self, timeout_s: float) -> None:
        """Wait out outages of up to `timeout_s`, even before the first call has succeeded.

        For a process that knows from another connection that the address is right.
        """
        self.address = dataclasses.replace(self.address, outage_timeout_s=timeout_s)
        self._has_reached_redis = True

    def refuse_calls(self) -> None:
        """Make calls fail from now on, at their next try, unless they are marked `last`."""
        self._refuses_calls = True

    async def close(self, garbage: Sequence[Sequence[str]] = ()) -> None:
        """Delete these keys if that can be done, and hang up. Each group has one hash tag."""
        with contextlib.suppress(redis.RedisError, OSError):
            async with asyncio.timeout(_CLEANUP_TIMEOUT_S):
                for keys in garbage if self._has_reached_redis else ():
                    await self.exchange([("UNLINK", *keys)])
        self._topology.close()
        await self._pool.close()

    async def call(self, *commands: Command, retry_key: str = "") -> list[Any]:
        """Send the commands together, and return their replies. See `attempt` for `retry_key`."""
        return await self.attempt(lambda _: self.exchange(commands), retry_key)

    async def run(
        self,
        script: Script,
        keys: Sequence[str],
        arguments: Sequence[Argument],
        *,
        last: bool = False,
        is_idempotent: bool = False,
    ) -> Any:
        """`last` marks a script that tidies up, which goes on after `refuse_calls`."""
        [reply] = await self.attempt(
            lambda _: self.exchange_script(script, keys, arguments),
            keys[0] if is_idempotent else "",
            last=last,
        )
        return reply

    async def attempt(
        self, action: Callable[[bool], Awaitable[T]], retry_key: str, *, last: bool = False
    ) -> T:
        """Run `action`, whose argument says whether an earlier try may have reached Redis.

        Only an action that is safe to repeat gives one of its keys as `retry_key`. It is then
        repeated through an outage. With `last`, it gets one try even after `refuse_calls`.
        """
        is_repeat = False
        try:
            while (last and not is_repeat) or not self._refuses_calls:
                try:
                    outcome = await action(is_repeat)
                except redis.OutOfMemoryError:
                    raise Overloaded(f"Redis at {self.address} is at its maxmemory") from None
                except (redis.RedisError, OSError) as error:
                    may_wait = retry_key and self._has_reached_redis and is_outage(error)
                    if not (may_wait and self._note_outage(retry_key) > 0):
                        raise Unavailable(describe_fault(self.address, error)) from None
                else:
                    if self._outages:
                        self._outages.pop(_hash_tag(retry_key), None)
                    return outcome
                if not is_repeat:
                    is_repeat = True
                    self._repeating[_hash_tag(retry_key)] += 1
                await asyncio.sleep(RETRY_PAUSE_S)
        finally:
            if is_repeat:
                self._repeating -= Counter([_hash_tag(retry_key)])
        raise Unavailable("the client was closed")

    def _note_outage(self, key: str) -> float:
        """Record that the key is out of reach now, and return the seconds left to wait for it.

        Calls with one hash tag share one `outage_timeout`. Otherwise calls that are made one after
        another would each wait for the whole of it.
        """
        tag = _hash_tag(key)
        now_s = time.monotonic()
        timeout_s = self.address.outage_timeout_s
        since_s, tried_s = self._outages.get(tag, (now_s, now_s))
        if tag not in self._repeating and now_s - tried_s > timeout_s + REPLY_TIMEOUT_S:
            since_s = now_s  # The record is of an earlier outage, which nobody waits for.
        self._outages[tag] = since_s, now_s
        return timeout_s - (now_s - since_s)

    def _forget_outages(self, node: Node) -> None:
        """A server has answered, so the outages that calls to it have left behind are over.

        An outage that a call still waits for stays: a server can answer reads and refuse writes.
        """
        for tag in self._outages.keys() - self._repeating.keys():
            if self._topology.known([(tag + "}",)]) == node:
                del self._outages[tag]

    async def exchange_script(
        self,
        script: Script,
        keys: Sequence[str],
        arguments: Sequence[Argument],
        then: Sequence[Command] = (),
    ) -> list[Any]:
        """Like `exchange`, for a script that is followed by the commands in `then`."""
        try:
            return await self.exchange([script.by_hash(keys, arguments), *then])
        except redis.exceptions.NoScriptError:
            return await self.exchange([script.by_source(keys, arguments), *then])

    async def exchange(self, commands: Sequence[Command]) -> list[Any]:
        """One try, on one connection to the first key's server. Raises redis-py's errors."""
        topology = self._topology
        for redirects in itertools.count():
            node = topology.known(commands) or await asyncio.to_thread(topology.locate, commands)
            try:
                replies = await self._pool.exchange(node, commands)
                break
            except redis.RedisError as error:
                if (pause_s := topology.pause_before_redirect(error, node, redirects)) is None:
                    raise
            await asyncio.sleep(pause_s)
        self._has_reached_redis = True
        if self._outages:
            self._forget_outages(node)
        return replies

    async def exceeds_bulk_limit(self, key: str, size: int) -> bool:
        """Whether this size is over the `proto-max-bulk-len` of the key's server.

        If it is not, the answer takes half a second: see `BlockingConnection.exceeds_bulk_limit`.
        """
        connection = BlockingConnection(self.address, lambda: self._topology.locate([(key,)]))
        return await asyncio.to_thread(connection.exceeds_bulk_limit, size)


def _hash_tag(key: str) -> str:
    """The key up to its closing brace. Keys that agree in this are on the same server."""
    return key.partition("}")[0]
