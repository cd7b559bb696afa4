"""One set of roles lives through all that these tests do to their Redis."""

import contextlib
import socket
import threading
from concurrent.futures import Future

import pytest

import batchline
from batchline import NotFound, Overloaded, Unavailable
from support import PATIENCE_S, eventually, traffic
from support.models import calling, ensemble, model, step
from support.probe import block, probe
from support.proxy import Proxy
from support.streams import values
from support.topologies import Servers
from support.traffic import Load, one_of_each

MODELS = traffic.MODELS | {
    "probe": probe(),
    "held": probe(max_batch_size=1, sequence_batching=traffic.SLOTS),
    "relayed": ensemble(step("held", "X", "Y"), max_batch_size=1),
    "caller": (model(), calling("double")),
    "then_calls": ensemble(step("probe", "X", "M"), step("caller", "M", "Y")),
}
ONE = {"X": [[1]]}


@pytest.fixture(scope="module")
def redis_server(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("redis")) as servers:
        yield servers.plain()


@pytest.fixture
def rewind(redis_server):
    """Leaving the `with` takes Redis back to where it was on entering.

    Whoever made a change that the test has seen is told of it first, and so does not repeat it.
    """

    @contextlib.contextmanager
    def lose():
        redis_server.call("SAVE")
        yield
        # Redis sends a round's replies in any order, but all before it reads the next command.
        redis_server.call("PING")
        redis_server.kill()
        redis_server.start()

    return lose


@pytest.fixture
def proxy(served, redis_server):
    with (
        Proxy(redis_server.port) as made,
        batchline.Client(f"{made.url}?namespace={served.namespace}") as made.client,
    ):
        yield made


def begin(function, *arguments, **options):
    """On a thread that cannot keep a failed test from ending."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **options))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def error_of(future):
    return type(future.exception(PATIENCE_S))


def until_queued(served, name, count):
    load = served.keys(name).load
    eventually(lambda: served.redis.hget(load, "requests") == b"%d" % count, "the requests")


def add(client, key, n, name="sum", **options):
    return client.infer(name, {"X": [[n]]}, sequence_id=key, timeout=PATIENCE_S, **options)[
        "Y"
    ].item()


def test_a_restart_that_keeps_its_data_and_a_loss_of_scripts_fail_nothing(served, redis_server):
    with Load(served.client) as load:
        load.flows()
        served.redis.script_flush()
        load.flows()
        redis_server.connection.shutdown(save=True)
        redis_server.kill()
        redis_server.start()
        load.flows()


def test_a_while_as_a_replica_fails_nothing(served):
    with Load(served.client) as load, socket.socket() as no_master:
        no_master.bind(("127.0.0.1", 0))
        load.flows()
        served.redis.replicaof(*no_master.getsockname())
        try:
            eventually(lambda: "errorstat_READONLY" in served.redis.info("errorstats"))
        finally:
            served.redis.replicaof("NO", "ONE")
        load.flows()


def test_after_a_flush_every_wait_ends_and_the_roles_carry_on(served, client, gate):
    gated = {"parameters": gate.parameters}
    calls = [begin(add, client, 1, 1, "relayed", sequence_start=True, **gated)]
    gate.entered()
    job = block(client, gate, "probe")
    stream = client.stream("count", {"X": [0, 2]}, **gated)
    stored = client.submit("count", {"X": [0, 2]}, **gated).stream()
    next(stream)
    calls += [begin(client.infer, "probe", ONE), begin(next, stream)]
    calls += [begin(next, client.consume("probe", "out", group="g"))]
    jobs = [begin(job.result), begin(list, stored)]
    until_queued(served, "probe", 2)
    eventually(lambda: served.redis.exists(served.keys("probe").stream("out")))

    served.redis.flushall()
    assert [error_of(call) for call in calls] == [Unavailable] * 4
    assert [error_of(call) for call in jobs] == [NotFound] * 2
    gate.open()
    with Load(client, traffic.LOSSES) as load:
        load.flows()


def test_only_the_requests_that_redis_has_lost_fail(served, client, gate, rewind):
    block(client, gate, "probe")
    kept = begin(client.infer, "probe", ONE)
    until_queued(served, "probe", 2)
    with rewind():
        gone = begin(client.infer, "probe", ONE)
        until_queued(served, "probe", 3)
    later = begin(client.infer, "probe", ONE)
    assert error_of(gone) is Unavailable
    gate.open()
    assert [call.result(PATIENCE_S)["Y"].item() for call in (kept, later)] == [2, 2]


def test_a_request_that_is_lost_before_redis_has_confirmed_it_is_sent_again(
    served, client, proxy, gate, calls, rewind
):
    block(client, gate, "probe")
    stored, undone = threading.Event(), threading.Event()
    proxy.on_drop = lambda: (stored.set(), undone.wait(PATIENCE_S))
    proxy.drop_reply_to("EVAL", "unconfirmed")
    with rewind():
        options = {"request_id": "unconfirmed", "parameters": calls.parameters}
        call = begin(proxy.client.infer, "probe", ONE, **options)
        assert stored.wait(PATIENCE_S)
        until_queued(served, "probe", 2)
    until_queued(served, "probe", 1)
    undone.set()
    gate.open()
    assert (call.result(PATIENCE_S)["Y"].item(), calls.ids()) == (2, ["unconfirmed"])


def test_a_relayed_step_that_alone_is_lost_fails_its_request(served, client, gate):
    """As on a cluster, where the step's model may be on another node than the ensemble."""
    call = begin(add, client, 2, 1, "relayed", sequence_start=True, parameters=gate.parameters)
    gate.entered()
    served.redis.delete(*served.redis.keys(f"{{{served.namespace}:held:0}}*"))
    assert error_of(call) is Unavailable


