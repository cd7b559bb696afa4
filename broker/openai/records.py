"""What the files and the batches of the OpenAI API share: keys, ids, limits and listing.

Within a namespace their keys share one hash tag, so one script can change a batch and its files.
"""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from ...core.errors import Unavailable
from .. import lua
from ..connection.async_client import AsyncRedisClient
from ..connection.client import as_dict
from ..queue.producer import shortfall_of, wait_command

R = TypeVar("R")

#: The most files that one tenant may have, and also the most batches.
MAX_STORED = 10_000
#: The most bytes in all of one tenant's files.
MAX_STORED_BYTES = 2**30
#: The longest that a file or a batch is kept.
MAX_TTL_S = 30 * 24 * 3600
_IDS_PER_READ = 256


def new_id(prefix: str) -> str:
    """Ids sort by time."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(8)}"


class IndexedRecords(Generic[R]):
    """The records of one kind. scripts/lib/files.lua has their layout."""

    def __init__(self, broker: AsyncRedisClient, kind: str, record: type[R]) -> None:
        self._broker = broker
        self._kind = kind
        self._record_type = record
        self._tag = f"{{{broker.address.namespace}:openai}}"

    async def get(self, record_id: str) -> R | None:
        key = self._key(record_id)
        [fields] = await self._broker.call(("HGETALL", key), retry_key=key)
        return self._decode(fields) if fields else None

    async def scan(self, tenant: str | None, after: str, *, newest_first: bool) -> AsyncIterator[R]:
        """A tenant's records, or with None every tenant's, starting after the id `after` if given.

        Ids whose records have expired or been deleted are removed from the index on the way.
        """
        index = f"{self._tag}:index:{self._kind}" + ("" if tenant is None else f":{tenant}")
        first, last, order = ("+", "-", ["REV"]) if newest_first else ("-", "+", [])
        while True:
            start = f"({after}" if after else first
            [found] = await self._broker.call(
                ("ZRANGE", index, start, last, "BYLEX", *order, "LIMIT", 0, _IDS_PER_READ),
                retry_key=index,
            )
            if not (ids := [each.decode() for each in found]):
                return
            reads = [("HGETALL", self._key(each)) for each in ids]
            hashes = await self._broker.call(*reads, retry_key=index)
            if gone := [each for each, fields in zip(ids, hashes, strict=True) if not fields]:
                await self._broker.call(("ZREM", index, *gone), retry_key=index)
            for fields in filter(None, hashes):
                yield self._decode(fields)
            after = ids[-1]

    def _key(self, record_id: str) -> str:
        return f"{self._tag}:{self._kind}:{record_id}"

    def _decode(self, fields: Any) -> R:
        texts = {name.decode(): value.decode() for name, value in as_dict(fields).items()}
        return msgspec.convert(texts, self._record_type, strict=False)

    async def _run(self, script: lua.Script, *arguments: lua.Argument) -> Any:
        return await self._broker.run(script, self._anchor, arguments, is_idempotent=True)

    async def _run_durably(self, script: lua.Script, *arguments: lua.Argument) -> Any:
        """Also waits for the replicas or the disk that the URL asks for, as a job does."""
        durability = self._broker.address.durability
        waits = [wait_command(durability)] if durability else []
        reply, *counts = await self._broker.attempt(
            lambda _: self._broker.exchange_script(script, self._anchor, arguments, waits),
            self._anchor[0],
        )
        if durability and (problem := shortfall_of(durability, counts[0])):
            raise Unavailable(f"the {self._kind} {arguments[0]!r} is stored, but {problem}")
        return reply

    @property
    def _anchor(self) -> Sequence[str]:
        """Every script's `KEYS`: the set of unfinished batches, whose tag gives the other keys."""
        return (f"{self._tag}:running",)
