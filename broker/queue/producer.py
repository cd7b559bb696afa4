"""The producer's side of Redis, for asyncio: admitting requests and reading what comes back."""

import asyncio
import contextlib
import dataclasses
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import redis
from redis.exceptions import OutOfMemoryError

from ...core.config import ModelConfig
from ...core.errors import Overloaded, Unavailable, Unsupported
from ...core.messages import REPLY_JOB
from .. import lua
from ..connection.address import Address, Durability, Node
from ..connection.client import RETRY_PAUSE_S, T, describe_fault
from ..connection.pools import REPLY_TIMEOUT_S, AsyncConnectionPool
from ..connection.topology import Topology, is_outage
from ..fleet.registry import decode_record
from ..keys import ModelKeys, RegistryKeys
from . import large_requests
from .routing import Admission

_BLOCK_MS = 1000
_TIDYING_S = 2.0
_FINISHED = ("succeeded", "failed", "cancelled")


@dataclass(frozen=True, slots=True)
class JobState:
    state: str
    reply: str
    #: Whatever its submitter wanted kept with it. A gateway keeps how to present the outputs.
    note: bytes | None
    #: How many responses it has had so far.
    count: int
    #: Seconds until it expires, if it can.
    remaining_s: float | None
    #: Those that were asked for, as far as they exist.
    responses: list[bytes]
    #: Tells one run of it from another.
    started: bytes | None = None

    @property
    def finished(self) -> bool:
        return self.state in _FINISHED


