"""Job sets, listings, and failed jobs that are retried or deleted."""

import asyncio
import itertools
import queue
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import batchline
from batchline import SetProgress
from batchline.client.internals import job_board
from batchline.client.listing import JobFilter, list_page
from support import PATIENCE_S, eventually, says
from support.models import ensemble, model, native, step
from support.probe import RAISE, block, probe

# It fails on a negative number until the file that the parameter `fix` names exists.
MENDABLE = """
if (inputs["X"] < 0).any() and not os.path.exists(requests[0].parameters["fix"]):
    raise ValueError("a negative number")
return {"Y": inputs["X"] * 2}
"""
COUNTING = """
for value in range(inputs["X"].item()):
    yield {"Y": np.array([[value]], np.int32)}
"""
MODELS = {
    "m": probe(),
    "slow": probe(max_batch_size=1),
    "listed": probe(),
    "ranked": probe(dynamic_batching={"priority_levels": 2, "default_priority_level": 2}),
    "mendable": (model(), native(MENDABLE)),
    "via_mendable": ensemble(step("mendable", "X", "Y")),
    "counting": (model(), native(COUNTING, "stream(self, inputs, request)")),
}


@pytest.fixture
def name(request):
    """For a set, and as the start of its jobs' ids."""
    return request.node.name.replace("[", "-").rstrip("]")[-60:].lstrip("-")


@pytest.fixture
def fix(tmp_path):
    return tmp_path / "fix"


def items(name, values):
    return [(f"{name}-{n}", {"X": [[value]]}) for n, value in enumerate(values)]


def ids(things):
    return [each.id for each in things]


def test_a_set_counts_its_jobs_in_each_state(client, gate, name):
    block(client, gate, "slow", job_set=name)
    jobs = client.submit_many("slow", items(name, [1, RAISE, 3, 4]), job_set=name)
    job_set = client.job_set("slow", name)
    jobs[3].cancel()
    assert job_set.progress() == SetProgress(3, 1, 0, 0, 1, ended=False)
    with pytest.raises(TimeoutError, match="4 unfinished jobs"):
        job_set.wait(timeout=0)
    gate.open()
    assert job_set.wait(PATIENCE_S) == SetProgress(0, 0, 3, 1, 1, ended=True)
    assert job_set.progress().total == 5


def test_results_come_as_jobs_finish_and_resume_from_a_position(client, gate, name):
    first = block(client, gate, "slow", job_set=name)
    good, bad, cancelled = client.submit_many("slow", items(name, [1, RAISE, 3]), job_set=name)
    cancelled.cancel()
    job_set = client.job_set("slow", name)
    with job_set.results() as results:
        early = next(results)
        gate.open()
        rest = list(results)
    assert (early.id, early.status) == (cancelled.id, "cancelled")
    assert ids(rest) == [first.id, good.id, bad.id]
    assert (rest[1].error, rest[1].response["Y"].item()) == (None, 2)
    with pytest.raises(batchline.ModelError, match="blew up"):
        _ = rest[2].response
    assert ids(job_set.results(after=rest[0].position)) == [good.id, bad.id]


def test_a_set_has_not_ended_while_more_is_being_submitted(client, name):
    feed, job_set = queue.Queue(), client.job_set("m", name)
    first, second = items(name, [1, 2])
    with ThreadPoolExecutor() as pool:
        submitting = pool.submit(client.submit_many, "m", iter(feed.get, None), job_set=name)
        try:
            feed.put(first)
            eventually(lambda: list(client.jobs("m", "succeeded", name)))
            assert job_set.progress() == SetProgress(0, 0, 1, 0, 0, ended=False)
            reading = pool.submit(list, job_set.results())
            feed.put(second)
        finally:
            feed.put(None)
        assert ids(reading.result()) == ids(submitting.result())


def test_a_set_ends_if_its_submitter_goes_away(served, name, monkeypatch):
    monkeypatch.setattr("batchline.client.set_hold.HOLD_S", 0.5)
    with batchline.Client(served.url) as dying:

        def some_and_then_gone():
            yield from items(name, [1])
            eventually(lambda: list(served.client.jobs("m", "succeeded", name)))
            dying.close()

        with pytest.raises(batchline.Unavailable):
            dying.submit_many("m", some_and_then_gone(), job_set=name)
    assert served.client.job_set("m", name).wait(PATIENCE_S).succeeded == 1


def test_an_empty_set_has_ended_and_an_unknown_one_is_not_found(client, name):
    with pytest.raises(batchline.NotFound, match=name):
        client.job_set("m", name).wait()
    client.submit_many("m", [], job_set=name)
    assert client.job_set("m", name).wait(0).total == 0