def test_a_job_whose_commit_was_undone_is_run_again(served, client, gate, rewind):
    job = block(client, gate, "probe")
    with rewind():
        gate.open()
        job.result()
    assert job.result(PATIENCE_S)["Y"].item() == 0


def test_a_stream_whose_end_was_undone_is_not_continued_by_another_run(client, gate, rewind):
    job = client.submit("count", {"X": [0, 3]}, parameters=gate.parameters)
    next(job.stream())
    with rewind():
        gate.open()
        assert values(job.stream()) == [0, 1, 2]
    with pytest.raises(Unavailable, match="after 1 responses"):
        list(job.stream())


def test_a_sequence_that_lacks_a_request_is_lost(served, client, gate, rewind):
    gated = begin(add, client, 3, 1, "held", sequence_start=True, parameters=gate.parameters)
    gate.entered()
    with rewind():
        gone = begin(add, client, 3, 1, "held")
        until_queued(served, "held", 2)
    following = begin(add, client, 3, 1, "held")
    assert error_of(gone) is Unavailable
    gate.open()
    assert (gated.result(PATIENCE_S), error_of(following)) == (2, Unavailable)
    assert add(client, 3, 1, "held", sequence_start=True, sequence_end=True) == 2


def test_a_sequences_request_whose_commit_was_undone_is_not_applied_again(
    client, gate, calls, rewind
):
    add(client, 4, 1, "held", sequence_start=True)
    options = {"request_id": "second", "parameters": gate.parameters | calls.parameters}
    job = client.submit("held", ONE, sequence_id=4, **options)
    gate.entered()
    with rewind():
        gate.open()
        job.result()
    with pytest.raises(Unavailable, match="was lost"):
        job.result(PATIENCE_S)
    assert calls.ids() == ["second"]


def test_an_undone_acknowledgement_brings_the_response_again(client, rewind, monkeypatch):
    monkeypatch.setattr("batchline.client.consume.LEASE_S", 1.0)
    job = client.submit("double", ONE, reply_to="again")
    with client.consume("double", "again", group="g", idle_timeout=PATIENCE_S) as deliveries:
        first = next(deliveries)
        with rewind():
            first.ack()
        second = next(deliveries)
        second.ack()
    assert [first.request_id, second.request_id] == [job.id] * 2


