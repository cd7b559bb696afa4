import json

import numpy as np
import pytest

import batchline
from batchline.broker import lua
from batchline.broker.fleet.registry import register, unregister, unregistered_models
from batchline.broker.keys import job_key
from batchline.broker.queue.recovery import expire_unregistered
from batchline.broker.queue.retention import retention_of
from batchline.cli.output import save_tensors
from batchline.core import wire
from batchline.core.tensor import from_array
from support import PATIENCE_S, eventually, says
from support.commands import call_cli
from support.models import ensemble, load, model, native, request_of, step
from support.probe import CRASH, block, probe

FRAGILE = native(
    """
    if inputs["X"][0, 0] < 0 and not (self.directory / "fixed").exists():
        os._exit(1)
    return {"Y": inputs["X"] * 2}
    """
)


def test_killers_are_listed_shown_and_replayed_once_the_model_is_fixed(site, tmp_path):
    fragile = model(batchline={"max_attempts": 1})
    site.serve(m=(fragile, FRAGILE), e=ensemble(step("m", "X", "Y")))

    def command(*words, status=0):
        result = call_cli("dead-letters", *words, "--redis", site.url, cwd=tmp_path)
        assert result.returncode == status, result.stderr
        return result.stdout or result.stderr

    job = site.client.submit("e", {"X": [[-1, 5]]}, request_id="a\nb", parameters={"p": 1})
    with pytest.raises(batchline.ModelError, match="process died"):
        job.result()
    with pytest.raises(batchline.ModelError, match="process died"):
        site.client.infer("m", {"X": [[-2]]}, request_id="waited", timeout=100)
    site.redis.xadd(site.keys("m").intake, {"request": b"junk"})
    eventually(lambda: site.redis.xlen(site.keys("m").dead) == 2)

    assert len(command().splitlines()) == 3
    letters = list(map(json.loads, command("list", "--json").splitlines()))
    assert [(one["model"], one["request_id"]) for one in letters] == [
        ("e", "a\nb"),
        ("m", "waited"),
        ("m", None),
    ]
    shown = json.loads(command("show", "e", letters[0]["id"], "--save", "inputs.npz"))
    assert shown["inputs"] == {"X": {"datatype": "INT32", "shape": [1, 2], "first": [-1, 5]}}
    assert shown["options"] == {"parameters": {"p": 1}}
    assert np.load(tmp_path / "inputs.npz")["X"].tolist() == [[-1, 5]]
    assert json.loads(command("show", "m", "waited"))["id"] == letters[1]["id"]
    [(_, fields), _] = site.redis.xrange(site.keys("m").dead)
    twin = site.redis.xadd(site.keys("m").dead, fields).decode()
    says(command("replay", "m", "waited", status=1), "several", letters[1]["id"], twin)
    site.redis.xdel(site.keys("m").dead, twin)
    says(command("list", "mm", status=1), "no model 'mm'")
    says(command("show", "m", "7", status=1), "no dead letter '7'")
    says(command("replay", "m", letters[2]["id"], status=1), "not a request")

    (site.repository / "m/1/fixed").touch()
    command("replay", "e", letters[0]["id"])
    assert job.result()["Y"].tolist() == [[-2, 10]]
    replayed = json.loads(command("replay", "m", "--all"))["job"]
    assert not site.redis.hexists(site.keys("m").job(job_key(replayed)), "deadline")
    assert site.client.job("m", replayed).result()["Y"].tolist() == [[-4]]
    assert [json.loads(line)["id"] for line in command("--json").splitlines()] == [letters[2]["id"]]


def test_a_job_is_replayed_in_its_place_and_stays_there_if_it_is_refused(site, gate):
    limits = {"max_attempts": 1, "tenants": {"a": {"max_queue_size": 1}}}
    site.serve(m=probe(max_batch_size=1, batchline=limits))
    options = {"job_set": "s", "tenant": "a", "timeout": 1000}
    job = site.client.submit("m", {"X": [[CRASH]]}, request_id="j", **options)
    failed = site.client.job_set("m", "s").wait(PATIENCE_S)
    block(site.client, gate, "m")
    other = site.client.submit("m", {"X": [[1]]}, tenant="a")

    def replay():
        return call_cli("dead-letters", "replay", "m", "j", "--redis", site.url, cwd=site.directory)

    says(replay().stderr, "max_queue_size")
    assert site.client.job_set("m", "s").progress() == failed
    other.cancel()
    assert replay().returncode == 0
    info = job.info()
    assert (info.status, info.job_set, info.tenant, info.attempts) == ("queued", "s", "a", 1)
    assert not site.redis.hexists(site.keys("m").job(job_key("j")), "deadline")


