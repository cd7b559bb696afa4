"""The tuner and the shedder, against simulated models and a simulated clock."""

from collections import Counter, deque

import pytest

from batchline.core.scheduling import Batching
from batchline.workers.scheduling.adaptive import Tuner
from batchline.workers.scheduling.shedding import Shedder


def usual_size(cost_s, tuner=None, start_s=0.0):
    tuner, now_s, sizes = tuner or Tuner(Batching(32, adaptive=True)), start_s, Counter()
    for _ in range(500):
        rows = tuner.limit
        now_s += cost_s(rows)
        tuner.ran(rows, cost_s(rows), now_s, waiting_rows=100)
        sizes[rows] += cost_s(rows)
    size, spent_s = sizes.most_common(1)[0]
    assert spent_s > 0.9 * sizes.total()
    return size


@pytest.mark.parametrize(
    ("cost_s", "size"),
    [
        (lambda rows: 0.01, 32),
        (lambda rows: 0.001 * rows, 1),
        (lambda rows: 0.01 if rows <= 8 else 0.01 * rows, 8),
    ],
    ids=["flat", "linear", "cliff"],
)
def test_batches_grow_only_while_throughput_does(cost_s, size):
    assert usual_size(cost_s) == size


def test_a_size_that_once_lost_is_tried_again():
    tuner = Tuner(Batching(32, adaptive=True))
    assert usual_size(lambda rows: 0.01 if rows <= 4 else 0.1, tuner) == 4
    assert usual_size(lambda rows: 0.01, tuner, start_s=100) == 32


def test_it_waits_only_for_callers_that_it_has_just_answered():
    tuner = Tuner(Batching(32, adaptive=True))
    tuner.ran(1, 0.01, now_s=1.0, waiting_rows=0)
    assert tuner.due_s(1) < 0
    usual_size(lambda rows: 0.01, tuner)
    tuner.ran(20, 0.01, now_s=50.0, waiting_rows=12)
    assert (tuner.due_s(12), tuner.due_s(32) < 0) == (50.005, True)


@pytest.mark.parametrize(("sheds", "low", "high"), [(True, 0.95, 1.0), (False, 0.0, 0.05)])
def test_at_three_times_capacity_shedding_keeps_successes_near_capacity(sheds, low, high):
    shedder, now_s, successes = Shedder(), 0.0, 0
    arrivals = deque(number * 0.02 / 3 for number in range(3000))
    while arrivals:
        arrived_s = arrivals.popleft()
        now_s, deadline_s = max(now_s, arrived_s), arrived_s + 0.2
        if now_s >= deadline_s or (sheds and shedder.is_hopeless(arrived_s, deadline_s, 0, now_s)):
            shedder.missed(now_s)
            continue
        now_s += 0.02
        shedder.ran(0.02)
        successes += now_s <= deadline_s
    assert low <= successes / (now_s / 0.02) <= high + 1e-9


def test_nothing_is_shed_until_a_deadline_has_been_missed():
    shedder = Shedder()
    for _ in range(5):
        shedder.ran(3.0)
    assert not shedder.is_hopeless(0, 1.0, 0, now_s=0.9)
    shedder.missed(0.9)
    assert shedder.is_hopeless(0, 1.0, 0, now_s=0.9)
    assert not shedder.is_hopeless(0.9, 1.9, 0, now_s=0.9)
