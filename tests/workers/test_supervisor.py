"""What happens to requests when instances, workers and Redis come and go."""

import os
import signal
import time

import pytest

import batchline
from batchline.broker.fleet.membership import read_fleet
from batchline.core import wire
from support import eventually, says
from support.models import DOUBLE, ensemble, model, native, step, write_repository
from support.probe import CRASH, PID, VERSION, info, probe

MODELS = {
    "m": probe(),
    "batched": probe(dynamic_batching={"max_queue_delay_microseconds": 600_000_000}),
    "via_m": ensemble(step("m", "X", "Y")),
    "via_batched": ensemble(step("batched", "X", "Y")),
}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            native("1 / 0", "load(self)") + "\n    predict = print",
            ["Traceback", "in load", "ZeroDiv"],
        ),
        ("import no_such_module", ["Traceback", 'model.py", line 1', "no_such_module"]),
        ("def broken(:", ['model.py", line 1', "SyntaxError"]),
        ("import sys; sys.exit(3)", ["SystemExit: 3"]),
        ("import os; os.abort()", ["killed by signal 6"]),
        ("x = 1", ["must define TritonPythonModel or one subclass"]),
        (native("pass", "load(self)"), ["does not define predict"]),
    ],
    ids=["load", "import", "syntax", "exit", "abort", "no class", "no predict"],
)
def test_a_model_that_fails_to_load_is_named_with_its_traceback(site, source, words):
    site.write(good=model(), bad=(model(), source))
    worker = site.worker()
    assert worker.wait() == 1
    says(worker.output, "model 'bad' version 1 failed to load", *words)
    assert "in import_module" not in worker.output
    assert "ready" not in worker.output
    assert not site.redis.exists(site.broker.registry_keys.models)


def test_a_model_imports_its_siblings_and_is_unloaded_at_the_end(site):
    source = "import helper\n" + native('return {"Y": inputs["X"] * helper.FACTOR}')
    source += '\n    def unload(self):\n        print("unloading now")'
    site.write(m=(model(), source))
    (site.repository / "m" / "1" / "helper.py").write_text("FACTOR = 3")
    worker = site.worker().ready()
    assert site.client.infer("m", {"X": [[2]]})["Y"].item() == 6
    assert worker.stop() == 0
    says(worker.output, "unloading now")


@pytest.mark.unforked
@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_what_a_model_prints_comes_out_in_whole_lines(site, stream):
    source = f"""
import os, sys
print("one", end=" ", file=sys.{stream})
os.write(1, b"as if from another process\\n")
print("line", file=sys.{stream})
print("no end", end="", file=sys.{stream})
"""
    site.write(m=(model(), source + DOUBLE))
    worker = site.worker().ready()
    assert "as if from another process\none line\n" in worker.output
    assert worker.stop() == 0
    says(worker.output, "no end")


@pytest.mark.parametrize("name", ["m", "via_m"])
def test_a_killed_instance_is_replaced_and_its_request_runs_again(client, gate, name):
    job = client.submit(name, {"X": [[4]]}, parameters=gate.parameters)
    os.kill(first := gate.entered(), signal.SIGKILL)
    assert gate.entered() != first
    gate.open()
    assert job.result()["Y"].item() == 8


@pytest.mark.parametrize("name", ["batched", "via_batched"])
def test_a_request_that_kills_its_instance_fails_alone(served, tmp_path, name):
    log = tmp_path / "calls"
    items = [(f"n{n}", {"X": [[CRASH if n == 3 else n]]}) for n in range(8)]
    jobs = served.client.submit_many(name, items, parameters={"log": str(log)})
    with pytest.raises(batchline.ModelError, match=r"process died.*max_attempts is 3"):
        jobs.pop(3).result()
    assert [job.result()["Y"].item() for job in jobs] == [0, 2, 4, 8, 10, 12, 14]
    assert log.read_text().split().count("n3") == 3
    [(_, letter)] = served.redis.xrange(served.keys(name).dead)
    assert wire.decode_request(letter[b"request"]).id == "n3"
    eventually(lambda: not served.redis.keys(served.keys("batched").progress + "*"))


