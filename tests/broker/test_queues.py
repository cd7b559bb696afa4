"""The scripts' promises, on one server and on a cluster node, which refuses keys across slots."""

import asyncio

import pytest

from batchline import Overloaded, Unavailable
from batchline.broker import lua
from batchline.broker.connection.address import Address
from batchline.broker.connection.async_client import AsyncRedisClient
from batchline.broker.connection.client import RedisClient
from batchline.broker.fleet.membership import Lease, Member, read_fleet
from batchline.broker.queue import routing
from batchline.broker.queue.reader import QueueReader
from batchline.broker.queue.recovery import recover
from batchline.broker.queue.routing import Admission, admit_arguments
from batchline.broker.queue.session import QueueSession
from batchline.core import wire
from batchline.core.messages import Result
from support import PATIENCE_S, eventually
from support.models import config_of, request_of
from support.processes import free_port

CONFIG = config_of(batchline={"result_ttl_seconds": 0.2})


def read(consumer, count):
    consumer.take_in(consumer.reader.take(consumer.queues, count))
    return consumer.take()


class Queue:
    def __init__(self, server):
        self.redis = server.connection
        self.broker = RedisClient(Address.parse(server.url))
        self.keys = self.broker.model_keys("m")

    def admit(self, *names, reply="inbox:i"):
        """For each: whether it was admitted, or else the digest of the job that exists."""
        admissions = []
        for name in names:
            request = request_of({"X": [[1]]}, key=name, reply=reply)
            admissions.append(Admission.of(self.keys, CONFIG, request, 1))
            if request.is_job:
                admissions[-1].make_job(request, "digest")

        async def call():
            sender = AsyncRedisClient(self.broker.address)
            try:
                return await sender.run(lua.ADMIT, self.keys.anchor, admit_arguments(admissions))
            finally:
                await sender.close()

        return [v[0] if isinstance(v, list) else isinstance(v, bytes) for v in asyncio.run(call())]

    def take(self, name, count=10):
        consumer = QueueSession(self.broker, name, CONFIG, give_up=lambda: True)
        consumer.queues = [self.keys.retry, self.keys.intake]
        consumer.reader = QueueReader(self.broker, consumer.queues, name)
        return consumer, read(consumer, count)

    def inbox(self):
        entries = self.redis.xrange(self.keys.inbox("i"))
        decoded = [wire.decode_response(v) for _, fields in entries for v in fields.values()]
        return [(key, r.index, type(r.error) if r.error else r.version) for key, _, r in decoded]


@pytest.fixture(params=["single", "cluster"])
def queue(request, own_redis):
    if request.param == "single":
        return Queue(own_redis())
    server = own_redis("--cluster-enabled", "yes", "--cluster-port", str(free_port()))
    server.connection.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
    eventually(lambda: server.connection.execute_command("CLUSTER INFO")["cluster_state"] == "ok")
    return Queue(server)


def answer(deliveries, version=1, **fields):
    return [(delivery, Result({}, version=version, **fields)) for delivery in deliveries]


def test_a_commit_publishes_once_and_leaves_nothing_behind(queue):
    assert queue.admit("a", "b") == [True, True]
    consumer, deliveries = queue.take("c")
    assert consumer.commit(answer(deliveries)) == set()
    assert consumer.commit(answer(deliveries)) == set(deliveries)
    assert queue.inbox() == [("a", 0, 1), ("b", 0, 1)]
    assert queue.redis.xlen(queue.keys.inbox("i")) == 1
    assert queue.redis.ttl(queue.keys.inbox("i")) > 0
    assert (queue.redis.xlen(queue.keys.intake), queue.redis.exists(queue.keys.load)) == (0, 0)


def test_work_is_taken_from_a_consumer_without_a_lease_which_then_publishes_nothing(queue):
    lease = Lease(queue.broker, Member("alive"), 60, lambda fleet: None, lambda: None)
    lease.update(Member("alive"))
    queue.admit("a", "b", "c")
    stalled, lost = queue.take("stalled", 1)
    alive, kept = queue.take("alive", 1)
    recover(queue.broker, ["m"])
    successor, taken = queue.take("successor")
    assert [(d.request.key, d.retried) for d in taken] == [("a", True), ("c", False)]
    assert taken[0].enqueued_s == lost[0].enqueued_s
    assert stalled.commit(answer(lost, version=1)) == set(lost)
    assert successor.commit(answer(taken, version=2)) == alive.commit(answer(kept, 3)) == set()
    assert queue.inbox() == [("a", 0, 2), ("c", 0, 2), ("b", 0, 3)]
    assert not queue.redis.exists(queue.keys.load)


