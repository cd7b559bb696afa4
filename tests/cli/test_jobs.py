"""`batchline jobs`, against one server."""

import json
import re
import time

import numpy as np
import pytest

from batchline.broker.fleet.registry import unregistered_models
from batchline.broker.queue.recovery import expire_unregistered
from batchline.broker.queue.set_records import SetProgress
from batchline.cli.jobs.watch import RateMeter
from support import PATIENCE_S, eventually, says
from support.commands import call_cli
from support.models import model, native
from support.processes import WAIT_AT_GATE
from support.receivers import Receiver, callback_flags, new_secret

PICKY = f"""
for request in requests:
    parameters = request.parameters
    exec({WAIT_AT_GATE!r})
    if (inputs["X"][request.rows] < 0).any() and not os.path.exists(parameters.get("cure", "")):
        raise ValueError(parameters.get("complaint", "below zero"))
return {{"Y": inputs["X"] * 2}}
"""
MODELS = {name: (model(), native(PICKY)) for name in ("picky", "other")}
HOSTILE = "a\x1b]0;title\x07\n[red]\u202e\x9b2J"


@pytest.fixture
def jobs(served):
    def run(*arguments, status=0):
        result = call_cli("jobs", *arguments, "--redis", served.url, cwd=served.directory)
        assert result.returncode == status, result.stderr
        return result

    return run


def rows(result):
    return list(map(json.loads, result.stdout.splitlines()))


def run_set(client, name, values, model="picky", **options):
    items = [(f"{name}-{n}", {"X": [[value]]}) for n, value in enumerate(values)]
    client.submit_many(model, items, job_set=name, **options)
    return client.job_set(model, name).wait(PATIENCE_S)


def test_list_filters_pages_and_limits(client, jobs):
    run_set(client, "long", [-1, *range(229), -1], tenant="acme")
    listed = rows(jobs("list", "picky", "--job-set", "long", "--json"))
    assert [job["id"] for job in listed] == [f"long-{n}" for n in range(231)]
    assert listed[0]["error"]["code"] == "MODEL_ERROR"
    assert listed[1]["submitted"] <= listed[1]["started"] <= listed[1]["finished"]
    head, *lines = jobs("list", "--tenant", "acme", "--status", "failed").stdout.splitlines()
    assert [line.split()[:6] for line in lines] == [
        ["picky", f"long-{n}", "failed", "long", "acme", "1"] for n in (0, 230)
    ]
    assert all("below zero" in line[head.index("ERROR") :] for line in lines)
    latest = jobs("list", "picky", "--set", "long", "--newest-first", "--limit", 101, "--json")
    assert [job["id"] for job in rows(latest)] == [f"long-{n}" for n in range(230, 129, -1)]
    nothing = jobs("list", "picky", "--tenant", "nobody")
    assert (nothing.stdout, nothing.stderr) == ("", "no jobs\n")


def test_show_has_a_failures_times_attempts_inputs_and_traceback(served, client, jobs):
    run_set(client, "shown", [-7, 1], parameters={"source": "nightly"})
    text = jobs("show", "picky", "shown-0", "--save", "inputs.npz").stdout
    says(text, "attempts    1", "s after it started", "X INT32[1, 1]: -7", '"source": "nightly"')
    assert re.search(r'File ".*model.py", line \d+, in predict\n.*raise ValueError', text)
    assert np.load(served.directory / "inputs.npz")["X"].tolist() == [[-7]]
    [report] = rows(jobs("show", "picky", "shown-0", "--json"))
    assert (report["inputs"], report["status"]) == ({"X": [[-7]]}, "failed")
    says(jobs("show", "picky", "shown-1").stdout, "succeeded", "kept only if it fails")


def test_a_callers_text_cannot_act_on_the_terminal(client, jobs):
    options = {"request_id": HOSTILE, "parameters": {"complaint": HOSTILE}, "job_set": "odd"}
    client.submit("picky", {"X": [[-1]]}, **options)
    client.job_set("picky", "odd").wait(PATIENCE_S)
    listing = jobs("list", "picky", "--job-set", "odd").stdout
    assert len(listing.splitlines()) == 2
    for text in (listing, jobs("show", "picky", HOSTILE).stdout):
        says(text, r"a\x1b]0;title\x07\n[red]\u202e\x9b2J")
        assert text.replace("\n", "").isprintable()
    assert rows(jobs("list", "picky", "--job-set", "odd", "--json"))[0]["id"] == HOSTILE