class AsyncRedisClient:
    """Redis faults are raised as `Unavailable`, or as `Overloaded` if its memory is full.

    What is safe to repeat is repeated through an outage, if Redis has ever been reached.
    """

    def __init__(self, address: Address) -> None:
        self.address = address
        self._registry = RegistryKeys(address.namespace)
        self._pool = AsyncConnectionPool(address)
        self._topology = Topology(address, self._pool.cut)
        weakref.finalize(self, self._topology.close)
        self._closed = self._reached = self._can_fsync = False
        #: Whether large requests can go round Lua, once that is known. While a cluster moves a
        #: slot, the script could fail after they had been appended.
        self._can_bypass = False if address.kind == "cluster" else None
        self._probing = asyncio.Lock()
        #: For each hash tag that is out of reach: since when, and when it was last tried.
        self._outages: dict[str, tuple[float, float]] = {}

    def expect_outages(self, timeout_s: float) -> None:
        """For a process that has reached this Redis by other means, and can wait this long."""
        self.address = dataclasses.replace(self.address, outage_timeout_s=timeout_s)
        self._reached = True

    def refuse_calls(self) -> None:
        self._closed = True

    async def close(self, *garbage: str) -> None:
        """Delete these keys if that can be done, and hang up."""
        by_tag: dict[str, list[str]] = {}
        for key in garbage:
            by_tag.setdefault(_tag(key), []).append(key)
        with contextlib.suppress(redis.RedisError, OSError):
            async with asyncio.timeout(_TIDYING_S):
                for keys in by_tag.values() if self._reached else ():
                    await self._exchange([("UNLINK", *keys)])
        self._topology.close()
        await self._pool.close()

    async def config(self, model: str) -> ModelConfig | None:
        models = self._registry.models
        [record] = await self._call(("HGET", models, model), repeat=models)
        return decode_record(record) if record else None

    async def model_names(self) -> list[str]:
        [names] = await self._call(("HKEYS", self._registry.models), repeat=self._registry.models)
        return [name.decode() for name in names]

    async def note_unregistered(self, model: str) -> None:
        """So that coordinators expire its jobs, though no worker may ever come for them."""
        key = self._registry.unregistered
        await self._call(("SADD", key, model), repeat=key)

    async def follow(
        self, stream: str, after: bytes, spent: Sequence[bytes] = ()
    ) -> list[tuple[bytes, list[bytes]]]:
        """Delete the spent entries, and wait a moment for those after this id."""
        commands: list[lua.Command] = [("XREAD", "BLOCK", _BLOCK_MS, "STREAMS", stream, after)]
        if spent:
            commands.insert(0, ("XDEL", stream, *spent))
        *_, reply = await self._call(*commands)
        return reply[0][1] if reply else []

    async def read_group(
        self, stream: str, group: str, consumer: str, count: int, block_s: float
    ) -> list[tuple[bytes, list[bytes]]]:
        options = ("COUNT", count, "BLOCK", max(1, round(block_s * 1000)))
        [reply] = await self._call(
            ("XREADGROUP", "GROUP", group, consumer, *options, "STREAMS", stream, ">"),
            repeat=stream,
        )
        return reply[0][1] if reply else []

    async def read_jobs(
        self, keys: ModelKeys, wanted: Sequence[tuple[str, range]]
    ) -> list[JobState | None]:
        """For each job's key, and the indexes of the responses wanted. None if there is no job."""
        fields = ("state", "reply", "note", "count", "started")
        reads = [("HMGET", keys.job(key), *fields, *at) for key, at in wanted]
        deadlines = ("ZMSCORE", keys.deadlines, *(key for key, _ in wanted))
        (seconds, microseconds), due, *jobs = await self._call(
            ("TIME",), deadlines, *reads, repeat=keys.deadlines
        )
        now_s = int(seconds) + int(microseconds) / 1e6
        return [
            state
            and JobState(
                state.decode(),
                reply.decode() if reply else REPLY_JOB,
                note,
                int(count or 0),
                due_ms and float(due_ms) / 1000 - now_s,
                list(filter(None, responses)),
                started,
            )
            for (state, reply, note, count, started, *responses), due_ms in zip(
                jobs, due, strict=True
            )
        ]

    async def run(
        self,
        script: lua.Script,
        keys: Sequence[str],
        arguments: Sequence[lua.Argument],
        *,
        last: bool = False,
        repeat: bool = False,
    ) -> Any:
        """`last` is for tidying up, which goes on after `refuse_calls`."""
        [reply] = await self._attempt(
            lambda _: self._run(script, keys, arguments), keys[0] if repeat else "", last=last
        )
        return reply

    async def admit(
        self, keys: ModelKeys, admissions: Sequence[Admission], arguments: Sequence[lua.Argument]
    ) -> tuple[Any, str]:
        """The script's reply; and what fell short of the URL's durability, if anything did."""
        durability = self.address.durability
        if durability and not any(item.is_job for item in admissions):
            durability = None
        waits = [_wait_command(durability)] if durability else []
        anyway = all(item.is_begun for item in admissions)

        def attempt(again: bool) -> Awaitable[list[Any]]:
            # A repeat must learn what became of its first try, even from a Redis that is full.
            if anyway or again:
                return self._run(lua.ADMIT_ANYWAY, keys.anchor, arguments, waits)
            if self._can_bypass is not False and large_requests.suits(admissions):
                return self._admit_large(keys, admissions, arguments, waits)
            return self._run(lua.ADMIT, keys.anchor, arguments, waits)

        reply, *counts = await self._attempt(attempt, keys.load)
        return reply, _shortfall(durability, counts[0]) if durability else ""

    async def _admit_large(
        self,
        keys: ModelKeys,
        admissions: Sequence[Admission],
        arguments: Sequence[lua.Argument],
        then: Sequence[lua.Command],
    ) -> list[Any]:
        try:
            if not self._can_bypass:
                await self._exchange(large_requests.rehearsal(keys))
                self._can_bypass = True
            commands = large_requests.transaction(keys, admissions, arguments)
            executed, *counts = (await self._exchange([*commands, *then]))[len(commands) - 1 :]
        except redis.ResponseError as error:
            if not (self._can_bypass or isinstance(error, OutOfMemoryError) or is_outage(error)):
                self._can_bypass = False
            # The plain way either works or names the cause, and the call's number makes it safe.
            return await self._run(lua.ADMIT, keys.anchor, arguments, then)
        reply, undoing = large_requests.outcome(admissions, executed)
        if undoing:
            await self._exchange(undoing)
        if isinstance(reply, Exception):  # No second try: a consumer may have been quicker.
            self._can_bypass = None
            raise reply
        return [reply, *counts]

    async def check_durability(self, keys: ModelKeys) -> None:
        """Raises `Unsupported` if Redis cannot wait for what the URL asks."""

        async def probe(_: bool) -> None:
            try:
                await self._exchange([("EXISTS", keys.load), ("WAITAOF", 1, 0, 1)])
            except redis.ResponseError as error:
                if is_outage(error):
                    raise
                raise Unsupported(
                    "wait_fsync needs Redis 7.2 or Valkey, with `appendonly yes`; "
                    + describe_fault(self.address, error)
                ) from None

        if self.address.durability and self.address.durability.fsync:
            async with self._probing:  # Callers keep their order.
                if not self._can_fsync:
                    await self._attempt(probe, keys.load)
                    self._can_fsync = True

    async def _call(self, *commands: lua.Command, repeat: str = "") -> list[Any]:
        return await self._attempt(lambda _: self._exchange(commands), repeat)

    async def _attempt(
        self, action: Callable[[bool], Awaitable[T]], repeat: str, *, last: bool = False
    ) -> T:
        """`repeat` is one of the action's keys, if it is safe to repeat. It is told if it is."""
        again = False
        while last or not self._closed:
            try:
                outcome = await action(again)
            except OutOfMemoryError:
                raise Overloaded(f"Redis at {self.address} is at its maxmemory") from None
            except (redis.RedisError, OSError) as error:
                if not (repeat and self._reached and is_outage(error) and self._waits_for(repeat)):
                    raise Unavailable(describe_fault(self.address, error)) from None
            else:
                if self._outages:
                    self._outages.pop(_tag(repeat), None)
                return outcome
            again = True
            await asyncio.sleep(RETRY_PAUSE_S)
        raise Unavailable("the client was closed")

    def _waits_for(self, key: str) -> bool:
        """Calls share their patience, or those that wait in line would each have all of it."""
        now_s, timeout_s = time.monotonic(), self.address.outage_timeout_s
        since_s, tried_s = self._outages.get(_tag(key), (now_s, now_s))
        if now_s - tried_s > timeout_s + REPLY_TIMEOUT_S:  # That was another outage.
            since_s = now_s
        self._outages[_tag(key)] = since_s, now_s
        return now_s - since_s < timeout_s

    async def _run(
        self,
        script: lua.Script,
        keys: Sequence[str],
        arguments: Sequence[lua.Argument],
        then: Sequence[lua.Command] = (),
    ) -> list[Any]:
        try:
            return await self._exchange([script.by_hash(keys, arguments), *then])
        except redis.exceptions.NoScriptError:
            return await self._exchange([script.by_source(keys, arguments), *then])

    async def _exchange(self, commands: Sequence[lua.Command]) -> list[Any]:
        """On one connection, to the server that has their first key."""
        topology, detours = self._topology, 0
        while True:
            node = topology.known(commands) or await asyncio.to_thread(topology.locate, commands)
            try:
                return await self._exchange_at(node, commands)
            except redis.RedisError as error:
                if (pause_s := topology.detour(error, node, detours)) is None:
                    raise
            detours += 1
            await asyncio.sleep(pause_s)

    async def _exchange_at(self, node: Node, commands: Sequence[lua.Command]) -> list[Any]:
        connection = self._pool.take(node) or await self._pool.connect(node)
        try:
            replies = await connection.exchange(commands, REPLY_TIMEOUT_S)
        except BaseException:
            self._pool.discard(connection)  # Replies may be left unread.
            raise
        self._pool.give_back(connection)
        self._reached = True
        return replies


def _tag(key: str) -> str:
    return key.partition("}")[0]


def _wait_command(durability: Durability) -> lua.Command:
    rest = (durability.replicas, max(1, round(durability.timeout_s * 1000)))
    return ("WAITAOF", 1, *rest) if durability.fsync else ("WAIT", *rest)


def _shortfall(durability: Durability, counts: Any) -> str:
    synced, replicas = counts if durability.fsync else (1, counts)
    if synced and replicas >= durability.replicas:
        return ""
    what = f"{replicas} of {durability.replicas} replicas had it" if synced else "it was not synced"
    return f"after {durability.timeout_s:g} s, {what}"
