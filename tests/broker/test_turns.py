"""The order in which consumers are given tenants' requests, and what that costs Redis."""

import itertools
from collections import Counter

import pytest

from batchline.broker import lua
from batchline.broker.connection.address import Address
from batchline.broker.connection.client import RedisClient
from batchline.broker.keys import GROUP
from batchline.broker.queue.backlog import read_backlog
from batchline.broker.queue.recovery import recover
from batchline.broker.queue.routing import Admission, admit_arguments, queues_to_read
from batchline.broker.queue.session import QueueSession
from batchline.broker.telemetry.statistics import (
    ANY_VERSION,
    MAX_UNLISTED_TENANTS,
    OTHER_TENANTS,
    Statistics,
    read_statistics,
)
from batchline.core import wire
from batchline.core.messages import Result
from support import eventually
from support.models import config_of, request_of
from support.processes import RedisServer, free_port

PLAIN = config_of()
LEVELS = config_of(dynamic_batching={"priority_levels": 2, "default_priority_level": 2})
WEIGHTED = config_of(batchline={"tenants": {"heavy": {"weight": 6}, "*": {"weight": 2}}})
LIMITED = config_of(batchline={"tenants": {"*": {"max_queue_size": 2}, "a": {"max_queue_size": 3}}})


class Queue:
    def __init__(self, server):
        self.redis, self.broker = server.connection, RedisClient(Address.parse(server.url))
        self.keys, self._numbers = self.broker.model_keys("m"), itertools.count()

    def admit(self, tenants, config=PLAIN, **fields):
        """A request for each of these, in one call. Returns the admissions that were accepted."""
        admissions = [
            Admission.of(self.keys, config, self.request(tenant, **fields), 1) for tenant in tenants
        ]
        verdicts = self.broker.run(lua.ADMIT, self.keys.anchor, admit_arguments(admissions))
        for admission, verdict in zip(admissions, verdicts, strict=True):
            admission.entry = verdict if isinstance(verdict, bytes) else None
        return [admission for admission in admissions if admission.entry]

    def request(self, tenant, **fields):
        return request_of({"X": [[1]]}, key=f"k{next(self._numbers)}", tenant=tenant, **fields)

    def withdraw(self, admissions):
        for each in admissions:
            arguments = each.key, each.queue, each.entry, len(each.payload), 0, "cancelled"
            self.broker.run(lua.WITHDRAW, self.keys.anchor, arguments)

    def consumer(self, config=PLAIN, name="c"):
        session = QueueSession(self.broker, name, config, give_up=lambda: True)
        session.room = 0
        session.subscribe(queues_to_read(self.keys, config, name, 1), lambda _: session.room)
        return session

    def commands(self, action):
        """How often each command ran meanwhile, counting those of scripts."""
        self.redis.config_resetstat()
        action()
        counts = self.redis.info("commandstats").items()
        return {name[8:]: each["calls"] for name, each in counts if "config" not in name}

    def index(self):
        return self.redis.keys("*lanes*") + self.redis.keys("*waiting*")


def read(consumer, count):
    consumer.room = count
    consumer.prefetcher.expect_more()
    consumer.prefetcher.top_up()
    return consumer.take()


def serve(consumer, count):
    """The tenants of the requests that one read brings, with '-' for none."""
    deliveries = read(consumer, count)
    consumer.commit([(delivery, Result({})) for delivery in deliveries])
    return [delivery.request.tenant or "-" for delivery in deliveries]


@pytest.fixture(scope="module")
def cluster_node(tmp_path_factory):
    """It refuses a script that touches another slot's keys."""
    flags = "--cluster-enabled", "yes", "--cluster-port", str(free_port())
    server = RedisServer(tmp_path_factory.mktemp("node"), *flags)
    server.connection.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
    eventually(lambda: server.connection.execute_command("CLUSTER INFO")["cluster_state"] == "ok")
    yield server
    server.stop()


@pytest.fixture
def queue(cluster_node):
    cluster_node.connection.flushall()
    return Queue(cluster_node)


def test_tenants_take_turns_and_each_keeps_its_own_order(queue):
    for tenant in ("a", "", "b"):
        queue.admit([tenant] * 20)
    deliveries = read(queue.consumer(), 30)
    keys = {t: [d.request.key for d in deliveries if d.request.tenant == t] for t in ("a", "", "b")}
    assert list(keys.values()) == [[f"k{n}" for n in range(at, at + 10)] for at in (0, 20, 40)]


