"""Reads the streams that come back to a client, for asyncio: alone, or in a consumer group."""

import secrets
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from ...core.errors import Unavailable
from .. import lua
from ..connection.async_client import AsyncRedisClient
from ..keys import ModelKeys

#: An entry's id, and its fields' names and values in turn.
StreamEntry: TypeAlias = tuple[bytes, list[bytes]]

_BLOCK_MS = 1000


async def read_after(
    broker: AsyncRedisClient, stream: str, position: bytes, spent: Sequence[bytes]
) -> list[StreamEntry]:
    """Delete the `spent` (already read) entries, and wait briefly for any after `position`."""
    commands: list[lua.Command] = [("XREAD", "BLOCK", _BLOCK_MS, "STREAMS", stream, position)]
    if spent:
        commands.insert(0, ("XDEL", stream, *spent))
    *_, reply = await broker.call(*commands)
    return reply[0][1] if reply else []


async def spend(broker: AsyncRedisClient, stream: str, spent: Sequence[bytes]) -> Any:
    """Delete these entries. If no others are left, returns how many the stream has ever had."""
    return await broker.run(lua.SPEND, (stream,), spent)


class GroupMember:
    """One consumer in a group that reads a named stream of responses. See scripts/group.lua."""

    def __init__(
        self, broker: AsyncRedisClient, keys: ModelKeys, stream: str, group: str, lease_s: float
    ) -> None:
        """Another member may claim a delivery that has not been renewed for `lease_s`."""
        self._broker = broker
        self._model = keys.model
        self._stream = keys.stream(stream)
        self._group = group
        self._name = secrets.token_hex(8)
        self._lease_ms = round(lease_s * 1000)

    async def join(self) -> None:
        await self._run_action("join")

    async def claim(self, count: int) -> list[StreamEntry]:
        """Take over deliveries whose lease has lapsed."""
        if (claimed := await self._run_action("claim", self._name, self._lease_ms, count)) is None:
            raise Unavailable(
                f"model {self._model!r}: the group {self._group!r} is gone: "
                "it was deleted, or Redis has lost its data"
            )
        return list(claimed)

    async def read(self, count: int, block_s: float) -> list[StreamEntry]:
        options = ("COUNT", count, "BLOCK", max(1, round(block_s * 1000)), "STREAMS", self._stream)
        command = ("XREADGROUP", "GROUP", self._group, self._name, *options, ">")
        try:
            [reply] = await self._broker.call(command, retry_key=self._stream)
        except Unavailable as error:
            if "NOGROUP" not in str(error):
                raise
            return await self.claim(count)
        return reply[0][1] if reply else []

    async def renew(self, entries: Iterable[bytes]) -> None:
        await self._run_action("renew", self._name, b" ".join(entries), is_idempotent=False)

    async def ack(self, entries: Sequence[bytes], sizes: Sequence[int]) -> None:
        await self._run_action("ack", *entries, *sizes)

    async def leave(self) -> None:
        await self._run_action("leave", self._name, self._lease_ms, is_idempotent=False)

    async def delete_group(self) -> bool:
        """Delete the group, and the entries that only it needed. False if there was no group."""
        deleted = await self._run_action("delete")
        # Sweep even if no group was found: a first try may have deleted it, and lost its reply.
        position = b"-"
        while position:
            position = await self._run_action("sweep", position)
        return bool(deleted)

    async def _run_action(
        self, action: str, *arguments: lua.Argument, is_idempotent: bool = True
    ) -> Any:
        arguments = (action, self._group, *arguments)
        last = action == "leave"  # Leaving must still work while the client closes.
        return await self._broker.run(
            lua.GROUP, (self._stream,), arguments, last=last, is_idempotent=is_idempotent
        )
