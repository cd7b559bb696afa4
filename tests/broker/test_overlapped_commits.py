"""A consumer goes on with its next batch while Redis has yet to reply to its commit."""

import asyncio
import itertools
import threading
import time
from pathlib import Path

import pytest

import batchline
from batchline.broker import lua
from batchline.broker.queue import routing
from batchline.broker.queue.delivery import RankedQueue
from batchline.broker.queue.session import QueueSession
from batchline.core.messages import Result
from support import eventually
from support.models import config_of, model, native, request_of
from support.moved import counters
from support.proxy import Proxy
from support.together import Together, outcomes

CONFIG = config_of()


@pytest.fixture
def site(deploy, own_redis):
    return deploy(own_redis())


@pytest.fixture
def session(site):
    """It has read one request."""
    admission = routing.Admission.of(site.keys("m"), CONFIG, request_of({"X": [[1]]}, "k"), 1)
    site.broker.run(lua.ADMIT, site.keys("m").anchor, routing.admit_arguments([admission]))
    session = QueueSession(site.broker, "a", CONFIG, give_up=lambda: False)
    session.subscribe([RankedQueue(session.keys.intake)], lambda _: 1)
    eventually(session.prefetcher.top_up, "the request")
    yield session
    session.prefetcher.close()


def begin(session):
    return session.begin_commit([(delivery, Result({})) for delivery in session.take()])


def state(site):
    """How many requests are queued, and how many responses there are."""
    keys = site.keys("m")
    return site.redis.xlen(keys.intake), site.redis.xlen(keys.inbox("inbox:i"))


def test_a_response_is_published_before_its_commit_ends(site, session):
    commit = begin(session)
    eventually(lambda: state(site) == (0, 1), "the response")
    assert session.held
    session.end_commit(commit)
    assert (state(site), session.held) == ((0, 1), set())


def test_a_commit_that_redis_refuses_is_made_again(site, session):
    site.redis.script_flush()
    session.end_commit(begin(session))
    assert (state(site), session.held) == ((0, 1), set())


def test_a_commit_whose_connection_is_cut_is_published_once(site, session):
    site.redis.execute_command("CLIENT", "PAUSE", 60_000, "WRITE")
    commit = begin(session)
    site.redis.client_kill_filter(_type="normal")
    site.redis.execute_command("CLIENT", "UNPAUSE")
    session.end_commit(commit)
    assert (state(site), session.held) == ((0, 1), set())


def test_a_commit_that_redis_has_lost_before_its_reply_is_read(site, session):
    """What a failover does: the latest writes are gone, and the consumer connects anew."""
    keys = site.keys("m")
    before = site.redis.dump(keys.intake)
    commit = begin(session)
    eventually(lambda: state(site) == (0, 1), "the response")
    site.redis.restore(keys.intake, 0, before, replace=True)
    site.redis.delete(keys.inbox("inbox:i"))
    session.prefetcher.close()
    session.prefetcher.expect_more()
    session.prefetcher.top_up()
    assert session.take() == []
    session.end_commit(commit)
    assert (state(site), session.held) == ((0, 1), set())


def test_a_commit_that_begins_after_a_reconnection_is_made_once(site, session):
    session.prefetcher.close()
    session.prefetcher.expect_more()
    session.prefetcher.top_up()
    site.redis.config_resetstat()
    session.end_commit(begin(session))
    assert site.redis.info("commandstats")["cmdstat_xack"]["calls"] == 1
    assert (state(site), session.held) == ((0, 1), set())


def test_a_busy_model_answers_and_counts_each_request_while_redis_forgets_its_scripts(site):
    site.write(m=(model(), native('time.sleep(0.002)\nreturn {"Y": inputs["X"] * 2}')))
    site.worker().ready()
    is_over = threading.Event()

    def forget():
        while not is_over.wait(0.01):
            site.redis.script_flush()

    async def ask():
        async with batchline.AsyncClient(site.url) as client:
            found = await asyncio.gather(*(client.infer("m", {"X": [[n]]}) for n in range(200)))
        return [response["Y"].item() for response in found]

    (forgetting := threading.Thread(target=forget)).start()
    try:
        assert asyncio.run(ask()) == [2 * n for n in range(200)]
    finally:
        is_over.set()
        forgetting.join()
    eventually(lambda: counters(site, "m")["successes"] == 200, "each to be counted")


def test_a_busy_instance_starts_its_next_batch_before_redis_has_replied(
    deploy, own_redis, tmp_path
):
    server, numbers = own_redis(), itertools.count()
    site = deploy(server)
    body = 'time.sleep(0.002)\npathlib.Path(requests[0].id).touch()\nreturn {"Y": inputs["X"]}'
    site.write(m=(model(), native(body)))

    def overlaps():
        """It may not if the machine stalls, or statistics fall due, so it is tried again."""
        names = [str(tmp_path / f"request{next(numbers)}.") for _ in range(40)]
        options = {at: {"request_id": name} for at, name in enumerate(names)}
        with proxy.holding_reply_to(lua.COMMIT.by_hash((), ())[1], names[-2]):
            # No two have one shape, so each has an entry and a commit of its own.
            futures = together.send("m", [[[1] * (at + 1)] for at in range(40)], options)
            outcomes(futures[:-1])
            time.sleep(0.3)
            has_started = Path(names[-1]).exists()
        outcomes(futures)
        return has_started

    with Proxy(server.port) as proxy, Together(site.url) as together:
        site.url = site.url.replace(str(server.port), proxy.url.rpartition(":")[2])
        worker = site.worker().ready()
        eventually(overlaps, "a batch to start during a commit")
        worker.stop()
