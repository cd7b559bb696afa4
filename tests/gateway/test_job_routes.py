"""The job routes' options, and what they and the client show of a job that has a `reply_to`."""

import pytest

import batchline
from batchline.broker.keys import job_key
from support import PATIENCE_S, eventually, says
from support.gateway import FLAGS as FLAGS
from support.gateway import Http, body_of
from support.models import model, native, tensor
from support.probe import RAISE, block, probe

_ONE = native('return {"Y": np.ones(1, np.int32)}')
_STEP = """
for stream in streams:
    stream.send({"Y": [1]})
    stream.response_parameters["finish_reason"] = "length"
    stream.finish()
"""
MODELS = {
    "m": probe(),
    "optional": (model([tensor("X", optional=True)], max_batch_size=0), _ONE),
    "clashing": (model(["job_set"], max_batch_size=0), _ONE),
    "stepping": (
        model(max_batch_size=0, model_transaction_policy={"decoupled": True}),
        native(_STEP, "step(self, streams)"),
    ),
}
JOBS = "/v2/models/m/jobs"


@pytest.fixture(scope="module")
def http(served):
    return Http(served.role)


@pytest.mark.parametrize(
    ("word", "hint"),
    [
        *(
            (word, "did you mean 'deadline'")
            for word in ("dedline", "Deadline", "deadline_seconds")
        ),
        *((word, "takes deadline") for word in ("timeout", "outputs", "priorty", "wait")),
    ],
)
def test_a_submission_with_a_wrong_option_is_refused_by_name_and_not_stored(http, word, hint):
    reply = http.post(f"{JOBS}?{word}=1", body_of([1], id=word))
    assert reply.status == 400
    says(reply.error, repr(word), hint)
    assert http.get(f"{JOBS}/{word}").status == 404


@pytest.mark.parametrize(
    ("method", "path", "word"),
    [
        ("GET", "", "wiat"),
        ("GET", "", "timeout"),
        ("GET", "", "deadline"),
        ("GET", "", "binary_data_outputs"),
        ("GET", "", "binary_data_output"),
        ("GET", "/events", "start"),
        ("GET", "/events", "binary_data_output"),
        ("DELETE", "", "wait"),
    ],
)
def test_the_other_routes_refuse_what_they_would_drop(http, method, path, word):
    http.post(JOBS, body_of([1], id="j"))
    reply = http.send(method, f"{JOBS}/j{path}?{word}=1")
    assert reply.status == 400
    says(reply.error, word)


@pytest.mark.parametrize(
    ("method", "path", "query"),
    [
        ("POST", "job_sets/s/cancel", "status=queued"),
        ("POST", "job_sets/s/retry", "limit=1"),
        ("GET", "job_sets/s/events", "cursor=1"),
        ("GET", "jobs", "after=1"),
    ],
)
def test_an_option_of_another_route_is_not_dropped(http, method, path, query):
    http.post(f"{JOBS}?job_set=s", body_of([1]))
    reply = http.send(method, f"/v2/models/m/{path}?{query}")
    assert reply.status == 400
    says(reply.error, "has no option", query.partition("=")[0])


def test_unrelated_words_are_ignored(http):
    query = "_=1&utm_source=a&api-version=2&token=b&state=c&session=d&timestamp=3&want=e&id=f"
    query += "&status=g&limit=4&after=5&cursor=6"  # Release 0.1.0 ignored these on its routes.
    assert http.post(f"{JOBS}?deadline=60&{query}", body_of([2], id="fine")).status == 202
    assert http.get(f"{JOBS}/fine?wait=30&binary_data_output=false&{query}").output() == [4]
    assert http.get(f"{JOBS}/fine/events?{query}").events[-1]["event"] == "end"
    assert http.send("DELETE", f"{JOBS}/fine?{query}").json["status"] == "succeeded"


@pytest.mark.parametrize(
    "note",
    [b"[draft] x", b"[\xff]", b'[{"Y": "x"}, true, {}]', b'[{}, false, {}, "", ' + b"[" * 10**5],
    ids=["text", "binary", "mistyped", "nested"],
)
def test_another_producers_note_is_ignored(served, client, http, note):
    job = client.submit("m", {"X": [[3]]})
    job.result()
    served.redis.hset(served.keys("m").job(job_key(job.id)), "note", note)
    assert http.get(f"{JOBS}/{job.id}").output() == [6]


def test_a_job_with_a_reply_to_shows_its_error_however_it_ended(client, http, gate):
    def submit(name, x=1, **options):
        return client.submit("m", {"X": [[x]]}, request_id=name, reply_to="out", **options)

    failed = submit("failed", RAISE)
    block(client, gate, "m")
    cancelled, late = submit("cancelled"), submit("late", timeout=0.01)
    cancelled.cancel()
    eventually(lambda: late.status() == "failed")
    for job, error, words in [
        (failed, batchline.ModelError, "blew up"),
        (cancelled, batchline.Cancelled, "was cancelled"),
        (late, batchline.DeadlineExceeded, "deadline passed"),
    ]:
        with pytest.raises(error, match=words):
            job.result()
        with pytest.raises(error, match=words):
            next(job.stream())
        [event] = http.get(f"{JOBS}/{job.id}/events").events
        for report in (http.get(f"{JOBS}/{job.id}").json, event["data"]):
            assert (report["code"], words in report["error"]) == (error.code, True)
    with client.consume("m", "out", group="g") as deliveries:
        assert {next(deliveries).request_id for _ in range(3)} == {"failed", "cancelled", "late"}


def test_the_outputs_of_a_job_with_a_reply_to_are_only_in_its_stream(client, http):
    job = client.submit("m", {"X": [[1]]}, request_id="sent", reply_to="elsewhere")
    report = http.get(f"{JOBS}/sent?wait=30").json
    assert report == {"id": "sent", "status": "succeeded", "model_name": "m"}
    assert http.get(f"{JOBS}/sent/events").status == 501
    with pytest.raises(batchline.Unsupported, match="has a reply_to"):
        job.result()


def test_a_flat_job_may_have_only_an_id(http):
    assert http.post("/v2/models/optional/jobs", {"id": "bare"}).status == 202
    assert http.get(f"/v2/models/optional/jobs/bare?wait={PATIENCE_S}").json["Y"] == 1


def test_beside_tensors_an_option_is_not_taken_for_the_input_of_its_name(served, http):
    inputs = [{"name": "job_set", "datatype": "INT32", "shape": [1], "data": [1]}]
    http.post("/v2/models/clashing/jobs", {"id": "a", "job_set": "s", "inputs": inputs})
    assert served.client.job("clashing", "a").info().job_set == "s"


def test_a_last_response_with_only_parameters_is_counted(served, http):
    job = served.client.submit("stepping", {"X": [1]})
    count = len(list(job.stream()))
    assert (count, http.get(f"/v2/models/stepping/jobs/{job.id}").json["responses"]) == (2, 2)
