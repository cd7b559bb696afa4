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

_TIDYING_S = 2.0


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
        self._refuses_calls = self._reached = False
        #: For each hash tag that is out of reach: since when, and when it was last tried.
        self._outages: dict[str, tuple[float, float]] = {}
        #: For each hash tag, how many calls have failed and are being repeated.
        self._repeating: Counter[str] = Counter()

    def expect_outages(self, timeout_s: float) -> None:
        """For a process that has reached this Redis by other means, and can wait this long."""
        self.address = dataclasses.replace(self.address, outage_timeout_s=timeout_s)
        self._reached = True

    def refuse_calls(self) -> None:
        self._refuses_calls = True

    async def close(self, garbage: Sequence[Sequence[str]] = ()) -> None:
        """Delete these keys if that can be done, and hang up. Each group has one hash tag."""
        with contextlib.suppress(redis.RedisError, OSError):
            async with asyncio.timeout(_TIDYING_S):
                for keys in garbage if self._reached else ():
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

        An action that is safe to repeat gives one of its keys as `retry_key`.
        """
        again = False
        try:
            while last or not self._refuses_calls:
                try:
                    outcome = await action(again)
                except redis.OutOfMemoryError:
                    raise Overloaded(f"Redis at {self.address} is at its maxmemory") from None
                except (redis.RedisError, OSError) as error:
                    may_wait = retry_key and self._reached and is_outage(error)
                    if not (may_wait and self._note_outage(retry_key) > 0):
                        raise Unavailable(describe_fault(self.address, error)) from None
                else:
                    if self._outages:
                        self._outages.pop(_tag(retry_key), None)
                    return outcome
                if not again:
                    again = True
                    self._repeating[_tag(retry_key)] += 1
                await asyncio.sleep(RETRY_PAUSE_S)
        finally:
            if again:
                self._repeating -= Counter([_tag(retry_key)])
        raise Unavailable("the client was closed")

    def _note_outage(self, key: str) -> float:
        """Record that the key is out of reach now, and return the seconds left to wait for it.

        Calls to one slot share one `outage_timeout`, or each in line would wait all of it.
        """
        tag, now_s, timeout_s = _tag(key), time.monotonic(), self.address.outage_timeout_s
        since_s, tried_s = self._outages.get(tag, (now_s, now_s))
        if tag not in self._repeating and now_s - tried_s > timeout_s + REPLY_TIMEOUT_S:
            since_s = now_s  # That was another outage.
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
        try:
            return await self.exchange([script.by_hash(keys, arguments), *then])
        except redis.exceptions.NoScriptError:
            return await self.exchange([script.by_source(keys, arguments), *then])

    async def exchange(self, commands: Sequence[Command]) -> list[Any]:
        """One try, on one connection to the first key's server. Raises redis-py's errors."""
        topology = self._topology
        for detours in itertools.count():
            node = topology.known(commands) or await asyncio.to_thread(topology.locate, commands)
            try:
                replies = await self._pool.exchange(node, commands)
                break
            except redis.RedisError as error:
                if (pause_s := topology.detour(error, node, detours)) is None:
                    raise
            await asyncio.sleep(pause_s)
        self._reached = True
        if self._outages:
            self._forget_outages(node)
        return replies

    async def refuses(self, key: str, size: int) -> bool:
        """Whether this size is over the `proto-max-bulk-len` of the key's server. A no is slow."""
        connection = BlockingConnection(self.address, lambda: self._topology.locate([(key,)]))
        return await asyncio.to_thread(connection.refuses, size)


def _tag(key: str) -> str:
    return key.partition("}")[0]
