"""Loading and unloading, across a fleet of two workers."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc

import batchline
from batchline.broker.fleet.control import Order, give_orders, read_orders
from batchline.broker.fleet.membership import read_fleet
from support import PATIENCE_S, eventually, says
from support.gateway import Http, body_of, is_ready, order
from support.models import ensemble, model, native, step, write_model
from support.probe import VERSION, block, probe
from support.processes import WAIT_AT_GATE

EXPLICIT = ["--model-control-mode", "explicit"]
FLAGS = ["--gateway=1", *EXPLICIT, "--load-model", "first"]
MODELS = {
    "first": probe(),
    "m": probe(),
    "part": probe(),
    "whole": ensemble(step("part", "X", "Y")),
    "growing": probe(),
    "broken": (model(), "import no_such_module"),
}


@pytest.fixture(scope="module")
def fleet(served):
    served.second = served.worker(*EXPLICIT).ready()
    return served


@pytest.fixture
def http(fleet):
    return Http(fleet.role)


def instances(fleet, name):
    """For each worker, its processes of this model."""
    return [
        [p.pid for p in role.family() if f"{name}/" in " ".join(_command(p))]
        for role in (fleet.role, fleet.second)
    ]


def _command(process):
    try:
        return process.cmdline()[-1:]
    except Exception:  # It has just ended.
        return []


def test_only_what_was_asked_for_is_loaded_and_a_later_worker_catches_up(fleet, http):
    assert list(map(len, instances(fleet, "first"))) == [1, 1]
    assert http.get("/v2/health/ready").status == 200
    index = {entry["name"]: entry for entry in http.post("/v2/repository/index").json}
    assert index.keys() == MODELS.keys()
    assert index["first"] == {"name": "first", "version": "1", "state": "READY"}
    assert index["m"] == {"name": "m"}
    reply = http.infer("m", body_of([1]))
    words = "Request for unknown model: 'm' is not found: model 'm' is not loaded"
    assert (reply.status, reply.error) == (404, words)


def test_load_and_unload_reach_every_worker_and_queued_work_is_finished(fleet, http, gate):
    with tritonclient.grpc.InferenceServerClient(fleet.role.listens("grpc")) as client:
        client.load_model("m")
        loaded = instances(fleet, "m")
        assert list(map(len, loaded)) == [1, 1]
        client.load_model("m")
        assert instances(fleet, "m") == loaded  # Nothing had changed.

        jobs = [block(fleet.client, gate, "m")]
        jobs += [
            fleet.client.submit("m", {"X": [[n]]}, parameters=gate.parameters) for n in range(1, 9)
        ]
        client.unload_model("m")
        assert not client.is_model_ready("m")
    assert http.infer("m", body_of([1])).status == 404
    gate.open()
    assert [job.result()["Y"].item() for job in jobs] == list(range(0, 18, 2))
    eventually(lambda: instances(fleet, "m") == [[], []])
    assert http.get(f"/v2/models/m/jobs/{jobs[1].id}").output() == [2]
    unloaded = {"name": "m", "version": "1", "state": "UNAVAILABLE", "reason": "unloaded"}
    assert unloaded in http.post("/v2/repository/index").json
    order(http, "load", "m")
    assert http.get("/v2/models/m/stats").json["model_stats"][0]["inference_count"] == 0
    assert http.get("/v2/health/ready").status == 200


def test_an_ensemble_brings_its_steps_and_takes_them_away_only_if_asked(http):
    assert order(http, "load", "whole").status == 200
    assert http.infer("whole", body_of([4])).output() == [8]
    order(http, "unload", "part")
    assert (is_ready(http, "whole"), http.infer("whole", body_of([4])).status) == (False, 404)
    order(http, "load", "whole")
    order(http, "unload", "whole")
    assert (is_ready(http, "whole"), is_ready(http, "part")) == (False, True)
    order(http, "load", "whole")
    says(order(http, "unload", "whole", unload_dependents="no").error, "true or false", "'no'")
    order(http, "unload", "whole", unload_dependents="false")
    assert (is_ready(http, "whole"), is_ready(http, "part")) == (False, True)
    order(http, "load", "whole")
    order(http, "unload", "whole", unload_dependents=True)
    assert (is_ready(http, "whole"), is_ready(http, "part")) == (False, False)


def test_an_ensemble_whose_step_is_unloaded_is_no_error_in_the_log(site):
    server = site.serve(*FLAGS, "--load-model=whole", **MODELS)
    http = Http(server)
    order(http, "unload", "part")
    order(http, "load", "part")
    eventually(lambda: http.infer("whole", body_of([4])).status == 200)
    assert "disagree" not in server.output


def test_a_version_is_added_under_load_and_no_request_fails(fleet, http):
    order(http, "load", "growing")
    old, done = instances(fleet, "growing"), threading.Event()

    def call():
        versions = set()
        while not done.is_set():
            versions.add(http.infer("growing", body_of([1])).output("INFO")[VERSION])
        return versions

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call) for _ in range(2)]
        try:
            folder = fleet.repository / "growing"
            shutil.copytree(folder / "1", folder / "2")
            assert order(http, "load", "growing").status == 200
            eventually(
                lambda: all(
                    set(a).isdisjoint(b)
                    for a, b in zip(old, instances(fleet, "growing"), strict=True)
                )
            )
            assert http.infer("growing", body_of([1])).output("INFO")[VERSION] == 2
        finally:
            done.set()
        assert 1 in set.union(*(caller.result() for caller in callers))


def test_a_load_that_fails_says_why_and_leaves_what_works(fleet, http):
    reply = order(http, "load", "broken")
    assert reply.status == 400
    says(reply.error, "'broken'", "no_such_module")
    assert order(http, "load", "absent").status == order(http, "load", "..%2Fm").status == 404
    assert order(http, "load", "m", **{"file:1/model.py": "eA=="}).status == 501

    write_model(fleet.repository, "late", model())
    assert order(http, "load", "late").status == 200
    write_model(
        fleet.repository, "late", model(), native("1 / 0", "load(self)") + "\n    predict = print"
    )
    says(order(http, "load", "late").error, "ZeroDivisionError")
    assert http.infer("late", body_of([2])).output() == [4]
    assert http.get("/v2/health/ready").status == 200


def test_the_index_says_why_a_load_failed_until_the_next_unload(fleet, http):
    def reason():
        revision = read_orders(fleet.broker)["broken"].revision
        workers = (m for m in read_fleet(fleet.broker).members if m.takes_orders)
        if any(worker.outcomes["broken"].revision != revision for worker in workers):
            return None
        index = http.post("/v2/repository/index").json
        return next(entry["reason"] for entry in index if entry["name"] == "broken")

    order(http, "unload", "broken")
    assert order(http, "load", "broken").status == 400
    says(eventually(reason), "no_such_module")
    assert order(http, "unload", "broken").status == 200
    assert reason() == "unloaded"


def test_a_restart_loads_what_its_flags_name_and_keeps_the_other_orders(site):
    flags = [*FLAGS, "--load-model=m"]
    server = site.serve(*flags, first=model(), m=model(), other=model())
    http = Http(server)
    config = http.get("/v2/models/first/config").json | {"max_batch_size": 2}
    order(http, "load", "first", config=json.dumps(config))
    order(http, "unload", "m")
    order(http, "load", "other")
    assert server.stop() == 0
    http = Http(site.serve(*flags))
    assert (is_ready(http, "m"), is_ready(http, "other")) == (True, True)
    assert http.get("/v2/models/first/config").json["max_batch_size"] == 2


def test_a_load_may_bring_its_own_configuration(fleet, http):
    config = http.get("/v2/models/first/config").json | {"max_batch_size": 2}
    assert order(http, "load", "first", config=json.dumps(config)).status == 200
    assert http.get("/v2/models/first/config").json["max_batch_size"] == 2
    with pytest.raises(batchline.InvalidRequest, match="max_batch_size is 2"):
        fleet.client.infer("first", {"X": [[1]] * 3})
    assert order(http, "load", "first", config="{").status == 400


def test_nobody_waits_for_ever_on_a_model_that_was_unloaded(site, gate):
    server = site.serve(*FLAGS, "--load-model=whole", "--drain-timeout=0.2", **MODELS)
    http = Http(server)
    with ThreadPoolExecutor() as pool, batchline.Client(site.url) as idle:
        idle.infer("first", {"X": [[1]]})
        block(site.client, gate, "first")
        block(site.client, gate, "part")
        waiting = [
            pool.submit(site.client.infer, name, {"X": [[1]]}, timeout=60)
            for name in ("first", "whole")
        ]
        eventually(lambda: site.redis.xlen(site.keys("first").intake) == 2)
        eventually(lambda: site.redis.xpending(site.keys("whole").intake, "consumers")["pending"])
        for name in ("first", "part"):
            order(http, "unload", name)
        for call in waiting:
            with pytest.raises(batchline.NotFound, match="unloaded"):
                call.result()
        with pytest.raises(batchline.NotFound):
            idle.infer("first", {"X": [[1]]})


def test_an_unload_does_not_wait_for_a_load_and_is_not_undone_by_it(fleet, http, tmp_path):
    hangs = native(f"open({str(tmp_path / 'loading')!r}, 'w'); time.sleep(600)", "load(self)")
    write_model(fleet.repository, "slow", model())
    order(http, "load", "slow")
    order(http, "load", "m")
    write_model(fleet.repository, "slow", model(), hangs + "\n    predict = print")
    with ThreadPoolExecutor() as pool:
        reloading = pool.submit(order, http, "load", "slow")
        eventually((tmp_path / "loading").exists)
        assert (order(http, "unload", "m").status, is_ready(http, "m")) == (200, False)
        assert order(http, "unload", "slow").status == 200
        says(reloading.result().error, "meanwhile")
    eventually(lambda: instances(fleet, "slow") == [[], []])
    assert not is_ready(http, "slow")


def test_an_unload_ends_a_load_that_hangs_over_its_configuration(fleet, http, tmp_path):
    hangs = f"open({str(tmp_path / 'asked')!r}, 'w'); __import__('time').sleep(600)"
    source = f"{hangs}\nclass TritonPythonModel:\n    def auto_complete_config(config): pass"
    write_model(fleet.repository, "mute", model(), source)
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(order, http, "load", "mute")
        eventually((tmp_path / "asked").exists)
        assert order(http, "unload", "mute").status == 200
        says(loading.result().error, "meanwhile")
    assert order(http, "load", "m").status == 200


def test_loads_that_fail_together_leave_no_order_for_later_workers(fleet, http, tmp_path):
    gate = tmp_path / "gate"
    fails = native(
        f"while not os.path.exists({str(gate)!r}): time.sleep(0.01)\n1 / 0", "load(self)"
    )
    write_model(fleet.repository, "doomed", model(), fails + "\n    predict = print")
    standing = {None}
    with ThreadPoolExecutor(4) as pool:
        loads = []
        for _ in range(4):
            loads.append(pool.submit(order, http, "load", "doomed"))
            eventually(lambda: read_orders(fleet.broker).get("doomed") not in standing)
            standing.add(read_orders(fleet.broker)["doomed"])
        gate.touch()
        for load in loads:
            says(load.result().error, "ZeroDivisionError")
    assert "doomed" not in read_orders(fleet.broker)


def test_a_reload_sees_through_a_link_and_misses_a_folder_that_has_gone(fleet, http, tmp_path):
    write_model(tmp_path, "real", model())
    write_model(fleet.repository, "linked", model(), versions=())
    (fleet.repository / "linked/1").symlink_to(tmp_path / "real/1")
    order(http, "load", "linked")
    write_model(tmp_path, "real", model(), native('return {"Y": inputs["X"] * 100}'))
    order(http, "load", "linked")
    eventually(lambda: list(map(len, instances(fleet, "linked"))) == [1, 1])
    assert http.infer("linked", body_of([1])).output() == [100]
    shutil.rmtree(fleet.repository / "linked")
    assert order(http, "load", "linked").status == 400
    assert is_ready(http, "linked")


def test_a_load_fails_and_is_withdrawn_if_every_worker_stops_before_it_is_done(site, gate):
    site.write(m=probe())
    worker = site.worker(*EXPLICIT, "--load-model=m", "--drain-timeout=1").ready()
    http, before = Http(site.gateway().ready()), read_orders(site.broker)
    site.write(
        m=(model(), f"import os, pathlib, time\nparameters = {gate.parameters}{WAIT_AT_GATE}")
    )
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(order, http, "load", "m")
        gate.entered()
        worker.stop()
        says(loading.result().error, "failed to load 'm'", "every worker has stopped")
    assert read_orders(site.broker) == before


def test_a_model_can_be_unloaded_from_a_redis_that_is_full(deploy, own_redis):
    site = deploy(own_redis())
    http = Http(site.serve(*FLAGS, first=probe()))
    site.redis.config_set("maxmemory", 1)
    assert (order(http, "unload", "first").status, is_ready(http, "first")) == (200, False)


def test_a_worker_that_starts_answers_nothing_before_it_has_a_standing_configuration(site):
    source = native('return {"Y": inputs["X"] * self.config["max_batch_size"]}')
    server = site.serve(*FLAGS, first=(model(), source))
    assert (
        order(Http(server), "load", "first", config=json.dumps(model(max_batch_size=3))).status
        == 200
    )
    server.stop()
    jobs = site.client.submit_many("first", [(None, {"X": [[1]]})] * 5)
    site.worker(*EXPLICIT, "--load-model=first")
    assert [job.result(PATIENCE_S)["Y"].item() for job in jobs] == [3] * 5


def test_a_load_that_fails_does_not_deploy_what_is_on_disk_now(site):
    http = Http(site.serve(*FLAGS, first=probe(), m=probe()))
    site.write(first=probe(versions=(1, 2)))
    assert order(http, "load", "first", config="{").status == 400
    assert order(http, "load", "m").status == 200  # A worker has seen to older orders by then.
    assert http.get("/v2/models/first").json["versions"] == ["1"]


def test_a_worker_that_cannot_carry_out_a_standing_configuration_serves_its_own(site):
    site.write(first=probe())
    give_orders(site.broker, {"first": Order(True, "{")})
    site.worker(*EXPLICIT, "--load-model=first").ready()
    assert site.client.infer("first", {"X": [[1]]})["Y"].item() == 2
