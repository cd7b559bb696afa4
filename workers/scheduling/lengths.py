"""Chooses requests of similar length, so that little of a batch is padding.

Costs are counted in positions: a batch has its rows times its padded length. Each run of the model
also has a fixed cost, so many small batches can cost more than the padding that they save.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import Protocol, TypeVar

#: Until it is measured, one more run is taken to cost as much as this many rows of average length,
#: or this many positions if that is more.
_ASSUMED_ROWS, _ASSUMED_POSITIONS = 2, 64
#: A run never costs less than this many rows of average length. The fit can find too little: it
#: misses the sending of results, and finds no fixed cost if time grows faster than the length.
_LEAST_ROWS = 1
_REMEMBERED_BATCHES, _BATCHES_BETWEEN_FITS = 96, 12
#: A line is fitted only if the larger batches have this many times the positions of the smaller.
_LEAST_SPREAD = 1.5
#: The most that one fit multiplies the cost by, so that a slow spell does little harm.
_MOST_GROWTH = 2


class RunCost:
    """How many positions of padding cost as much as one more run, by a model's recent batches.

    That is tens for a transformer on a CPU, and thousands where the device has room to spare.
    """

    def __init__(self) -> None:
        #: Each batch's positions, padding included, and its duration.
        self._batches: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED_BATCHES)
        self._batches_since_fit = 0
        #: The cost by the last fit, and the cost that `positions` last returned.
        self._measured: float | None = None
        self._latest = float(_ASSUMED_POSITIONS)

    def positions(self, mean_length: float) -> float:
        if self._measured is None:
            self._latest = max(_ASSUMED_POSITIONS, _ASSUMED_ROWS * mean_length)
        else:
            self._latest = max(self._measured, _LEAST_ROWS * mean_length)
        return self._latest

    def ran(self, positions: int, duration_s: float) -> None:
        self._batches.append((positions, duration_s))
        self._batches_since_fit += 1
        if self._batches_since_fit >= _BATCHES_BETWEEN_FITS:
            self._batches_since_fit = 0
            self._measured = self._fit()

    def _fit(self) -> float | None:
        """Estimate a run's fixed cost, in positions, from a line of duration against positions.

        The line goes through the medians of the smallest third of the batches and the largest.
        """
        batches = sorted(self._batches)
        third = len(batches) // 3
        few, short_s = map(statistics.median, zip(*batches[:third], strict=True))
        many, long_s = map(statistics.median, zip(*batches[-third:], strict=True))
        if many <= few * _LEAST_SPREAD:
            # A cost that is too high makes all batches alike, so it falls until they differ.
            return self._measured and self._measured / _MOST_GROWTH
        position_s = (long_s - short_s) / (many - few)
        fitted: float = short_s / position_s - few if position_s > 0 else math.inf
        return min(fitted, _MOST_GROWTH * self._latest, _MOST_GROWTH * batches[-1][0])


class _Sized(Protocol):
    @property
    def rows(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def rank(self) -> int: ...


T = TypeVar("T", bound=_Sized)


def choose_by_length(waiting: Sequence[T], max_rows: int, cost: RunCost) -> list[T]:
    """Divide all that waits into the cheapest batches, and return the one that has the first.

    The first always runs, so no request starves. Lower ranks only fill what higher ones leave.
    """
    first = waiting[0]
    fitting = [item for item in waiting if item.rows <= max_rows]
    peers = [item for item in fitting if item.rank == first.rank]
    by_length = sorted(peers, key=lambda item: item.length)
    rows = [item.rows for item in by_length]
    mean = sum(item.length * item.rows for item in peers) / sum(rows)
    run_cost = cost.positions(mean)

    # Dynamic programming: `costs[n]` is the least cost of running the n shortest requests, and
    # `starts[n]` is where the last of their batches then starts.
    costs, starts = [0.0], [0]
    for end, longest in enumerate(by_length, start=1):
        best, best_start = math.inf, 0
        length = longest.length
        batch_rows = 0
        for start in range(end - 1, -1, -1):
            batch_rows += rows[start]
            if batch_rows > max_rows:
                break
            if (positions := costs[start] + batch_rows * length) < best:
                best, best_start = positions, start
        costs.append(best + run_cost)
        starts.append(best_start)

    # Go back through the cheapest batches, to the one that has the first request.
    first_index = next(index for index, item in enumerate(by_length) if item is first)
    end = len(by_length)
    while starts[end] > first_index:
        end = starts[end]
    chosen = set(map(id, by_length[starts[end] : end]))

    # A request of a later rank may fill the room if it does not lengthen the batch, and its own
    # padding costs at most a run.
    room = max_rows - sum(rows[starts[end] : end])
    length = by_length[end - 1].length
    for item in fitting[len(peers) :]:
        if item.rows <= room and 0 <= (length - item.length) * item.rows <= run_cost:
            chosen.add(id(item))
            room -= item.rows
    return [item for item in waiting if id(item) in chosen]
