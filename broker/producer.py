"""The producer's side of Redis, for asyncio: admitting requests and reading what comes back."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import hiredis
import redis
import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from ..core.config import ModelConfig
from ..core.errors import BatchlineError, Overloaded, Unavailable
from ..core.messages import REPLY_JOB
from . import lua
from .address import Address
from .connection import CONNECT_TIMEOUT_S, REPLY_TIMEOUT_S
from .keys import ModelKeys, RegistryKeys, entry_after
from .registry import decode_record

_BLOCK_MS = 1000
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

    @property
    def finished(self) -> bool:
        return self.state in _FINISHED


class Producer:
    """Redis faults are raised as `Unavailable`, or as `Overloaded` if its memory is full."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._pool = redis.asyncio.ConnectionPool.from_url(
            address.redis_url,
            protocol=2,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=None,  # redis-py's own costs a task for each write.
            socket_connect_timeout=CONNECT_TIMEOUT_S,
            max_connections=2**16,  # A few for each model, however many requests there are.
        )
        self._closed = False

    def refuse_calls(self) -> None:
        self._closed = True

    async def close(self, *garbage: str) -> None:
        """Delete these keys if that can be done, and hang up."""
        if garbage:
            with contextlib.suppress(BatchlineError):
                await self._exchange([("UNLINK", key) for key in garbage])
        await self._pool.disconnect()

    async def config(self, model: str) -> ModelConfig | None:
        [record] = await self._call(("HGET", RegistryKeys(self.address.namespace).models, model))
        return decode_record(record) if record else None

    async def model_names(self) -> list[str]:
        [names] = await self._call(("HKEYS", RegistryKeys(self.address.namespace).models))
        return [name.decode() for name in names]

    async def note_unregistered(self, model: str) -> None:
        """So that coordinators expire its jobs, though no worker may ever come for them."""
        await self._call(("SADD", RegistryKeys(self.address.namespace).unregistered, model))

    async def follow(
        self, stream: str, after: bytes, *, trim: bool
    ) -> list[tuple[bytes, list[bytes]]]:
        """Wait a moment for the entries after this id. `trim` deletes those up to it."""
        commands: list[lua.Command] = [("XREAD", "BLOCK", _BLOCK_MS, "STREAMS", stream, after)]
        if trim:
            commands.insert(0, ("XTRIM", stream, "MINID", entry_after(after)))
        *_, reply = await self._call(*commands)
        return reply[0][1] if reply else []

    async def read_group(
        self, stream: str, group: str, consumer: str, count: int, block_s: float
    ) -> list[tuple[bytes, list[bytes]]]:
        options = ("COUNT", count, "BLOCK", max(1, round(block_s * 1000)))
        [reply] = await self._call(
            ("XREADGROUP", "GROUP", group, consumer, *options, "STREAMS", stream, ">")
        )
        return reply[0][1] if reply else []

    async def read_jobs(
        self, keys: ModelKeys, wanted: Sequence[tuple[str, range]]
    ) -> list[JobState | None]:
        """For each job's key, and the indexes of the responses wanted. None if there is no job."""
        fields = ("state", "reply", "note", "count")
        reads = [("HMGET", keys.job(key), *fields, *at) for key, at in wanted]
        deadlines = ("ZMSCORE", keys.deadlines, *(key for key, _ in wanted))
        (seconds, microseconds), due, *jobs = await self._call(("TIME",), deadlines, *reads)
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
            )
            for (state, reply, note, count, *responses), due_ms in zip(jobs, due, strict=True)
        ]

    async def run(
        self,
        script: lua.Script,
        keys: Sequence[str],
        arguments: Sequence[lua.Argument],
        *,
        last: bool = False,
    ) -> Any:
        """`last` is for tidying up, which goes on after `refuse_calls`."""
        if not last:
            self._check_open()
        try:
            [reply] = await self._exchange([script.by_hash(keys, arguments)])
        except redis.exceptions.NoScriptError:
            [reply] = await self._exchange([script.by_source(keys, arguments)])
        return reply

    async def _call(self, *commands: lua.Command) -> list[Any]:
        self._check_open()
        return await self._exchange(commands)

    def _check_open(self) -> None:
        if self._closed:
            raise Unavailable("the client was closed")

    async def _exchange(self, commands: Sequence[lua.Command]) -> list[Any]:
        packed = [hiredis.pack_command(command) for command in commands]
        try:
            async with asyncio.timeout(REPLY_TIMEOUT_S):
                connection = await self._pool.get_connection()
                try:
                    await connection.send_packed_command(packed, check_health=False)
                    return [await connection.read_response() for _ in commands]
                except BaseException:
                    await connection.disconnect(nowait=True)  # Replies may be left unread.
                    raise
                finally:
                    await self._pool.release(connection)
        except redis.exceptions.NoScriptError:
            raise
        except redis.exceptions.OutOfMemoryError:
            raise Overloaded(f"Redis at {self.address} is at its maxmemory") from None
        except (redis.RedisError, OSError) as error:
            reason = str(error) or "it did not answer"
            raise Unavailable(f"cannot use Redis at {self.address}: {reason}") from None