def test_retry_takes_ids_a_set_or_all(client, jobs, tmp_path):
    cure = {"parameters": {"cure": str(tmp_path / "cure")}, "model": "other"}
    run_set(client, "first", [-1, -1, -1, 5], **cure)
    run_set(client, "second", [-1, -1], **cure)
    (tmp_path / "cure").touch()
    some = jobs("retry", "other", "first-0", "first-3", "absent", status=1)
    assert some.stdout == "retried 1\n"
    says(some.stderr, "'first-3'", "only a failed job", "'absent'")
    assert jobs("retry", "other", "--job-set", "first").stdout == "retried 2\n"
    assert rows(jobs("retry", "other", "--all", "--json")) == [{"retried": 2}]
    for name, total in (("first", 4), ("second", 2)):
        assert client.job_set("other", name).wait(PATIENCE_S).succeeded == total


def test_cancel_and_delete_free_an_id_for_corrected_inputs(client, jobs, gate):
    items = [(f"held-{n}", {"X": [[n]]}) for n in range(4)]
    client.submit_many("picky", items, job_set="held", parameters=gate.parameters)
    gate.entered()
    says(jobs("delete", "picky", "held-3", status=1).stderr, "'held-3'")
    assert jobs("cancel", "picky", "held-3").stdout == "cancelled 1\n"
    assert jobs("cancel", "picky", "--job-set", "held").stdout == "cancelled 3\n"
    gate.open()
    jobs("watch", "picky", "held", "--exit-status", status=1)
    assert jobs("delete", "picky", "held-3").stdout == "deleted 1\n"
    assert jobs("delete", "picky", "--job-set", "held").stdout == "deleted 3\n"
    again = client.submit("picky", {"X": [[21]]}, request_id="held-3")
    assert again.result(PATIENCE_S)["Y"].item() == 42


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("list piky", 1, "did you mean 'picky'"),
        ("show piky x", 1, "did you mean 'picky'"),
        ("retry piky x", 1, "did you mean 'picky'"),
        ("callbacks piky", 1, "did you mean 'picky'"),
        ("show picky absent", 1, "never submitted"),
        ("watch picky absent", 1, "never submitted"),
        ("list picky --job-set absent --status failed", 1, "never submitted"),
        ("delete picky --job-set absent", 1, "never submitted"),
        ("resend picky absent", 1, "no undelivered callback 'absent'"),
        ("retry picky", 2, "--all"),
        ("cancel picky x --all", 2, "either"),
    ],
)
def test_a_mistake_is_named(jobs, arguments, status, cause):
    says(jobs(*arguments.split(), status=status).stderr, cause)


def test_watch_follows_a_set_to_its_end_in_lines_or_with_a_bar(served, client, jobs, gate):
    run_set(client, "watched", [1, -1])
    client.submit("picky", {"X": [[1]]}, job_set="watched", parameters=gate.parameters)
    gate.entered()
    command = ["jobs", "watch", "picky", "watched", "--interval", 0.05, "--redis", served.url]
    lines = served.start(*command)
    bar = served.start(*command, env={"FORCE_COLOR": "1", "TERM": "xterm", "PYTHONUTF8": "1"})
    for watcher in (lines, bar):
        eventually(lambda w=watcher: "2/3 finished, 1 failed, 1 running, 0.0 jobs/s" in w.output)
    gate.open()
    assert (lines.wait(), bar.wait()) == (0, 0)
    says(lines.output, "\n3/3 finished, 1 failed", "--job-set watched --status failed")
    assert "\x1b" not in lines.output
    says(bar.output, "━", "3/3 finished")
    [last] = rows(jobs("watch", "picky", "watched", "--json"))
    assert (last["succeeded"], last["failed"], last["ended"]) == (2, 1, True)


def test_the_time_left_follows_the_recent_rate():
    meter = RateMeter()

    def read(now_s, succeeded):
        return str(meter.read(SetProgress(10_000 - succeeded, 0, succeeded, 0, 0, False), now_s))

    assert read(0, 1000) == "1,000/10,000 finished"
    assert read(2, 3000) == "3,000/10,000 finished, 1,000 jobs/s, 0:00:07 left"
    slow = [read(2 + n, 3000 + n) for n in range(1, 41)]
    assert slow[-1] == "3,040/10,000 finished, 1.0 jobs/s, 1:56:00 left"
    assert read(50, 2000) == "2,000/10,000 finished"


