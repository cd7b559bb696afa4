"""Keeps a waiting caller's large tensors out of Redis, if its consumers are on its host.

To lend a tensor is to put it in an arena (shared memory) and send a reference in its place. The
client lends inputs, and a consumer lends outputs if the request came with a receipt: a block that
the client frees once it has copied them. See transport/loans.py.
"""

import asyncio
import logging
from collections.abc import Sized
from typing import cast

from msgspec import Struct
from msgspec.msgpack import Ext
from msgspec.structs import replace

from ..core import wire
from ..core.messages import Request, Result
from ..core.tensor import TensorLost, with_data
from ..transport.arena import Reference
from ..transport.sharing import Memory, encode_reference, referring

log = logging.getLogger(__name__)

#: How often to free unused blocks, and to drop the arena if it has been idle since the last time.
_TIDY_S = 4.0
#: Each receipt takes a block of the arena, so a caller with more requests pending asks for none.
_MAX_RECEIPTS = 1024


class LentRequest(Struct):
    """A request or a cohort whose blocks in the arena stay for as long as this is kept."""

    #: A copy of the request, whose large inputs are in the arena.
    request: Request
    #: If there is one, the consumer may lend the outputs until this block is freed.
    receipt: Reference | None

    def as_queued(self) -> Request:
        """The request as it goes into Redis, with references in place of its blocks."""
        receipt = None if self.receipt is None else encode_reference(self.receipt)
        return replace(self.request, inputs=referring(self.request.inputs), receipt=receipt)


class Lender:
    """Owns one channel's arena, which exists only while large tensors keep coming.

    `pending` has the channel's requests.
    """

    def __init__(self, pending: Sized) -> None:
        self._pending = pending
        self._memory: Memory | None = None
        self._was_used = False
        #: Output bytes for each request in the latest response, as an estimate of the next.
        self.output_bytes = 0

    def is_worthwhile(self, input_bytes: int, requests: int) -> bool:
        """Whether an entry for these requests, or its response, is likely to be large."""
        return max(input_bytes, self.output_bytes * requests) >= wire.LENT_BYTES

    def lend(self, request: Request) -> LentRequest | None:
        """Copy the large inputs into the arena, and reserve a receipt if large outputs are likely.

        None if neither was done.
        """
        size = sum(len(tensor.data) for tensor in request.inputs.values())
        if not wire.may_refer(request) or size > wire.MAX_MESSAGE_BYTES:
            return None
        memory = self._use_memory()
        receipt = None
        wants_receipt = self.is_worthwhile(0, request.count) and not request.window
        if wants_receipt and memory.arena and len(self._pending) <= _MAX_RECEIPTS:
            receipt = memory.arena.reserve(1)
        inputs = {name: memory.keep(tensor) for name, tensor in request.inputs.items()}
        not_lent = [name for name, tensor in inputs.items() if tensor is request.inputs[name]]
        if receipt is None and len(not_lent) == len(inputs):
            return None
        for name in not_lent:  # Its data may be a view of an array that the caller goes on using.
            inputs[name] = with_data(inputs[name], bytes(inputs[name].data))
        return LentRequest(replace(request, inputs=inputs), receipt)

    def try_copy_outputs(self, result: Result) -> bool:
        """Copy in the outputs that a lent request's consumer has lent in turn. False if either
        side could not read the other's memory.
        """
        if result.error is not None:
            # A consumer that cannot read the inputs says so in its first response.
            return result.index > 0 or wire.NEEDS_BYTES not in str(result.error)
        try:
            for name, tensor in result.outputs.items():
                if isinstance(data := cast(object, tensor.data), Ext):
                    if (block := self._use_memory().borrow(bytes(data.data))) is None:
                        raise TensorLost("its consumer's memory cannot be opened")
                    result.outputs[name] = with_data(tensor, bytes(block))
        except TensorLost as error:
            log.warning("a request is sent again, since output %r is lost: %s", name, error)
            return False
        return True

    def note_response(self, result: Result) -> None:
        """Call with the last of the responses that came together, once they are delivered."""
        if result.error is None:
            size = 0
            for _, _, data in result.outputs.values():
                # A lent output is still a reference if its callers had left. Count it as large.
                size += len(data) if type(data) is bytes else wire.LENT_BYTES
            self.output_bytes = size // result.count
        if self._memory is not None:
            self._memory.tidy()  # Frees the answered requests' receipts; consumers wait for that.

    def close(self) -> None:
        self._memory = None  # The arena goes with the last reference into it.

    def _use_memory(self) -> Memory:
        if self._memory is None:
            self._memory = Memory()
            asyncio.get_running_loop().call_later(_TIDY_S, self._tidy)
        self._was_used = True
        return self._memory

    def _tidy(self) -> None:
        # While requests are pending, only this arena can free their receipts.
        if self._memory is None or not (self._was_used or self._pending):
            self.close()
            return
        self._was_used = False
        self._memory.tidy()
        asyncio.get_running_loop().call_later(_TIDY_S, self._tidy)