def test_ids_that_go_backwards_hide_no_response_and_no_notice(served, rewind):
    """As after a failover to a server whose clock is behind."""
    keys, future_id = served.keys("count"), "99999999999999-0"
    with batchline.Client(served.url) as client:
        before = set(served.redis.keys(keys.inbox("*")))
        traffic.stream(client, 0)
        [inbox] = set(served.redis.keys(keys.inbox("*"))) - before
        with rewind():
            served.redis.xadd(keys.notices, {"ack": ""}, future_id)
            served.redis.execute_command("XSETID", inbox, future_id)
            traffic.stream(client, 0)
        with client.stream("count", {"X": [0, 600]}, timeout=PATIENCE_S) as responses:
            assert values(responses) == list(range(600))  # More than a window, so acks count.


def test_a_stream_ends_if_its_inbox_has_expired(served, gate):
    inboxes = served.keys("count").inbox("*")
    with batchline.Client(served.url) as client:
        stream = client.stream("count", {"X": [0, 2]}, parameters=gate.parameters)
        next(stream)
        served.redis.delete(*served.redis.keys(inboxes))
        assert error_of(begin(next, stream)) is Unavailable


@pytest.mark.parametrize("count", [1, 600])
def test_a_stream_ends_if_its_first_responses_were_deleted_unread(served, proxy, count):
    proxy.drop_reply_to("XREAD", reply=b"outputs")
    proxy.on_drop = lambda: [
        served.redis.xtrim(key, 0, approximate=False)
        for key in served.redis.keys(served.keys("count").inbox("*"))
    ]
    with (
        proxy.client.stream("count", {"X": [0, count]}, timeout=PATIENCE_S) as responses,
        pytest.raises(Unavailable, match="lost"),
    ):
        next(responses)


def test_at_maxmemory_new_work_is_refused_and_all_else_drains(served, client, gate):
    gated = {"parameters": gate.parameters}
    flags = {"sequence_id": 5, "sequence_start": True}
    first = client.submit("relayed", ONE, **flags, **gated)
    gate.entered()
    parked = client.submit("relayed", ONE, sequence_id=5, sequence_end=True)
    block(client, gate, "probe", reply_to="full")
    waiting, cancelled = begin(client.infer, "probe", ONE), client.submit("probe", ONE)
    stream = client.stream("count", {"X": [0, 600]}, **gated)
    next(stream)
    until_queued(served, "probe", 3)

    def rejected():
        return int(served.redis.hget(served.keys("double").statistics, "v1:failures:REJECTED") or 0)

    before = rejected()
    served.redis.config_set("maxmemory", 1)
    served.redis.config_resetstat()
    try:
        for call in (client.infer, client.submit):
            with pytest.raises(Overloaded, match="maxmemory"):
                call("double", ONE)
        eventually(lambda: rejected() == before + 1, "the refusal to be counted")
        assert cancelled.cancel()
        gate.open()
        assert values(stream) == list(range(1, 600))
        assert [job.result(PATIENCE_S)["Y"].item() for job in (first, parked)] == [2, 2]
        assert waiting.result(PATIENCE_S)["Y"].item() == 2
        with client.consume("probe", "full", group="g") as deliveries:
            next(deliveries).ack()
        until_renewed(served)
        assert served.redis.info("errorstats")["errorstat_OOM"]["count"] == 2
        assert not served.redis.exists(served.keys("probe").load)
    finally:
        served.redis.config_set("maxmemory", 0)


def test_at_maxmemory_a_model_can_still_call_another(served, client, gate):
    job = client.submit("then_calls", ONE, parameters=gate.parameters)
    gate.entered()
    served.redis.config_set("maxmemory", 1)
    try:
        gate.open()
        assert job.result(PATIENCE_S)["Y"].item() == 4
    finally:
        served.redis.config_set("maxmemory", 0)


def until_renewed(served):
    def leases():
        return set(served.redis.zrange(served.broker.registry_keys.leases, 0, -1, withscores=True))

    before = leases()
    eventually(lambda: not before & leases(), "every lease to be renewed")


