"""The producer's side of a model's queues, for asyncio: admitting and withdrawing requests."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import redis

from ...core.config import ModelConfig
from ...core.errors import BatchlineError, Unsupported
from .. import lua
from ..connection.address import Durability
from ..connection.async_client import AsyncRedisClient
from ..connection.client import describe_fault
from ..connection.resp import may_be_oversized
from ..connection.topology import is_outage
from ..fleet.abilities import Abilities
from ..fleet.registry import decode_record
from ..keys import ModelKeys
from ..telemetry.statistics import failure_counter
from . import large_requests
from .backlog import Backlog
from .notices import ack_text
from .routing import Admission


class QueueProducer:
    """One client's writes to one model's queues. It learns what their server allows."""

    def __init__(self, broker: AsyncRedisClient, model: str) -> None:
        self._broker = broker
        self._registry = broker.registry_keys
        self.keys = ModelKeys(broker.address.namespace, model)
        #: Whether plain commands may append large requests, once that is known. Not on a cluster:
        #: while it moves a slot, the script could fail after they had been appended.
        self._can_append = False if broker.address.kind == "cluster" else None
        #: Whether `check_durability` has found that the server supports WAITAOF.
        self._can_fsync = False
        self._probing = asyncio.Lock()

    async def config(self) -> ModelConfig | None:
        models = self._registry.models
        [record] = await self._broker.call(("HGET", models, self.keys.model), retry_key=models)
        return decode_record(record) if record else None

    async def model_names(self) -> list[str]:
        models = self._registry.models
        [names] = await self._broker.call(("HKEYS", models), retry_key=models)
        return [name.decode() for name in names]

    async def abilities(self) -> Abilities:
        [record] = await self._broker.call(("GET", self.keys.abilities))
        return Abilities.decode(record)

    async def note_unregistered(self) -> None:
        """Have coordinators expire the model's jobs, since no worker may ever come for them."""
        key = self._registry.unregistered
        await self._broker.call(("SADD", key, self.keys.model), retry_key=key)

    async def is_being_served(self) -> bool:
        """Whether any consumer holds a request of the model."""
        return bool(Backlog(*await self._broker.run(lua.BACKLOG, self.keys.anchor, ())).held)

    async def withdraw(self, requests: Sequence[tuple[Admission, str, bool]]) -> Any:
        """Take requests out of their queues, or else tell their consumers to cancel them.

        Each comes with the reason under which the statistics count it, and whether to withdraw it
        only if it has not started. Returns for each 1 if it was withdrawn, or else 0.

        A call with any such condition is not repeated: a second could not tell a request that has
        started from one that the first withdrew, whose caller would then wait for ever.
        """
        may_repeat = not any(only_if_waiting for *_, only_if_waiting in requests)
        arguments: list[lua.Argument] = []
        for item, reason, only_if_waiting in requests:
            # A sequence's entry stays, because its consumer must see that the sequence has a gap.
            queue = "" if "in_sequence" in item.extras else item.queue
            arguments += item.key, queue, item.entry or b"", len(item.payload)
            arguments += int(only_if_waiting), failure_counter(item.version or 0, reason)
        return await self._broker.run(
            lua.WITHDRAW, self.keys.anchor, arguments, last=True, is_idempotent=may_repeat
        )

    async def acknowledge(self, counts: Iterable[tuple[str, int]]) -> None:
        """Tell consumers how many responses the reader of each request's stream has taken."""
        with contextlib.suppress(BatchlineError):  # The next heartbeat repeats the counts.
            await self._broker.run(lua.NOTIFY, self.keys.anchor, ("ack", ack_text(counts)))

    async def count(self, counters: Iterable[str]) -> None:
        """Add one to each of these counters of the model's statistics."""
        arguments = [part for pair in Counter(counters).items() for part in pair]
        with contextlib.suppress(BatchlineError):
            await self._broker.run(lua.COUNT, (self.keys.statistics,), arguments, last=True)

    async def admit(
        self, admissions: Sequence[Admission], arguments: list[lua.Argument]
    ) -> tuple[Any, str]:
        """Call the admit script. If it stores jobs, wait for the durability that the URL asks for.

        Returns the script's reply, and a description of any shortfall in durability, or "".
        """
        run = self._broker.exchange_script
        durability = self._broker.address.durability
        if durability and not any(item.is_job for item in admissions):
            durability = None
        waits = [wait_command(durability)] if durability else []
        all_begun = all(item.is_begun for item in admissions)

        async def attempt(again: bool) -> list[Any]:
            # A repeat must learn what became of its first try, even from a Redis that is full.
            script = lua.ADMIT_ANYWAY if all_begun or again else lua.ADMIT
            may_append = script is lua.ADMIT and self._can_append is not False
            try:
                if may_append and large_requests.can_append_ahead(admissions):
                    return await self._admit_large(admissions, arguments, waits)
                return await run(script, self.keys.anchor, arguments, waits)
            except redis.RedisError as error:
                if not await self._leave_out_oversized(error, admissions, arguments):
                    raise
            return await run(script, self.keys.anchor, arguments, waits)

        reply, *counts = await self._broker.attempt(attempt, self.keys.load)
        return reply, shortfall_of(durability, counts[0]) if durability else ""

    async def _leave_out_oversized(
        self,
        error: redis.RedisError,
        admissions: Sequence[Admission],
        arguments: list[lua.Argument],
    ) -> bool:
        """Blank the requests that are over the server's `proto-max-bulk-len`, which make it close
        the connection. Returns whether there were any.

        Each keeps its place in `arguments`, so that the call is still safe to repeat.
        """
        sizes = [len(item.payload) for item in admissions]
        places = large_requests.payload_places(admissions, arguments)
        exceeds_bulk_limit = self._broker.exceeds_bulk_limit
        found = False
        for size, at in sorted(zip(sizes, places, strict=True), reverse=True):
            if not (
                may_be_oversized(error, size) and await exceeds_bulk_limit(self.keys.load, size)
            ):
                break
            arguments[at : at + 2] = b"", b""  # The payload and its extras.
            found = True
        return found

    async def _admit_large(
        self,
        admissions: Sequence[Admission],
        arguments: Sequence[lua.Argument],
        then: Sequence[lua.Command],
    ) -> list[Any]:
        """Admit by the transaction of large_requests.py, or by the script alone if the server
        refuses that. Returns the script's reply, followed by those of the commands in `then`.
        """
        try:
            if not self._can_append:
                await self._broker.exchange(large_requests.rehearsal(self.keys))
                self._can_append = True
            commands = large_requests.transaction(self.keys, admissions, arguments)
            replies = await self._broker.exchange([*commands, *then])
        except redis.ResponseError as error:
            is_temporary = isinstance(error, redis.OutOfMemoryError) or is_outage(error)
            if not (self._can_append or is_temporary):
                self._can_append = False
            # The plain way either works or names the cause, and the call's number makes it safe.
            return await self._broker.exchange_script(lua.ADMIT, self.keys.anchor, arguments, then)
        executed, *counts = replies[len(commands) - 1 :]
        reply, undoing = large_requests.outcome(admissions, executed)
        if undoing:
            await self._broker.exchange(undoing)
        # No second try: a consumer may have read the entries before they were deleted.
        if isinstance(reply, Exception):
            self._can_append = None
            raise reply
        return [reply, *counts]

    async def check_durability(self) -> None:
        """Raises `Unsupported` if Redis cannot wait for what the URL asks."""

        async def probe(_: bool) -> None:
            try:
                await self._broker.exchange([("EXISTS", self.keys.load), ("WAITAOF", 1, 0, 1)])
            except redis.ResponseError as error:
                if is_outage(error):
                    raise
                raise Unsupported(
                    "wait_fsync needs Redis 7.2 or Valkey, with `appendonly yes`; "
                    + describe_fault(self._broker.address, error)
                ) from None

        if self._broker.address.durability and self._broker.address.durability.fsync:
            async with self._probing:  # Callers keep their order.
                if not self._can_fsync:
                    await self._broker.attempt(probe, self.keys.load)
                    self._can_fsync = True


def wait_command(durability: Durability) -> lua.Command:
    rest = (durability.replicas, max(1, round(durability.timeout_s * 1000)))
    return ("WAITAOF", 1, *rest) if durability.fsync else ("WAIT", *rest)


def shortfall_of(durability: Durability, counts: Any) -> str:
    """How the reply to `wait_command` falls short of this durability, or "" if it does not."""
    synced, replicas = counts if durability.fsync else (1, counts)
    if synced and replicas >= durability.replicas:
        return ""
    what = f"{replicas} of {durability.replicas} replicas had it" if synced else "it was not synced"
    return f"after {durability.timeout_s:g} s, {what}"