@pytest.mark.parametrize(("many", "one"), [("a", "b"), ("a", ""), ("", "b")])
def test_a_newcomer_is_next_however_long_the_others_have_been_served(queue, many, one):
    queue.admit([many] * 200)
    consumer = queue.consumer()
    serve(consumer, 50)
    queue.admit([one])
    queue.admit([many] * 5)
    if not many:  # The consumer's thread for notices would do this.
        assert queue.redis.xrange(queue.keys.notices)[-1][1] == {b"turns": b""}
        consumer.tenants_wait.set()
    assert serve(consumer, 1) == [one or "-"]


def test_tenants_that_send_one_request_at_a_time_do_not_starve_a_backlog(queue):
    queue.admit("z" * 100 + "ab")
    consumer, served = queue.consumer(), Counter()
    for _ in range(60):
        [tenant] = serve(consumer, 1)
        served[tenant] += 1
        queue.admit(tenant.strip("z"))
    assert served == {"a": 20, "b": 20, "z": 20}


def test_weights_set_the_shares(queue):
    queue.admit(["heavy"] * 100 + ["light"] * 100 + [""] * 100, config=None)
    served = Counter(serve(queue.consumer(WEIGHTED), 90))
    assert served == pytest.approx({"heavy": 60, "light": 20, "-": 10}, abs=1)


@pytest.mark.parametrize("config", [LEVELS, None], ids=["registered", "not yet registered"])
def test_turns_are_taken_within_a_priority_level(queue, config):
    queue.admit("a" * 20, config)
    queue.admit("b" * 20, config)
    queue.admit("ccccdddd", config, priority=1)
    consumer = queue.consumer(LEVELS)
    if config is None:
        assert read(consumer, 48) == []  # They have been moved to their levels.
    assert "".join(serve(consumer, 12)) == "cdcdcdcdabab"


def test_a_backlog_for_one_version_does_not_hold_up_requests_that_name_none(queue):
    queue.admit("a" * 20, LEVELS, version=1)
    queue.admit("b", LEVELS)
    assert "b" in serve(queue.consumer(LEVELS), 2)


def test_a_tenant_does_not_wait_behind_what_it_has_withdrawn(queue):
    withdrawn = [each for _ in range(1100) for each in queue.admit("a")]
    queue.admit("b" * 50)
    queue.withdraw(withdrawn)
    queue.admit("a")
    assert read_backlog(queue.broker, "m").waiting == 51
    assert sorted(serve(queue.consumer(), 2)) == ["a", "b"]


def test_what_was_taken_out_of_order_is_held_and_recovered_like_any_other(queue):
    admitted = queue.admit("aaab")
    stalled = queue.consumer(name="stalled")
    lost = read(stalled, 2)
    assert read_backlog(queue.broker, "m")[:2] == (2, 2)
    recover(queue.broker, ["m"])
    assert not queue.redis.keys("*taken")
    taken = read(queue.consumer(), 2)
    assert [d.request.key for d in taken if d.retried] == [admitted[0].key, admitted[3].key]
    assert [d.enqueued_s for d in taken if d.retried] == [d.enqueued_s for d in lost]
    assert stalled.commit([(delivery, Result({})) for delivery in lost]) == set(lost)


def test_a_consumer_that_reconnects_finds_what_a_lost_reply_had_for_it(queue):
    queue.admit("aaab")
    lost = read(queue.consumer(), 2)
    found = read(queue.consumer(), 2)
    assert [(d.entry, d.replayed) for d in found] == [(d.entry, True) for d in lost]


def test_each_request_is_delivered_once_beside_a_consumer_that_reads_in_order(queue):
    admitted = [each.key for _ in range(20) for each in queue.admit(["a", "a", "", "b", "a"])]
    consumer, keys = queue.consumer(), []
    for _ in range(20):
        keys += [delivery.request.key for delivery in read(consumer, 3)]
        for _, entries in queue.redis.xreadgroup(GROUP, "old", {queue.keys.intake: ">"}, 2):
            keys += [wire.decode_request(fields[b"request"]).key for _, fields in entries]
    assert sorted(keys) == sorted(admitted)


