"""Chooses requests of similar length, so that little of a batch is padding."""

import math
from collections.abc import Sequence
from typing import Protocol, TypeVar

#: One more run is taken to cost as much as this many rows of average length, or this many
#: positions if that is more. Padding that costs less than another run is worth having.
_RUN_COST_ROWS, _RUN_COST_POSITIONS = 2, 64


class _Sized(Protocol):
    @property
    def rows(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def rank(self) -> int: ...


T = TypeVar("T", bound=_Sized)


def choose_by_length(waiting: Sequence[T], max_rows: int) -> list[T]:
    """Divide all that waits into the cheapest batches, and return the one that has the first.

    The first always runs, so no request starves. Lower ranks only fill what higher ones leave.
    """
    first = waiting[0]
    fitting = [item for item in waiting if item.rows <= max_rows]
    peers = [item for item in fitting if item.rank == first.rank]
    by_length = sorted(peers, key=lambda item: item.length)
    rows = [item.rows for item in by_length]
    mean = sum(item.length * item.rows for item in peers) / sum(rows)
    run_cost = max(_RUN_COST_POSITIONS, _RUN_COST_ROWS * mean)

    # The least cost of the shortest `end` requests, and where the last of their batches starts.
    costs, starts = [0.0], [0]
    for end, longest in enumerate(by_length, start=1):
        best, best_start, total, length = math.inf, 0, 0, longest.length
        for start in range(end - 1, -1, -1):
            if (total := total + rows[start]) > max_rows:
                break
            if (cost := costs[start] + total * length) < best:
                best, best_start = cost, start
        costs.append(best + run_cost)
        starts.append(best_start)

    position = next(index for index, item in enumerate(by_length) if item is first)
    end = len(by_length)
    while starts[end] > position:
        end = starts[end]
    chosen = set(map(id, by_length[starts[end] : end]))
    room, length = max_rows - sum(rows[starts[end] : end]), by_length[end - 1].length
    for item in fitting[len(peers) :]:
        if item.rows <= room and 0 <= (length - item.length) * item.rows <= run_cost:
            chosen.add(id(item))
            room -= item.rows
    return [item for item in waiting if id(item) in chosen]
