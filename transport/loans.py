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

#: The most responses on loan at once. Further ones go as bytes. A loan lasts for about a
#: millisecond, unless its caller stalls.
MAX_LOANS = 256
#: How often to look for callers that have died, since those never free their receipts.
_LIVENESS_CHECK_S = 1.0
#: How long a process that is stopping waits for callers to read what it has lent them.
_AWAIT_READERS_S = 5.0


class OutputLoans:
    """Owns the blocks to which published responses refer."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        #: Each caller's receipt, with the tensors that keep its blocks from being used again.
        self._loans: list[tuple[Reference, Iterable[Tensor]]] = []
        self._liveness_check_due_s = 0.0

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
        now_s = time.monotonic()
        if checks_liveness := now_s >= self._liveness_check_due_s:
            self._liveness_check_due_s = now_s + _LIVENESS_CHECK_S
        self._loans = [loan for loan in self._loans if _is_awaited(loan[0], checks_liveness)]

    def await_readers(self, give_up: Callable[[], bool]) -> None:
        """Wait for callers to read their lent outputs. Call it before the process ends: a caller
        that finds its outputs gone has to send its request again.
        """
        due_s = time.monotonic() + _AWAIT_READERS_S
        self.collect()
        while self._loans and time.monotonic() < due_s and not give_up():
            time.sleep(0.005)
            self.collect()


def _is_awaited(receipt: Reference, checks_liveness: bool) -> bool:
    """Whether the caller still keeps its receipt, and so has yet to read the response."""
    try:
        region = receipt.check()
    except TensorLost:
        return False
    return not checks_liveness or region.owner.is_valid()
