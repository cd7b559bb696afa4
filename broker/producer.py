"""The producer's side of Redis, for asyncio: admitting requests and reading what comes back."""

import asyncio
import contextlib
import math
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
from . import lua
from .address import Address
from .connection import CONNECT_TIMEOUT_S, REPLY_TIMEOUT_S
from .keys import ModelKeys, RegistryKeys
from .registry import decode_record

#: What one model may have unfinished before new requests are refused.
MAX_QUEUED_REQUESTS = 1_000_000
MAX_QUEUED_BYTES = 2**30

_BLOCK_MS = 1000
_FINISHED = ("succeeded", "failed", "cancelled")


@dataclass(slots=True)
class Admission:
    queue: str
    payload: bytes
    #: The rest is for jobs only.
    job: str | None = None
    digest: bytes = b""
    timeout_s: float | None = None


@dataclass(frozen=True, slots=True)
class JobState:
    state: str
    queue: str | None
    #: Seconds until the deadline, if there is one.
    remaining_s: float | None
    response: bytes | None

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

    async def admit(self, keys: ModelKeys, admissions: Sequence[Admission]) -> list[bool | bytes]:
        """For each: whether there was room, or else the digest of the job that exists already."""
        key_list = lua.KeyList(keys.load, keys.queues)
        arguments: list[lua.Argument] = [MAX_QUEUED_REQUESTS, MAX_QUEUED_BYTES]
        for item in admissions:
            arguments += (
                key_list.position(item.queue),
                key_list.position(item.job) if item.job else 0,
                item.payload,
                item.digest,
                math.ceil(item.timeout_s * 1000) if item.timeout_s else 0,
            )
        verdicts = await self._run(lua.ADMIT, key_list.keys(), arguments)
        return [verdict if type(verdict) is bytes else verdict == 1 for verdict in verdicts]

    async def follow(
        self, stream: str, after: bytes, *, trim: bool
    ) -> list[tuple[bytes, list[bytes]]]:
        """Wait a moment for the entries after this id. `trim` deletes those up to it."""
        commands: list[lua.Command] = [("XREAD", "BLOCK", _BLOCK_MS, "STREAMS", stream, after)]
        if trim:
            milliseconds, _, sequence = after.partition(b"-")
            first_kept = b"%s-%d" % (milliseconds, int(sequence) + 1)
            commands.insert(0, ("XTRIM", stream, "MINID", first_kept))
        *_, reply = await self._call(*commands)
        return reply[0][1] if reply else []

    async def read_jobs(
        self, keys: ModelKeys, wanted: Sequence[tuple[str, bool]]
    ) -> list[JobState | None]:
        """For each job's key, and whether its response is wanted too. None if there is no job."""
        reads = [
            ("HMGET", keys.job(key), "state", "queue", "deadline", "0" if with_response else "-")
            for key, with_response in wanted
        ]
        (seconds, microseconds), *replies = await self._call(("TIME",), *reads)
        now_s = int(seconds) + int(microseconds) / 1e6
        return [
            state
            and JobState(
                state.decode(),
                queue and queue.decode(),
                deadline_ms and int(deadline_ms) / 1000 - now_s,
                response,
            )
            for state, queue, deadline_ms, response in replies
        ]

    async def abort(
        self, keys: ModelKeys, key: str, queue: str, state: str, response: bytes, ttl_s: float
    ) -> bool:
        """End a job with this response. False if it had ended already."""
        ended = await self._run(
            lua.ABORT,
            (keys.load, keys.job_events, keys.job(key), queue),
            (key, state, response, math.ceil(ttl_s * 1000)),
        )
        return bool(ended)

    async def _run(
        self, script: lua.Script, keys: Sequence[str], arguments: Sequence[lua.Argument]
    ) -> Any:
        try:
            [reply] = await self._call(script.by_hash(keys, arguments))
        except redis.exceptions.NoScriptError:
            [reply] = await self._call(script.by_source(keys, arguments))
        return reply

    async def _call(self, *commands: lua.Command) -> list[Any]:
        if self._closed:
            raise Unavailable("the client was closed")
        return await self._exchange(commands)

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
