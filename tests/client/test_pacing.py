"""When the waits between a busy channel's calls end."""

import asyncio

import pytest

from batchline.client import pacing
from batchline.client.coalescer import Coalescer


def is_paused_after(events, *, pending=100, leaves_some=False):
    """`events` gets the pacer and the list of pending requests. A batch has 64 rows."""

    async def run():
        requests = [None] * pending
        pacer = pacing.Pacer(requests)
        pacer.begin_call(leaves_some=leaves_some)
        pause = asyncio.create_task(pacer.pause(64))
        await asyncio.sleep(0)
        events(pacer, requests)
        for _ in range(3):
            await asyncio.sleep(0)
        return not pause.done()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pacing, "LONGEST_PAUSE_S", 3600)
        return asyncio.run(run())


def arriving(count, rows=1):
    def arrive(pacer, _requests):
        for _ in range(count):
            pacer.note_request(rows)

    return arrive


def test_a_channel_with_few_requests_never_pauses():
    assert not is_paused_after(arriving(0), pending=7)
    assert is_paused_after(arriving(0), pending=8)


def test_it_ends_once_two_fifths_of_the_requests_wait():
    assert is_paused_after(arriving(39))
    assert not is_paused_after(arriving(40))


def test_it_ends_once_a_batch_waits():
    assert is_paused_after(arriving(7, rows=8))
    assert not is_paused_after(arriving(8, rows=8))


def test_it_ends_once_the_requests_ahead_are_answered():
    def answer(pacer, requests):
        arriving(10)(pacer, requests)
        del requests[25:]
        pacer.reconsider()

    assert not is_paused_after(answer)


def test_a_job_or_a_large_request_ends_it():
    assert not is_paused_after(lambda pacer, _: pacer.hurry())


def test_a_backlog_is_not_kept_waiting():
    assert not is_paused_after(arriving(0), leaves_some=True)


def test_it_ends_by_itself_if_nothing_happens():
    pacer = pacing.Pacer(range(100))
    assert asyncio.run(asyncio.wait_for(pacer.pause(64), 60)) is None


def calls_for(turns, *, pending=8, longest_s=3600):
    """How many items each call carries. `turns` has what happens in each turn of the loop, as
    requests of so many rows or as "job". A batch has 64 rows.
    """
    calls = []
    pacer = pacing.Pacer(range(pending))
    pacer.begin_call(leaves_some=False)

    async def send(items):
        pacer.begin_call(leaves_some=False)
        calls.append(len(items))

    async def run():
        coalescer = Coalescer(send, before_call=lambda: pacer.gather(64))
        for turn in turns:
            for rows in turn:
                coalescer.add(rows)
                pacer.hurry() if rows == "job" else pacer.note_request(rows)
            await asyncio.sleep(0)
        await coalescer.flush()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pacing, "LONGEST_PAUSE_S", longest_s)
        asyncio.run(run())
    return calls


def test_requests_that_come_turn_after_turn_share_a_call():
    assert calls_for([[1], [1, 1], [1], [1]]) == [5]


def test_a_turn_with_no_request_ends_the_gathering():
    assert calls_for([[1], [1], [], [1]]) == [2, 1]


def test_a_full_batch_ends_the_gathering():
    assert calls_for([[16]] * 6) == [4, 2]


def test_a_job_ends_the_gathering():
    assert calls_for([[1], ["job"], [1], [1]]) == [2, 2]


def test_slow_turns_end_the_gathering():
    assert calls_for([[1]] * 6, longest_s=0) == [2, 2, 2]


def test_a_lone_caller_gathers_nothing():
    assert calls_for([[1]] * 3, pending=1) == [1, 1, 1]
