"""Keeps a waiting caller's large inputs in its own memory, so that only references are queued."""

import asyncio

from msgspec.structs import replace

from ..core import wire
from ..core.messages import Request
from ..core.tensor import with_data
from ..transport.sharing import Memory

_TIDY_S = 4.0


class Lender:
    """Owns one channel's arena, which exists only while large requests keep coming."""

    def __init__(self) -> None:
        self._memory: Memory | None = None
        self._was_used = False

    def lend(self, request: Request) -> Request | None:
        """The request with its large inputs in the arena, where they stay for as long as it is
        kept. None if its bytes have to be sent.
        """
        size = sum(len(tensor.data) for tensor in request.inputs.values())
        if not wire.may_refer(request) or size > wire.MAX_MESSAGE_BYTES:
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

    def close(self) -> None:
        self._memory = None  # The arena goes with the last reference into it.

    def _tidy(self) -> None:
        if self._memory is None or not self._was_used:
            self.close()
            return
        self._was_used = False
        self._memory.tidy()
        asyncio.get_running_loop().call_later(_TIDY_S, self._tidy)
