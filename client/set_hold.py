"""Keeps a job set from ending while more jobs are on their way into it."""

import asyncio
import contextlib
import secrets
from collections.abc import Mapping

from ..broker.queue.set_records import hold_set
from ..core.errors import BatchlineError
from .channel import Channel
from .job_options import FOREIGN_SET, JobOptions, taken

#: A hold is a lease. If its submitter dies, it lapses this long after the last renewal.
HOLD_S = 15.0
_RENEWALS_A_HOLD = 5


class SetHold(contextlib.AbstractAsyncContextManager["SetHold"]):
    """Owns one submitter's hold, and the task that renews it. With no job set it does nothing."""

    def __init__(self, channel: Channel, options: JobOptions, tenant: str | None = None) -> None:
        self._channel, self._options, self._tenant = channel, options, tenant
        self._holder = secrets.token_hex(8)
        self._released = asyncio.Event()
        self._renewing: asyncio.Task[None] | None = None

    async def __aenter__(self) -> "SetHold":
        await self.open()
        return self

    async def open(self) -> None:
        """Makes the set if it is new. Raises `Taken` if it is another tenant's."""
        await self.take(self._options.extras(self._tenant))

    async def take(self, set_fields: Mapping[str, object] | None = None) -> None:
        """Hold the set open until `release`. A second call does nothing.

        With `set_fields`, such as its tenant and its callback, make or update the set first.
        """
        if (name := self._options.job_set) is None or self._renewing is not None:
            return
        if self._channel.config is None:
            # The model may never get a worker, so ask coordinators to expire the set.
            await self._channel.producer.note_unregistered()
        if not await self._hold(name, HOLD_S, set_fields):
            raise taken(FOREIGN_SET, self._channel.model, "", name)
        self._renewing = asyncio.create_task(self._renew(name))

    async def __aexit__(self, *_: object) -> None:
        await self.release()

    async def release(self) -> None:
        self._released.set()
        if self._renewing is not None:
            await asyncio.wait([self._renewing])

    async def _renew(self, name: str) -> None:
        """Renew the hold until `release`, then end it. One task does both, to keep their order."""
        lasts_s = HOLD_S
        while lasts_s and not self._channel.is_closed:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._released.wait(), HOLD_S / _RENEWALS_A_HOLD)
                lasts_s = 0  # Released: a last renewal, for no time, ends the hold.
            with contextlib.suppress(BatchlineError):  # At worst, the hold lapses.
                await self._hold(name, lasts_s)

    async def _hold(
        self, name: str, lasts_s: float, set_fields: Mapping[str, object] | None = None
    ) -> bool:
        channel = self._channel
        return await hold_set(
            channel.broker,
            channel.keys,
            name,
            channel.retention,
            holder=self._holder,
            lasts_s=lasts_s,
            set_fields=set_fields,
        )
