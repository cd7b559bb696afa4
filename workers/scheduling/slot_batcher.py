"""The direct strategy for sequences: each keeps its own row of every batch."""

import math
from collections.abc import Callable
from typing import Generic, Protocol, Self, TypeVar

from ...core.scheduling import Batching, Sequencing
from .batcher import Batchable, RunBatch, WakeAt


class Slotted(Batchable, Protocol):
    @property
    def slot(self) -> int: ...
    def slot_filler(self) -> Self:
        """A stand-in of the same shapes, for a slot that has nothing to run."""


T = TypeVar("T", bound=Slotted)


class SlotBatcher(Generic[T]):
    """Owns the requests that wait, by slot. A batch has a null request in each gap between them.

    A sequence has one request here at most: Redis holds the next until this one is answered.
    """

    def __init__(self, batching: Batching, sequencing: Sequencing) -> None:
        self.batch_rows = sequencing.slots
        self._delay_s = batching.max_delay_s
        #: With fewer, a batch waits out the queue delay. Rounded first, so that a product such as
        #: 7.0000001 does not become 8.
        self._min_ready_slots = math.ceil(round(sequencing.min_utilization * sequencing.slots, 3))
        self._ready: dict[int, T] = {}

    def __bool__(self) -> bool:
        return bool(self._ready)

    def is_full(self) -> bool:
        return len(self._ready) == self.batch_rows

    def add(self, item: T) -> None:
        self._ready[item.slot] = item

    def remove(self, should_go: Callable[[T], bool]) -> list[T]:
        return [
            self._ready.pop(slot) for slot, item in list(self._ready.items()) if should_go(item)
        ]

    def poll(self, now_s: float, *, hurry: bool = False) -> RunBatch[T] | WakeAt | None:
        if not self._ready:
            return None
        oldest = min(self._ready.values(), key=lambda item: item.arrived_s)
        slots = {oldest.slot} if oldest.alone else self._slots_like(oldest)
        due_s = oldest.arrived_s + self._delay_s
        if len(slots) < self._min_ready_slots and now_s < due_s and not (hurry or oldest.alone):
            return WakeAt(due_s)
        return RunBatch(
            [
                self._ready.pop(s) if s in slots else oldest.slot_filler()
                for s in range(max(slots) + 1)
            ]
        )

    def _slots_like(self, like: T) -> set[int]:
        ready = self._ready.items()
        return {slot for slot, item in ready if item.batch_key == like.batch_key and not item.alone}
