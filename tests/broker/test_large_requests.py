"""A large request is appended by plain commands, and must be admitted just as a small one is."""

import asyncio

import numpy as np
import pytest

import batchline
from batchline import InvalidRequest, Overloaded, Unavailable
from batchline.broker.connection.address import Address
from batchline.broker.connection.async_client import AsyncRedisClient
from batchline.broker.keys import ModelKeys
from batchline.broker.queue import routing
from batchline.broker.queue.producer import QueueProducer
from batchline.broker.queue.routing import Admission, admit_arguments
from batchline.core import wire
from support.models import config_of, model, native, request_of
from support.proxy import Proxy

KEYS = ModelKeys("batchline", "m")
WIDTH = 2**15


def large(value=1):
    return {"X": np.full((1, WIDTH), value, np.int32)}


def admissions(*keys, **fields):
    return [Admission.of(KEYS, config_of(), request_of(large(), key=k, **fields), 1) for k in keys]


def admit(url, items, sender=("", 0, 0, 0, "")):
    async def call():
        broker = AsyncRedisClient(Address.parse(url))
        producer = QueueProducer(broker, "m")
        try:
            return (await producer.admit(items, admit_arguments(items, sender)))[0]
        finally:
            await broker.close()

    return asyncio.run(call())


def queued(server):
    """The entries and their keys. Checks that they are counted, and that nothing else is left."""
    connection = server.connection
    queues = sorted(connection.scan_iter(f"{KEYS.intake}*", _type="stream"))
    entries = [(at, fields[b"request"]) for q in queues for at, fields in connection.xrange(q)]
    counted = [int(n or 0) for n in connection.hmget(KEYS.load, "requests", "bytes")]
    assert counted == [len(entries), sum(len(payload) for _, payload in entries)]
    assert [connection.xinfo_groups(queue) for queue in queues] == [[]] * len(queues)
    return [(at, wire.decode_request(payload).key) for at, payload in entries]


def transactions(server):
    return server.connection.info("commandstats").get("cmdstat_exec", {"calls": 0})["calls"]


@pytest.fixture
def server(own_redis):
    return own_redis()


def test_each_gets_its_own_entry_in_its_own_queue(server):
    entries = admit(server.url, admissions("a", "b") + admissions("c", version=1))
    assert queued(server) == list(zip(entries, "abc", strict=True))
    assert transactions(server)


def test_a_small_one_among_them_keeps_its_place(server):
    small = Admission.of(KEYS, config_of(), request_of({"X": [[1]]}, key="b"), 1)
    entries = admit(server.url, [*admissions("a"), small, *admissions("c")])
    assert queued(server) == list(zip(entries, "abc", strict=True))


def test_those_beyond_the_limit_leave_nothing(server, monkeypatch):
    monkeypatch.setattr(routing, "MAX_QUEUED_BYTES", 10 * WIDTH)
    *entries, refusal = admit(server.url, admissions("a", "b", "c"))
    assert (queued(server), refusal) == (list(zip(entries, "ab", strict=True)), 0)


def test_a_call_that_admits_nothing_leaves_nothing(server):
    [entry] = admit(server.url, admissions("a"), ("s", 1, 0, 60, ""))
    assert admit(server.url, admissions("a"), ("s", 1, 0, 60, "")) == [entry]
    assert admit(server.url, admissions("b"), ("s", 9, 8, 60, "")) == 1
    assert admit(server.url, admissions("c"), ("s", 2, 1, 60, "check")) == -1
    assert queued(server) == [(entry, "a")]


def test_a_full_redis_refuses_them_until_it_has_room(server):
    with batchline.Client(server.url) as client:
        for limit in (1, 0, 1, 0):
            server.connection.config_set("maxmemory", limit)
            if limit:
                with pytest.raises(Overloaded, match="maxmemory"):
                    client.submit("m", large())
            else:
                before = transactions(server)
                client.submit("m", large())
                assert transactions(server) > before
    assert len(queued(server)) == 2


@pytest.mark.parametrize("denied", ["multi", "exec", "discard", "xinfo", "xgroup|destroy"])
def test_a_user_who_may_not_go_round_the_script_goes_through_it(server, denied):
    server.connection.execute_command("ACL", "SETUSER", "default", f"-{denied}")
    entries = admit(server.url, admissions("a"))
    server.connection.execute_command("ACL", "SETUSER", "default", "+@all")
    assert queued(server) == [(entries[0], "a")]


def test_a_script_that_fails_leaves_nothing_and_spoils_nothing(server):
    with batchline.Client(server.url) as client:
        client.submit("m", large())
        for denied in ("xinfo", "hmget"):
            server.connection.execute_command("ACL", "SETUSER", "default", f"-{denied}")
            with pytest.raises(Unavailable, match=r"can't run this command|no permissions"):
                client.submit("m", large())
            server.connection.execute_command("ACL", "SETUSER", "default", "+@all")
            assert client.submit("m", large()).cancel()
    assert len(queued(server)) == 1


def test_a_job_is_stored_once_and_can_be_withdrawn(server):
    with Proxy(server.port) as proxy, batchline.Client(proxy.url) as client:
        proxy.drop_reply_to("EXEC", "ahead:", "kept")
        client.submit("m", large(), request_id="kept")
        client.submit("m", large(), request_id="kept")
        with pytest.raises(InvalidRequest, match="other inputs"):
            client.submit("m", large(2), request_id="kept")
        assert client.submit("m", large(), request_id="withdrawn").cancel()
    assert (len(queued(server)), proxy.dropped) == (1, 1)


def test_an_array_is_sent_as_it_was_at_the_call_whatever_its_layout(site):
    site.write(m=(model(), native('return {"Y": inputs["X"]}')))
    site.worker().ready()
    numbers = np.arange(2 * WIDTH, dtype=np.int32)
    buffer = np.zeros((1, WIDTH), np.int32)

    def refilled():
        for n in range(3):
            buffer[:] = n
            yield str(n), {"X": buffer}

    jobs = site.client.submit_many("m", refilled())
    assert [set(job.result()["Y"].flat) for job in jobs] == [{0}, {1}, {2}]
    for x in (numbers[None, ::2], numbers.reshape(-1, 2).T, numbers[None].astype(">i4")):
        assert np.array_equal(site.client.infer("m", {"X": x})["Y"], x)