def test_cancelling_a_set_spares_finished_jobs_and_other_sets(client, gate, name):
    client.submit("slow", {"X": [[1]]}, job_set=name).result()
    block(client, gate, "slow", job_set=name)
    client.submit_many("slow", items(name, range(300)), job_set=name)
    other = client.submit("slow", {"X": [[4]]}, job_set=f"{name}.other")
    job_set = client.job_set("slow", name)
    assert (job_set.cancel(), job_set.cancel()) == (301, 0)
    gate.open()
    assert other.result()["Y"].item() == 8
    assert job_set.progress() == SetProgress(0, 0, 1, 0, 301, ended=True)


def test_a_repeated_submission_counts_once(client, name):
    for _ in range(2):
        client.submit_many("m", items(name, range(5)), job_set=name)
    assert client.job_set("m", name).wait(PATIENCE_S) == SetProgress(0, 0, 5, 0, 0, ended=True)


def test_an_id_or_a_name_that_is_taken_is_refused(client, name):
    one = {"X": [[1]]}
    client.submit("m", one, request_id=name, job_set=name, tenant="ours").result()
    for options, words in [
        ({"request_id": name, "tenant": "theirs"}, "job .* another tenant"),
        ({"request_id": name}, "job .* another tenant"),
        ({"job_set": name, "tenant": "theirs"}, "job set .* another tenant"),
        ({"request_id": name, "tenant": "ours", "job_set": "elsewhere"}, "outside the job set"),
    ]:
        with pytest.raises(batchline.InvalidRequest, match=words):
            client.submit("m", one, **options)
    with pytest.raises(batchline.InvalidRequest, match="another tenant"):
        client.submit_many("m", [], job_set=name, tenant="theirs")
    with pytest.raises(batchline.NotFound):
        client.job_set("m", name, tenant="theirs").cancel()
    assert list(client.jobs("m", job_set=name, tenant="theirs")) == []
    assert client.job_set("m", name, tenant="ours").progress().total == 1


@pytest.mark.parametrize("bad", ["", "a b", "a:b", "{a}", "x" * 129, 7])
def test_a_bad_name_for_a_set_is_refused(client, bad):
    for use in (
        lambda: client.submit("m", {"X": [[1]]}, job_set=bad),
        lambda: client.submit_many("m", [], job_set=bad),
        lambda: client.job_set("m", bad),
        lambda: client.jobs("m", job_set=bad),
    ):
        with pytest.raises(batchline.InvalidRequest, match="cannot name a job set"):
            use()


def test_results_that_are_elsewhere_say_where(client, name):
    client.submit("counting", {"X": [[3]]}, job_set=name)
    client.submit_many("m", items(name, [1, RAISE]), job_set=name, reply_to="out")
    [streamed] = client.job_set("counting", name).results()
    sent, failed = sorted(client.job_set("m", name).results(), key=lambda result: result.id)
    for result, words in ((streamed, "job.stream"), (sent, "client.consume")):
        assert (result.status, result.error) == ("succeeded", None)
        with pytest.raises(batchline.Unsupported, match=words):
            _ = result.response
    says(failed.error, "blew up")


# Listing


def test_a_listing_goes_by_submission_and_filters_by_status_set_and_tenant(client):
    values = [RAISE if n % 50 == 7 else n for n in range(250)]
    in_set = client.submit_many("listed", items("a", values), job_set="a", tenant="t")
    loose = client.submit_many("listed", items("b", [1, RAISE]), tenant="t")
    nobodys = client.submit_many("listed", items("c", [RAISE]))
    eventually(lambda: all(job.finished for job in client.jobs("listed")))

    assert ids(client.jobs("listed")) == ids(in_set + loose + nobodys)
    assert ids(client.jobs("listed", tenant="t")) == ids(in_set + loose)
    assert ids(client.jobs("listed", job_set="a")) == ids(in_set)
    assert ids(client.jobs("listed", "failed", "a")) == ids(in_set[7::50])
    assert ids(client.jobs("listed", "failed")) == ids([*in_set[7::50], loose[1], *nobodys])
    assert list(client.jobs("listed", "queued")) == []

    [failed] = itertools.islice(client.jobs("listed", "failed"), 1)
    assert (failed.status, failed.job_set, failed.tenant, failed.attempts) == (
        "failed",
        "a",
        "t",
        1,
    )
    assert failed.submitted <= failed.started <= failed.finished
    assert type(failed.error) is batchline.ModelError
    says(failed.error, "blew up")
    with pytest.raises(batchline.InvalidRequest, match="did you mean 'cancelled'"):
        client.jobs("listed", "canceled")


