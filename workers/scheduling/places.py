"""Continuous batching: which requests join the streams under way, and which share a step."""

import bisect
import math
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Protocol, TypeVar

from ...core.tenants import Turns
from .batcher import RunBatch
from .task import Task

#: How long a stream keeps its place while its reader is behind. A model that is faster than its
#: readers stalls them all for moments, and must not draw in the whole queue because of that.
STALL_S = 0.5


class UnderWay(Protocol):
    """A stream that has been started."""

    task: Task
    #: How many responses it has sent.
    count: int
    closed: bool
    #: It may have made a step fail, so it shares no step until it has sent something.
    is_suspect: bool

    @property
    def stalled_since_s(self) -> float:
        """Since when its reader has been behind. Infinite if it is not."""


S = TypeVar("S", bound=UnderWay)


class Places:
    """The batcher of a model that steps. Owns the requests that wait for a place.

    There is a place for each of `rows` rows. `under_way` is a live view of the open streams.
    """

    def __init__(self, rows: int, under_way: Collection[UnderWay]) -> None:
        self.batch_rows = rows
        self._under_way = under_way
        self._waiting: list[Task] = []
        self._turns = Turns()
        #: The rows of the latest request from Redis, by which `wanted` turns rows into requests.
        self._typical_rows = 1
        #: A stream that has been stalled since before this time holds no place.
        self._lapsed_s = -math.inf

    def __bool__(self) -> bool:
        return bool(self._waiting)

    @property
    def free_rows(self) -> int:
        """The free places. Negative if a stalled stream has resumed after its place was taken."""
        held = (s for s in self._under_way if not s.closed and s.stalled_since_s > self._lapsed_s)
        return self.batch_rows - sum(stream.task.rows for stream in held)

    def note_time(self, now_s: float) -> None:
        self._lapsed_s = now_s - STALL_S

    def is_full(self) -> bool:
        """Nothing gains by waiting, since later requests can join at any step."""
        return True

    def add(self, item: Task) -> None:
        if not self._waiting:
            self._turns.reset()
        item.turn = self._turns.take(item.tenant, 1)
        bisect.insort(self._waiting, item, key=lambda task: (task.rank, task.turn))
        if item.pulled:
            self._typical_rows = item.rows

    def remove(self, should_go: Callable[[Task], bool]) -> list[Task]:
        gone = dict.fromkeys(filter(should_go, self._waiting))
        self._waiting = [task for task in self._waiting if task not in gone]
        return list(gone)

    def wanted(self, rank: int = 0) -> int:
        """How many more entries of this rank to pull. Others stay for any instance to take."""
        held = sum(task.rows for task in self._waiting if task.pulled and task.rank <= rank)
        return max(0, math.ceil((self.free_rows - held) / self._typical_rows))

    def poll(self, now_s: float, *, hurry: bool = False) -> RunBatch[Task] | None:
        """The requests that join now."""
        joining = set()
        free_rows = self.free_rows
        # A request that is `alone` may have killed a process. The next of them waits until it has
        # sent a response, so that another crash is blamed on only one of them.
        has_suspect = any(s.task.alone and not (s.count or s.closed) for s in self._under_way)
        for task in self._waiting:
            if task.alone and has_suspect:
                continue
            if min(task.rows, self.batch_rows) > free_rows:
                break  # Skipping a misfit would let small requests starve a large one.
            joining.add(task)
            self._turns.start(task.turn)
            free_rows -= task.rows
            has_suspect = has_suspect or task.alone
        return RunBatch(self.remove(joining.__contains__)) if joining else None


def plan_steps(streams: Iterable[S], max_rows: int, key: Callable[[S], Hashable]) -> list[list[S]]:
    """Steps that advance each stream once. Only streams with equal keys share one."""
    steps: list[list[S]] = []
    # For each key, the step that is being filled and its rows. A new key counts as a full step.
    filling: dict[Hashable, tuple[list[S], int]] = {}
    for stream in streams:
        if stream.is_suspect and not stream.count:
            steps.append([stream])
            continue
        step, rows = filling.get(kind := key(stream), ([], max_rows))
        if rows + stream.task.rows > max_rows:
            step, rows = [], 0
            steps.append(step)
        step.append(stream)
        filling[kind] = step, rows + stream.task.rows
    return steps
