"""Learns what a model's consumers can read beyond plain requests."""

import asyncio
import contextlib
import time

from ..broker.fleet.abilities import Abilities
from ..broker.queue.producer import QueueProducer
from ..core.errors import BatchlineError, ConfigError
from ..transport.sharing import memory_domain

#: How often to read the consumers' abilities while the channel is in use.
_CHECK_S = 2.0
#: Once a reading is overdue by this long, the last one is no longer trusted.
_MAX_AGE_S = 20.0
#: How long to send only plain requests after a shared entry or a reference could not be read.
_PAUSE_S = 30.0


class ConsumerWatch:
    """Owns what a model's consumers have said of themselves, and refreshes it while in use."""

    def __init__(self, producer: QueueProducer) -> None:
        self._producer = producer
        self._take_references = self._take_cohorts = False
        self._due_s = 0.0
        self._check: asyncio.Task[None] | None = None

    def all_take_references(self) -> bool:
        """Whether every consumer can open this process's shared memory."""
        self._keep_fresh()
        return self._take_references

    def all_take_cohorts(self) -> bool:
        """Whether every consumer can read an entry that several requests share."""
        self._keep_fresh()
        return self._take_cohorts

    def assume_plain(self) -> None:
        """Use no shared entries or references for a while, whatever the consumers have said."""
        self._take_references = self._take_cohorts = False
        self._due_s = time.monotonic() + _PAUSE_S

    async def close(self) -> None:
        if self._check is not None:
            await self._check

    def _keep_fresh(self) -> None:
        if (now_s := time.monotonic()) > self._due_s and (not self._check or self._check.done()):
            if now_s > self._due_s + _MAX_AGE_S:  # Other consumers may have joined meanwhile.
                self._take_references = self._take_cohorts = False
            self._due_s = now_s + _CHECK_S
            self._check = asyncio.create_task(self._ask(self._due_s))

    async def _ask(self, due_s: float) -> None:
        abilities, own_domain = Abilities(), ""
        with contextlib.suppress(BatchlineError, ConfigError):
            abilities, own_domain = await self._producer.abilities(), memory_domain()
        if self._due_s == due_s:  # Or else `assume_plain` has been called meanwhile.
            self._take_cohorts = abilities.cohorts
            self._take_references = bool(own_domain) and abilities.memory == own_domain