def test_a_worker_that_comes_back_after_its_lease_publishes_nothing(site, gate):
    site.write(m=probe())
    stalled = site.worker("--lease", 1).ready()
    job = site.client.submit("m", {"X": [[1]]}, parameters=gate.parameters)
    gate.entered()
    stalled.signal_all(signal.SIGSTOP)
    successor = site.worker().ready()
    successor_pid = gate.entered()
    os.kill(successor_pid, signal.SIGSTOP)
    gate.open()
    stalled.signal_all(signal.SIGCONT)
    site.client.infer("m", {"X": [[2]]})  # So the old instance has tried to commit, and works on.
    assert job.status() == "running"
    os.kill(successor_pid, signal.SIGCONT)
    assert info(job.result(), PID) == successor_pid
    assert successor.stop() == 0


def test_sigterm_finishes_the_batch_in_hand_and_leaves_the_rest_queued(site, gate):
    site.write(m=probe())
    worker = site.worker().ready()
    running = site.client.submit("m", {"X": [[1]]}, parameters=gate.parameters)
    gate.entered()
    worker.signal_all(signal.SIGTERM)
    eventually(lambda: "draining" in worker.output)
    queued = site.client.submit("m", {"X": [[2]]})
    gate.open()
    assert worker.wait() == 0
    assert (running.status(), queued.status()) == ("succeeded", "queued")


def test_an_instance_that_restarts_during_a_drain_takes_no_new_requests(site, gate):
    site.write(slow=probe(), m=probe())
    worker = site.worker().ready()
    first = info(site.client.infer("m", {"X": [[1]]}), PID)
    site.client.submit("slow", {"X": [[1]]}, parameters=gate.parameters)
    gate.entered()
    worker.signal_all(signal.SIGTERM)
    eventually(lambda: "draining" in worker.output)
    before = set(read_fleet(site.broker).instances())
    os.kill(first, signal.SIGKILL)

    def has_restarted():
        [member] = read_fleet(site.broker).members
        return any(i["ready"] for name, i in member.instances.items() if name not in before)

    eventually(has_restarted)
    time.sleep(0.5)
    queued = site.client.submit("m", {"X": [[2]]})
    time.sleep(0.3)
    gate.open()
    assert worker.wait() == 0
    assert queued.status() == "queued"


def test_a_model_that_outlasts_the_drain_runs_again_elsewhere(site, gate):
    site.write(m=probe())
    worker = site.worker("--drain-timeout", 0.1).ready()
    job = site.client.submit("m", {"X": [[1]]}, parameters=gate.parameters)
    gate.entered()
    assert worker.stop() == 0
    gate.open()
    site.worker().ready()
    assert job.result()["Y"].item() == 2


def test_a_new_version_serves_what_was_queued_and_refuses_what_was_pinned_to_the_old(
    site, tmp_path
):
    site.write(m=probe((1,)))
    assert site.worker().ready().stop() == 0
    unpinned = site.client.submit("m", {"X": [[1]]})
    pinned = site.client.submit("m", {"X": [[1]]}, version=1)
    site.worker(repository=write_repository(tmp_path / "next", {"m": probe((1, 2))})).ready()
    assert info(unpinned.result(), VERSION) == 2
    with pytest.raises(batchline.NotFound, match="version 1 is not served"):
        pinned.result()


def test_a_worker_outlives_a_redis_that_restarts_empty(own_redis, deploy):
    server = own_redis()
    site = deploy(server)
    site.serve(m=(model(), DOUBLE), e=ensemble(step("m", "X", "Y")))
    assert site.client.infer("e", {"X": [[1]]})["Y"].item() == 2
    server.stop()
    assert server.start()
    eventually(lambda: site.redis.exists(site.broker.registry_keys.models))
    assert [site.client.infer(name, {"X": [[2]]})["Y"].item() for name in "me"] == [4, 4]


def test_with_one_attempt_only_the_step_that_was_running_is_blamed(site):
    site.serve(m=probe(batchline={"max_attempts": 1}), e=ensemble(step("m", "X", "Y")))
    for _ in range(50):  # A model that has been quick is trusted with more steps at once.
        site.client.infer("e", {"X": [[1]]})
    killer, *others = site.client.submit_many("e", ((None, {"X": [[n]]}) for n in (CRASH, 1, 2, 3)))
    with pytest.raises(batchline.ModelError, match="max_attempts is 1"):
        killer.result()
    assert [job.result()["Y"].item() for job in others] == [2, 4, 6]