def start_and_lose(queue, name, *, has_lease, max_retries=2):
    """A consumer starts the queue's one request, and then has it taken back."""
    lease = Lease(queue.broker, Member(name), 60, lambda fleet: None, lambda: None)
    if has_lease:
        lease.update(Member(name))
    consumer, [delivery] = queue.take(name)
    stopped = consumer.start([delivery], max_retries)
    lease.end()
    recover(queue.broker, ["m"])
    return str(stopped[delivery].error) if stopped else "ran"


def test_only_a_consumer_with_a_lease_uses_up_a_requests_attempts(queue):
    queue.admit("a")
    assert [start_and_lose(queue, "stalled", has_lease=False) for _ in range(5)] == ["ran"] * 5
    assert [start_and_lose(queue, name, has_lease=True) for name in "bc"] == ["ran"] * 2
    assert "died on every attempt" in start_and_lose(queue, "d", has_lease=True)


@pytest.mark.parametrize("max_retries", [0, 2])
def test_a_consumer_with_no_lease_does_not_run_a_request_beyond_its_attempts(queue, max_retries):
    queue.admit("a")
    for number in range(1 + max_retries):
        assert start_and_lose(queue, f"c{number}", has_lease=True, max_retries=max_retries) == "ran"
    last = start_and_lose(queue, "stalled", has_lease=False, max_retries=max_retries)
    assert "died on every attempt" in last


def test_a_step_is_in_doubt_after_a_start_until_its_sender_has_made_sure(queue):
    def admit(*, starts=False, **extras):
        request = request_of({"X": [[1]]}, reply="inbox:i", sequence_id=1, sequence_start=starts)
        admission = Admission.of(queue.keys, config_of(sequence_batching={}), request, 1)
        admission.extras |= extras
        return queue.broker.run(lua.ADMIT, queue.keys.anchor, admit_arguments([admission]))[0]

    def doubt(owned_us):
        verdict = admit(owned_us=owned_us)
        return int(verdict[0]) if isinstance(verdict, list) else None

    before_us = doubt(1)  # Too long ago to tell.
    admit(starts=True)
    assert doubt(before_us) > before_us
    assert queue.redis.hget(queue.keys.load, "requests") == b"1"
    eventually(lambda: doubt(doubt(before_us)) is None)
    assert queue.redis.hget(queue.keys.load, "requests") == b"2"


def test_a_stream_is_neither_repeated_nor_spliced(queue):
    queue.admit("a")
    first, deliveries = queue.take("first")
    for index in (0, 0, 1):
        assert first.commit(answer(deliveries, index=index, final=False)) == set()
    recover(queue.broker, ["m"])
    assert first.commit(answer(deliveries, index=2, final=False)) == set(deliveries)
    second, again = queue.take("second")
    second.commit(second.start(again, None).items())
    assert queue.inbox() == [("a", 0, 1), ("a", 1, 1), ("a", 2, Unavailable)]
    assert not queue.redis.exists(queue.keys.progress)


def test_a_job_is_stored_once_and_is_gone_after_its_ttl(queue):
    assert queue.admit("a", "a", reply="job") == [True, b"digest"]
    consumer, deliveries = queue.take("c")
    assert (len(deliveries), consumer.start(deliveries, None)) == (1, {})
    assert queue.redis.hget(queue.keys.job("a"), "state") == b"running"
    consumer.commit(answer(deliveries))
    eventually(lambda: not queue.redis.exists(queue.keys.job("a")))
    assert queue.admit("a", reply="job") == [True]


def test_entries_from_a_reply_that_was_lost_are_picked_up_once(queue):
    queue.admit("a")
    consumer, held = queue.take("c")
    queue.admit("b")
    queue.redis.xreadgroup("consumers", "c", {queue.keys.intake: ">"})
    consumer.reader.close()
    again = read(consumer, 10)
    assert [d.request.key for d in held + again] == ["a", "b"]


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_withdrawn_read_leaves_new_work_to_others(own_redis, is_paused):
    """A planned failover pauses writes, and Redis 7.0 crashes if a paused read is unblocked."""
    queue = Queue(own_redis())
    busy, _ = queue.take("busy")
    if is_paused:
        queue.redis.client_pause(500, all=False)
    busy.reader.listen(busy.queues, 1, PATIENCE_S)
    assert (busy.reader.withdraw(), busy.reader.read_socket) == ([], None)
    queue.admit("a")
    assert [d.request.key for d in queue.take("idle")[1]] == ["a"]