def test_a_job_that_changes_state_between_pages_is_listed_once(served, gate, name):
    jobs = [block(served.client, gate, "slow", job_set=name)]
    jobs += served.client.submit_many("slow", items(name, range(5)), job_set=name)

    async def pages():
        async with batchline.AsyncClient(served.url) as client:
            board = job_board(client, "slow")
            first, cursor = await list_page(board, JobFilter(job_set=name), limit=3)
            gate.open()
            await client.job_set("slow", name).wait(PATIENCE_S)
            second, end = await list_page(board, JobFilter(job_set=name), cursor=cursor, limit=3)
            newest, _ = await list_page(board, JobFilter(job_set=name), limit=2, newest_first=True)
            with pytest.raises(batchline.InvalidRequest, match="cursor"):
                await list_page(board, JobFilter(), cursor="-inf")
            return first, second, end, newest

    first, second, end, newest = asyncio.run(pages())
    assert (ids(first + second), end, ids(newest)) == (ids(jobs), None, ids(jobs[:-3:-1]))
    assert [job.status for job in first] == ["running", "queued", "queued"]
    assert (first[1].attempts, first[1].started, first[1].finished) == (0, None, None)


# Failed jobs


@pytest.mark.parametrize("served_by", ["mendable", "via_mendable"])
def test_a_failed_job_shows_why_and_runs_again_under_its_id(client, served_by, fix, name):
    job = client.submit(served_by, {"X": [[-4]]}, request_id=name, parameters={"fix": str(fix)})
    with pytest.raises(batchline.ModelError) as caught:
        job.result()
    assert "Traceback" not in str(caught.value)
    details = job.details()
    assert (details.inputs["X"].tolist(), details.parameters) == ([[-4]], {"fix": str(fix)})
    says(details.traceback, "Traceback", "model.py", "ValueError: a negative number")

    fix.touch()
    job.retry()
    assert job.result()["Y"].item() == -8
    after = job.details()
    assert (after.info.attempts, after.info.submitted) == (2, details.info.submitted)
    assert (after.info.error, after.inputs, after.traceback) == (None, None, None)
    for refused in (job.retry, job.delete):
        with pytest.raises(batchline.InvalidRequest, match="'succeeded'"):
            refused()


def test_retrying_a_sets_failures_opens_it_again(client, fix, name):
    values = [-n if n % 3 else n for n in range(390)]
    client.submit_many("mendable", items(name, values), job_set=name, parameters={"fix": str(fix)})
    job_set = client.job_set("mendable", name)
    assert job_set.wait(PATIENCE_S).failed == 260
    assert job_set.retry_failed() == 260  # Each once, though each fails again at once.
    assert job_set.wait(PATIENCE_S).failed == 260
    *_, last = job_set.results()

    fix.touch()
    assert job_set.retry_failed() == 260
    assert len(list(job_set.results(after=last.position))) == 260
    assert job_set.progress() == SetProgress(0, 0, 390, 0, 0, ended=True)
    assert sorted(r.response["Y"].item() // 2 for r in job_set.results()) == sorted(values)
    assert Counter(job.attempts for job in client.jobs("mendable", job_set=name)) == {
        1: 130,
        3: 260,
    }
    assert job_set.retry_failed() == 0


def test_callers_that_retry_together_run_each_job_once(served, fix, name):
    parameters = {"fix": str(fix)}
    served.client.submit_many(
        "mendable", items(name, [-1] * 40), job_set=name, parameters=parameters
    )
    served.client.job_set("mendable", name).wait(PATIENCE_S)
    fix.touch()

    async def retry_thrice():
        async with batchline.AsyncClient(served.url) as client:
            job_set = client.job_set("mendable", name)
            counts = await asyncio.gather(*(job_set.retry_failed() for _ in range(3)))
            await job_set.wait(PATIENCE_S)
            return sum(counts), {job.attempts async for job in client.jobs("mendable", None, name)}

    assert asyncio.run(retry_thrice()) == (40, {2})


def test_a_job_that_passed_its_deadline_in_the_queue_can_be_retried(client, gate):
    block(client, gate, "ranked")
    job = client.submit("ranked", {"X": [[3]]}, timeout=1, priority=1)
    with pytest.raises(batchline.DeadlineExceeded):
        job.result()
    gate.open()
    eventually(lambda: job.details().inputs)
    job.retry()
    assert job.result()["Y"].item() == 6


def test_deleting_a_job_frees_its_id_and_its_place_in_its_set(client, gate, name):
    running = block(client, gate, "slow", job_set=name)
    failed, cancelled = client.submit_many("slow", items(name, [RAISE, 1]), job_set=name)
    with pytest.raises(batchline.InvalidRequest, match="'running'"):
        running.delete()
    cancelled.cancel()
    gate.open()
    job_set = client.job_set("slow", name)
    job_set.wait(PATIENCE_S)
    for job in (failed, cancelled):
        job.delete()
        with pytest.raises(batchline.NotFound):
            job.delete()
    assert ids(job_set.results()) == ids(client.jobs("slow", job_set=name)) == [running.id]

    client.submit_many("slow", items(name, [5, 6]), job_set=name)
    assert job_set.wait(PATIENCE_S) == SetProgress(0, 0, 3, 0, 0, ended=True)
    assert failed.result()["Y"].item() == 10
