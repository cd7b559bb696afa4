"""The records of the OpenAI API's batches, and the leases of the gateways that run them."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from ...core.errors import InvalidRequest, NotFound
from .. import lua
from ..connection.async_client import AsyncRedisClient
from .files import storage_is_full
from .records import MAX_STORED, MAX_STORED_BYTES, MAX_TTL_S, IndexedRecords, new_id

#: How many unfinished batches one tenant may have.
MAX_RUNNING = 100
#: A batch whose gateway has been silent for this long goes to another.
LEASE_MS = 5000

_CREATE = lua.Script("create_batch")
_CANCEL = lua.Script("cancel_batch")
_CLAIM = lua.Script("claim_batch")
_RENEW = lua.Script("renew_batch")
_START = lua.Script("start_batch")
_RECORD = lua.Script("record_batch")
_RECORD_EVEN_IF_FULL = lua.Script("record_batch", flags="allow-oom")
_FINISH = lua.Script("finish_batch")


class StoredBatch(Struct, frozen=True):
    """A batch's hash in Redis. Its times are Unix seconds, on Redis's clock."""

    id: str
    tenant: str
    endpoint: str
    completion_window: str
    status: str
    input_file_id: str
    #: Both ids are chosen when the batch is created, but a file exists only once it has a line.
    output_file_id: str
    error_file_id: str
    #: The caller's metadata, as JSON.
    metadata: str
    created_at: int
    expires_at: int
    #: Why the batch has failed, as a JSON list. Empty if it has not.
    errors: str = ""
    #: Known once the file has been validated.
    model: str = ""
    total: int = 0
    completed: int = 0
    failed: int = 0
    #: How many of the completed lines have reported their tokens, and the sums of those.
    metered: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    #: The token of the lease, which fences out a gateway that was presumed dead.
    runner: str = ""


class LeaseStatus(NamedTuple):
    """What a runner learns as it renews its lease."""

    status: str
    #: Until the completion window ends. It is negative after that.
    remaining_s: float
    #: How many batches are running on the same model, with this one.
    sharers: int
    #: How many of those batches come before this one in the order of turns.
    ahead: int


class LeaseLost(Exception):
    """Another gateway has the batch, or Redis has gone back to before what this one recorded."""


class BatchRecords(IndexedRecords[StoredBatch]):
    """The methods that take a batch are for the gateway that has claimed it."""

    def __init__(self, broker: AsyncRedisClient) -> None:
        super().__init__(broker, "batch", StoredBatch)

    async def create(
        self,
        tenant: str,
        input_file_id: str,
        *,
        endpoint: str,
        completion_window: str,
        window_s: int,
        metadata: str,
        output_ttl_s: int,
    ) -> StoredBatch:
        """Raises `InvalidRequest` if the tenant is at one of its limits."""
        reply = await self._run_durably(
            _CREATE,
            *(new_id("batch_"), tenant, input_file_id, window_s, MAX_TTL_S),
            *(MAX_RUNNING, MAX_STORED, MAX_STORED_BYTES),
            *("endpoint", endpoint, "completion_window", completion_window, "metadata", metadata),
            *("output_file_id", new_id("file-"), "error_file_id", new_id("file-")),
            *("output_ttl_s", output_ttl_s),
        )
        match reply:
            case b"input":
                raise NotFound(f"the file {input_file_id!r} is gone")
            case b"running":
                raise InvalidRequest(f"a tenant may have {MAX_RUNNING} unfinished batches")
            case b"batches":
                raise InvalidRequest(f"a tenant may have {MAX_STORED:,} batches in 30 days")
            case b"files":
                raise storage_is_full()
        return self._decode(reply)

    async def cancel(self, batch_id: str) -> StoredBatch | None:
        fields = await self._run(_CANCEL, batch_id)
        return self._decode(fields) if fields else None

    async def claim(self) -> StoredBatch | None:
        """Take the lease on an unfinished batch that nobody runs, if there is one."""
        # Every gateway polls this, and mostly there is no batch, so a cheap check goes first.
        [any_running] = await self._broker.call(("EXISTS", *self._anchor))
        fields = any_running and await self._run(_CLAIM, secrets.token_hex(8), LEASE_MS)
        return self._decode(fields) if fields else None

    async def renew(self, batch: StoredBatch, *, ends_turn: bool = False) -> LeaseStatus:
        """With `ends_turn`, the batch goes behind the others that are running on its model."""
        reply = await self._run_fenced(_RENEW, batch, LEASE_MS, int(ends_turn))
        status, remaining_ms, sharers, ahead = reply
        return LeaseStatus(status.decode(), remaining_ms / 1000, sharers, ahead)

    async def release(self, batch: StoredBatch) -> None:
        """End the lease, so another gateway can go on at once. It does not wait out an outage."""
        lease_ms = ends_turn = 0
        arguments = (batch.id, batch.runner, lease_ms, ends_turn)
        await self._broker.run(_RENEW, self._anchor, arguments, last=True)

    async def start(self, batch: StoredBatch, model: str, total: int) -> None:
        await self._run_fenced(_START, batch, model, total)

    async def record(
        self,
        batch: StoredBatch,
        recorded: int,
        outputs: Sequence[bytes],
        errors: Sequence[bytes],
        tokens: Sequence[tuple[int, int]] = (),
        *,
        is_stopping: bool = False,
    ) -> None:
        """Append whole lines to the two files, which have `recorded` lines between them so far.

        `tokens` has the input and output token counts of each line that reports them. A batch that
        `is_stopping` writes even to a full Redis, since its files cannot be deleted until it ends.
        """
        lines = (len(outputs), b"".join(outputs), len(errors), b"".join(errors))
        usage = (len(tokens), sum(pair[0] for pair in tokens), sum(pair[1] for pair in tokens))
        script = _RECORD_EVEN_IF_FULL if is_stopping else _RECORD
        await self._run_fenced(script, batch, recorded, MAX_TTL_S, *lines, *usage)

    async def finish(self, batch: StoredBatch, status: str, errors: bytes = b"") -> None:
        """A batch that is being cancelled ends as cancelled, whatever the status."""
        await self._run(_FINISH, batch.id, batch.runner, status, MAX_TTL_S, errors)

    async def _run_fenced(
        self, script: lua.Script, batch: StoredBatch, *arguments: lua.Argument
    ) -> Any:
        """Run a script that acts only for the lease's holder. Raises `LeaseLost` if it refuses."""
        if (reply := await self._run(script, batch.id, batch.runner, *arguments)) is None:
            raise LeaseLost
        return reply
