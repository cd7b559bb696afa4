"""A shared entry's way through a real Redis, with the test as its producer and its consumers."""

import pytest

from batchline.broker import lua
from batchline.broker.keys import GROUP
from batchline.broker.queue import commits, routing
from batchline.broker.queue.backlog import read_backlog
from batchline.broker.queue.delivery import RankedQueue
from batchline.broker.queue.session import QueueSession
from batchline.broker.telemetry.statistics import ANY_VERSION, read_statistics
from batchline.client.entries import shared_request
from batchline.core import wire
from batchline.core.messages import Result
from batchline.core.tensor import from_array, to_array
from support import eventually
from support.models import config_of, i32, request_of

CONFIG = config_of(dynamic_batching={})
SIZE = 5


class Queue:
    """Has one shared entry. Member n has the key `mn`, and the input n."""

    def __init__(self, site):
        self.redis, self.broker, self.keys = site.redis, site.broker, site.keys("m")
        self._sessions = []
        requests = [request_of({"X": [[n]]}, f"m{n}", id=f"id{n}") for n in range(SIZE)]
        admission = routing.Admission.of(self.keys, CONFIG, shared_request("all", requests), 1)
        self.broker.run(lua.ADMIT, self.keys.anchor, routing.admit_arguments([admission]))

    def consumer(self, name):
        session = QueueSession(self.broker, name, CONFIG, give_up=lambda: True)
        queues = [RankedQueue(self.keys.retry), RankedQueue(self.keys.intake)]
        session.subscribe(queues, lambda _: 64)
        self._sessions.append(session)
        return session

    def take_back(self, name):
        self.broker.run(lua.MOVE, (self.keys.intake, self.keys.retry), (name,))

    def answers(self):
        """Each key that has been answered, with its output, as often as it has been."""
        found = []
        for _, fields in self.redis.xrange(self.keys.inbox("inbox:i")):
            for keys, _, result in map(wire.decode_responses, fields.values()):
                outputs = to_array(result.outputs["Y"].with_shape((len(keys),)))
                found += zip(keys, outputs.tolist(), strict=True)
        return sorted(found)

    def left_over(self):
        entries = sum(map(self.redis.xlen, (self.keys.intake, self.keys.retry)))
        hashes = (self.keys.intake.replace(":queue", name) for name in (":load", ":settled"))
        return entries + self.redis.exists(*hashes) + sum(len(s.held) for s in self._sessions)

    def close(self):
        for session in self._sessions:
            session.prefetcher.close()


@pytest.fixture
def queue(site):
    queue = Queue(site)
    yield queue
    queue.close()


EACH_ONCE = [(f"m{n}", n) for n in range(SIZE)]


def read(session):
    def look():
        session.prefetcher.expect_more()
        session.prefetcher.top_up()
        return session.take()

    return eventually(look, "an entry")


def answer(session, delivery, start, stop):
    """Returns whether the response was refused."""
    outputs = {"Y": from_array(i32(range(start, stop))).with_shape((1, 1))}
    return bool(session.commit([(delivery.part(start, stop), Result(outputs))]))


def echo(session, deliveries):
    session.commit([(each, Result({"Y": each.request.inputs["X"]})) for each in deliveries])


def test_the_entry_goes_with_its_last_member_and_a_repeat_publishes_nothing(queue):
    session = queue.consumer("a")
    [delivery] = read(session)
    assert not answer(session, delivery, 3, 5)
    assert not answer(session, delivery, 0, 1)
    delivery.shared.unsettled += 1  # As if the reply to that commit had been lost.
    assert answer(session, delivery, 0, 1)
    assert queue.redis.xpending(queue.keys.intake, GROUP)["pending"] == len(session.held) == 1
    assert not answer(session, delivery, 1, 3)
    assert (queue.answers(), queue.left_over()) == (EACH_ONCE, 0)


def test_the_backlog_counts_members(queue):
    assert read_backlog(queue.broker, "m")[:2] == (SIZE, 0)
    session = queue.consumer("a")
    [delivery] = read(session)
    assert read_backlog(queue.broker, "m")[:2] == (0, SIZE)
    session.forward(delivery, queue.keys.retry)
    assert read_backlog(queue.broker, "m")[:2] == (SIZE, 0)
    echo(session, read(session))
    assert (queue.answers(), queue.left_over()) == (EACH_ONCE, 0)


@pytest.mark.parametrize("late", [(0, 1), (3, 5)])
def test_only_unanswered_members_run_again_and_their_first_consumer_is_fenced_off(queue, late):
    first, second = queue.consumer("a"), queue.consumer("b")
    [delivery] = read(first)
    answer(first, delivery, 1, 3)
    queue.take_back("a")
    assert answer(first, delivery, *late)
    again = read(second)
    assert [(each.request.id, each.retried, each.enqueued_s) for each in again] == [
        (f"id{n}", True, delivery.enqueued_s) for n in (0, 3, 4)
    ]
    assert answer(first, delivery, *{(0, 1): (3, 5), (3, 5): (0, 1)}[late])
    echo(second, again)
    assert (queue.answers(), queue.left_over()) == (EACH_ONCE, 0)
    assert read_statistics(queue.broker, "m")[ANY_VERSION]["retries"] == 3


def test_members_that_are_given_back_leave_the_rest_with_their_consumer(queue):
    session = queue.consumer("a")
    [delivery] = read(session)
    session.forward(delivery.part(1, 3), queue.keys.retry, as_retry=True)
    assert read_statistics(queue.broker, "m")[ANY_VERSION]["retries"] == 2
    echo(session, read(session))
    assert not (answer(session, delivery, 0, 1))
    assert not (answer(session, delivery, 3, 5))
    assert (queue.answers(), queue.left_over()) == (EACH_ONCE, 0)


def test_members_whose_commit_redis_has_lost_are_answered_again(queue):
    session = queue.consumer("a")
    [delivery] = read(session)
    answer(session, delivery, 0, 2)
    # What a failover does: the latest writes are gone, and the consumer connects anew.
    queue.redis.delete(queue.keys.inbox("inbox:i"), queue.keys.intake.replace(":queue", ":settled"))
    session.prefetcher.close()
    session.prefetcher.expect_more()
    session.prefetcher.top_up()
    assert session.take() == []
    answer(session, delivery, 2, 5)
    echo(session, read(session))
    assert (queue.answers(), queue.left_over()) == (EACH_ONCE, 0)


def test_a_response_that_is_too_large_only_as_a_whole_is_published_by_member(queue, monkeypatch):
    monkeypatch.setattr(commits, "_MAX_CALL_BYTES", 50)
    session = queue.consumer("a")
    echo(session, read(session))
    assert queue.redis.xlen(queue.keys.inbox("inbox:i")) > 1
    assert (queue.answers(), queue.left_over()) == (EACH_ONCE, 0)
