"""Keeps a response's large outputs in shared memory until a caller on this host has copied them.

Such a caller sends a receipt with its request: a block of its own arena, which it frees once it has
read the response or given up on it. So a consumer learns that without any message.
"""

import time
from collections.abc import Callable, Iterable

from ..core import wire
from ..core.messages import Request, Result
from ..core.tensor import Tensor, TensorLost
from .arena import Reference
from .sharing import Memory, referring

#: Loans last for about a millisecond, unless callers stall. Responses beyond these go as bytes.
MAX_LOANS = 256
#: How often to look for callers that have died, and how long to stay on for those that live.
_ROLL_CALL_S, _READERS_S = 1.0, 5.0


class OutputLoans:
    """Owns the blocks to which published responses refer."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        #: Each caller's receipt, with the tensors that keep its blocks from being used again.
        self._loans: list[tuple[Reference, Iterable[Tensor]]] = []
        self._roll_call_s = 0.0

    def __len__(self) -> int:
        return len(self._loans)

    def lend(self, request: Request, result: Result) -> None:
        """Put references in place of the result's large outputs, if its caller can read them."""
        is_answer = result.final and result.outputs and wire.may_refer(request)
        if request.receipt is None or not is_answer:
            return
        if len(self._loans) >= MAX_LOANS:
            self.collect()
        # A response that is too large for Redis must fail here as it would anywhere else.
        if len(self._loans) >= MAX_LOANS or result.size > wire.MAX_MESSAGE_BYTES:
            return
        if (receipt := self._memory.borrow(request.receipt)) is not None:
            kept = {name: self._memory.keep(tensor) for name, tensor in result.outputs.items()}
            self._loans.append((receipt, kept.values()))
            result.outputs = referring(kept)

    def collect(self) -> None:
        """Let go of what nobody will read any more. Call it in each turn of the loop."""
        if not self._loans:
            return
        if is_roll_call := (now_s := time.monotonic()) >= self._roll_call_s:
            self._roll_call_s = now_s + _ROLL_CALL_S
        self._loans = [loan for loan in self._loans if _is_awaited(loan[0], is_roll_call)]

    def await_readers(self, give_up: Callable[[], bool]) -> None:
        """Call before the process ends, or those callers may have to send their requests again."""
        due_s = time.monotonic() + _READERS_S
        self.collect()
        while self._loans and time.monotonic() < due_s and not give_up():
            time.sleep(0.005)
            self.collect()


def _is_awaited(receipt: Reference, is_roll_call: bool) -> bool:
    try:
        region = receipt.check()
    except TensorLost:
        return False
    return not is_roll_call or region.owner.is_valid()
