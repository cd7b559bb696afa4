"""Learns what a model's consumers can read beyond plain requests."""

import asyncio
import time

from ..broker.queue.producer import QueueProducer
from ..core.config import ModelConfig
from ..core.errors import BatchlineError, ConfigError
from ..transport.sharing import memory_domain

_CHECK_S = 2.0
#: How long to send only plain requests after a consumer has turned out unable to read another.
_PAUSE_S = 30.0


class ConsumerWatch:
    """Owns what all of a model's consumers have said of themselves. It asks only when asked."""

    def __init__(self, producer: QueueProducer) -> None:
        self._producer = producer
        self._read_references = self._read_cohorts = False
        self._due_s = 0.0
        self._check: asyncio.Task[None] | None = None

    def read_references(self, config: ModelConfig) -> bool:
        """Whether each can open this process's memory."""
        self._keep_fresh(config)
        return self._read_references

    def read_cohorts(self, config: ModelConfig) -> bool:
        """Whether each knows entries that several requests share."""
        self._keep_fresh(config)
        return self._read_cohorts

    def doubt(self) -> None:
        self._read_references = self._read_cohorts = False
        self._due_s = time.monotonic() + _PAUSE_S

    async def close(self) -> None:
        if self._check is not None:
            await self._check

    def _keep_fresh(self, config: ModelConfig) -> None:
        if (now_s := time.monotonic()) > self._due_s and (not self._check or self._check.done()):
            if now_s > self._due_s + _CHECK_S:  # Others may have joined since the last look.
                self._read_references = self._read_cohorts = False
            self._due_s = now_s + _CHECK_S
            self._check = asyncio.create_task(self._ask(config, self._due_s))

    async def _ask(self, config: ModelConfig, due_s: float) -> None:
        try:
            consumers, ours = (await self._producer.fleet()).serving(config), memory_domain()
        except (BatchlineError, ConfigError):  # An ACL may keep the fleet from a producer.
            self.doubt()
            return
        if consumers and self._due_s == due_s:  # Or else a doubt has come up meanwhile.
            self._read_cohorts = all(each.reads_cohorts for each in consumers)
            self._read_references = bool(ours) and all(each.memory == ours for each in consumers)
