"""The dynamic batcher.

It holds items, each of which is one request or a cohort of alike ones. An item is *divided* between
its requests. A single request is *split* between its rows, and only with `split_large_requests`.
"""

import bisect
import math
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Generic, Protocol, Self, TypeVar

from msgspec import Struct, field

from ...core.cohorts import cuts_between
from ...core.scheduling import Batching
from ...core.shapes import Shape
from ...core.tenants import Turns
from .adaptive import Tuner
from .lengths import RunCost, choose_by_length

#: How many batches' worth to hold while looking for equal shapes, or for similar lengths.
LOOKAHEAD_BATCHES = 4


class Batchable(Protocol):
    """What a batcher needs of an item. `Task` implements it, and describes the other fields."""

    #: The item's place in the order in which tenants take turns. The batcher sets it.
    turn: float

    @property
    def tenant(self) -> str: ...
    @property
    def rows(self) -> int: ...
    @property
    def count(self) -> int:
        """How many requests the item stands for. All have the same number of rows."""

    @property
    def entries(self) -> int: ...
    @property
    def batch_key(self) -> Hashable: ...
    @property
    def arrived_s(self) -> float: ...
    @property
    def rank(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def padded_shapes(self) -> Sequence[Shape]: ...
    @property
    def alone(self) -> bool:
        """Whether the request must not share a batch."""

    @property
    def pulled(self) -> bool:
        """Whether the request came from a queue that other instances could serve too."""

    @property
    def is_split(self) -> bool:
        """Whether some of the request's rows have been taken already."""

    def divide(self, cuts: Sequence[int]) -> list[Self]:
        """The requests between each position and the next, as items of their own."""

    def take(self, rows: int) -> Self:
        """The request's next rows, as something to run. It has that many fewer afterwards."""


T = TypeVar("T", bound=Batchable)

_order: Callable[[Batchable], tuple[int, float]] = attrgetter("rank", "turn")


class RunBatch(Struct, Generic[T]):
    items: list[T]


class WakeAt(Struct):
    time_s: float


class _Group(Struct, Generic[T], eq=False):
    """Requests that may share a batch, by rank and then by turn."""

    key: Hashable
    #: False for the one group whose items each run by themselves.
    merges: bool
    items: list[T] = field(default_factory=list)
    rows: int = 0
    #: The rows that came from Redis, and not as ensembles' steps.
    pulled_rows: int = 0
    oldest_s: float = math.inf

    def split_off_first(self, requests: int) -> list[T]:
        """The first items, which hold this many requests. The last is divided if it has more.

        They stay in the group until `Batcher._take`.
        """
        for at, item in enumerate(self.items):
            if requests < item.count:
                self.items[at : at + 1] = item.divide((0, requests, item.count))
            if requests <= item.count:
                return self.items[: at + 1]
            requests -= item.count
        return self.items[:]

    def add_to_totals(self, item: T) -> None:
        self.rows += item.rows
        if item.pulled:
            self.pulled_rows += item.rows
        if item.arrived_s < self.oldest_s:
            self.oldest_s = item.arrived_s


class Batcher(Generic[T]):
    """Owns the requests that wait, in groups that may share a batch, and says which run next."""

    def __init__(self, settings: Batching) -> None:
        self._settings = settings
        self._groups: dict[Hashable, _Group[T]] = {}
        self._tuner = Tuner(settings) if settings.adaptive else None
        self._run_cost = RunCost()
        self._turns = Turns()
        #: The rows of the latest queue entry. Until one has been seen, each is assumed to fill a
        #: batch, so that the instance does not take more than it can run.
        self._typical_rows = settings.max_rows

    def __bool__(self) -> bool:
        return bool(self._groups)

    @property
    def batch_rows(self) -> int:
        """The size of a full batch, as things stand."""
        return self._tuner.limit if self._tuner else self._settings.max_rows

    def is_full(self) -> bool:
        for group in self._groups.values():
            if not group.merges or group.rows >= self.batch_rows:
                return True
        return False

    def add(self, item: T) -> None:
        if not self._groups:
            self._turns.reset()
        item.turn = self._turns.take(item.tenant, item.count)
        group = self._group_of(item)
        if group.items and _order(item) < _order(group.items[-1]):
            bisect.insort(group.items, item, key=_order)
        else:
            group.items.append(item)
        group.add_to_totals(item)
        if item.pulled:
            self._typical_rows = item.rows // item.entries

    def put_back(self, item: T) -> None:
        """The rest of a series that was cut short is the next to run, as it would have been."""
        group = self._group_of(item)
        bisect.insort_left(group.items, item, key=_order)
        group.add_to_totals(item)

    def remove(self, should_go: Callable[[T], bool]) -> list[T]:
        """Remove and return the items that `should_go` picks. If it picks a cohort, it is asked
        about each member too, and only those that it picks are removed.
        """
        gone: list[T] = []
        for group in list(self._groups.values()):
            kept: list[T] = []
            for item in group.items:
                if not should_go(item):
                    kept.append(item)
                elif item.count == 1:
                    gone.append(item)
                else:
                    goes = [should_go(member) for member in item.divide(range(item.count + 1))]
                    cuts = cuts_between(goes)
                    for part, start in zip(item.divide(cuts), cuts, strict=False):
                        (gone if goes[start] else kept).append(part)
            self._set_items(group, kept)
        return gone

    def wanted(self, rank: int = 0) -> int:
        """How many more entries of this rank to pull: enough to fill one batch, and no more.

        Steps do not count. They are pushed, and could otherwise keep the queue waiting for good.
        """
        held = []
        for group in self._groups.values():
            rows = group.pulled_rows
            if group.items[-1].rank > rank:
                rows = sum(item.rows for item in group.items if item.pulled and item.rank <= rank)
            if rows and not group.merges:
                return 0
            held.append(rows)
        if not self._settings.merges:
            return 1
        full = self.batch_rows
        room = LOOKAHEAD_BATCHES * full - sum(held)
        if not self._settings.pads:
            room = min(room, full - max(held)) if held else full
        return max(0, math.ceil(room / self._typical_rows))

    def poll(self, now_s: float, *, hurry: bool = False) -> RunBatch[T] | WakeAt | None:
        """The next batch, or when to ask again. `hurry` says that no more requests will come."""
        if not self._groups:
            return None
        groups = list(self._groups.values())
        if len(groups) > 1:
            if self._turns.is_shared:  # Several tenants take turns.
                groups.sort(key=lambda g: _order(g.items[0]))
            else:  # Requests that run alone go first, and then groups by rank and age.
                groups.sort(key=lambda g: (g.merges, g.items[0].rank, g.oldest_s))
            # With the lookahead full, nothing more is pulled, so there is nothing to wait for.
            hurry |= sum(g.pulled_rows for g in groups) >= LOOKAHEAD_BATCHES * self.batch_rows
        wake_s = math.inf
        for group in groups:
            due_s = group.oldest_s + self._settings.max_delay_s
            if self._tuner:
                due_s = self._tuner.due_s(group.rows)
            if chosen := self._choose(group, overdue=hurry or now_s >= due_s):
                if self._tuner:
                    self._tuner.started(group.rows)
                return RunBatch(self._take(group, chosen))
            wake_s = min(wake_s, due_s)
        return WakeAt(wake_s)

    def ran(self, rows: int, duration_s: float, now_s: float, length: int = 0) -> None:
        """Note how a batch went, once the requests that came meanwhile have been added.

        `length` is what its rows were padded to.
        """
        if length:
            self._run_cost.ran(rows * length, duration_s)
        if self._tuner:
            self._tuner.ran(rows, duration_s, now_s, sum(g.rows for g in self._groups.values()))

    def _group_of(self, item: T) -> _Group[T]:
        merges = self._settings.merges and not item.alone
        key = item.batch_key if merges else None
        if (group := self._groups.get(key)) is None:
            group = self._groups[key] = _Group(key, merges)
        return group

    def _choose(self, group: _Group[T], overdue: bool) -> list[T]:
        """The requests that should run now. If they may be split, the last need not fit."""
        settings, limit, first = self._settings, self.batch_rows, group.items[0]
        if not settings.merges:  # A cohort's members run one after another, as a series.
            return [first]
        # The first request runs by itself if it must, or if it fills a batch.
        if not group.merges or first.rows >= limit * first.count:
            return group.split_off_first(1)
        enough = overdue or group.rows >= min(limit, max(settings.preferred_rows, default=limit))
        if not enough and not settings.preferred_rows:
            return []
        if settings.pads and self._are_unequal(group.items):
            return self._of_similar_length(group.items) if enough else []
        if group.rows <= limit and not settings.preferred_rows:
            return group.items
        fitting, preferred = self._count_fitting(group.items)
        # A request that has waited out a delay takes along all that fit, preferred or not.
        if preferred and not (overdue and settings.max_delay_s):
            return group.split_off_first(preferred)
        return group.split_off_first(fitting) if enough else []

    def _are_unequal(self, items: list[T]) -> bool:
        """Whether the items differ in length, so that a batch should be chosen by length.

        Items of one `length` may still need padding, in a shorter input or in another dimension.
        That counts only if requests may be split, since a split request must not be padded.
        """
        first, splits = items[0], self._settings.splits
        return any(
            item.length != first.length or (splits and item.padded_shapes != first.padded_shapes)
            for item in items
        )

    def _of_similar_length(self, items: list[T]) -> list[T]:
        """The parts of a split request are never padded, or they could not be joined."""
        if items[0].is_split:
            return items[:1]
        whole = [item for item in items if not item.is_split]
        return choose_by_length(whole, self.batch_rows, self._run_cost)

    def _count_fitting(self, items: list[T]) -> tuple[int, int]:
        """How many of the first requests fit in a batch, and the most of those that make a
        preferred size, or 0.
        """
        settings, limit = self._settings, self.batch_rows
        count = rows = preferred_count = 0
        for item in items:
            request_rows = item.rows // item.count
            fitting = min(item.count, (limit - rows) // request_rows)
            if not fitting and settings.splits and rows < limit:
                fitting = 1  # The first rows of one more request fill the batch.
            for taken in range(1, fitting + 1) if settings.preferred_rows else ():
                if min(limit, rows + taken * request_rows) in settings.preferred_rows:
                    preferred_count = count + taken
            count += fitting
            rows = min(limit, rows + fitting * request_rows)
            if fitting < item.count:
                break  # Skipping a misfit would let small requests starve a large one.
        return count, preferred_count

    def _take(self, group: _Group[T], chosen: list[T]) -> list[T]:
        """Remove the chosen items from their group, and return the batch. A request that is split
        stays in the group with the rows that did not fit.
        """
        batch = used_up = chosen
        self._turns.start(chosen[0].turn)
        if self._settings.splits:
            batch, used_up = [], []
            room = self.batch_rows
            for item in chosen:
                if item.rows <= room:
                    used_up.append(item)
                batch.append(item.take(min(room, item.rows)))
                room -= batch[-1].rows
        if len(used_up) == len(group.items):
            self._set_items(group, [])
        else:
            gone = set(map(id, used_up))
            self._set_items(group, [item for item in group.items if id(item) not in gone])
        return batch

    def _set_items(self, group: _Group[T], items: list[T]) -> None:
        if not items:
            del self._groups[group.key]
            return
        group.items = items
        group.rows = group.pulled_rows = 0
        group.oldest_s = math.inf
        for item in items:
            group.add_to_totals(item)