@pytest.mark.parametrize("kept_bytes", [1, 2000], ids=["never kept", "pushed out"])
def test_a_replayed_job_is_listed_past_the_expiry_of_its_failure(site, kept_bytes):
    limits = {"max_attempts": 1, "failed_max_bytes": kept_bytes}
    site.write(m=(model(batchline=limits, dynamic_batching={}), FRAGILE))
    worker, jobs = site.worker().ready(), []
    for name in "ab":
        jobs.append(site.client.submit("m", {"X": [[-1]]}, request_id=name))
        eventually(lambda: jobs[-1].status() == "failed")
    expiries = f"{{{site.namespace}:m:0}}:expiries"
    failures = site.redis.zrange(expiries, 0, -1)
    assert failures

    worker.stop()  # So that the two run as one batch, and share their next expiry.
    (site.repository / "m/1/fixed").touch()
    call_cli("dead-letters", "replay", "m", "--all", "--redis", site.url, cwd=site.directory)
    site.worker().ready()
    eventually(lambda: {job.status() for job in jobs} == {"succeeded"})
    site.redis.zadd(expiries, dict.fromkeys(failures, 0), xx=True)
    site.broker.run(lua.EXPIRE, site.keys("m").anchor, ("m", retention_of(None)))
    assert [job.id for job in site.client.jobs("m")] == ["a", "b"]


def list_buried(site, *words):
    """After burying a letter of `b` and a later one of `a`."""
    for entry, name in (("1-0", "b"), ("2-0", "a")):
        site.redis.xadd(site.keys(name).dead, {"request": b"junk", "error": "bad"}, id=entry)
    result = call_cli("dead-letters", *words, "--redis", site.url, cwd=site.directory)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_the_letters_of_all_models_are_listed_oldest_first_even_after_an_unload(site):
    register(site.broker, load(a=model(), b=model(), c=model()).values(), replace=True)
    unregister(site.broker, ["b", "c"])
    assert [line.split()[0] for line in list_buried(site, "list")] == ["b", "a"]


def test_an_unloaded_model_is_remembered_until_its_last_letter_goes(site):
    register(site.broker, load(a=model(), b=model()).values(), replace=True)
    list_buried(site)
    unregister(site.broker, ["b"])
    site.redis.delete(site.broker.registry_keys.just_unloaded("b"))
    expire_unregistered(site.broker)
    listed = call_cli("dead-letters", "--redis", site.url, cwd=site.directory).stdout
    assert [line.split()[0] for line in listed.splitlines()] == ["b", "a"]
    site.redis.xdel(site.keys("b").dead, "1-0")
    expire_unregistered(site.broker)
    assert not unregistered_models(site.broker)


def test_json_may_be_asked_for_before_the_word_list(site):
    assert [json.loads(line)["id"] for line in list_buried(site, "--json", "list", "a")] == ["2-0"]


def test_replaying_all_passes_over_what_cannot_run_and_keeps_its_letter(site, tmp_path):
    server = site.serve(m=(model(batchline={"max_attempts": 1}), FRAGILE))
    jobs = [site.client.submit("m", {"X": [[-n]]}, request_id=f"j{n}") for n in (1, 2)]
    for job in jobs:
        with pytest.raises(batchline.ModelError):
            job.result(PATIENCE_S)
    (site.repository / "m/1/fixed").touch()
    dead, stale = site.keys("m").dead, request_of({"X": [[1]]}, version=7)
    letters = site.redis.xrange(dead)
    site.redis.delete(dead)
    site.redis.xadd(dead, letters[0][1] | {b"request": wire.encode_request(stale)})
    for _, fields in letters:
        site.redis.xadd(dead, fields)
    server.stop()
    jobs[0].retry()
    jobs[0].cancel()
    site.worker().ready()
    result = call_cli("dead-letters", "replay", "m", "--all", "--redis", site.url, cwd=tmp_path)
    says(result.stderr, "version 7", "'j1' has been cancelled")
    assert (result.returncode, site.redis.xlen(dead)) == (1, 2)
    assert jobs[1].result(PATIENCE_S)["Y"].item() == -4


def test_bytes_that_end_in_nuls_are_saved_with_their_lengths(tmp_path, capsys):
    save_tensors(tmp_path / "x.npz", {"X": from_array(np.array([b"RIFF\0\0", b"a"], object))})
    with np.load(tmp_path / "x.npz") as saved:
        assert (saved["X"].tolist(), saved["X.lengths"].tolist()) == ([b"RIFF", b"a"], [6, 1])
    says(capsys.readouterr().err, "NULs", "X.lengths")