def test_the_index_stays_small_while_no_consumer_uses_it(queue):
    queue.broker.run(lua.OPEN, (queue.keys.intake,))
    for _ in range(400):
        [admission] = queue.admit("a")
        queue.redis.xreadgroup(GROUP, "old", {queue.keys.intake: ">"})
        queue.redis.xack(queue.keys.intake, GROUP, admission.entry)
        queue.redis.xdel(queue.keys.intake, admission.entry)
    [runs] = queue.redis.keys("*lanes:runs")
    assert queue.redis.zcard(runs) < 70
    assert all(queue.redis.ttl(key) > 0 for key in queue.index())


def test_a_read_costs_the_same_with_three_thousand_tenants_as_with_three(queue):
    def cost(tenants):
        queue.redis.flushall()
        queue.admit([f"t{n}" for n in range(tenants) for _ in range(max(2, 60 // tenants))])
        consumer = queue.consumer()
        read(consumer, 1)
        return sum(queue.commands(lambda: read(consumer, 16)).values())

    assert cost(3000) <= cost(3) + 16  # A run that a new millisecond has cut in two costs one more.


def test_idle_tenants_leave_no_keys_and_traffic_without_them_pays_nothing(queue):
    def plain_traffic():
        queue.admit([""] * 4)
        assert len(serve(consumer, 4)) == 4

    consumer = queue.consumer()
    plain_traffic()
    before = queue.commands(plain_traffic)
    assert (before["evalsha"], before["xreadgroup"]) == (2, 1)
    assert not {"zadd", "zrange", "xinfo|groups"} & before.keys()
    queue.admit([f"t{n}" for n in range(50)], LIMITED)
    assert len(serve(consumer, 64)) == 50
    assert serve(consumer, 64) == []
    assert queue.index() == []
    assert queue.commands(plain_traffic) == before


def test_a_limit_counts_a_tenants_own_requests_until_they_start_or_are_withdrawn(queue):
    def accepted(tenants):
        return "".join(each.extras.get("lane", "-") for each in queue.admit(tenants, LIMITED))

    first = queue.admit("a", LIMITED)
    assert accepted([*"aaaabbbccc", "", "", ""]) == "aabbcc---"
    queue.withdraw(first)
    assert accepted("aab") == "a"
    consumer = queue.consumer(LIMITED)
    taken = read(consumer, 20)
    assert accepted("abc") == ""
    consumer.start([delivery for delivery in taken if delivery.request.tenant == "b"], None)
    assert accepted("abbbc") == "bb"


def test_a_limit_lets_go_of_requests_that_an_older_script_has_started(queue):
    for admission in queue.admit("bb", LIMITED):
        queue.redis.hdel(queue.keys.load, f"request:{admission.key}")
    assert len(queue.admit("bbb", LIMITED)) == 2


def test_only_so_many_tenants_get_a_counter_besides_those_that_are_listed(queue):
    for process in range(2):
        statistics = Statistics(queue.broker, queue.keys, 1)
        for number in range(MAX_UNLISTED_TENANTS):
            statistics.add_compute(f"t{process}.{number}", 0.001, is_listed=False)
        statistics.add_compute("listed", 0.5, is_listed=True)
        statistics.flush()
    counts = read_statistics(queue.broker, "m")[ANY_VERSION]
    by_tenant = {name.partition(":")[2]: ns for name, ns in counts.items() if ":" in name}
    assert len(by_tenant) == MAX_UNLISTED_TENANTS + 2
    assert (by_tenant["listed"], by_tenant[OTHER_TENANTS]) == (10**9, MAX_UNLISTED_TENANTS * 10**6)


@pytest.mark.parametrize("urgent", [0, 3, 5])
def test_a_level_that_a_read_has_emptied_is_not_read_again_for_the_same_batch(queue, urgent):
    def wanted(source):
        """As a batcher of four rows does, it counts what it has of this rank or better."""
        return 4 - sum(rank_of[each.queue] <= source.rank for each in consumer.arrived)

    queue.admit([""] * urgent, LEVELS, priority=1)
    queue.admit([""] * 9, LEVELS)
    consumer, sources = queue.consumer(LEVELS), queues_to_read(queue.keys, LEVELS, "c", 1)
    rank_of = {source.key: source.rank for source in sources}
    consumer.subscribe(sources, wanted)
    consumer.tenants_wait.clear()
    consumer.prefetcher.top_up()
    assert len(consumer.arrived) == 4
    assert queue.commands(consumer.prefetcher.top_up) == {}

    consumer.arrived.pop()
    assert consumer.prefetcher.top_up()
    assert [each.request.priority for each in consumer.arrived].count(1) == min(urgent, 4)