def test_a_read_can_be_withdrawn_from_a_full_redis(own_redis):
    queue = Queue(own_redis())
    busy, _ = queue.take("busy")
    queue.redis.config_set("maxmemory", 1)
    busy.reader.listen(busy.queues, 1, PATIENCE_S)
    assert (busy.reader.withdraw(), busy.reader.read_socket) == ([], None)


@pytest.mark.parametrize("limit", ["MAX_QUEUED_REQUESTS", "MAX_QUEUED_BYTES"])
def test_a_full_queue_refuses_new_work_until_there_is_room(own_redis, monkeypatch, limit):
    queue = Queue(own_redis())
    size = len(wire.encode_request(request_of({"X": [[1]]})))
    monkeypatch.setattr(routing, limit, 2 if limit == "MAX_QUEUED_REQUESTS" else 2 * size)
    assert queue.admit("a", "b", "c") == [True, True, False]
    consumer, deliveries = queue.take("c", 1)
    consumer.commit(answer(deliveries))
    assert queue.admit("c", "d") == [True, False]


def test_a_redis_at_maxmemory_refuses_new_work_and_still_drains(own_redis):
    queue = Queue(own_redis())
    queue.admit("a")
    queue.redis.config_set("maxmemory", 1)
    with pytest.raises(Overloaded, match="maxmemory"):
        queue.admit("b")
    consumer, deliveries = queue.take("c")
    consumer.commit(answer(deliveries))
    assert queue.inbox() == [("a", 0, 1)]


def test_a_commit_may_hold_more_responses_than_lua_can_unpack(own_redis):
    queue = Queue(own_redis())
    queue.admit(*map(str, range(9000)))
    consumer, deliveries = queue.take("c", 9000)
    consumer.commit(answer(deliveries))
    assert [key for key, _, _ in queue.inbox()] == list(map(str, range(9000)))


def test_a_member_is_listed_until_it_leaves_or_its_lease_lapses(queue):
    def lease(name, duration_s):
        made = Lease(queue.broker, Member(name), duration_s, lambda fleet: None, lambda: None)
        made.update(Member(name))
        return made

    def members():
        lease("witness", 60)
        return {member.id for member in read_fleet(queue.broker).members}

    lease("silent", 0.05)
    leaving = lease("leaving", 60)
    eventually(lambda: members() == {"witness", "leaving"})
    leaving.end()
    assert members() == {"witness"}


def test_the_first_member_back_from_an_outage_does_not_remove_the_others(own_redis):
    queue = Queue(own_redis())
    first, second = (
        Lease(queue.broker, Member(name), 60, lambda fleet: None, lambda: None) for name in "ab"
    )
    first.update(Member("a"))
    second.update(Member("b"))
    for name in "ab":  # As if Redis had been away for two leases.
        queue.redis.zincrby(queue.broker.registry_keys.leases, -120_000, name)
    first.update(Member("a"))
    assert {member.id for member in read_fleet(queue.broker).members} == {"a", "b"}
    first.update(Member("a"))
    assert {member.id for member in read_fleet(queue.broker).members} == {"a"}


def test_a_stream_whose_responses_redis_has_lost_ends_at_the_gap(queue):
    queue.admit("a")
    consumer, deliveries = queue.take("c")
    consumer.commit(answer(deliveries, final=False))
    assert consumer.commit(answer(deliveries, index=2, final=False)) == set(deliveries)
    last = Result(request_of({"Y": [[1]]}).inputs, index=3)
    consumer.commit([(deliveries[0], last)])
    assert queue.inbox() == [("a", 0, 1), ("a", 1, Unavailable)]


def test_of_two_consumers_that_were_given_one_stream_only_the_second_publishes(queue):
    queue.admit("a")
    first, stale = queue.take("first")
    queue.redis.xgroup_setid(queue.keys.intake, "consumers", 0)  # The delivery is undone.
    second, fresh = queue.take("second")
    second.commit(answer(fresh, version=2, final=False))
    for final in (False, True):
        assert first.commit(answer(stale, index=1, final=final)) == set(stale)
    second.commit(answer(fresh, version=2, index=1))
    assert queue.inbox() == [("a", 0, 2), ("a", 1, 2)]


def test_a_queue_that_has_lost_its_group_has_nothing_pending(queue):
    queue.admit("a")
    assert QueueSession(queue.broker, "c", CONFIG, lambda: True).pending(queue.keys.intake, 1) == []
