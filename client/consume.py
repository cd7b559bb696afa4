"""Reads a named stream of responses as one member of a consumer group."""

import asyncio
import contextlib
import math
import time
from collections import deque
from typing import NamedTuple

from ..broker.queue.reply_streams import GroupMember, StreamEntry
from ..core import wire
from ..core.errors import BatchlineError
from .channel import Channel
from .coalescer import Coalescer, settle
from .requests import checked_name
from .response import Response

#: A consumer that has been silent for this long has its deliveries taken over.
LEASE_S = 3.0

_RENEWAL_S = 0.5
#: How often to look for lapsed deliveries and overdue jobs, and so the longest that a read blocks.
_POLL_S = 0.1
#: A reader that is back for more within this time gets twice as many entries at the next fetch.
_QUICK_READER_S = 0.05
_MAX_PREFETCH = 64
_MAX_PREFETCH_BYTES = 4 * 2**20


def group_member(channel: Channel, name: str, group: str) -> GroupMember:
    group, name = checked_name("group", group), checked_name("stream", name)
    return GroupMember(channel.broker, channel.keys, name, group, LEASE_S)


class BaseDelivery:
    """What the deliveries of both clients share: all but `ack`."""

    __slots__ = ("_entry", "_result", "_size", "_subscription", "request_id")

    def __init__(self, subscription: "Subscription", entry: bytes, payload: bytes) -> None:
        self._subscription, self._entry = subscription, entry
        self._size = subscription.size_of(entry)
        _, self.request_id, self._result = wire.decode_response(payload)

    @property
    def error(self) -> BatchlineError | None:
        return self._result.error

    @property
    def response(self) -> Response:
        """Raises `error`, if there is one."""
        return Response(self.request_id, self._result)

    @property
    def final(self) -> bool:
        """True for a request's last response, which from a decoupled model may have no outputs."""
        return self._result.final


class AsyncDelivery(BaseDelivery):
    """One response from `consume`. Until it is acknowledged, it can go to another consumer."""

    __slots__ = ()

    async def ack(self) -> None:
        await self._subscription.ack(self._entry, self._size)


class _DeliveryAck(NamedTuple):
    entry: bytes
    size: int
    future: "asyncio.Future[None]"


class Subscription:
    """One call of `consume`: owns the deliveries that it has fetched, and renews their leases.

    It is in `active` from its first read until it has left the group.
    """

    def __init__(
        self,
        channel: Channel,
        name: str,
        group: str,
        idle_timeout_s: float | None,
        active: set["Subscription"],
    ) -> None:
        self._channel, self._active = channel, active
        self._member = group_member(channel, name, group)
        self._idle_timeout_s = math.inf if idle_timeout_s is None else idle_timeout_s
        self._fetched: deque[StreamEntry] = deque()
        #: The entries that were fetched, and are not yet acknowledged, with their sizes in Redis.
        self._held: dict[bytes, int] = {}
        self._joined = False
        #: How many entries to ask for at once.
        self._prefetch = 1
        self._last_fetch_s = 0.0
        self._last_claim_s = -math.inf
        self._acks: Coalescer[_DeliveryAck] = Coalescer(self._send_acks)
        self._renewal: asyncio.Task[None] | None = None
        self._closed = asyncio.Event()

    async def next(self) -> tuple[bytes, bytes] | None:
        """An entry and its response, or None once nothing has come for the idle timeout."""
        if self._renewal is None:
            self._active.add(self)
            self._renewal = asyncio.create_task(self._renew())
            self._renewal.add_done_callback(lambda _: self._active.discard(self))
        if not self._fetched:
            # Fetch more at once only for a reader that is quick, so that a slow one hoards nothing.
            if time.monotonic() - self._last_fetch_s < _QUICK_READER_S:
                self._prefetch = min(self._prefetch * 2, _MAX_PREFETCH)
            else:
                self._prefetch = max(1, self._prefetch // 2)
            if not await self._fetch(time.monotonic() + self._idle_timeout_s):
                return None
            largest = max(len(fields[1]) for _, fields in self._fetched)
            self._prefetch = max(1, min(self._prefetch, _MAX_PREFETCH_BYTES // largest))
            self._last_fetch_s = time.monotonic()
        entry, fields = taken = self._fetched.popleft()
        try:
            [response] = await self._channel.payloads.with_outputs([fields[1]], waits=True)
        except BaseException:
            self._fetched.appendleft(taken)
            raise
        return entry, response

    def size_of(self, entry: bytes) -> int:
        return self._held[entry]

    async def ack(self, entry: bytes, size: int) -> None:
        future = asyncio.get_running_loop().create_future()
        self._held.pop(entry, None)
        self._acks.add(_DeliveryAck(entry, size, future))
        await future

    async def close(self) -> None:
        """What is unacknowledged goes to the group's other consumers at once."""
        if self._renewal is not None and not self._renewal.done():
            self._closed.set()
            await asyncio.shield(self._renewal)

    async def _fetch(self, due_s: float) -> bool:
        """Fill `_fetched`, with lapsed deliveries before new ones. False if none came in time."""
        if not self._joined:
            await self._member.join()
            self._joined = True
        while True:
            entries = []
            if time.monotonic() - self._last_claim_s >= _POLL_S:
                self._last_claim_s = time.monotonic()
                await self._channel.expire_jobs()  # With no worker alive, only a client ends them.
                entries = await self._member.claim(self._prefetch)
            if entries:
                self._last_claim_s = -math.inf  # There may be more to take over.
            else:
                block_s = min(_POLL_S, due_s - time.monotonic())
                entries = await self._member.read(self._prefetch, block_s)
            # After an outage, a claim can return this consumer's own unrenewed entries.
            self._fetched += (entry for entry in entries if entry[0] not in self._held)
            self._held.update((entry, len(fields[1])) for entry, fields in entries)
            if not self._fetched:
                await self._channel.config_watch.warn_if_unregistered("so its consumers will wait")
            if self._fetched or time.monotonic() >= due_s:
                return bool(self._fetched)

    async def _renew(self) -> None:
        """Renew the leases of the held entries until `close`, and then leave the group."""
        while not self._closed.is_set():
            if self._held:
                with contextlib.suppress(BatchlineError):
                    await self._member.renew(self._held)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closed.wait(), _RENEWAL_S)
        with contextlib.suppress(BatchlineError):
            await self._member.leave()

    async def _send_acks(self, acks: list[_DeliveryAck]) -> None:
        entries, sizes, futures = zip(*acks, strict=True)
        failed = None
        try:
            await self._member.ack(entries, sizes)
        except Exception as error:
            failed = error
        for future in futures:
            settle(future, failed)
