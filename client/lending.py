"""Keeps a waiting caller's large inputs in its own memory, so that only references are queued."""

import asyncio
import contextlib
import time

from msgspec.structs import replace

from ..broker.queue.producer import QueueProducer
from ..core import wire
from ..core.config import ModelConfig
from ..core.errors import BatchlineError, ConfigError
from ..core.messages import Request
from ..core.tensor import with_data
from ..transport.sharing import Memory, memory_domain

_CHECK_S, _TIDY_S = 2.0, 4.0
#: How long to send bytes after a consumer has turned out unable to read a reference.
_PAUSE_S = 30.0


class Lender:
    """Owns one channel's arena, which exists only while large requests keep coming."""

    def __init__(self, producer: QueueProducer) -> None:
        self._producer = producer
        self._memory: Memory | None = None
        #: Whether each of the model's consumers has said that it can open this process's memory.
        self._is_readable = self._was_used = False
        self._check_due_s = 0.0
        self._check: asyncio.Task[None] | None = None

    def lend(self, config: ModelConfig, request: Request) -> Request | None:
        """The request with its large inputs in the arena, for as long as it is kept. None if its
        bytes have to be sent.
        """
        size = sum(len(tensor.data) for tensor in request.inputs.values())
        if not wire.may_refer(request) or size > wire.MAX_MESSAGE_BYTES:
            return None
        if time.monotonic() > self._check_due_s and (self._check is None or self._check.done()):
            self._check = asyncio.create_task(self._ask_consumers(config))
        if not self._is_readable:
            return None
        if self._memory is None:
            self._memory = Memory()
            asyncio.get_running_loop().call_later(_TIDY_S, self._tidy)
        self._was_used, inputs = True, {}
        for name, tensor in request.inputs.items():
            shared = self._memory.share(tensor)
            # What stays out of the arena may be a view of an array that the caller goes on using.
            inputs[name] = with_data(tensor, bytes(tensor.data)) if shared is tensor else shared
        return replace(request, inputs=inputs)

    def pause(self) -> None:
        self._is_readable, self._check_due_s = False, time.monotonic() + _PAUSE_S

    async def close(self) -> None:
        self._memory = None
        if self._check is not None:
            await self._check

    async def _ask_consumers(self, config: ModelConfig) -> None:
        self._check_due_s = due_s = time.monotonic() + _CHECK_S
        with contextlib.suppress(BatchlineError, ConfigError):
            ours, consumers = memory_domain(), (await self._producer.fleet()).serving(config)
            if self._check_due_s == due_s:  # Or else a pause has begun meanwhile.
                self._is_readable = bool(ours) and {each.memory for each in consumers} == {ours}

    def _tidy(self) -> None:
        if self._memory is not None and self._was_used:
            self._was_used = False
            self._memory.tidy()
            asyncio.get_running_loop().call_later(_TIDY_S, self._tidy)
        else:
            self._memory = None  # The arena closes with its last reference.
