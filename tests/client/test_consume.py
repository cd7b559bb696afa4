import asyncio
import gc
import itertools
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import batchline
from batchline.broker.queue import routing
from batchline.broker.queue.reply_streams import GroupMember
from support import eventually
from support.probe import RAISE, probe
from support.streams import counter

MODELS = {"m": probe(dynamic_batching={}), "small": probe(), "counter": counter("generator")}


def send(client, stream, count, name="m"):
    jobs = client.submit_many(
        name, ((f"{stream}-{n}", {"X": [[n]]}) for n in range(count)), reply_to=stream
    )
    eventually(lambda: jobs[-1].status() == "succeeded")
    return jobs


def take(client, stream, group, count, *, ack=True, name="m"):
    with client.consume(name, stream, group=group) as deliveries:
        taken = list(itertools.islice(deliveries, count))
    for delivery in taken if ack else ():
        delivery.ack()
    return [delivery.response["Y"].item() // 2 for delivery in taken]


def test_a_groups_consumers_share_the_responses_and_leave_nothing_behind(served):
    def work(_):
        found = []
        for delivery in served.client.consume("m", "shared", group="g", idle_timeout=0.5):
            found.append((delivery.request_id, delivery.response["Y"].item()))
            delivery.ack()
        return found

    send(served.client, "shared", 500)
    with ThreadPoolExecutor(3) as pool:
        found = list(itertools.chain(*pool.map(work, range(3))))
    assert dict(found) == {f"shared-{n}": 2 * n for n in range(500)}
    assert served.redis.xlen(served.keys("m").stream("shared")) == 0


def test_entries_stay_until_every_group_has_them_or_is_deleted(served):
    client, key = served.client, served.keys("m").stream("groups")
    send(client, "groups", 100)
    assert take(client, "groups", "slow", 1, ack=False) == [0]
    assert take(client, "groups", "quick", 100) == list(range(100))
    assert served.redis.xlen(key) == 100
    assert take(client, "groups", "slow", 10) == list(range(10))
    assert served.redis.xlen(key) == 90
    assert [client.delete_group("m", "groups", "slow") for _ in range(2)] == [True, False]
    assert served.redis.xlen(key) == 0


def test_what_a_killed_consumer_had_not_acknowledged_goes_to_another(served):
    send(served.client, "killed", 3)
    code = f"""if True:
        import batchline, os
        deliveries = batchline.Client({served.url!r}).consume("m", "killed", group="g")
        next(deliveries).ack()
        next(deliveries)
        os._exit(0)
    """
    subprocess.run([sys.executable, "-P", "-c", code], check=True)
    assert sorted(take(served.client, "killed", "g", 2)) == [1, 2]


def test_unread_responses_count_towards_the_queue_limit(client, monkeypatch):
    monkeypatch.setattr(routing, "MAX_QUEUED_REQUESTS", 5)
    send(client, "unread", 5, "small")
    with pytest.raises(batchline.Overloaded):
        client.infer("small", {"X": [[1]]})
    take(client, "unread", "g", 1, name="small")
    assert client.infer("small", {"X": [[1]]})["Y"].item() == 2


def test_errors_and_streams_are_delivered_too(served):
    async def main():
        async with batchline.AsyncClient(served.url) as client:
            job = await client.submit("m", {"X": [[RAISE]]}, reply_to="errors")
            [failed] = [await anext(client.consume("m", "errors", group="g"))]
            await failed.ack()
            with pytest.raises(batchline.ModelError):
                _ = failed.response
            with pytest.raises(batchline.ModelError, match="blew up"):
                await job.result()
            await client.submit("counter", {"X": [7, 2]}, reply_to="out")
            async with client.consume("counter", "out", group="g") as deliveries:
                return [await anext(deliveries) for _ in range(3)]

    found = [(d.response.index, d.final, len(d.response)) for d in asyncio.run(main())]
    assert found == [(0, False, 1), (1, False, 1), (2, True, 0)]


def test_names_cannot_reach_other_keys(client):
    with pytest.raises(batchline.InvalidRequest, match="cannot name a stream"):
        client.submit("m", {"X": [[1]]}, reply_to="a}:queue")
    with pytest.raises(batchline.InvalidRequest, match="cannot name a group"):
        client.consume("m", "out", group="")


def test_a_reader_whose_wait_was_cancelled_does_not_pass_for_finished(served, gate):
    async def main():
        async with batchline.AsyncClient(served.url) as client:
            job = await client.submit("m", {"X": [[1]]}, job_set="cut", parameters=gate.parameters)
            results = client.job_set("m", "cut").results()
            for reader in (results, job.stream(), client.consume("m", "cut", group="g")):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(reader), 0.01)
                with pytest.raises(batchline.Cancelled, match="open another"):
                    await anext(reader)

    asyncio.run(main())
    gate.open()


@pytest.mark.parametrize("is_read", [False, True])
def test_a_reader_that_is_never_read_or_is_cancelled_as_it_closes_is_freed(
    served, monkeypatch, is_read
):
    members, left = weakref.WeakSet(), []
    make, leave = GroupMember.__init__, GroupMember.leave

    def make_and_watch(member, *arguments):
        make(member, *arguments)
        members.add(member)

    async def scenario():
        async def cancel_and_leave(member):
            closing.cancel()
            left.append(await leave(member))

        def is_freed():
            gc.collect()
            return not members

        monkeypatch.setattr(GroupMember, "leave", cancel_and_leave)
        async with batchline.AsyncClient(served.url) as client:
            deliveries = client.consume("m", f"freed-{is_read}", group="g")
            if is_read:
                await anext(deliveries)
            closing = asyncio.ensure_future(deliveries.aclose())
            await asyncio.wait([closing])
            deliveries = closing = None
            await asyncio.to_thread(eventually, is_freed)

    send(served.client, f"freed-{is_read}", 1)
    monkeypatch.setattr(GroupMember, "__init__", make_and_watch)
    asyncio.run(scenario())
    assert len(left) == is_read