def test_undelivered_callbacks_are_listed_and_resent(served, client, jobs):
    with Receiver(lambda *_: 410) as receiver:
        flags = callback_flags(served.directory, new_secret())
        deliverer = served.coordinator(*flags).ready()
        for name in ("told", "also"):
            run_set(client, name, [1], callback=f"{receiver.url}/hook?token=s3cret")
        eventually(lambda: len(rows(jobs("callbacks", "--status", "failed", "--json"))) == 2)
        text = jobs("callbacks", "picky").stdout
        says(text, receiver.posts[0].id, "job_set.finished  told", "answered 410", receiver.url)
        assert "s3cret" not in text
        receiver.answer = lambda *_: 204
        assert jobs("resend", "picky", receiver.posts[0].id).stdout == "resent 1\n"
        eventually(lambda: len(rows(jobs("callbacks", "--json"))) == 1)
        assert jobs("resend", "picky", "--all").stdout == "resent 1\n"
        eventually(lambda: jobs("callbacks").stderr == "no undelivered callbacks\n")
        assert deliverer.stop() == 0


def test_watch_tells_of_an_outage_once_and_carries_on_after_it(deploy, own_redis):
    site = deploy(server := own_redis())
    site.client.submit("m", {"X": [[1]]}, job_set="s")
    url = f"{site.url}&outage_timeout=0.01"
    watcher = site.start("jobs", "watch", "m", "s", "--interval", 0.05, "--redis", url, forked=True)
    eventually(lambda: "0/1 finished" in watcher.output, "the first reading")
    site.redis.save()
    server.stop()
    eventually(lambda: "still watching" in watcher.output, "the outage to be noticed")
    time.sleep(0.5)  # The outage lasts for several readings.
    assert server.start()
    site.client.job_set("m", "s").cancel()
    assert watcher.wait() == 0
    assert watcher.output.count("still watching") == 1


def test_the_jobs_of_all_models_are_listed_in_the_order_of_their_submission(site):
    submitted = []
    for turn, (name, count) in enumerate([("b", 1), ("a", 120), ("b", 110), ("c", 1), ("a", 1)]):
        ids = [f"{turn}-{n}" for n in range(count)]
        site.client.submit_many(name, [(each, {"X": [[1]]}) for each in ids])
        submitted += [(name, each) for each in ids]

    def listed(*flags):
        result = call_cli("jobs", "list", "--json", *flags, "--redis", site.url, cwd=site.directory)
        return [(job["model"], job["id"]) for job in rows(result)]

    assert listed() == submitted
    assert listed("--newest-first", "--limit", 150) == submitted[::-1][:150]


def test_an_absent_model_is_remembered_until_its_last_failed_job_goes(site):
    def run(*arguments):
        return call_cli("jobs", *arguments, "--json", "--redis", site.url, cwd=site.directory)

    job = site.client.submit("absent", {"X": [[1]]}, request_id="late", timeout=0.01)
    eventually(lambda: expire_unregistered(site.broker) or job.status() == "failed")
    expire_unregistered(site.broker)
    assert [row["id"] for row in rows(run("list"))] == ["late"]
    job.delete()
    expire_unregistered(site.broker)
    assert not unregistered_models(site.broker)


def test_delete_finds_the_cancelled_jobs_of_a_model_that_is_forgotten(site):
    def delete():
        arguments = ("delete", "absent", "--all", "--redis", site.url)
        return call_cli("jobs", *arguments, cwd=site.directory)

    site.client.submit("absent", {"X": [[1]]}).cancel()
    expire_unregistered(site.broker)
    assert not unregistered_models(site.broker)
    assert delete().stdout == "deleted 1\n"
    says(delete().stderr, "no model 'absent'")


@pytest.mark.parametrize("group", ["jobs", "dead-letters"])
def test_a_redis_on_the_command_line_is_preferred_to_the_variable(served, group):
    other = f"{served.url}-other"  # A namespace with no models.
    for words in (
        [group, "--redis", served.url, "list", "picky"],
        [group, "--redis", other, "list", "picky", "--redis", served.url],
    ):
        result = call_cli(*words, cwd=served.directory, env={"BATCHLINE_REDIS": other})
        assert result.returncode == 0, result.stderr
