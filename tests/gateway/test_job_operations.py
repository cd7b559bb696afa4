"""All that a service does with jobs over HTTP alone, as the operator and as a tenant."""

import itertools
import json
import re
import shutil
import struct
import subprocess

import pytest

from support import PATIENCE_S, ROOT, eventually, says
from support.deployments import program
from support.gateway import Http, body_of, next_event
from support.models import model, native, tensor
from support.openapi import CheckedHttp
from support.probe import RAISE, block, probe
from support.receivers import Receiver, callback_flags, new_secret
from support.streams import counter

OPERATOR, ACME, GLOBEX = (
    {"Authorization": f"Bearer t-{name}"} for name in ("op", "acme", "globex")
)
FRAGILE = """
if not os.path.exists(requests[0].parameters["fixed"]):
    raise OSError("not fixed yet")
return {"Y": inputs["X"]}
"""
TEXT = [tensor(name, [1], "STRING") for name in ("inputs", "status")]
MODELS = {
    "m": probe(dynamic_batching={}),
    "narrow": probe(dynamic_batching={"default_queue_policy": {"max_queue_size": 2}}),
    "fragile": (model(), native(FRAGILE)),
    "text": (model(TEXT[:1], TEXT[1:]), native('return {"status": inputs["inputs"]}')),
    "count": counter("generator"),
}
M, SECRET = "/v2/models/m", new_secret()


class Caller(CheckedHttp):
    def __init__(self, role, token):
        super().__init__(role, token)
        self._token = token

    def send(self, method, path, body=None, headers=None):
        return super().send(method, path, body, self._token | (headers or {}))


@pytest.fixture(scope="module")
def callers(served):
    (served.directory / "tokens").write_text(
        "operator: t-op\ntenants: {acme: t-acme, globex: t-globex}"
    )
    served.coordinator(*callback_flags(served.directory, SECRET)).ready()
    gateway = served.gateway("--token-file=tokens").ready()
    return [Caller(gateway, token) for token in (OPERATOR, ACME, GLOBEX)]


@pytest.fixture
def http(callers):
    return callers[0]


def many(prefix, values, **more):
    return {"jobs": [{"id": f"{prefix}-{n}", "X": x} for n, x in enumerate(values)], **more}


def ids(reply):
    return [job["id"] for job in reply.json["jobs"]]


def counts(reply):
    names = ("queued", "running", "succeeded", "failed", "cancelled")
    return {name: reply.json[name] for name in names if reply.json[name]}


def test_a_flat_job_is_read_back_flat_unless_the_reader_asks_otherwise(http, client):
    assert http.post(f"{M}/jobs", {"id": "flat", "X": [1, 2], "note": "hi"}).status == 202
    report = http.get(f"{M}/jobs/flat?wait=30").json
    generated = http.post(f"{M}/generate", {"id": "flat", "X": [1, 2]}).json
    assert report == generated | {"status": "succeeded", "INFO": report["INFO"]}
    assert http.get(f"{M}/jobs/flat/events").events[0]["data"]["Y"] == [2, 4]
    assert http.get(f"{M}/jobs/flat?flat=false").output() == [2, 4]
    assert struct.pack("<2i", 2, 4) in http.get(f"{M}/jobs/flat?binary_data_output=true").body
    assert http.get(f"{M}/jobs/flat?flat=true&binary_data_output=true").status == 400
    client.submit("m", {"X": [[3]]}, request_id="from-python")
    assert http.get(f"{M}/jobs/from-python?wait=30&flat=true").json["Y"] == 6


def test_a_job_that_asked_for_binary_outputs_can_be_read_as_json(http):
    http.post(f"{M}/jobs", body_of([1, 2], id="bytes", parameters={"binary_data_output": True}))
    assert struct.pack("<2i", 2, 4) in http.get(f"{M}/jobs/bytes?wait=30").body
    assert http.get(f"{M}/jobs/bytes?binary_data_output=false").output() == [2, 4]