def test_a_lost_reply_makes_no_second_run(proxy, calls):
    client, logged = proxy.client, {"parameters": calls.parameters}
    assert add(client, "once", 1, sequence_start=True) == 1
    proxy.drop_reply_to("EVAL", "step")
    assert add(client, "once", 10, request_id="step", **logged) == 11
    assert add(client, "once", 100, sequence_end=True) == 111

    proxy.drop_reply_to("EVAL", "plain")
    client.infer("probe", ONE, request_id="plain", **logged)
    proxy.drop_reply_to("EVAL", "single")
    client.submit("probe", ONE, request_id="single", **logged).result()
    proxy.drop_reply_to("EVAL", "many")
    client.submit_many("probe", [("many", ONE)], **logged)[0].result()
    assert (calls.ids(), proxy.dropped) == (["step", "plain", "single", "many"], 4)


def test_a_lost_reply_repeats_nothing_of_a_stream(proxy, tmp_path):
    progress = tmp_path / "progress"
    for words, reply in [(("EVAL", "progress"), b""), (("XREAD",), b"outputs")]:
        proxy.drop_reply_to(*words, reply=reply)
        stream = proxy.client.stream("count", {"X": [0, 5]}, parameters={"progress": str(progress)})
        assert values(stream) == [0, 1, 2, 3, 4]
    traffic.stream(proxy.client, 0)  # Behind any second run.
    assert (len(progress.read_text()), proxy.dropped) == (10, 2)


def test_calls_about_jobs_and_groups_survive_a_lost_reply(proxy, gate, monkeypatch):
    monkeypatch.setattr("batchline.client.consume.LEASE_S", 1.0)
    client = proxy.client
    job = block(client, gate, "probe", reply_to="lossy")
    proxy.drop_reply_to("HMGET")
    assert job.status() == "running"
    proxy.drop_reply_to("EVAL", "was cancelled")
    assert job.cancel()
    proxy.drop_reply_to("XREADGROUP", reply=b"response")
    with client.consume("probe", "lossy", group="g", idle_timeout=PATIENCE_S) as deliveries:
        delivery = next(deliveries)
        proxy.drop_reply_to("EVAL", "\r\nack\r\n")
        delivery.ack()
    assert (type(delivery.error), proxy.dropped) == (batchline.Cancelled, 4)


def test_an_outage_is_waited_for_only_so_long(servers):
    server = servers.plain()
    with batchline.Client(f"{server.url}?outage_timeout=0.3") as client:
        job = client.submit("m", ONE)
        server.kill()
        for call in (job.status, job.result, lambda: client.submit("m", ONE)):
            assert error_of(begin(call)) is Unavailable
        server.start()
        assert client.submit("m", ONE).status() == "queued"
    server.kill()
    with batchline.Client(f"{server.url}?outage_timeout=300") as stranger:
        assert error_of(begin(stranger.submit, "m", ONE)) is Unavailable


def test_nothing_is_left_once_its_time_is_up(served, gate):
    def lasting():
        found = {key.decode() for key in served.redis.keys("*") if served.redis.ttl(key) == -1}
        queues = {key for key in found if ":queue:" in f"{key}:" and not served.redis.xlen(key)}
        lists = (":queues", ":queues:stored", ":statistics")
        return {key for key in found - queues if not key.endswith(lists)}

    baseline = lasting()
    with batchline.Client(served.url) as client:
        one_of_each(client)
        with client.consume("double", "idle", group="g", idle_timeout=0.01) as deliveries:
            assert not list(deliveries)
        assert served.redis.xinfo_consumers(served.keys("double").stream("idle"), "g") == []
        client.delete_group("double", "idle", "g")
        job = client.submit("count", {"X": [0, 5]}, parameters=gate.parameters)
        next(job.stream())
        job.cancel()
        gate.open()
        with client.stream("count", {"X": [0, 5000]}) as left:
            next(left)
        eventually(lambda: not served.redis.exists(served.keys("count").load))
    assert lasting() <= baseline
