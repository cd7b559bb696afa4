"""The dynamic batcher: which waiting requests run together, and when. It never waits itself."""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from ..core.config import Batching

#: How many batches' worth of unequal shapes to hold while looking for equal ones.
LOOKAHEAD_BATCHES = 4


class Batchable(Protocol):
    @property
    def rows(self) -> int: ...
    @property
    def batch_key(self) -> Hashable: ...
    @property
    def arrived_s(self) -> float: ...
    @property
    def alone(self) -> bool:
        """It must not share a batch."""

    @property
    def pulled(self) -> bool:
        """It was taken from a queue that other instances could serve too."""


T = TypeVar("T", bound=Batchable)


@dataclass(frozen=True, slots=True)
class RunBatch(Generic[T]):
    items: list[T]


@dataclass(frozen=True, slots=True)
class WakeAt:
    time_s: float


@dataclass(slots=True)
class _Group(Generic[T]):
    """Requests that may share a batch, in the order in which they came."""

    items: deque[T] = field(default_factory=deque)
    rows: int = 0
    pulled_rows: int = 0


class Batcher(Generic[T]):
    """Without `settings`, requests run one at a time, in order."""

    def __init__(self, settings: Batching | None) -> None:
        self._merges = settings is not None
        self._settings = settings or Batching(max_rows=1)
        self._groups: dict[Hashable, _Group[T]] = {}
        self._alone: deque[T] = deque()
        # Until a request has been seen, assume that each fills a batch, so as not to hoard.
        self._typical_rows = self._settings.max_rows

    def __bool__(self) -> bool:
        return bool(self._groups or self._alone)

    def add(self, item: T) -> None:
        if item.alone or not self._merges:
            self._alone.append(item)
            return
        if (group := self._groups.get(item.batch_key)) is None:
            group = self._groups[item.batch_key] = _Group()
        group.items.append(item)
        group.rows += item.rows
        if item.pulled:
            group.pulled_rows += item.rows
            self._typical_rows = item.rows

    def wanted(self) -> int:
        """How many more requests to pull: enough to fill one batch, and no more.

        Steps do not count. They are pushed, and could otherwise keep the queue waiting for good.
        """
        if any(item.pulled for item in self._alone):
            return 0
        held = [group.pulled_rows for group in self._groups.values()]
        max_rows = self._settings.max_rows
        room = min(max_rows - max(held, default=0), LOOKAHEAD_BATCHES * max_rows - sum(held))
        return max(0, math.ceil(room / self._typical_rows))

    def poll(self, now_s: float, *, hurry: bool = False) -> RunBatch[T] | WakeAt | None:
        """The next batch, or when to ask again. `hurry` says that no more requests will come."""
        if self._alone:
            return RunBatch([self._alone.popleft()])
        if not self._groups:
            return None
        settings = self._settings
        groups = sorted(self._groups.values(), key=lambda group: group.items[0].arrived_s)
        # With the lookahead full, nothing more is pulled, so there is nothing to wait for.
        hurry |= sum(g.pulled_rows for g in groups) >= LOOKAHEAD_BATCHES * settings.max_rows
        for group in groups:
            overdue = hurry or now_s >= group.items[0].arrived_s + settings.max_delay_s
            if count := self._ready_count(group, overdue):
                return RunBatch(self._take(group, count))
        return WakeAt(groups[0].items[0].arrived_s + settings.max_delay_s)

    def _ready_count(self, group: _Group[T], overdue: bool) -> int:
        """How many of the group's first requests should run now."""
        settings = self._settings
        if not settings.preferred_rows and not overdue and group.rows < settings.max_rows:
            return 0
        count = rows = preferred_count = 0
        for item in group.items:
            if rows + item.rows > settings.max_rows:
                break  # Skipping a misfit would let small requests starve a large one.
            count, rows = count + 1, rows + item.rows
            if rows in settings.preferred_rows:
                preferred_count = count
        # A request that has waited out a delay takes along all that fit, preferred or not.
        if preferred_count and not (overdue and settings.max_delay_s):
            return preferred_count
        enough = group.rows >= max(settings.preferred_rows, default=settings.max_rows)
        return count if overdue or enough else 0

    def _take(self, group: _Group[T], count: int) -> list[T]:
        items = [group.items.popleft() for _ in range(count)]
        if group.items:
            group.rows -= sum(item.rows for item in items)
            group.pulled_rows -= sum(item.rows for item in items if item.pulled)
        else:
            del self._groups[items[0].batch_key]
        return items