def test_tensors_that_are_called_inputs_and_status_confuse_nothing(http):
    jobs = "/v2/models/text/jobs"
    http.post(jobs, {"id": "a", "inputs": "late"})
    http.post(jobs, body_of(["late"], name="inputs", datatype="BYTES", id="b"))
    report = http.get(f"{jobs}/a?wait=30").json
    assert (report["status"], report["output_status"]) == ("succeeded", "late")
    assert http.get(f"{jobs}/b?wait=30").output("status") == ["late"]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("jobs", {"id": "no"}, 400, "'inputs' must be an array"),
        ("jobs", {"id": "no", "x": [1]}, 400, "the inputs are X"),
        ("jobs?job_set=a", {"id": "no", "X": 1, "job_set": "b"}, 400, "each give another job_set"),
        ("jobs?jobset=a", {"id": "no", "X": 1}, 400, "did you mean 'job_set'"),
        ("jobs", {"id": "no", "X": 1, "job_set": "a b"}, 400, "cannot name a job set"),
        ("jobs", {"id": "no", "X": 1, "callback": 1}, 400, "'callback' must be a string"),
        ("jobs", {"id": "no", "X": 1, "callback": "file:///x"}, 400, "http"),
        ("submit_many", {"id": "no", "X": 1}, 400, "'jobs' must be an array"),
        ("submit_many", {"jobs": [{"id": "no", "X": 1}], "jobset": "a"}, 400, "'job_set'"),
        ("submit_many?hold=5", {"jobs": [{"id": "no", "X": 1}]}, 400, "needs a job_set"),
        ("submit_many", {"jobs": [{"id": "no", "X": 1}] * 10_001}, 413, "at most 10,000"),
    ],
)
def test_a_bad_submission_is_refused_with_its_cause(http, path, body, status, words):
    reply = http.post(f"{M}/{path}", body)
    assert reply.status == status
    says(reply.error, words)
    assert http.get(f"{M}/jobs/no").status == 404


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"id": "x", "X": "one"}, "input 'X'"),
        (body_of([1] * 9, [9, 1], id="x"), "max_batch_size"),
        ({"X": 1}, "needs an 'id'"),
        ({"id": "none-0", "X": 1}, "has the id 'none-0' too"),
        ({"id": "x", "X": 1, "job_set": "s"}, "for the whole call"),
        (7, "must be an object"),
    ],
)
def test_one_bad_job_among_many_is_named_and_none_is_stored(http, bad, words):
    body = many("none", range(300), job_set="none")
    body["jobs"].append(bad)
    reply = http.post(f"{M}/submit_many", body)
    assert (reply.status, reply.json["stored"], reply.json["index"]) == (400, 0, 300)
    says(reply.error, "nothing was stored", "jobs[300]", words)
    assert http.get(f"{M}/jobs/none-0").status == http.get(f"{M}/job_sets/none").status == 404


def test_many_jobs_run_once_however_often_they_are_sent_and_a_clash_is_named(http, calls):
    body = many("twice", range(300), job_set="twice")
    for job in body["jobs"]:
        job |= calls.parameters
    for _ in range(2):
        reply = http.post(f"{M}/submit_many", body)
        assert (reply.status, reply.json["stored"]) == (202, 300)
    assert counts(http.get(f"{M}/job_sets/twice?wait=30")) == {"succeeded": 300}
    assert sorted(calls.ids()) == sorted(ids(reply))

    body["jobs"] = [{"id": "twice-1", "X": 99}, {"id": "twice-new", "X": 1}]
    reply = http.post(f"{M}/submit_many", body)
    assert (reply.status, [job["stored"] for job in reply.json["jobs"]]) == (400, [False, True])
    says(reply.error, "1 of 2 jobs were stored", "exists with other inputs")


def test_a_full_queue_takes_what_fits_and_the_set_waits_for_the_rest(http, client, gate):
    narrow, body = "/v2/models/narrow", many("full", range(4), job_set="full")
    block(client, gate, "narrow")
    reply = http.post(f"{narrow}/submit_many", body)
    assert (reply.status, reply.json["code"], reply.json["stored"]) == (503, "OVERLOADED", 2)
    for job in reply.json["jobs"]:
        assert http.get(f"{narrow}/jobs/{job['id']}").status == (200 if job["stored"] else 404)
    gate.open()
    eventually(lambda: counts(http.get(f"{narrow}/job_sets/full")) == {"succeeded": 2})
    assert not http.get(f"{narrow}/job_sets/full?wait=0.01").json["ended"]
    assert http.post(f"{narrow}/submit_many", body).json["stored"] == 4
    ended = http.get(f"{narrow}/job_sets/full?wait=30")
    assert (ended.json["ended"], counts(ended)) == (True, {"succeeded": 4})


def test_a_set_that_is_held_over_several_calls_ends_and_calls_back_once(http):
    with Receiver() as receiver:
        options = {"job_set": "held", "callback": receiver.url}
        http.post(f"{M}/submit_many?hold=600", many("held-a", [1], **options))
        http.get(f"{M}/jobs/held-a-0?wait=30")
        assert not http.get(f"{M}/job_sets/held").json["ended"]
        http.post(f"{M}/submit_many?hold=600", many("held-b", [1], **options))
        http.post(f"{M}/submit_many", {"jobs": [], "job_set": "held"})
        [post] = receiver.wait()
    assert post.verified(SECRET)["data"]["succeeded"] == 2


