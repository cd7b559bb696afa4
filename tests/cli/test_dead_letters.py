import json

import numpy as np
import pytest

import batchline
from batchline.broker.keys import job_key
from support import eventually, says
from support.commands import call_cli
from support.models import ensemble, model, native, step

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
