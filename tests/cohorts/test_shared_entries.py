"""A shared entry's way through a real Redis, with the test as its producer and its consumers."""

import msgpack
import pytest
from msgspec.structs import replace

from batchline.broker import lua
from batchline.broker.keys import GROUP
from batchline.broker.queue import commit_calls, routing
from batchline.broker.queue.backlog import read_backlog
from batchline.broker.queue.delivery import RankedQueue
from batchline.broker.queue.entries import read_delivery, standalone_payloads
from batchline.broker.queue.session import QueueSession
from batchline.broker.telemetry.statistics import ANY_VERSION, read_statistics
from batchline.client.entries import shared_request
from batchline.core import wire
from batchline.core.messages import Result
from batchline.core.tensor import from_array, to_array
from batchline.transport.sharing import Memory, referring
from support import eventually, says
from support.models import config_of, i32, request_of

CONFIG = config_of(dynamic_batching={})
SIZE = 5
#: A tensor of the whole cohort that is large enough to be lent.
WIDE = from_array(i32(range(SIZE * 1024))).with_shape((1, 1024))


class Queue:
    """Has one shared entry. Member n has the key `mn`, and the input n."""

    def __init__(self, site, as_queued=lambda cohort: cohort):
        self.redis, self.broker, self.keys = site.redis, site.broker, site.keys("m")
        self._sessions = []
        requests = [request_of({"X": [[n]]}, f"m{n}", id=f"id{n}") for n in range(SIZE)]
        admission = routing.Admission.of(
            self.keys, CONFIG, as_queued(shared_request("all", requests)), 1
        )
        self.broker.run(lua.ADMIT, self.keys.anchor, routing.admit_arguments([admission]))

    def consumer(self, name, resolve=None):
        session = QueueSession(self.broker, name, CONFIG, lambda: True, resolve)
        queues = [RankedQueue(self.keys.retry), RankedQueue(self.keys.intake)]
        session.subscribe(queues, lambda _: 64)
        self._sessions.append(session)
        return session

    def take_back(self, name):
        self.broker.run(lua.MOVE, (self.keys.intake, self.keys.retry), ("held", name))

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
    monkeypatch.setattr(commit_calls, "_MAX_CALL_BYTES", 50)
    session = queue.consumer("a")
    echo(session, read(session))
    assert queue.redis.xlen(queue.keys.inbox("inbox:i")) > 1
    assert (queue.answers(), queue.left_over()) == (EACH_ONCE, 0)


def test_a_response_that_refers_to_its_output_is_not_divided(queue, monkeypatch):
    monkeypatch.setattr(commit_calls, "_MAX_CALL_BYTES", 50)
    session = queue.consumer("a")
    [delivery] = read(session)
    session.commit([(delivery, Result(referring({"Y": Memory().keep(WIDE)})))])
    [(_, fields)] = queue.redis.xrange(queue.keys.inbox("inbox:i"))
    assert [len(wire.decode_responses(each)[0]) for each in fields.values()] == [SIZE]
    assert queue.left_over() == 0


def test_callers_ask_again_if_a_response_with_a_reference_is_too_large(deploy, own_redis):
    """Each member's would fit by itself, but a reference cannot be divided."""
    queue = Queue(deploy(own_redis("--proto-max-bulk-len", "1mb")))
    session = queue.consumer("a")
    inline = from_array(i32(range(SIZE * 75_000))).with_shape((1, 75_000))
    result = Result(referring({"Y": Memory().keep(WIDE)}) | {"Z": inline})
    session.commit([(*read(session), result)])
    [(_, fields)] = queue.redis.xrange(queue.keys.inbox("inbox:i"))
    keys, _, answered = wire.decode_responses(fields[b"0"])
    says(answered.error, wire.NEEDS_BYTES)
    assert (len(keys), result.count, len(session.take_overruled())) == (SIZE, 0, SIZE)
    queue.close()


class TestLentInputsThatCannotBeRead:
    @pytest.fixture
    def blocks(self):
        return {"X": (memory := Memory()).keep(WIDE)}, memory

    @pytest.fixture
    def queue(self, site, blocks):
        queue = Queue(site, lambda cohort: replace(cohort, inputs=referring(blocks[0])))
        yield queue
        queue.close()

    def refused(self, queue):
        """The keys that are asked for their bytes, once a consumer has read all that is left."""
        session = queue.consumer("c")

        def is_empty():
            session.prefetcher.expect_more()
            session.prefetcher.top_up()
            return not queue.left_over()

        eventually(is_empty, "the queue to be empty")
        entries = queue.redis.xrange(queue.keys.inbox("inbox:i"))
        found = [wire.decode_response(each) for _, fields in entries for each in fields.values()]
        return [key for key, _, result in found if wire.NEEDS_BYTES in str(result.error)]

    def test_each_member_is_asked_for_its_bytes(self, queue):
        assert self.refused(queue) == [f"m{n}" for n in range(SIZE)]

    def test_but_none_that_was_answered_before(self, queue):
        session = queue.consumer("a", Memory().borrow)
        answer(session, *read(session), 1, 3)
        queue.take_back("a")
        session.held.clear()
        assert self.refused(queue) == ["m0", "m3", "m4"]

    def test_a_block_is_freed_before_its_members_are_given_back(self, queue, blocks):
        session = queue.consumer("a", Memory().borrow)
        [delivery] = read(session)
        answer(session, delivery, 0, 2)
        blocks[0].clear()
        blocks[1].tidy()
        session.forward(delivery.part(2, 5), queue.keys.retry, as_retry=True)
        assert self.refused(queue) == ["m2", "m3", "m4"]


@pytest.mark.parametrize("receipt", [None, b"r"])
def test_only_a_request_that_refers_to_its_caller_is_written_anew(receipt):
    """Any other keeps the fields that this release does not know."""
    fields = msgpack.unpackb(wire.encode_request(request_of({"X": [[1]]}, "k", receipt=receipt)))
    payload = msgpack.packb(fields | {"later": 1})
    delivery = read_delivery("q", b"1-0", {b"request": payload}, None)
    [standalone] = standalone_payloads(delivery, payload, None)
    assert (standalone == payload, "receipt" in msgpack.unpackb(standalone)) == (not receipt, False)