def test_a_job_may_name_a_stream_and_a_callback(http, client):
    with Receiver() as receiver:
        http.post(f"{M}/jobs?reply_to=out", body_of([4], id="told", callback=receiver.url))
        assert receiver.wait()[0].verified(SECRET)["data"]["id"] == "told"
    with client.consume("m", "out", group="g") as deliveries:
        delivery = next(deliveries)
        assert (delivery.request_id, delivery.response["Y"].item()) == ("told", 8)


def test_a_listing_is_filtered_and_paged(http):
    values = [RAISE if n % 3 == 0 else n for n in range(12)]
    sent = ids(http.post(f"{M}/submit_many?job_set=paged", many("paged", values)))
    http.get(f"{M}/job_sets/paged?wait=30")
    found, cursor = [], ""
    while cursor is not None:
        page = http.get(f"{M}/jobs?job_set=paged&limit=5&cursor={cursor}")
        found, cursor = [*found, ids(page)], page.json["next_cursor"]
    assert found == [sent[:5], sent[5:10], sent[10:]]
    failures = http.get(f"{M}/jobs?job_set=paged&status=failed&newest_first=true")
    assert ids(failures) == sent[::3][::-1]
    job = failures.json["jobs"][0]
    assert (job["code"], job["job_set"], job["tenant"]) == ("MODEL_ERROR", "paged", None)
    assert job["submitted"] <= job["started"] <= job["finished"]


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("status=faild", "did you mean 'failed'"),
        ("state=failed", "did you mean 'status'"),
        ("status=failed&status=queued", "given twice"),
        ("limit=1001", "from 1 to 1000"),
        ("limit=-1", "whole number"),
        ("cursor=x", "not the cursor"),
        ("tenant=a%20b", "cannot name a tenant"),
    ],
)
def test_a_listing_refuses_what_it_cannot_honour(http, query, words):
    reply = http.get(f"{M}/jobs?{query}")
    assert reply.status == 400
    says(reply.error, words)


def test_a_failed_job_is_shown_retried_and_deleted_but_delete_only_cancels(http, tmp_path):
    jobs, fixed = "/v2/models/fragile/jobs", tmp_path / "fixed"
    for name in ("again", "wrong"):
        http.post(jobs, {"id": name, "X": [5, 6], "fixed": str(fixed)})
        assert http.get(f"{jobs}/{name}?wait=30").json["status"] == "failed"
    details = http.get(f"{jobs}/again/details").json
    assert details["inputs"] == body_of([5, 6])["inputs"]
    assert (details["parameters"], details["attempts"]) == ({"fixed": str(fixed)}, 1)
    says(details["traceback"], "model.py", "not fixed yet")
    binary = http.get(f"{jobs}/again/details?binary_data_output=true")
    assert binary.body.endswith(struct.pack("<2i", 5, 6))

    fixed.touch()
    assert http.post(f"{jobs}/again/retry").status == 202
    assert http.get(f"{jobs}/again?wait=30").json["Y"] == [5, 6]
    assert [http.post(f"{jobs}/again/{what}").status for what in ("retry", "delete")] == [400, 400]

    corrected = {"id": "wrong", "X": 7, "fixed": str(fixed)}
    assert http.send("DELETE", f"{jobs}/wrong").json["status"] == "failed"
    assert http.post(jobs, corrected).status == 400
    assert http.post(f"{jobs}/wrong/delete").json["deleted"]
    assert http.post(jobs, corrected).status == 202


def test_a_sets_failures_are_retried_and_its_rest_cancelled(http, client, gate, tmp_path):
    fragile, fixed = "/v2/models/fragile", tmp_path / "fixed"
    jobs = [{"id": f"r-{n}", "X": n, "fixed": str(fixed)} for n in range(3)]
    http.post(f"{fragile}/submit_many", {"jobs": jobs, "job_set": "r"})
    assert counts(http.get(f"{fragile}/job_sets/r?wait=30")) == {"failed": 3}
    fixed.touch()
    assert http.post(f"{fragile}/job_sets/r/retry").json["changed"] == 3
    assert counts(http.get(f"{fragile}/job_sets/r?wait=30")) == {"succeeded": 3}

    block(client, gate, "m")
    http.post(f"{M}/submit_many", many("c", range(3), job_set="c"))
    reply = http.post(f"{M}/job_sets/c/cancel")
    assert (reply.json["changed"], counts(reply)) == (3, {"cancelled": 3})


