"""Which requests join a model's steps, and which streams share one."""

import math
from dataclasses import dataclass

from batchline.core.messages import Result
from batchline.workers.scheduling.places import STALL_S, Places, plan_steps
from batchline.workers.scheduling.task import Task
from batchline.workers.streams import OpenStreams
from support.models import config_of, request_of

CONFIG = config_of()


def task(rows=1, tenant="", **fields):
    return Task(
        CONFIG, None, request_of({}, tenant=tenant), {}, (), rows, **{"pulled": True} | fields
    )


@dataclass(eq=False)
class Running:
    task: Task
    count: int = 1
    closed: bool = False
    is_suspect: bool = False
    stalled_since_s: float = math.inf


def places_with(under_way, *waiting, rows=4):
    places = Places(rows, under_way)
    for each in waiting:
        places.add(each)
    return places


def test_only_what_has_a_place_is_pulled_but_a_better_rank_may_overtake():
    places = places_with([Running(task(2)), Running(task(), closed=True)], task(rank=4))
    assert (places.wanted(4), places.wanted(2)) == (1, 2)


def test_the_best_ranks_join_first_and_none_passes_a_misfit():
    low, high, large, small = task(rank=4), task(rank=2), task(3, rank=4), task(rank=4)
    under_way = [Running(task())]
    places = places_with(under_way, low, high, large, small)
    assert places.poll(0.0).items == [high, low]
    under_way += [Running(high), Running(low)]
    assert places.poll(0.0) is None
    under_way.clear()
    assert places.poll(0.0).items == [large, small]


def test_tenants_take_turns_at_the_places():
    first, second, third, other = *(task(tenant="a") for _ in range(3)), task(tenant="b")
    assert places_with([], first, second, third, other, rows=2).poll(0.0).items == [first, other]


def test_a_stalled_stream_keeps_its_place_for_a_while_and_takes_one_back_before_newcomers():
    under_way = [stalled := Running(task(), stalled_since_s=10.0)]
    places = places_with(under_way, newcomer := task(), task(), rows=1)
    places.note_time(10.0 + STALL_S / 2)
    assert places.poll(0.0) is None
    places.note_time(10.0 + STALL_S)
    assert places.poll(0.0).items == [newcomer]
    under_way.append(Running(newcomer))
    stalled.stalled_since_s = math.inf
    assert (places.free_rows, places.wanted()) == (-1, 0)
    under_way.pop()
    assert places.poll(0.0) is None


def test_requests_that_a_process_died_with_join_one_at_a_time():
    first, second, fresh, under_way = task(alone=True), task(alone=True), task(), []
    places = places_with(under_way, first, second, fresh)
    assert places.poll(0.0).items == [first, fresh]
    under_way.append(Running(first, count=0))
    assert places.poll(0.0) is None
    under_way[0].count = 1
    assert places.poll(0.0).items == [second]


def test_a_step_has_no_more_than_its_rows_one_key_and_no_silent_suspect():
    a, b, c = (Running(task(rows)) for rows in (2, 2, 1))
    other = Running(task(batch_key="other"))
    suspect, cleared = (Running(task(), count=n, is_suspect=True) for n in (0, 1))
    steps = plan_steps([a, suspect, other, b, c, cleared], 4, lambda s: s.task.batch_key)
    assert steps == [[a, b], [suspect], [other], [c, cleared]]


def test_a_steps_responses_reach_the_loop_all_at_once():
    wakes = []
    streams = OpenStreams(1, lambda: wakes.append(None))
    step = [streams.add(n, task(), 0.0) for n in range(3)]
    for stream in step:
        stream.held = []
        stream.send(Result({}, final=False))
    assert (streams.collect(), wakes) == ([], [])
    streams.send_held(step)
    assert (len(streams.collect()), len(wakes)) == (3, 1)