def test_a_sets_events_come_as_jobs_finish_and_resume_with_none_lost_or_repeated(http):
    events = f"{M}/job_sets/live/events"
    http.post(f"{M}/submit_many?job_set=live&hold=600", many("early", [1, RAISE, 3]))
    with http.begin("GET", events, None, OPERATOR) as connection:
        response = connection.getresponse()
        seen = [next_event(response) for _ in range(3)]
        http.post(f"{M}/jobs?job_set=live", body_of([4], id="later"))
        seen.append(next_event(response))
    http.post(f"{M}/submit_many?job_set=live", many("last", [5]))
    *rest, end = http.get(f"{events}?after=1", {"Last-Event-ID": seen[-1]["id"]}).events

    results = {event["data"]["id"]: event["data"] for event in seen + rest}
    assert len(results) == len(seen + rest) == end["data"]["total"] == 5
    assert (end["event"], results["early-0"]["Y"], results["last-0"]["Y"]) == ("end", 2, 10)
    assert results["early-1"]["code"] == "MODEL_ERROR"
    assert results["later"] == http.get(f"{M}/jobs/later").json
    assert http.get(f"{events}?after={seen[0]['id']}").events == [*seen[1:], *rest, end]
    assert http.get(events, {"Last-Event-ID": "x"}).status == 400


def test_outputs_that_an_event_cannot_hold_do_not_end_a_sets_stream(http, client):
    items = [("raw", {"inputs": [[b"\xff"]]}), ("fine", {"inputs": [["é"]]})]
    client.submit_many("text", items, job_set="s")
    raw, fine, end = http.get("/v2/models/text/job_sets/s/events?flat=true").events
    says(raw["data"]["omitted"], "not UTF-8")
    assert (fine["data"]["output_status"], end["event"]) == ("é", "end")
    for name, options in [("count", {}), ("m", {"reply_to": "elsewhere"})]:
        http.post(f"/v2/models/{name}/jobs", {"X": [1, 2], "job_set": "away", **options})
        job, _ = http.get(f"/v2/models/{name}/job_sets/away/events").events
        assert (job["data"]["status"], "omitted" in job["data"]) == ("succeeded", True)


def test_anothers_jobs_and_sets_look_like_none_at_all(callers, client, gate):
    operator, acme, globex = callers
    routes = [("GET", f"jobs/{{}}{rest}") for rest in ("", "?wait=30", "/events", "/details")]
    routes += [("GET", f"job_sets/{{}}{rest}") for rest in ("", "?wait=30", "/events")]
    routes += [("POST", f"jobs/{{}}/{verb}") for verb in ("cancel", "retry", "delete")]
    routes += [("POST", f"job_sets/{{}}/{verb}") for verb in ("cancel", "retry")]
    routes += [("DELETE", "jobs/{}")]

    def probe_all():
        every = itertools.product(routes, ["own-failed", "own-queued", "nobodys"])
        replies = (
            globex.send(method, f"{M}/{path.format(name)}") for (method, path), name in every
        )
        return [(reply.status, reply.json) for reply in replies]

    before = probe_all()
    assert {status for status, _ in before} == {404}
    acme.post(f"{M}/jobs", {"id": "own-failed", "X": RAISE, "job_set": "own-failed"})
    acme.get(f"{M}/jobs/own-failed?wait=30")
    block(client, gate, "m")
    acme.post(f"{M}/submit_many", {"jobs": [{"id": "own-queued", "X": 1}], "job_set": "own-queued"})
    operator.post(f"{M}/jobs", {"id": "nobodys", "X": 1, "job_set": "nobodys"})
    assert probe_all() == before

    assert ids(globex.get(f"{M}/jobs")) == ids(globex.get(f"{M}/jobs?job_set=own-queued")) == []
    assert globex.get(f"{M}/jobs?tenant=acme").status == 403
    for listing in (acme.get(f"{M}/jobs"), operator.get(f"{M}/jobs?tenant=acme")):
        found = [(job["id"], job["status"], job["tenant"]) for job in listing.json["jobs"]]
        assert found == [("own-failed", "failed", "acme"), ("own-queued", "queued", "acme")]
    shown = [who.get(f"{M}/jobs/own-failed/details").json for who in (acme, operator)]
    assert [("inputs" in each, "traceback" in each) for each in shown] == [
        (True, False),
        (True, True),
    ]
    assert acme.post(f"{M}/job_sets/own-queued/cancel").json["changed"] == 1
    assert acme.post(f"{M}/jobs/own-queued/delete").status == 200


def test_a_tenant_cannot_submit_under_anothers_id_set_or_stream(callers):
    _, acme, globex = callers
    narrow = "/v2/models/narrow"
    assert acme.post(f"{narrow}/jobs", {"id": "a", "X": 1, "job_set": "a"}).status == 202
    for path, body, status in [
        ("jobs", {"id": "a", "X": 1}, 409),
        ("jobs", {"X": 1, "job_set": "a"}, 409),
        ("submit_many", {"jobs": [{"id": "a", "X": 1}]}, 409),
        ("submit_many?hold=600", many("g", [1], job_set="a"), 409),
        ("jobs?tenant=acme", {"X": 1}, 403),
        ("jobs?reply_to=acme.out", {"X": 1}, 403),
        ("submit_many", many("g", [1], reply_to="globex.eu.out"), 403),
        ("jobs?reply_to=globex.out", {"X": 1}, 202),
    ]:
        assert globex.post(f"{narrow}/{path}", body).status == status
    assert acme.get(f"{narrow}/job_sets/a?wait=30").json["total"] == 1


def test_undelivered_callbacks_are_listed_and_resent_only_for_their_tenant(callers):
    operator, acme, globex = callers
    text = "/v2/models/text"
    with Receiver(lambda *_: 500) as receiver:
        acme.post(f"{text}/jobs", {"id": "cb", "inputs": "x", "callback": f"{receiver.url}/?k=s3"})
        name = receiver.wait()[0].id
        eventually(lambda: operator.get(f"{text}/callbacks").json["callbacks"][0]["error"])
        [listed] = acme.get(f"{text}/callbacks?status=waiting").json["callbacks"]
        assert (listed["id"], listed["data"]["id"]) == (name, "cb")
        assert "k=s3" not in json.dumps(listed)
        assert globex.get(f"{text}/callbacks").json["callbacks"] == []
        assert globex.post(f"{text}/callbacks/{name}/resend").status == 404
        receiver.answer = lambda *_: 204
        assert acme.post(f"{text}/callbacks/{name}/resend").status == 202
        eventually(lambda: not acme.get(f"{text}/callbacks").json["callbacks"])


def test_a_model_that_is_gone_still_shows_its_jobs_and_one_that_never_was_has_none(http, client):
    client.submit("gone", {"X": [[1]]}, request_id="left", job_set="left")
    assert ids(http.get("/v2/models/gone/jobs")) == ["left"]
    assert counts(http.post("/v2/models/gone/job_sets/left/cancel")) == {"cancelled": 1}
    says(http.get("/v2/models/never/jobs").error, "there is no model 'never'")


def test_a_stopping_gateway_ends_a_sets_stream_with_no_last_event(served, http):
    gateway = served.gateway().ready()
    http.post(f"{M}/submit_many?hold=600", many("stop", [1], job_set="stop"))
    with Http(gateway).begin("GET", f"{M}/job_sets/stop/events") as connection:
        response = connection.getresponse()
        assert next_event(response)["data"]["id"] == "stop-0"
        assert gateway.stop() == 0
        assert response.read() == b""
    assert "not drained" not in gateway.output


def test_the_commands_of_the_manual_print_what_it_says(site):
    shutil.copytree(ROOT / "cli/starter", site.repository)
    address = site.serve("--gateway=1").listens("http")
    for commands in re.findall(r"```sh\n(.*?)```", (ROOT / "docs/jobs-http.md").read_text(), re.S):
        script = commands.replace("localhost:8000", address)
        script = script.replace("curl ", f"{program('curl')} --fail --noproxy '*' -w '\\n' ")
        shown = subprocess.check_output(["sh", "-ec", script], text=True, timeout=PATIENCE_S)
        assert set(re.findall(r"^# (.*)", script, re.M)) <= set(shown.splitlines())


def test_repeating_a_call_after_its_set_has_ended_tells_nobody_again(http):
    with Receiver() as receiver:
        body = many("late", [1], job_set="late", callback=receiver.url)
        http.post(f"{M}/submit_many", body)
        receiver.wait()
        assert http.post(f"{M}/submit_many", body).status == 202
        assert http.get(f"{M}/job_sets/late").json["ended"]
        eventually(lambda: not http.get(f"{M}/callbacks").json["callbacks"])
        assert len({post.id for post in receiver.posts}) == 1
